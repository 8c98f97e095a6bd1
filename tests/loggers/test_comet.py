import io
import json
import pickle
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import truestep
from tests.loggers.hosted import fit
from truestep.loggers import CometLogger

comet_ml = pytest.importorskip("comet_ml")

OFFLINE = {"online": False, "log_env_details": False, "auto_output_logging": False, "display_summary_level": 0}


@pytest.fixture(autouse=True)
def ended():
    yield
    comet_ml.end()


def stored(logger):
    """End the experiment, and read the archive that `comet upload` would send."""
    logger.experiment.end()
    path = max(Path(logger.save_dir).glob("*.zip"), key=lambda path: path.stat().st_mtime)
    with zipfile.ZipFile(path) as archive:
        messages = [json.loads(line) for line in archive.read("messages.json").splitlines()]

        def of(kind):
            return [message["payload"] for message in messages if message["type"] == kind]

        models = [upload for upload in of("file_upload") if upload["upload_type"] == "model-element"]
        return {
            "rows": [
                tuple(row["metric"][key] for key in ("metricName", "metricValue", "step", "epoch"))
                for row in of("metric_msg")
            ],
            "params": {
                row["paramName"]: row["paramValue"]
                for each in of("parameter_msg")
                if (row := each.get("param") or each.get("params"))
            },
            "graph": [each["graph"] for each in of("graph")],
            "models": [torch.load(io.BytesIO(archive.read(each["file_path"])))["global_step"] for each in models],
        }


def test_same_experiment_as_lightning():
    lightning = pytest.importorskip("lightning.pytorch")
    found = []
    for library in (truestep, lightning):
        logger = library.loggers.CometLogger(project="p", prefix="pre", offline_directory="comet", name="n", **OFFLINE)
        best = fit(logger, library).checkpoint_callback.best_model_path
        found.append(
            (Path(best.replace(logger.version, "KEY")).absolute(), logger.name, logger.save_dir, stored(logger))
        )
    assert found[0] == found[1]
    assert found[0][-1]["rows"] == [("pre_score", 10 - step, step, step // 2) for step in range(4)]
    assert found[0][-1]["params"]["sizes|in"] == 1


@pytest.mark.parametrize(("log_model", "steps"), [(True, [4]), ("all", [2, 4])])
def test_checkpoints_are_stored_even_if_deleted_since(log_model, steps):
    logger = fit(CometLogger(log_model=log_model, offline_directory="comet", **OFFLINE)).logger
    assert stored(logger)["models"] == steps


def test_resume_continues_the_experiment():
    first = fit(CometLogger(offline_directory="comet", **OFFLINE), epochs=1).logger
    comet_ml.end()
    second = fit(CometLogger(offline_directory="comet", **OFFLINE), ckpt_path="last").logger
    assert second.version == first.version
    assert [row[2] for row in stored(second)["rows"]] == [2, 3]


def test_a_copy_logs_to_the_same_experiment():
    logger = CometLogger(offline_directory="comet", **OFFLINE)
    logger.log_metrics({"a": torch.tensor(1.0, requires_grad=True)}, 0)
    pickle.loads(pickle.dumps(logger)).log_metrics({"a": 2}, 1)
    assert [row[:3] for row in stored(logger)["rows"]] == [("a", 1, 0), ("a", 2, 1)]


def test_mistakes_are_named(monkeypatch):
    with pytest.raises(TypeError, match="projekt"):
        CometLogger(projekt="p", **OFFLINE)
    monkeypatch.setitem(sys.modules, "comet_ml", None)
    with pytest.raises(ModuleNotFoundError, match="pip install comet_ml"):
        CometLogger()


def test_when_the_experiment_starts():
    lightning = pytest.importorskip("lightning.pytorch")
    assert CometLogger(offline_directory="comet", **OFFLINE).version is None
    assert lightning.loggers.CometLogger(offline_directory="comet", **OFFLINE).version is not None
