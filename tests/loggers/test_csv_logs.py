import csv
import os
import signal
import tracemalloc
from argparse import Namespace
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch.loggers import CSVLogger as LightningCSVLogger

from tests.loggers.logs import content, log
from truestep.loggers import CSVLogger
from truestep.utilities.exceptions import InvalidArgument


def cells(logger):
    with open(f"{logger.log_dir}/metrics.csv", newline="") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("prefix", ["", "p"])
def test_files_are_lightnings(prefix):
    results = []
    for cls, folder in ((CSVLogger, "ours"), (LightningCSVLogger, "theirs")):
        logger = cls(folder, prefix=prefix, flush_logs_every_n_steps=5)
        logger.log_hyperparams(Namespace(b=1, a={"x": 2}))
        logger.log_hyperparams({"c": None})
        log(logger, [(3, {"z": -1.5e-9, "a": torch.tensor(0.1)}), (3, {"step": 9, "m": float("-inf")})])
        logger.log_metrics({"b": 1, 'q"é,': 'x,"y"\nz', "none": None, "np": np.float32(0.1), "B": True})
        logger.log_metrics({"z": float("nan")})
        logger.log_metrics({}, 4)
        flushed = cells(logger)
        logger.log_metrics({"new": np.float64(2)})
        logger.finalize("success")
        files = {file.name: file.read_bytes() for file in Path(logger.log_dir).iterdir()}
        results.append((flushed, yaml.safe_load(files.pop("hparams.yaml")), files))
    assert results[0] == results[1]


def test_text_never_becomes_a_formula():
    row = {"=1+1": -1.0, "@a": "-2+3", "b": " =A1", "c": "-7", "d": "\tx"}
    ours, theirs = CSVLogger("ours"), LightningCSVLogger("theirs")
    for logger in (ours, theirs):
        log(logger, [(0, row), (1, {"'=1+1": 2})])
    assert "=1+1" in cells(theirs)[0]
    assert cells(ours)[:2] == [
        ["''=1+1", "'=1+1", "'@a", "b", "c", "d", "step"],
        ["", "-1.0", "'-2+3", "' =A1", "-7", "'\tx", "0"],
    ]


@pytest.mark.filterwarnings("ignore:Experiment logs directory")
def test_a_fresh_run_in_a_used_version_keeps_the_old_rows_aside():
    for cls, folder in ((CSVLogger, "ours"), (LightningCSVLogger, "theirs")):
        for value in (1, 2):
            logger = cls(folder, name=None, version="")
            log(logger, [(0, {"a": value})])
            logger.finalize("success")
    assert os.listdir("theirs") == ["metrics.csv"]
    assert Path("ours/metrics.csv").read_bytes() == Path("theirs/metrics.csv").read_bytes()
    assert Path("ours/metrics.csv.old-1").read_bytes() == b"a,step\r\n1,0\r\n"


def test_a_store_gets_few_uploads_and_every_row(tmp_path):
    logger = CSVLogger(f"memory://{tmp_path.name}")
    log(logger, [(step, {"a": 1}) for step in range(200)])
    assert content(logger).count(b"\n") < 10
    logger.position()
    assert content(logger).count(b"\n") == 201
    log(logger, [(200, {"b": 1})])
    logger.finalize("success")
    assert content(logger).endswith(b"1,,199\r\n,1,200\r\n")
    assert CSVLogger(logger.save_dir).version == 1
    assert len(fsspec.filesystem("memory").find(logger.save_dir)) == 1


def test_memory_is_flat_even_while_a_column_is_added():
    logger = CSVLogger("logs")
    log(logger, [(0, {"a": 0.5})])
    tracemalloc.start()
    log(logger, ((step, {"a": step / 7}) for step in range(10_000)))
    log(logger, [(0, {"b": 0.5})])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000 < len(content(logger))


@pytest.mark.parametrize("row", [{"a": 0.123456789}, {"a_new_column": 1}])
def test_a_full_disk_leaves_the_file_whole_and_loses_no_row(row):
    resource = pytest.importorskip("resource")
    logger = CSVLogger("logs")
    log(logger, [(0, {"a": 1})])
    before, limits = content(logger), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 3, limits[1]))
    try:
        with pytest.raises(OSError, match=r"metrics\.csv"):
            log(logger, [(1, row)])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert (content(logger), os.listdir(logger.log_dir)) == (before, ["metrics.csv"])
    logger.finalize("failed")
    assert [line[-1] for line in cells(logger)] == ["step", "0", "1"]


def test_bad_input():
    with pytest.raises(InvalidArgument, match=r"'a'.*\(2,\)"):
        CSVLogger("logs").log_metrics({"a": torch.ones(2)})
    with pytest.raises(InvalidArgument, match="flush_logs_every_n_steps"):
        CSVLogger("logs", flush_logs_every_n_steps=0)
    with pytest.raises(InvalidArgument, match="save_dir"):
        CSVLogger(None)
