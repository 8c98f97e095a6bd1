import inspect
import re
from pathlib import Path

import lightning.pytorch as lightning
import pytest
import torch

import truestep
from tests.kit import Tally, make_trainer, numbers, ones, stream
from truestep import Callback, LightningDataModule, LightningModule, Trainer
from truestep.callbacks import ModelCheckpoint, Timer
from truestep.utilities.exceptions import InvalidArgument, MisconfigurationException


@pytest.mark.parametrize(
    "path",
    [
        *(f"Trainer.{name}" for name in ("__init__", "fit", "validate", "test", "predict", "save_checkpoint")),
        *(f"LightningModule.{name}" for name in ("log", "log_dict", "optimizers", "clip_gradients", "all_gather")),
        *(f"callbacks.{name}" for name in ("ModelCheckpoint", "EarlyStopping", "Timer")),
        "LightningDataModule.from_datasets",
        "seed_everything",
    ],
)
def test_signatures_begin_as_lightnings(path):
    def parameters(found):
        for name in path.split("."):
            found = getattr(found, name)
        return [(p.name, p.kind, p.default) for p in inspect.signature(found).parameters.values()]

    theirs = parameters(lightning)
    assert parameters(truestep)[: len(theirs)] == theirs


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_epochs": -2}, "max_epochs.*-2"),
        ({"max_steps": 2.5}, "max_steps.*2.5"),
        ({"max_time": 5}, "max_time.*5"),
        ({"limit_val_batches": 1.5}, "limit_val_batches.*1.5"),
        ({"limit_test_batches": "2 epochs"}, "one pass"),
        ({"num_sanity_val_steps": "5 min"}, "counts batches"),
        ({"check_val_every_n_epoch": 0}, "above 0"),
        ({"accumulate_grad_batches": {2: 4}}, "GradientAccumulationScheduler"),
        ({"gradient_clip_algorithm": "max"}, '"norm" or "value"'),
        ({"accelerator": "abacus"}, "'abacus'"),
        ({"deterministic": "yes"}, "'yes'"),
        ({"fast_dev_run": -1}, "-1"),
        ({"weights_summary": "all"}, '"top", "full" or None'),
        ({"callbacks": [Timer]}, r"Timer\(...\)"),
        ({"logger": "csv"}, "Logger"),
        ({"model_registry": "x"}, "not supported"),
        ({"max_epoch": 1}, "Did you mean `max_epochs`"),
        ({"gpus": 1}, "devices"),
        ({"resume_from_checkpoint": "x"}, "ckpt_path"),
        ({"progress_bar_refresh_rate": 0}, "TQDMProgressBar"),
        ({"val_check_interval": 0.5, "check_val_every_n_epoch": None}, "fraction needs epochs"),
        ({"val_check_interval": "5 steps", "check_val_every_n_epoch": 2}, "both say when"),
        ({"callbacks": ModelCheckpoint(), "enable_checkpointing": False}, "contradicts"),
        ({"barebones": True, "logger": True}, "logger"),
    ],
    ids=lambda value: re.sub(" at 0x\\w+", "", str(value)),
)
def test_the_constructor_refuses(options, message):
    with pytest.raises(InvalidArgument, match=message):
        Trainer(**options)


@pytest.mark.parametrize(
    "options",
    [
        {"overfit_batches": False},
        {"limit_val_batches": False},
        {"num_sanity_val_steps": False},
        {"reload_dataloaders_every_n_epochs": True},
        {"fast_dev_run": None},
        {"profiler": False},
        {"gradient_clip_val": False},
        {"max_steps": 1e1},
        {"devices": "1"},
        {"logger": []},
    ],
    ids=str,
)
def test_values_that_configuration_files_give(options):
    model = Tally()
    make_trainer(max_epochs=2, **options).fit(model, ones(2), ones(1))
    assert model.w == 4


