"""What a resumed run feeds, counts, schedules, validates and logs."""

import csv
import gc
import sys
import time
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader, Subset

from tests.loggers.logs import content
from tests.resume.kit import (
    QUIET,
    Counter,
    Crash,
    Net,
    Rows,
    SizedStateful,
    Stateful,
    Stream,
    at,
    die,
    every_step,
    inexact_notices,
    job,
    keeps_last,
    loader,
    noise,
    read,
    shuffled,
    split_at,
    weights,
)
from tests.resume.program import LOADERS, OwnNoise
from truestep import Callback, Trainer
from truestep.callbacks import EarlyStopping, OnExceptionCheckpoint, Timer
from truestep.loggers import CSVLogger, TensorBoardLogger

Noisy = partial(Net, 0.3)


@pytest.mark.parametrize("kind", ["shuffled", "workers", "persistent", "stream"])
def test_a_run_resumed_again_and_again_ends_on_the_same_bits(kind):
    options = {"make": Noisy, "data": lambda: LOADERS[kind](24)}
    whole, fed = job(**options), []
    with inexact_notices() as notices:
        for step in [*range(1, 18), None] if kind in ("shuffled", "stream") else [1, 2, 5, 6, 7, 12, 15, None]:
            trainer = job(keeps_last(every_n_train_steps=1), ckpt="last", crash=step, **options)
            fed += trainer.lightning_module.fed
    assert (weights(trainer), fed, notices) == (weights(whole), whole.lightning_module.fed, [])


@pytest.mark.parametrize("kind", ["shuffled", "persistent", "stream", "persistent stream that drops"])
@pytest.mark.parametrize("limit", [None, 2])
def test_resume_from_an_epochs_end(kind, limit):
    options = {"make": Noisy, "data": lambda: LOADERS[kind](24), "limit_train_batches": limit}
    first = job(keeps_last(), crash=limit or 6, **options).lightning_module
    second = job(keeps_last(), ckpt="last", **options).lightning_module
    assert first.epoch_ends + second.epoch_ends == [0, 1, 2]
    assert weights(second) == weights(job(**options))


def test_map_style_resume_loads_no_skipped_sample():
    loads = []
    options = {"data": lambda: loader(augment=lambda: loads.append(1) or 0.0, shuffle=True), "max_epochs": 1}
    job(every_step(), crash=4, **options)
    loads.clear()
    job(every_step(), ckpt="ck/4.ckpt", **options)
    assert len(loads) == 8


def test_restarting_a_finished_run_changes_nothing():
    job(keeps_last())
    for _ in range(3):
        trainer = job(keeps_last(), ckpt="last")
        assert (trainer.lightning_module.fed, trainer.current_epoch, trainer.global_step) == ([], 3, 18)


