import os
import pickle
import sys
from pathlib import Path

import pytest
import torch
import yaml

import truestep
from tests.loggers.hosted import fit
from truestep.callbacks import ModelCheckpoint
from truestep.loggers import MLFlowLogger

pytest.importorskip("mlflow")


@pytest.fixture
def store(tmp_path):
    return {"save_dir": str(tmp_path / "mlruns")}


def stored(logger):
    client = logger._mlflow_client
    run = client.get_run(logger._run_id)
    root = Path(client.download_artifacts(run.info.run_id, ""))
    files = sorted(path for path in root.rglob("*") if path.is_file())
    return {
        "rows": {
            key: [(row.step, row.value) for row in client.get_metric_history(run.info.run_id, key)]
            for key in run.data.metrics
        },
        "params": run.data.params,
        "tags": run.data.tags,
        "status": run.info.status,
        "files": {
            path.relative_to(root).as_posix(): path.suffix == ".ckpt" or yaml.safe_load(path.read_text())
            for path in files
        },
    }


@pytest.mark.parametrize("log_model", [True, "all"])
def test_same_run_as_lightning(store, log_model):
    lightning = pytest.importorskip("lightning.pytorch")
    found = []
    for library in (truestep, lightning):
        logger = library.loggers.MLFlowLogger("e", "r", tags={"t": "1"}, prefix="p", log_model=log_model, **store)
        best = fit(logger, library, monitor="score").checkpoint_callback.best_model_path
        found.append((stored(logger), best.replace(logger.run_id, "ID"), logger.name, logger.save_dir))
    assert found[0] == found[1]
    ours = found[0][0]
    assert ours["rows"]["p-score"] == [(0, 10), (1, 9), (2, 8), (3, 7)]
    assert ours["params"] == {"lr": "0.25", "sizes/in": "1", "sizes/out": "[2, 3]", "act": "relu"}
    assert (ours["status"], len(ours["files"])) == ("FINISHED", 3 if log_model is True else 6)


@pytest.mark.parametrize("synchronous", [True, False])
def test_a_resumed_run_has_each_row_once(store, synchronous):
    whole = fit(MLFlowLogger("whole", **store), epochs=3).logger
    first = MLFlowLogger(synchronous=synchronous, **store)
    with pytest.raises(ZeroDivisionError):
        fit(first, epochs=3, fail_at=3)
    assert stored(first)["status"] == "FAILED" and stored(first)["rows"]["score"][-1] == (2, 8)
    second = fit(MLFlowLogger(synchronous=synchronous, **store), epochs=3, ckpt_path="last").logger
    assert second.version == first.version
    assert (stored(second)["rows"], stored(second)["status"]) == (stored(whole)["rows"], "FINISHED")
    assert len(second.experiment.search_runs([second.experiment_id])) == 1


def test_lightning_resumes_in_a_new_run_and_uploads_one_callback(store):
    lightning = pytest.importorskip("lightning.pytorch")
    for library, continued, uploaded in ((truestep, True, {"a", "b"}), (lightning, False, {"b"})):
        savers = [library.callbacks.ModelCheckpoint(library.__name__, n, m) for n, m in (("a", "score"), ("b", None))]
        first = fit(library.loggers.MLFlowLogger(log_model=True, **store), library, 1, savers=savers).logger
        assert {name.partition("/")[0] for name in stored(first)["files"]} == uploaded
        second = fit(library.loggers.MLFlowLogger(**store), library, ckpt_path=savers[1].best_model_path).logger
        assert (second.version == first.version) is continued


def test_changed_hyperparameters_become_tags(store):
    path = fit(MLFlowLogger(**store), epochs=1).checkpoint_callback.best_model_path
    with pytest.warns(UserWarning, match=r"cannot change.*'lr'"):
        found = stored(fit(MLFlowLogger(**store), ckpt_path=path, lr=0.5).logger)
    assert (found["params"]["lr"], found["tags"]["changed.lr"]) == ("0.25", "0.5")


def test_a_run_of_another_store_or_a_deleted_one_is_not_continued(store, tmp_path):
    trainer = fit(MLFlowLogger(**store), epochs=1, dirpath="saved", save_top_k=-1)
    first, path = trainer.logger, trainer.checkpoint_callback.best_model_path
    assert fit(MLFlowLogger(save_dir=str(tmp_path / "other")), ckpt_path=path).logger.version != first.version
    first.experiment.delete_run(first.run_id)
    assert fit(MLFlowLogger(**store), ckpt_path=path).logger.version != first.version


def test_remote_checkpoints_are_uploaded(store, tmp_path):
    saver = ModelCheckpoint(f"memory://{tmp_path.name}", "remote")
    logger = fit(MLFlowLogger(log_model=True, **store), savers=[saver]).logger
    assert torch.load(logger.experiment.download_artifacts(logger.run_id, "remote/remote.ckpt"))["global_step"] == 4


def test_awkward_names_and_values(store):
    logger = MLFlowLogger(**store)
    logger.log_hyperparams({"long": "x" * 300, **{f"p{number}": number for number in range(120)}})
    with pytest.warns(UserWarning) as caught:
        pickle.loads(pickle.dumps(logger)).log_metrics({"acc@1": torch.tensor(0.5), "text": "no"}, 3)
    assert {"'acc1'" in str(each.message) or "'text'" in str(each.message) for each in caught} == {True}
    found = stored(logger)
    assert (found["rows"], len(found["params"]), found["params"]["long"]) == ({"acc1": [(3, 0.5)]}, 121, "x" * 300)


def test_the_store_comes_from_the_environment(monkeypatch, tmp_path):
    os.environ["MLFLOW_TRACKING_URI"] = (tmp_path / "from env").as_uri()
    assert MLFlowLogger().save_dir == str(tmp_path / "from env")
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(ModuleNotFoundError, match="pip install mlflow"):
        MLFlowLogger()


def test_long_parameters(store):
    lightning = pytest.importorskip("lightning.pytorch")
    for library, kept in ((truestep, 300), (lightning, 250)):
        logger = library.loggers.MLFlowLogger(**store)
        logger.log_hyperparams({"long": "x" * 300})
        assert len(stored(logger)["params"]["long"]) == kept
