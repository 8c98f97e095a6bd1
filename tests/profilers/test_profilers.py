import copy
import json
import pstats
import time
from pathlib import Path

import lightning.pytorch as lightning
import pytest
import torch
from lightning.pytorch.demos import BoringModel as TheirModel

import truestep
from truestep.demos import BoringModel
from truestep.profilers import AdvancedProfiler, PyTorchProfiler, SimpleProfiler
from truestep.utilities.exceptions import InvalidArgument

STEP = "[Strategy]SingleDeviceStrategy.training_step"


def fit(profiler, model=None, library=truestep, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    limits = {"max_epochs": 1, "limit_train_batches": 8, "limit_val_batches": 6, "enable_model_summary": False}
    trainer = library.Trainer(profiler=profiler, **{**quiet, **limits, **options})
    trainer.fit(model or BoringModel())
    return trainer


def count_in_trace(path, name):
    return sum(event.get("name") == name for event in json.loads(Path(path).read_text())["traceEvents"])


@pytest.mark.parametrize("name", ["simple", "Advanced", "pytorch"])
def test_a_named_profiler_reports_and_changes_no_weight(name, caplog):
    weights = []
    truestep.utilities.rank_zero.log.addHandler(caplog.handler)
    for profiler in (None, name):
        torch.manual_seed(0)
        weights.append(fit(profiler).lightning_module.state_dict())
    truestep.utilities.rank_zero.log.removeHandler(caplog.handler)
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert "FIT Profiler Report" in caplog.text and "training_step" in caplog.text


def test_without_a_profiler_nothing_is_wrapped():
    assert fit(None)._run.timed("action", len) is len


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: truestep.Trainer(profiler="xla"), "simple.*'xla'"),
        (lambda: PyTorchProfiler(sort_by_key="time"), "cpu_time_total"),
        (lambda: PyTorchProfiler(with_stak=True), "with_stack.*with_stak"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(InvalidArgument, match=message):
        make()


@pytest.mark.parametrize("kind", [SimpleProfiler, AdvancedProfiler, PyTorchProfiler])
def test_use_without_a_trainer(kind):
    profiler = kind()
    assert profiler.summary() == ""
    with profiler.profile("outer"), profiler.profile("inner"):
        assert copy.deepcopy(profiler).filename is None
    assert "outer" in (summary := profiler.summary()) and "inner" in summary
    with pytest.raises(ValueError, match="has not started"):
        profiler.stop("never")


@pytest.mark.parametrize("kind", [SimpleProfiler, AdvancedProfiler, PyTorchProfiler])
def test_a_profiler_serves_again_after_a_failure(kind):
    model, profiler = BoringModel(), kind("out", "perf")
    model.layer.forward = lambda x: 1 / 0
    with pytest.raises(ZeroDivisionError):
        fit(profiler, model)
    assert not torch.autograd._profiler_enabled() and not torch.nn.modules.module._global_forward_hooks
    fit(profiler)
    assert STEP[:40] in Path("out/fit-perf.txt").read_text()


def test_only_hooks_that_run_are_listed():
    ours, theirs = SimpleProfiler("ours", "perf"), lightning.profilers.SimpleProfiler("theirs", "perf")
    fit(ours), fit(theirs, TheirModel(), lightning)
    for profiler in (ours, theirs):
        assert len(profiler.recorded_durations[STEP]) == 8
        assert [path.name for path in Path(profiler.dirpath).iterdir()] == ["fit-perf.txt"]
    unwritten = "[LightningModule]BoringModel.on_train_start"
    assert unwritten in theirs.recorded_durations and unwritten not in ours.recorded_durations
    loop = {
        "run_training_batch",
        "[_TrainingEpochLoop].train_dataloader_next",
        STEP.replace("training_step", "backward"),
    }
    assert loop <= ours.recorded_durations.keys() & theirs.recorded_durations.keys()
    assert "run_training_epoch" in theirs.recorded_durations.keys() - ours.recorded_durations.keys()


def test_simple_table(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", iter([0, 1, 2, 2, 5, 10, 10]).__next__)
    profiler = SimpleProfiler()
    for _ in range(2):
        with profiler.profile("load"):
            pass
    assert profiler.summary().splitlines()[-1].replace(" ", "") == "2|2|4|40.0|load"
    profiler.extended = False
    assert profiler.summary().splitlines()[-1].replace(" ", "") == "2|4|load"


def test_reports_go_to_the_log_folder_and_add_up():
    trainer = fit(SimpleProfiler(filename="perf"), logger=truestep.loggers.CSVLogger("logs"), limit_test_batches=1)
    for _ in range(2):
        trainer.test(verbose=False, model=trainer.lightning_module)
    assert Path(trainer.log_dir, "test-perf.txt").read_text().count("TEST Profiler Report") == 2


def test_advanced_counts_for_the_innermost_action_and_dumps_under_safe_names():
    profiler = AdvancedProfiler("out", dump_stats=True)
    with profiler.profile("../val/loss" * 40):
        with profiler.profile("inner"):
            divmod(1, 1)
        sorted([])
    profiler.describe()
    found = {path.name.endswith("inner.prof"): str(pstats.Stats(str(path)).stats) for path in Path("out").iterdir()}
    assert "divmod" in found[True] and "sorted" not in found[True]
    assert "sorted" in found[False] and "divmod" not in found[False]


@pytest.mark.parametrize(("batches", "recorded"), [(1, 1), (2, 1), (4, 2), (8, 3)])
def test_pytorch_records_whole_steps_of_each_kind(batches, recorded):
    fit(PyTorchProfiler("out", "perf"), limit_train_batches=batches)
    for name in (STEP, "[module]Linear", "Optimizer.step#SGD.step"):
        assert count_in_trace("out/fit-perf-training_step.pt.trace.json", name) == recorded
    assert count_in_trace("out/fit-perf-validation_step.pt.trace.json", "aten::addmm") == 3


def test_pytorch_takes_a_schedule_that_spans_validations():
    traces = []
    schedule = torch.profiler.schedule(wait=9, warmup=1, active=2, repeat=1)
    profiler = PyTorchProfiler(schedule=schedule, on_trace_ready=lambda found: traces.append(found.events()))
    fit(profiler, max_epochs=2, limit_val_batches=1)
    assert [sum(event.name == STEP for event in events) for events in traces] == [2]
    assert not list(Path().rglob("*.json"))


def test_pytorch_without_a_schedule_records_every_step_of_a_closure():
    model = BoringModel()
    model.optimizer_step = lambda epoch, index, optimizer, closure: optimizer.step(closure)
    profiler = PyTorchProfiler("out", schedule=None, group_by_input_shapes=True, record_module_names=False)
    fit(profiler, model, limit_val_batches=0)
    (trace,) = Path("out").iterdir()
    assert (count_in_trace(trace, STEP), count_in_trace(trace, "[module]Linear")) == (8, 0)
    assert "[[2], [1, 32], [32, 2]" in profiler.summary()