@pytest.mark.parametrize("step", [3, 6])
@pytest.mark.parametrize(("interval", "period"), [("step", 1), ("epoch", 6)])
def test_scheduler_continues(interval, period, step):
    class Halving(Net):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [{"scheduler": StepLR(optimizer, 1, 0.5), "interval": interval}]

    first, second = split_at(step, make=Halving)
    assert first.rates + second.rates == [0.125 * 0.5 ** (index // period) for index in range(18)]


def test_epoch_mean_covers_the_batches_before_the_resume():
    assert split_at(4, max_epochs=1)[1].trainer.callback_metrics["train_id"] == 11.5


@pytest.mark.parametrize("step", [3, 6])
def test_validation_cut_short_runs_again_whole(step):
    options = {"val": loader, "val_check_interval": 3, "max_epochs": 2}
    first = job(every_step(), at("on_validation_batch_end", step, die), crash=99, **options).lightning_module
    second = job(every_step(), ckpt=f"ck/{step}.ckpt", **options).lightning_module
    assert first.validations + second.validations == [(step, 11.5) for step in (3, 6, 9, 12)]


def test_finished_validation_is_not_repeated():
    options = {"val": loader, "val_check_interval": 3, "max_epochs": 1, "ckpt": "last"}
    assert job(keeps_last(), crash=3, **options).lightning_module.validations == [(3, 11.5)]
    assert job(keeps_last(), **options).lightning_module.validations == [(6, 11.5)]


def test_patience_continues_and_a_stopped_run_stays_stopped():
    starts = [
        job(keeps_last(), EarlyStopping("val_id", patience=3), val=loader, ckpt="last", crash=crash, max_epochs=9)
        for crash in (12, None, None)
    ]
    assert [trainer.global_step for trainer in starts] == [12, 24, 24]


def test_time_limit_counts_the_time_before_the_resume(monkeypatch):
    skipped, monotonic = [0], time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + skipped[0])

    class AnHourAStep(Net):
        def on_before_backward(self, loss):
            skipped[0] += 3600

    for crash, steps in ((3, 3), (None, 5), (None, 5)):
        hooks = (keeps_last(every_n_train_steps=1), Timer("270 min"))
        assert job(*hooks, make=AnHourAStep, ckpt="last", crash=crash).global_step == steps


def test_csv_keeps_the_rows_from_before_the_resume():
    for crash in (12, None):
        job(keeps_last(), logger=CSVLogger(".", "log", 0), crash=crash, ckpt="last")
    with open("log/version_0/metrics.csv") as file:
        assert [row["epoch"] for row in csv.DictReader(file)] == ["0", "1", "2"]


class AsksForTotal(Net):
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches == 6
        return super().configure_optimizers()


@pytest.mark.parametrize(("make", "data"), [(Net, SizedStateful), (Net, Stateful), (AsksForTotal, SizedStateful)])
def test_stateful_loader_goes_on_at_the_first_batch_not_trained_on(make, data):
    first, second = split_at(2, make=make, data=data, max_epochs=1)
    assert [ids[0] for ids in first.fed + second.fed] == [0, 4, 8, 12, 16, 20]


def test_gradients_of_an_open_window_survive():
    class DiesInWindow(Net):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 4:
                raise Crash

    job(OnExceptionCheckpoint("."), make=DiesInWindow, accumulate_grad_batches=3, crash=99)
    assert weights(job(ckpt="on_exception.ckpt", accumulate_grad_batches=3)) == weights(job(accumulate_grad_batches=3))


class Composed:
    def __init__(self, transforms):
        self.transforms = transforms

    def __call__(self):
        return self.transforms[0]()


class OwnGenerator(Net):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(1)

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * self.rng.random()


@pytest.mark.parametrize(
    "options",
    [
        {"data": lambda: DataLoader(Subset(Rows(24, Composed([OwnNoise()])), range(24)), batch_size=4)},
        {"data": lambda: loader(augment=Composed({0: OwnNoise()}))},
        {"make": OwnGenerator},
    ],
    ids=["in a list of transforms", "in a dict", "on the module"],
)
def test_generator_objects_continue(options):
    assert weights(split_at(4, **options)[1]) == weights(job(**options))


def test_train_start_hook_draws_what_it_drew_at_the_first_start():
    class Draws(Net):
        def on_train_start(self):
            self.gain = noise()

        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * self.gain

    assert weights(split_at(4, make=Draws, data=shuffled)[1]) == weights(job(make=Draws, data=shuffled))


@pytest.mark.parametrize("limit", [{"max_steps": 8}, {"max_epochs": 1}], ids=str)
def test_save_after_fit_and_a_validation(limit):
    options = {"make": Noisy, "data": shuffled, "val": shuffled}
    trainer = job(**options, **limit)
    trainer.validate(trainer.lightning_module, shuffled(), verbose=False)
    trainer.save_checkpoint("after.ckpt")
    assert weights(job(ckpt="after.ckpt", **options)) == weights(job(**options))


class SetsUpEpoch(Net):
    gain = 0.0

    def on_train_epoch_start(self):
        self.gain = self.trainer.train_dataloader.dataset.shift = 1.0 + self.current_epoch
        self.trainer.optimizers[0].param_groups[0]["lr"] /= 2

    def validation_step(self, batch, batch_idx):
        self.log("val_id", self.gain, batch_size=1)


@pytest.mark.parametrize("step", [1, 3, 6, 8])
@pytest.mark.parametrize("kind", ["shuffled", "workers", "persistent", "stream"])
def test_epoch_start_hook_sets_the_epoch_up_again_and_takes_effect_once(kind, step):
    options = {"make": SetsUpEpoch, "data": lambda: LOADERS[kind](24), "val": loader, "max_epochs": 2}
    with inexact_notices() as notices:
        whole = job(every_step(), **options)
        resumed = job(every_step(), ckpt=f"ck/{step}.ckpt", **options)
    assert (weights(resumed), notices) == (weights(whole), [])
    assert resumed.lightning_module.validations == [(6, 1.0), (12, 2.0)][step > 6 :]


def test_longer_run_carries_on_inside_the_epoch_that_a_step_limit_cut():
    options = {"make": Noisy, "data": shuffled, "ckpt": "last"}
    job(keeps_last(), max_steps=8, **options)
    assert weights(job(keeps_last(), **options)) == weights(job(make=Noisy, data=shuffled))


def test_longer_run_does_not_count_the_validation_of_a_time_limit_at_an_epochs_end():
    options = {"make": Noisy, "val": shuffled, "val_check_interval": 4}
    timer = Timer("1 hour")
    job(keeps_last(), timer, at("on_after_backward", 5, lambda trainer: setattr(timer, "_duration", 0)), **options)
    assert weights(job(keeps_last(), Timer("1 hour"), ckpt="last", **options)) == weights(job(**options))


def test_start_that_died_before_its_first_save_leaves_no_rows():
    for crash in (8, None):
        loggers = [CSVLogger(".", "csv", 0), TensorBoardLogger(".", "events", 0)]
        job(keeps_last(every_n_epochs=2), logger=loggers, ckpt="last", crash=crash)
    assert len(content(loggers[0]).splitlines()) == 4
    assert content(loggers[1])["log", "train_id"] == [(5, 11.5), (11, 11.5), (17, 11.5)]


def test_epoch_end_hooks_of_a_cut_epoch_do_not_count_twice():
    class StepsByHand(Net):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(super().training_step(batch, batch_idx))
            self.optimizers().step()
            self.zero_grad()

        def on_train_epoch_end(self):
            self.lr_schedulers().step()

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [StepLR(optimizer, 1, 0.5)]

    job(keeps_last(), Counter(), make=StepsByHand, max_steps=4)
    longer = job(keeps_last(), counter := Counter(), make=StepsByHand, ckpt="last")
    assert (longer.lightning_module.rates, counter.ended) == ([0.125] * 2 + [0.0625] * 6 + [0.03125] * 6, 3)


def test_checkpoint_with_every_kind_of_state_opens_with_plain_torch():
    job(every_step(), data=lambda: DataLoader(Stream(24, noise), batch_size=4), val=shuffled, max_steps=7)
    assert read("ck/7.ckpt")["global_step"] == 7


def test_memory_stays_flat_while_training_and_logging():
    blocks = []

    class Census(Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            self.log("loss", outputs["loss"], on_step=True, on_epoch=True, batch_size=4)
            if batch_idx in (150, 550):
                gc.collect()
                blocks.append(sys.getallocatedblocks())

    class Forgets(Net):
        def training_step(self, batch, batch_idx):
            return self.body(batch[1]).square().mean()

    job(Census(), make=Forgets, data=lambda: loader(2208), logger=CSVLogger("."), log_every_n_steps=1, max_epochs=1)
    assert blocks[1] - blocks[0] < 800


def test_predictions_that_are_not_returned_are_freed():
    made, alive = [], []

    class Predicts(Net):
        def predict_step(self, batch, batch_idx):
            alive.append(sum(reference() is not None for reference in made))
            made.append(weakref.ref(output := torch.zeros(8)))
            return output

    Trainer(**QUIET, logger=False).predict(Predicts(), loader(200), return_predictions=False)
    assert max(alive) <= 2
