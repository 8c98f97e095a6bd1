"""Searches and averages together with the Trainer's other options."""

import pytest
import torch
from torch import nn

import truestep
from tests.kit import Tally, kit_for, make_trainer, numbers, ones
from tests.tuner.subjects import Bowl
from truestep.callbacks import (
    BackboneFinetuning,
    EMAWeightAveraging,
    GradientAccumulationScheduler,
    LearningRateFinder,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from truestep.demos import BoringDataModule, BoringModel
from truestep.tuner import Tuner
from truestep.utilities.exceptions import MisconfigurationException

SWEEP = {"min_lr": 1e-4, "max_lr": 0.1}


class Stack(truestep.LightningModule):
    def __init__(self, lr=0.01):
        super().__init__()
        torch.manual_seed(0)
        self.lr, self.backbone, self.head = lr, nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8)), nn.Linear(8, 1)
        self.batches = list(torch.randn(6, 4, 3))

    def training_step(self, batch, batch_idx):
        return (self.head(self.backbone(batch)) - batch[:, :1]).square().mean()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(self.batches, batch_size=None)

    def configure_optimizers(self):
        return torch.optim.Adam([weight for weight in self.parameters() if weight.requires_grad], self.lr)


def fitted(model, *callbacks, ckpt_path=None, **flags):
    make_trainer(*callbacks, **{"max_epochs": 3, **flags}).fit(model, ckpt_path=ckpt_path)
    return {name: value.tolist() for name, value in model.state_dict().items()}


def test_a_search_leaves_no_trace_at_top_speed():
    model = Stack()
    Tuner(make_trainer(speed="max", max_epochs=1)).lr_find(model, num_training=15, **SWEEP)
    assert fitted(model, speed="max") == fitted(Stack(model.lr), speed="max")


def test_finetuning_resumes_exactly_at_top_speed():
    whole = fitted(Stack(), BackboneFinetuning(1), ModelCheckpoint(".", "{epoch}", save_top_k=-1), speed="max")
    assert fitted(Stack(), BackboneFinetuning(1), speed="max", ckpt_path="epoch=1.ckpt") == whole


def test_a_rate_search_needs_no_validation_data():
    assert Tuner(make_trainer(validate_at_end=True, max_epochs=1)).lr_find(Bowl()).suggestion()


def test_a_refused_gradient_ends_the_search():
    tuner = Tuner(make_trainer(on_nonfinite="raise", max_epochs=1))
    assert 20 < len(tuner.lr_find(Bowl(), max_lr=1e12, early_stop_threshold=None).results["lr"]) < 100


@pytest.mark.parametrize("later", [5, "50 steps"])
def test_a_search_uses_the_first_window_of_a_schedule(later):
    model, trainer = Bowl(), make_trainer(GradientAccumulationScheduler({0: 3, later: 2}), max_epochs=1)
    Tuner(trainer).lr_find(model, num_training=3)
    assert len(model.sizes) == 9


def test_a_search_reports_the_weighted_loss():
    trainer = make_trainer(loss_weighting="samples", accumulate_grad_batches=2, max_epochs=1)
    model = Tally()
    model.w.data.fill_(-1)
    finder = Tuner(trainer).lr_find(model, numbers([1, 1, 1, 5], 3), num_training=1, update_attr=False)
    assert finder.results["loss"] == [2]


@pytest.mark.parametrize("one_cycle", [False, True])
def test_the_finder_trains_at_its_rate_when_the_module_does_not_read_it(one_cycle):
    class Fixed(Bowl):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.5)
            cycle = [torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.5, 10)] if one_cycle else []
            return [optimizer], [{"scheduler": scheduler, "interval": "step"} for scheduler in cycle]

    model = Fixed()
    fitted(model, LearningRateFinder(**SWEEP), max_steps=10)
    assert max(model.rates[-10:]) == pytest.approx(model.lr)


def test_loggers_get_the_rate_that_was_found():
    pytest.importorskip("lightning")

    def logged_and_found(kit):
        class Saved(kit.Tally):
            def __init__(self, lr=7.0):
                super().__init__()
                self.save_hyperparameters("lr")

        model, logger, logged = Saved(), kit.Rows(), []
        logger.log_hyperparams = lambda params, *_, **__: logged.append(params["lr"])
        trainer = kit.make_trainer(logger=logger, max_epochs=1)
        kit.lib.tuner.Tuner(trainer).lr_find(model, ones(20), num_training=20, early_stop_threshold=None)
        trainer.fit(model, ones(1))
        assert model.hparams_initial.lr == 7 != model.hparams.lr
        return logged[-1], model.hparams.lr

    logged, found = logged_and_found(kit_for("truestep"))
    assert logged == found and logged_and_found(kit_for("lightning.pytorch"))[0] == 7


@pytest.mark.parametrize("averaging", [truestep.Callback, StochasticWeightAveraging, EMAWeightAveraging])
def test_a_skipped_batch_leaves_batch_norm_as_if_it_were_not_there(averaging):
    spoilt, clean = Stack(), Stack()
    spoilt.batches.insert(2, torch.full((4, 3), torch.nan))
    with pytest.warns(RuntimeWarning, match="skipped"):
        assert fitted(spoilt, averaging(), on_nonfinite="skip") == fitted(clean, averaging())


def test_restore_best_may_not_discard_the_average():
    trainer = make_trainer(ModelCheckpoint(monitor="score", restore_best=True), stochastic_weight_avg=True)
    with pytest.raises(MisconfigurationException, match="would discard"):
        trainer.fit(Tally(), ones(2), ones(1))


def test_swa_takes_rates_from_omegaconf():
    model, rates = Tally(), pytest.importorskip("omegaconf").OmegaConf.create([0.5])
    make_trainer(StochasticWeightAveraging(rates, 1, 1), max_epochs=2).fit(model, ones(1))
    assert model.rates == [1, 0.5]


def test_a_saved_config_with_swa_repeats_the_run(monkeypatch):
    pytest.importorskip("jsonargparse")
    from truestep.cli import LightningCLI

    monkeypatch.setattr("sys.argv", ["train.py"])
    flags = ["--trainer.max_epochs=3", "--trainer.logger=false", "--trainer.callbacks=StochasticWeightAveraging"]
    first, again = (LightningCLI(Bowl, args=["fit", *args]) for args in (flags, ["-c", "config.yaml"]))
    assert first.model.w == again.model.w


def test_loaders_and_saves_are_profiled():
    trainer = make_trainer(ModelCheckpoint(), profiler="simple", max_steps=1)
    trainer.fit(BoringModel(), BoringDataModule())
    names = {"save_checkpoint", "[LightningDataModule]BoringDataModule.train_dataloader"}
    assert names <= trainer.profiler.recorded_durations.keys()
