import itertools

import pytest
import torch
from torch.optim import swa_utils
from torch.utils.data import DataLoader

from tests.callbacks.averaging.nets import Net, assert_same, one_cycle, rows
from tests.kit import Rows, Tally, halving, make_trainer, ones, plateau, stream, weight_in
from truestep.callbacks import LearningRateFinder, LearningRateMonitor, ModelCheckpoint
from truestep.callbacks import StochasticWeightAveraging as SWA
from truestep.utilities.exceptions import InvalidArgument, MisconfigurationException


class ThirdParty(torch.optim.SGD):
    def step(self, closure):
        return super().step(closure)


@pytest.mark.parametrize("curve", ["cos", "linear"])
@pytest.mark.parametrize("per_step", [True, False])
def test_rates_weights_and_batch_norm_are_those_of_a_plain_loop(curve, per_step):
    schedule = one_cycle if per_step else halving()
    plain, rates = Net(schedule), []
    made = plain.configure_optimizers()
    optimizer, scheduler = made["optimizer"], made["lr_scheduler"]["scheduler"]
    expected = swa_utils.AveragedModel(plain)
    for epoch in range(6):
        if epoch == 2:
            scheduler = swa_utils.SWALR(optimizer, [0.01, 0.03], 8 if per_step else 2, curve)
        for index, batch in enumerate(rows(16)):
            optimizer.zero_grad()
            plain(batch).backward()
            rates.append([group["lr"] for group in optimizer.param_groups])
            optimizer.step()
            if per_step or index == 3:
                scheduler.step()
        if epoch >= 2:
            expected.update_parameters(plain)
    swa_utils.update_bn(rows(16), expected)

    make_trainer(SWA([0.01, 0.03], 3, 2, curve), max_epochs=6).fit(model := Net(schedule), rows(16))
    assert model.rates == rates
    assert_same(model, expected.module)


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, ThirdParty])
@pytest.mark.parametrize("config", [{}, {"name": "rate", "frequency": 2, "monitor": "loss"}])
def test_one_cycle_runs_on_untouched_or_until_the_start(optimizer, config):
    def fit(*callbacks):
        model, logger = Net(lambda made: one_cycle(made, **config), optimizer=optimizer), Rows()
        trainer = make_trainer(LearningRateMonitor(), *callbacks, max_epochs=10, logger=logger, log_every_n_steps=1)
        trainer.fit(model, rows(16))
        return model, [(step, sorted(row)) for step, row in logger.rows]

    (plain, logged), (averaged, logged_too) = fit(), fit(SWA())
    annealed, logged_still = fit(SWA(0.001, 6, 2, "linear"))
    assert averaged.rates == plain.rates and logged == logged_too == logged_still
    assert not torch.equal(averaged.layers[0].weight, plain.layers[0].weight)
    assert annealed.rates[:21] == plain.rates[:21]
    line = [[first + (0.001 - first) * min(step / 8, 1) for first in plain.rates[20]] for step in range(20)]
    torch.testing.assert_close(annealed.rates[20:], line, rtol=1e-9, atol=0)


@pytest.mark.parametrize(
    ("options", "limits", "samples"),
    [
        ({"swa_epoch_start": 3}, {"max_epochs": 4}, [12, 16]),
        ({"swa_epoch_start": 0.5}, {"max_epochs": 4}, [8, 12, 16]),
        ({"swa_epoch_start": "3 epochs"}, {"max_epochs": 4}, [16]),
        ({"swa_epoch_start": 3, "update_every": "3 steps"}, {"max_epochs": 4}, [9, 12, 15]),
        ({"swa_epoch_start": 1, "update_every": 2}, {"max_epochs": 5}, [8, 16]),
        ({}, {"max_steps": 10}, [8, 9, 10]),
        ({}, {"max_steps": 10, "max_epochs": 100}, [8, 9, 10]),
        ({"swa_epoch_start": "13 samples"}, {"max_steps": 10}, [8, 9, 10]),
        ({"swa_epoch_start": 9}, {"max_epochs": 2}, []),
    ],
)
def test_which_weights_are_averaged(options, limits, samples):
    model, swa, saver = Tally(), SWA(**options), ModelCheckpoint(save_last=True)
    make_trainer(swa, saver, **limits).fit(model, ones(4, 2))
    assert swa.n_averaged == len(samples)
    assert model.w.item() == weight_in(saver.last_model_path) == (sum(samples) / len(samples) if samples else 8)


@pytest.mark.parametrize("schedule", [None, plateau(), halving(interval="step", frequency=100)])
def test_annealing_in_steps_on_a_stream_that_never_ends(schedule):
    model = Tally(schedule=schedule)
    make_trainer(SWA(0.2, "3 steps", "4 steps", "linear"), max_steps=9).fit(model, stream(10**9), ones(1))
    assert model.rates == pytest.approx([1, 1, 1, 1, 0.8, 0.6, 0.4, 0.2, 0.2])


