import itertools

import lightning.pytorch as lightning
import pytest
import torch
from torch.optim import SGD, Adagrad, Adam, Rprop
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader

import truestep
from truestep.callbacks.lr_monitor import LearningRateMonitor
from truestep.utilities.exceptions import InvalidArgument, MisconfigurationException

EVERYTHING = {"log_momentum": True, "log_weight_decay": True}


def run(lib, configure, monitor=None, *, batches=2, manual=False, callbacks=(), ckpt_path=None, **flags):
    """Fit, and give the rows that were logged, the monitor and the trainer."""
    rows = []

    class Rows(lib.loggers.Logger):
        name, version = "rows", 0

        def log_hyperparams(self, *args, **kwargs):
            pass

        def log_metrics(self, metrics, step=None):
            rows.append((step, list(metrics.items())))

    class Model(lib.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)
            self.automatic_optimization = not manual

        def training_step(self, batch):
            if not manual:
                return self.layer(batch).sum()
            for optimizer in self.optimizers():
                optimizer.step()

        def configure_optimizers(self):
            return configure(list(self.parameters()))

    callback = lib.callbacks.LearningRateMonitor(**monitor or {})
    trainer = lib.Trainer(
        **{"max_epochs": 2, "log_every_n_steps": 1, "logger": Rows(), **flags},
        callbacks=[callback, *callbacks],
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(Model(), DataLoader(torch.ones(batches, 1)), ckpt_path=ckpt_path)
    return rows, callback, trainer


def assert_parity(*args, callbacks=lambda lib: (), **kwargs):
    seen = []
    for lib in (truestep, lightning):
        rows, monitor, trainer = run(lib, *args, callbacks=callbacks(lib), **kwargs)
        metrics = {name: value.item() for name, value in trainer.callback_metrics.items()}
        seen.append((rows, monitor.lrs, monitor.last_momentum_values, monitor.last_weight_decay_values, metrics))
    assert seen[0] == seen[1]
    assert seen[0][0]


def groups(weights, *names):
    return [{"params": [w], **({"name": name} if name else {})} for w, name in zip(weights, names, strict=False)]


def halving(*intervals):
    def configure(weights):
        optimizer = SGD(weights, 1.0)
        return [optimizer], [{"scheduler": StepLR(optimizer, 1, 0.5), "interval": unit} for unit in intervals]

    return configure


@pytest.mark.parametrize("logging_interval", [None, "step", "epoch"])
@pytest.mark.parametrize("intervals", [(), ("step",), ("epoch",), ("step", "epoch")])
def test_intervals_are_lightnings(logging_interval, intervals):
    assert_parity(halving(*intervals), {"logging_interval": logging_interval})


@pytest.mark.parametrize(("accumulate", "every"), list(itertools.product([1, 2, 3], [1, 2, 3])))
def test_rows_inside_windows_and_at_an_epochs_end_are_lightnings(accumulate, every):
    assert_parity(halving("step"), batches=5, accumulate_grad_batches=accumulate, log_every_n_steps=every)


@pytest.mark.parametrize("names", [(None,), ("a",), (None, None), ("a", None), (None, "b"), ("a", "b")])
def test_group_names_are_lightnings(names):
    assert_parity(lambda weights: Adam(groups(weights, *names), weight_decay=0.1), EVERYTHING)


@pytest.mark.parametrize("scheduled", [{}, {1: None}, {2: None, 0: None}, {0: "mine", 2: None}, {1: "mine"}])
@pytest.mark.parametrize("names", [(None,), (None, "b")])
def test_names_of_several_optimizers_are_lightnings(scheduled, names):
    def configure(weights):
        optimizers = [kind(groups(weights, *names), lr) for kind, lr in ((SGD, 1.0), (Adam, 2.0), (SGD, 3.0))]
        return optimizers, [{"scheduler": StepLR(optimizers[i], 1), "name": name} for i, name in scheduled.items()]

    assert_parity(configure, EVERYTHING, manual=True)


def test_a_group_added_later_is_named_as_in_lightning():
    def callbacks(lib):
        class Unfreeze(lib.Callback):
            def on_train_epoch_start(self, trainer, module):
                if trainer.current_epoch == 1:
                    trainer.optimizers[0].add_param_group({"params": [module.layer.bias], "lr": 5.0})

        return [Unfreeze()]

    assert_parity(lambda weights: SGD(weights[:1], 1.0), callbacks=callbacks)


@pytest.mark.parametrize("logging_interval", [None, "step", "epoch"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_resumed_run_loses_and_doubles_no_row(logging_interval, accumulate):
    class SaveEveryBatch(truestep.Callback):
        saves = []

        def on_train_batch_end(self, trainer, *_):
            path = f"{len(self.saves)}.ckpt"
            trainer.save_checkpoint(path)
            self.saves.append((path, sum(map(len, trainer.callbacks[0].lrs.values()))))

    args = truestep, halving("step", "epoch"), {"logging_interval": logging_interval}
    flags = {"batches": 3, "accumulate_grad_batches": accumulate}
    whole, _, _ = run(*args, **flags, callbacks=[SaveEveryBatch()])
    values = [(step, item) for step, row in whole for item in row]
    for path, logged in SaveEveryBatch.saves:
        rest, monitor, _ = run(*args, **flags, ckpt_path=path)
        assert [(step, item) for step, row in rest for item in row] == values[logged:]
        assert sum(map(len, monitor.lrs.values())) == len(values) - logged


def test_the_history_of_a_tensor_rate_is_not_rewritten_by_later_steps():
    def configure(weights):
        optimizer = Adam(weights, torch.tensor(1.0))
        return [optimizer], [{"scheduler": StepLR(optimizer, 1, 0.5), "interval": "step"}]

    assert run(truestep, configure)[1].lrs == {"lr-Adam": [1.0, 0.5, 0.25, 0.125]}
    assert len(set(map(float, run(lightning, configure)[1].lrs["lr-Adam"]))) == 1


def test_an_optimizer_without_weight_decay_logs_zero():
    assert run(truestep, Rprop, {"log_weight_decay": True})[1].last_weight_decay_values == {"lr-Rprop-weight_decay": 0}
    with pytest.raises(KeyError):
        run(lightning, Rprop, {"log_weight_decay": True})


def test_missing_momentum_is_said_and_logged_as_zero():
    with pytest.warns(RuntimeWarning, match="0 is logged for lr-Adagrad"):
        assert run(truestep, Adagrad, {"log_momentum": True})[1].last_momentum_values == {"lr-Adagrad-momentum": 0}


def test_what_cannot_work_is_refused():
    with pytest.raises(InvalidArgument, match="'step', 'epoch' or None, got 'batch'"):
        LearningRateMonitor("batch")
    with pytest.raises(MisconfigurationException, match="no logger"):
        run(truestep, halving(), logger=False)
    with pytest.raises(MisconfigurationException, match="identical `name`"):
        run(truestep, lambda weights: SGD(groups(weights, "a", "a")))
