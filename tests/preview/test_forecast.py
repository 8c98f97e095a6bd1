import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler

from tests.kit import Tally, halving, make_trainer, numbers, ones, plateau, stream
from truestep import LightningDataModule, Trainer
from truestep.callbacks import EarlyStopping, GradientAccumulationScheduler, ModelCheckpoint
from truestep.demos import BoringModel
from truestep.schedule.estimate import Course
from truestep.utilities.exceptions import InvalidArgument


def test_the_table():
    trainer = make_trainer(ModelCheckpoint(every_n_epochs=2), max_epochs=4, val_check_interval="1 step")
    assert str(trainer.plan(Tally(schedule=halving()), ones(3), ones(1))).splitlines() == [
        "steps          12, in 4 epoch(s)",
        "validations    12, at steps 1, 2, 3, 4, 5, ..., 11, 12",
        "saves          2, at steps 6, 12",
        "learning rate  1 at first, 0.125 at last, peak 1 at step 0",
    ]


class Shuffled(LightningDataModule):
    def setup(self, stage):
        self.rows = torch.randn(12, 32) + random.random()

    def train_dataloader(self):
        return DataLoader(self.rows, 2, shuffle=True)

    val_dataloader = train_dataloader


class Decaying(BoringModel):
    def configure_optimizers(self):
        self.total = self.trainer.estimated_stepping_batches
        optimizer = torch.optim.SGD([{"params": self.layer.weight}, {"params": self.layer.bias, "lr": 0.5}], lr=0.25)
        scheduler = lr_scheduler.LambdaLR(optimizer, lambda _: 1 - self.global_step / self.total)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def test_a_plan_leaves_no_trace():
    def weights(folder, planned):
        torch.manual_seed(0)
        random.seed(0)
        model, data = Decaying(), Shuffled()
        trainer = Trainer(max_epochs=2, default_root_dir=folder, enable_progress_bar=False, accelerator="cpu")
        if planned:
            forecast = trainer.plan(model, datamodule=data)
            assert len(forecast.learning_rates) == 12 and forecast.saves == [6, 12]
            assert not Path(folder).exists() and not hasattr(model, "total") and not hasattr(data, "rows")
            assert (trainer.global_step, trainer.optimizers, trainer.state.fn) == (0, [], None)
        trainer.fit(model, datamodule=data)
        return model.layer.weight.tolist(), sorted(path.relative_to(folder) for path in Path(folder).rglob("*.ckpt"))

    assert weights("planned", True) == weights("plain", False)


def test_rates_read_after_the_fit_are_those_planned_before_it():
    model, trainer = Decaying(), make_trainer(max_steps=4)
    forecast = trainer.plan(model)
    trainer.fit(model)
    assert forecast.learning_rates == [[0.25 * left, 0.5 * left] for left in (1, 0.75, 0.5, 0.25)]
    assert trainer.global_step == 4 and trainer.optimizers[0].param_groups[0]["lr"] == 0


def test_an_optimizer_that_the_module_keeps_is_left_as_it_was():
    model = Tally()
    optimizer = model.optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    model.configure_optimizers = lambda: ([optimizer], [lr_scheduler.ConstantLR(optimizer, 0.5, 1)])
    trainer = make_trainer(max_epochs=2)
    forecast = trainer.plan(model, ones(1))
    assert forecast.learning_rates == [[0.5], [1.0]]
    trainer.fit(model, ones(1))
    assert model.rates == [0.5, 1.0]


def test_a_second_fit_goes_on_counting():
    model = Tally(schedule=halving(interval="step", frequency=2))
    trainer = make_trainer(max_steps=5, val_check_interval="4 steps")
    trainer.fit(model, ones(3), ones(1))
    trainer.fit_loop.epoch_loop.max_steps = 13
    forecast = trainer.plan(model, ones(3), ones(1))
    trainer.fit(model, ones(3), ones(1))
    assert (forecast.steps, forecast.validations) == (13, [8, 12]) and model.validated == [4, 8, 12]
    assert forecast.learning_rates == [[rate] for rate in model.rates[5:]]


def test_a_long_run_is_not_walked(monkeypatch):
    asked, at = [], Course.at
    monkeypatch.setattr(Course, "at", lambda self, number: asked.append(number) or at(self, number))
    callbacks = GradientAccumulationScheduler({0: 3, 10**6: 1}), ModelCheckpoint(monitor="score", every_n_train_steps=1)
    trainer = make_trainer(*callbacks, max_epochs=4 * 10**6, check_val_every_n_epoch=10**6)
    forecast = trainer.plan(Tally(schedule=halving(interval="step")), ones(3), ones(1))
    assert forecast.steps == 10**7 and "10_000_000" in str(forecast)
    assert forecast.validations == forecast.saves == [10**6, 4 * 10**6, 7 * 10**6, 10**7]
    assert len(asked) < 2000


class Worded(Tally):
    def count_tokens(self, batch):
        return 1


