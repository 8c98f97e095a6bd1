import json
import os
import pickle
import struct
import sys
from pathlib import Path

import numpy as np
import pytest

import truestep
from tests.loggers.hosted import fit
from truestep.loggers import WandbLogger
from truestep.utilities.rank_zero import rank_zero_only

wandb = pytest.importorskip("wandb")


@pytest.fixture(autouse=True, scope="module")
def service(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("CACHE", "DATA", "CONFIG"):
            patch.setenv(f"WANDB_{name}_DIR", str(tmp_path_factory.mktemp("wandb")))
        yield
        wandb.teardown()


@pytest.fixture(autouse=True)
def finished():
    yield
    wandb.finish()


def stored(logger):
    """End the run, and read the records in the file that `wandb sync` would send."""
    from wandb.proto.wandb_internal_pb2 import Record

    path = Path(logger.experiment.settings.sync_file)
    wandb.finish()
    data, at, pending, records = path.read_bytes(), 7, b"", []
    while at + 7 <= len(data):  # LevelDB's log format: blocks of 32 KiB, and records in fragments.
        if (left := -at % 32768) in range(1, 7):
            at += left
            continue
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pending, at = pending + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            records.append(Record.FromString(pending))
            pending = b""

    def values(items):
        pairs = ((item.key or ".".join(item.nested_key), json.loads(item.value_json)) for item in items)
        return {key: value for key, value in pairs if not key.startswith("_")}

    def of(kind):
        return [getattr(record, kind) for record in records if record.HasField(kind)]

    return {
        "rows": [values(row.item) for row in of("history")],
        "config": {key: value for config in of("config") for key, value in values(config.update).items()},
        "axes": [(each.name or each.glob_name, each.step_metric) for each in of("metric")],
        "models": [
            (each.name, list(each.aliases), json.loads(each.metadata), [file.path for file in each.manifest.contents])
            for each in of("artifact")
            if each.type == "model"
        ],
    }


@pytest.mark.parametrize("log_model", [True, "all"])
def test_same_run_as_lightning(log_model, tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")
    found = []
    for library in (truestep, lightning):
        logger = library.loggers.WandbLogger(
            None, str(tmp_path), id="abc", project="p", prefix="pre", log_model=log_model
        )
        trainer = fit(logger, library, monitor="score", enable_version_counter=False)
        found.append((stored(logger), trainer.checkpoint_callback.best_model_path, logger.name, logger.save_dir))
        os.remove(trainer.checkpoint_callback.best_model_path)
    assert found[0] == found[1]
    ours = found[0][0]
    assert [(row["trainer/global_step"], row["pre-score"]) for row in ours["rows"]] == [(0, 10), (1, 9), (2, 8), (3, 7)]
    assert ours["config"] == {"lr": 0.25, "sizes": {"in": 1, "out": [2, 3]}, "act": "relu"}
    assert [model[2]["score"] for model in ours["models"]] == ([7] if log_model is True else [9, 7])


@pytest.mark.parametrize("by_name", [False, True])
def test_resume_continues_the_run(by_name):
    first = WandbLogger()
    path = fit(first, epochs=1).checkpoint_callback.best_model_path
    wandb.finish()
    second = WandbLogger()
    trainer = fit(second, ckpt_path="last" if by_name else path)
    assert second.version == first.version
    assert Path(trainer.checkpoint_callback.best_model_path).parent == Path(path).parent
    assert [row["trainer/global_step"] for row in stored(second)["rows"]] == [2, 3]


def test_another_project_or_a_started_run_is_not_taken_over():
    first = WandbLogger()
    path = fit(first, epochs=1).checkpoint_callback.best_model_path
    wandb.finish()
    assert fit(WandbLogger(project="other"), ckpt_path=path).logger.version != first.version
    wandb.finish()
    early = WandbLogger()
    early.log_hyperparams({"a": 1})
    with pytest.warns(UserWarning, match=f"id='{first.version}'"):
        fit(early, ckpt_path=path)


def test_an_id_that_is_a_path_is_not_adopted():
    logger = WandbLogger()
    logger.adopt({"kind": "wandb", "place": logger._place(), "id": "../up"}, "a.ckpt")
    assert logger.version is None


def test_tables_images_and_a_copy():
    logger = WandbLogger(offline=True)
    logger.log_text("words", columns=["a"], data=[["x"], ["y"]], step=1)
    logger.log_image("pictures", [np.zeros((2, 2), np.uint8)] * 2, step=2, caption=["one", "two"])
    with pytest.raises(ValueError, match="caption"):
        logger.log_image("pictures", [np.zeros((2, 2))], caption=["one", "two"])
    pickle.loads(pickle.dumps(logger)).log_metrics({"copied": 1}, 3)
    table, pictures, copied = stored(logger)["rows"]
    assert (table["words.nrows"], pictures["pictures.captions"], copied["copied"]) == (2, ["one", "two"], 1)


def test_other_ranks_start_nothing(monkeypatch):
    monkeypatch.setattr(rank_zero_only, "rank", 1)
    logger = WandbLogger()
    logger.log_metrics({"a": 1}, 0)
    logger.experiment.log({"a": 1})
    assert wandb.run is None and logger.position() is None


def test_mistakes_are_named(monkeypatch):
    with pytest.raises(ValueError, match="offline"):
        WandbLogger(offline=True, log_model=True)
    with pytest.raises(ValueError, match="'best'"):
        WandbLogger(log_model="best")
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ModuleNotFoundError, match="pip install wandb"):
        WandbLogger()


def test_a_failed_run_keeps_its_checkpoint(tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")
    for library, uploads in ((truestep, 1), (lightning, 0)):
        logger = library.loggers.WandbLogger(save_dir=str(tmp_path), log_model=True)
        with pytest.raises(ZeroDivisionError):
            fit(logger, library, fail_at=3)
        assert len(stored(logger)["models"]) == uploads
