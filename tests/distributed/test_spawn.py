"""Strategies that start the ranks for each call, and bring the outcome back."""

import os
import signal
from pathlib import Path

import pytest
import torch

from tests.distributed.ranks import no_launcher, on_ranks
from tests.kit import Tally, make_trainer, numbers, ones, weight_in, weights_in
from truestep.callbacks import ModelCheckpoint
from truestep.loggers import CSVLogger


class Model(Tally):
    mishap = None

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if (self.global_step, self.global_rank) == (3, 1) and self.mishap:
            if self.mishap == "raise":
                raise ValueError("a bad sample")
            os.kill(os.getppid(), signal.SIGTERM)

    def test_step(self, batch, batch_idx):
        self.log("mean", self(batch).mean(), sync_dist=True)


def trainer_with(strategy, **options):
    saver = ModelCheckpoint(monitor="score", save_last=True)
    return make_trainer(saver, devices=2, strategy=strategy, logger=CSVLogger("logs"), **options)


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_fork", "ddp_notebook_find_unused_parameters_true"])
@on_ranks(1, no_launcher)
def test_weights_paths_and_metrics_come_back(strategy):
    trainer, model = trainer_with(strategy, max_epochs=3), Model()
    model.score = {2: 5, 4: 1, 6: 3, 8: 4}.get
    trainer.fit(model, ones(4), ones(3))
    assert (model.w.item(), trainer.global_step, trainer.callback_metrics) == (6, 6, {"score": 3})
    assert weight_in(trainer.checkpoint_callback.best_model_path) == 4
    if strategy != "ddp_fork":  # The rest is the same code, and spawning costs two new interpreters a call.
        return
    assert trainer.test(model, numbers(range(5)), verbose=False) == [{"mean": 12}]
    assert trainer.test(dataloaders=numbers(range(5)), ckpt_path="best", verbose=False) == [{"mean": 8}]
    trainer_with(strategy, max_epochs=4).fit(model, ones(4), ones(3), ckpt_path="last")
    assert model.w.item() == 8 and [path.name for path in Path("logs/lightning_logs").iterdir()] == ["version_0"]
    rows = Path("logs/lightning_logs/version_0/metrics.csv").read_text()
    assert all(f",{score}.0," in rows for score in (5, 1, 3, 4)), rows


@on_ranks(1, no_launcher)
def test_an_error_comes_back():
    model = Model()
    model.mishap = "raise"
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match="a bad sample"):
        trainer_with("ddp_fork", max_epochs=1).fit(model, ones(12), ones(2))


@on_ranks(1, no_launcher)
def test_a_signal_to_the_parent_saves_and_the_run_resumes():
    model = Model()
    model.mishap = "signal"
    with pytest.raises(SystemExit) as stop:
        trainer_with("ddp_fork", max_epochs=-1).fit(model, ones(10**5), ones(2))
    (saved,) = weights_in("logs")
    assert stop.value.code == 143 and saved >= 3
    trainer_with("ddp_fork", max_steps=int(saved) + 2).fit(model := Model(), ones(10**5), ones(2), ckpt_path="last")
    assert model.w.item() == saved + 2