def test_a_stream_anneals_per_step_by_the_length_of_its_earlier_epochs():
    model = Tally(schedule=halving(interval="step", frequency=100))
    make_trainer(SWA(0.2, 2, 2, "linear"), max_epochs=4).fit(model, stream(2))
    assert model.rates == pytest.approx([1, 1, 1, 0.8, 0.6, 0.4, 0.2, 0.2])


@pytest.mark.parametrize("wrapped", [True, False])
def test_manual_optimization_anneals_and_does_not_train_in_the_batch_norm_pass(wrapped):
    class Manual(Net):
        def training_step(self, batch, batch_idx):
            optimizer = self.optimizers(use_pl_optimizer=wrapped)
            optimizer.zero_grad()
            self.manual_backward(self(batch)) if wrapped else self(batch).backward()
            optimizer.step()

    make_trainer(SWA(0.01, 2, 2), max_epochs=4).fit(automatic := Net(), rows())
    manual = Manual()
    manual.automatic_optimization = False
    make_trainer(SWA(0.01, 2, 2), max_epochs=4).fit(manual, rows())
    assert_same(manual, automatic)


def test_a_rate_search_adds_nothing_to_the_average():
    make_trainer(SWA(0.01, 1), max_epochs=3).fit(plain := Net(), rows())
    finder = LearningRateFinder(num_training_steps=20, max_lr=0.1, update_attr=False)
    make_trainer(SWA(0.01, 1), finder, max_epochs=3).fit(searched := Net(), rows())
    assert_same(searched, plain)


def test_the_batch_norm_pass_is_not_training():
    class Hooked(Net):
        def on_train_batch_start(self, batch, batch_idx):
            self.scores[self.global_step] = None

    def fit(*callbacks):
        model, logger = Hooked(), Rows()
        trainer = make_trainer(*callbacks, max_epochs=2, logger=logger, log_every_n_steps=1)
        trainer.fit(model, rows())
        clock = (trainer.global_step, trainer.current_epoch, model.layers[2].momentum)
        return logger.rows, trainer.callback_metrics, model.scores, model.rates, clock, torch.rand(1)

    assert fit(SWA(swa_epoch_start=1)) == fit()


def test_a_run_that_fails_in_the_batch_norm_pass_resumes_to_the_same_statistics():
    class Failing(Net):
        def training_step(self, batch, batch_idx):
            if self.current_epoch == 3 and batch_idx == 1:
                raise ConnectionError
            return super().training_step(batch, batch_idx)

    make_trainer(SWA(0.01, 2), max_epochs=3).fit(whole := Net(), rows())
    saver = ModelCheckpoint(save_last=True, save_on_exception=True)
    with pytest.raises(ConnectionError):
        make_trainer(SWA(0.01, 2), saver, max_epochs=3).fit(Failing(), rows())
    make_trainer(SWA(0.01, 2), max_epochs=3).fit(resumed := Net(), rows(), ckpt_path=saver.last_model_path)
    assert_same(resumed, whole)


def test_frozen_and_unused_batch_norm_keep_their_statistics():
    model = Net()
    model.unused = torch.nn.BatchNorm1d(2)
    for layer in (model.layers[2].eval(), model.unused):
        layer.running_mean.fill_(7)
    make_trainer(SWA(), max_epochs=2).fit(model, rows())
    assert {*model.layers[2].running_mean.tolist(), *model.unused.running_mean.tolist()} == {7}


def test_the_batch_norm_pass_ends_on_endless_data():
    class Endless(torch.utils.data.IterableDataset):
        def __iter__(self):
            return itertools.cycle(rows().dataset)

    make_trainer(SWA(), max_steps=7).fit(model := Net(), DataLoader(Endless(), 4))
    assert model.layers[2].num_batches_tracked == 7


def test_used_up_data_leaves_the_trained_statistics():
    make_trainer(max_epochs=1).fit(plain := Net(), iter(list(rows(shuffle=False))))
    with pytest.warns(UserWarning, match="used up"):
        make_trainer(SWA(), max_epochs=1).fit(model := Net(), iter(list(rows(shuffle=False))))
    assert_same(model, plain)


@pytest.mark.parametrize(
    "options",
    [
        *({"swa_lrs": rates} for rates in (0, -1.0, [], [0.1, None], "0.1", float("nan"))),
        *({"swa_epoch_start": start} for start in (0, -1, 1.5, "soon", None)),
        {"annealing_epochs": -1},
        {"annealing_strategy": "step"},
        {"avg_fn": 3},
        {"update_every": 0},
    ],
)
def test_bad_arguments(options):
    with pytest.raises(InvalidArgument, match=next(iter(options))):
        SWA(**options)


@pytest.mark.parametrize(
    ("swa", "limits", "message"),
    [
        (SWA(), {"max_epochs": -1}, "no limit"),
        (SWA([0.1]), {"max_epochs": 9}, "each of the 2 parameter groups"),
        (SWA(0.1), {"max_steps": 9}, "another unit"),
    ],
)
def test_refused_before_training(swa, limits, message):
    with pytest.raises((MisconfigurationException, InvalidArgument), match=message):
        make_trainer(swa, **limits).fit(model := Net(), (batch for batch in rows()))
    assert not model.rates