@pytest.mark.parametrize(
    ("callbacks", "options", "schedule", "data", "steps", "word"),
    [
        ([], {"max_epochs": 2}, None, stream(3), None, "stream"),
        ([], {"max_steps": 7}, None, stream(3), 7, "stream"),
        ([], {"max_steps": "9 tokens"}, None, ones(3), None, "9 tokens"),
        ([], {"max_steps": "9 samples"}, None, range(3), None, "9 samples"),
        ([], {"max_epochs": 2, "max_time": "1 min"}, None, ones(3), 6, "wall-clock"),
        ([], {"max_epochs": 2, "val_check_interval": "1 h"}, None, ones(3), 6, "wall-clock"),
        ([ModelCheckpoint(train_time_interval="1 h")], {"max_epochs": 2}, None, ones(3), 6, "wall-clock"),
        ([EarlyStopping("score")], {"max_epochs": 2}, None, ones(3), 6, "sooner"),
        ([], {"max_epochs": 2}, plateau(), ones(3), 6, "plateau"),
    ],
)
def test_what_cannot_be_known_is_named(callbacks, options, schedule, data, steps, word):
    forecast = make_trainer(*callbacks, **options).plan(Worded(schedule=schedule), data, ones(1))
    assert forecast.steps == steps
    assert [note for note in forecast.unknown if word in note and note in str(forecast)]
    assert steps or forecast.validations is forecast.saves is forecast.learning_rates is None


@pytest.mark.parametrize("data", [ones(3), range(3), {"a": ones(3), "b": ones(2)}])
def test_a_plain_run_has_nothing_unknown(data):
    forecast = make_trainer(max_epochs=2).plan(Tally(), data)
    assert (forecast.steps, forecast.unknown) == (6, [])


@pytest.mark.parametrize("options", [{"max_epochs": 0}, {"max_epochs": 2, "limit_train_batches": 0}])
def test_a_run_without_steps(options):
    forecast = make_trainer(ModelCheckpoint(save_last=True), **options).plan(
        Tally(schedule=halving()), ones(2), ones(1)
    )
    assert (forecast.steps, forecast.validations, forecast.saves, forecast.learning_rates) == (0, [], [], [])
    assert "none" in str(forecast)


def test_manual_optimization_is_taken_to_step_each_optimizer_once():
    class Two(Tally):
        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD(self.parameters(), lr=rate) for rate in (1.0, 2.0)]

    model, trainer = Two(), make_trainer(max_steps=9)
    model.automatic_optimization = False
    forecast = trainer.plan(model, ones(2), ones(1))
    trainer.fit(model, ones(2), ones(1))
    assert (forecast.steps, forecast.validations) == (trainer.global_step, model.validated) == (10, [4, 8])
    assert forecast.learning_rates == [[1.0, 2.0]] * 10 and "manual" in forecast.unknown[0]


def test_what_fit_refuses_the_plan_refuses():
    with pytest.raises(InvalidArgument, match="never"):
        make_trainer(max_epochs=1, val_check_interval=5).plan(Tally(), ones(3), ones(1))


class OwnSampler(Tally):
    def train_dataloader(self):
        rows = torch.ones(21)
        return DataLoader(rows, 2, sampler=DistributedSampler(rows))


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn", "fsdp"])
@pytest.mark.parametrize("own", [False, True])
def test_several_ranks_are_planned_in_one_process(strategy, own, monkeypatch):
    monkeypatch.setattr("subprocess.Popen", None)
    trainer = make_trainer(devices=4, strategy=strategy, max_epochs=2, val_check_interval="16 samples")
    forecast = trainer.plan(OwnSampler(), None if own else numbers([1] * 21, 2), ones(1))
    assert (forecast.steps, forecast.validations) == (6, [2, 4, 6])
    assert not dist.is_initialized()


def test_the_plot():
    pytest.importorskip("matplotlib").use("Agg")
    forecast = make_trainer(ModelCheckpoint(), max_epochs=2).plan(Tally(schedule=halving()), ones(2), ones(1))
    rates, validations, saves = forecast.plot().axes[0].lines
    assert list(rates.get_ydata()) == [1, 1, 0.5, 0.5]
    assert list(validations.get_xdata()) == list(saves.get_xdata()) == [2, 4]


def test_a_fit_on_several_ranks_is_as_planned():
    Path("train.py").write_text("""
from torch.distributed.fsdp import fully_shard
from truestep import Trainer
from truestep.demos import BoringModel
from truestep.strategies import ModelParallelStrategy

class Model(BoringModel):
    def configure_model(self):
        fully_shard(self.layer, mesh=self.device_mesh["data_parallel"])

trainer = Trainer(
    accelerator="cpu", devices=2, strategy=ModelParallelStrategy(2, 1), max_steps="21 samples", barebones=True
)
model = Model()
forecast = trainer.plan(model)
trainer.fit(model)
assert forecast.steps == trainer.global_step == 11 == len(forecast.learning_rates)
""")
    done = subprocess.run([sys.executable, "train.py"], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