@pytest.mark.parametrize(
    ("options", "data", "message"),
    [
        ({}, (), "has no data"),
        ({}, (numbers([]),), "train loader is empty"),
        ({}, (numbers([1], 2, drop_last=True),), "drop_last"),
        ({}, (stream(0),), "no batch"),
        ({}, (ones(1), numbers([])), "val loader is empty"),
        ({}, (5,), "iterable"),
        ({}, (ones(1), None, LightningDataModule()), "not both"),
        ({"val_check_interval": 3}, (ones(2), ones(1)), "check_val_every_n_epoch=None"),
        ({"val_check_interval": 0.5}, (stream(2), ones(1)), "no length"),
        ({"limit_train_batches": 0.5}, (stream(2),), "no length"),
        ({"limit_train_batches": 0.1}, (ones(2),), "at least 0.5"),
    ],
)
def test_bad_data_is_refused_before_any_step(options, data, message):
    model = Tally()
    with pytest.raises(MisconfigurationException, match=message):
        make_trainer(max_epochs=1, **options).fit(model, *data)
    assert not model.seen


@pytest.mark.parametrize(
    ("entry", "method"),
    [("fit", "training_step"), ("validate", "validation_step"), ("test", "test_step"), ("predict", "predict_step")],
)
def test_a_missing_step_is_named(entry, method):
    with pytest.raises(MisconfigurationException, match=method):
        getattr(make_trainer(max_epochs=1), entry)(LightningModule(), ones(1))


@pytest.mark.parametrize("model", [torch.nn.Linear(1, 1), lightning.LightningModule(), Tally])
def test_the_model_must_be_a_module_of_ours(model):
    with pytest.raises(InvalidArgument, match="LightningModule"):
        make_trainer().fit(model, ones(1))


@pytest.mark.parametrize(
    ("name", "method", "message"),
    [
        ("validation_epoch_end", lambda self, outputs: None, "on_validation_epoch_end"),
        ("on_epoch_end", lambda self: None, "on_train_epoch_end"),
        ("training_step", lambda self, batch, batch_idx, optimizer_idx: None, "automatic_optimization"),
        ("training_step", lambda self, batch: 0.5, "float"),
        ("training_step", lambda self, batch: {"los": self.w}, "los"),
        ("validation_step", lambda self, batch, batch_idx, dataloader_idx: None, "dataloader_idx=0"),
    ],
)
def test_hooks_that_cannot_work_say_what_would(name, method, message):
    with pytest.raises((RuntimeError, MisconfigurationException), match=message):
        make_trainer(max_epochs=1).fit(type("Model", (Tally,), {name: method})(), ones(1), ones(1))


@pytest.mark.parametrize("name", ["training_step", "validation_step"])
def test_a_step_that_asks_for_the_iterator_is_refused(name):
    model = type("Model", (Tally,), {name: lambda self, dataloader_iter: None})()
    with pytest.raises((RuntimeError, MisconfigurationException), match="dataloader_iter"):
        make_trainer(max_epochs=1).fit(model, ones(1), ones(1))


def test_a_removed_callback_hook_is_refused():
    old = type("Old", (Callback,), {"on_batch_end": lambda *_: None})()
    with pytest.raises(NotImplementedError, match="on_train_batch_end"):
        make_trainer(old, max_epochs=1).fit(Tally(), ones(1))


@pytest.mark.parametrize(("summary", "shown"), [(None, []), ("top", ["Sequential"]), ("full", ["Sequential", "Tanh"])])
def test_weights_summary(summary, shown, capsys, caplog):
    model = Tally()
    model.body = torch.nn.Sequential(torch.nn.Tanh())
    Trainer(max_epochs=1, weights_summary=summary, logger=False, accelerator="cpu").fit(model, ones(2))
    printed = "".join(capsys.readouterr()) + caplog.text
    assert model.w == 2 and [layer for layer in ("Sequential", "Tanh") if layer in printed] == shown


def test_fast_dev_run_runs_each_loop_and_writes_nothing():
    model = Tally()
    Trainer(fast_dev_run=2, max_epochs=5, check_val_every_n_epoch=3, accelerator="cpu").fit(model, ones(9), ones(9))
    assert (model.w, model.validated, list(Path().iterdir())) == (2, [2], [])


def test_overfit_batches_repeats_the_first_batches_unshuffled():
    model = Tally()
    make_trainer(max_epochs=2, overfit_batches=2).fit(model, numbers(range(9), shuffle=True))
    assert model.seen == [[0], [1], [0], [1]]


def test_detect_anomaly_holds_for_the_fit_only():
    with pytest.raises(RuntimeError, match="nan"), pytest.warns(UserWarning):
        make_trainer(max_epochs=1, detect_anomaly=True).fit(Tally(), numbers([torch.nan]))
    assert not torch.is_anomaly_enabled()
