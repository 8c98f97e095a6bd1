import copy
import inspect
import os
import pickle
import threading
from pathlib import Path

import pytest
from lightning.pytorch import loggers as lightning_loggers

from tests.loggers.logs import content, log
from truestep.loggers import CSVLogger, Logger, TensorBoardLogger
from truestep.loggers.logger import DummyLogger
from truestep.utilities.rank_zero import rank_zero_only

both = pytest.mark.parametrize("cls", [CSVLogger, TensorBoardLogger])


@both
@pytest.mark.parametrize("kwargs", [{}, {"name": None}, {"version": 2}, {"version": "3"}, {"version": ""}])
def test_arguments_and_folders_are_lightnings(cls, kwargs):
    for name in ("version_3", "version_x", "version_7_copy"):
        Path("logs/lightning_logs", name).mkdir(parents=True)
    Path("logs/lightning_logs/version_20").touch()
    other = getattr(lightning_loggers, cls.__name__)
    ours, theirs = cls(Path("logs"), **kwargs), other(Path("logs"), **kwargs)
    for name in ("name", "version", "save_dir", "root_dir", "log_dir", "group_separator"):
        assert getattr(ours, name) == getattr(theirs, name)
    defaults = [[(p.name, p.default) for p in inspect.signature(c).parameters.values()] for c in (cls, other)]
    assert defaults[0] == defaults[1]


@both
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda logger: pickle.loads(pickle.dumps(logger))])
def test_a_copy_continues_the_log(cls, duplicate):
    rows = [(0, {"a": 1.0}), (1, {"b": 2.0}), (2, {"c": 3.0})]
    whole, logger = cls("whole"), cls("logs")
    log(whole, rows)
    logger.log_metrics(rows[0][1], 0)
    twin = duplicate(logger)
    log(twin, rows[1:2])
    log(logger, rows[2:])
    for each in (whole, twin, logger):
        each.finalize("success")
    assert content(logger) == content(whole)


@both
@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="lists open files through /proc")
def test_finalize_leaves_nothing_open_and_the_logger_usable(cls, tmp_path):
    threads, logger = set(threading.enumerate()), cls("logs")
    for step, status in enumerate(["success", "failed"]):
        log(logger, [(step, {"a": 1.0})])
        logger.finalize(status)
        assert logger.position()
        assert set(threading.enumerate()) <= threads
        assert not [file for file in Path("/proc/self/fd").iterdir() if file.resolve().is_relative_to(tmp_path)]
    assert content(logger) in (b"a,step\r\n1.0,0\r\n1.0,1\r\n", {("log", "a"): [(0, 1.0), (1, 1.0)]})


@both
def test_other_ranks_write_nothing(cls, monkeypatch):
    monkeypatch.setattr(rank_zero_only, "rank", 1)
    logger = cls("logs")
    logger.log_hyperparams({"a": 1})
    log(logger, [(0, {"a": 1.0})])
    logger.experiment.anything(1)
    logger.rewind(logger.position())
    logger.finalize("success")
    assert not os.listdir()


def test_a_subclass_needs_only_four_members():
    assert Logger.__abstractmethods__ == lightning_loggers.Logger.__abstractmethods__


def test_the_dummy_takes_any_call():
    dummy = pickle.loads(pickle.dumps(DummyLogger()))
    assert dummy[0] is dummy
    assert dummy.watch(1) is dummy.experiment[0].add_image("a") is dummy.position() is None
