"""Schedulers that step by validations, and accumulation that is scheduled by step."""

import pytest
import torch

from tests.kit import Rows, Tally, halving, make_trainer, numbers, ones, plateau, stream
from truestep.callbacks import GradientAccumulationScheduler, LearningRateMonitor
from truestep.tuner import Tuner
from truestep.utilities.exceptions import InvalidArgument, MisconfigurationException


def rates(schedule, *callbacks, score=None, data=None, **options):
    model = Tally(score, schedule)
    settings = {"max_epochs": 2, "num_sanity_val_steps": 1, **options}
    make_trainer(*callbacks, **settings).fit(model, data or ones(4), ones(1))
    return model.rates


@pytest.mark.parametrize(
    ("options", "halvings"),
    [
        ({}, [0, 0, 0, 0, 1, 1, 1, 1]),
        ({"data": stream(4, overstated=True)}, [0, 0, 0, 0, 1, 1, 1, 1]),
        ({"val_check_interval": 0.5}, [0, 0, 1, 1, 2, 2, 3, 3]),
        ({"val_check_interval": "3 steps"}, [0, 0, 0, 1, 1, 1, 2, 2]),
        ({"val_check_interval": 1, "accumulate_grad_batches": 3}, [0, 1, 2, 3]),
        ({"check_val_every_n_epoch": 2, "max_epochs": 3, "data": ones(2)}, [0, 0, 0, 0, 1, 1]),
    ],
)
def test_a_scheduler_steps_after_each_validation_but_not_the_sanity_check(options, halvings):
    assert rates(halving(interval="validation"), **options) == [0.5**count for count in halvings]


def test_its_frequency_counts_validations_across_epochs():
    assert rates(halving(interval="validation", frequency=3), val_check_interval=2) == [1] * 6 + [0.5] * 2


def test_a_plateau_scheduler_takes_each_validations_value_once():
    schedule = plateau(patience=1, interval="validation")
    assert rates(schedule, score=lambda w: 0, val_check_interval=2, max_epochs=3) == [1] * 6 + [0.5] * 4 + [0.25] * 2


def test_the_rate_monitor_follows_it():
    rows = Rows()
    rates(halving(interval="validation"), LearningRateMonitor(), logger=rows, log_every_n_steps=2, val_check_interval=2)
    assert [rate for _, rate in rows.of("lr-SGD")] == [1, 0.5, 0.25, 0.125]


def test_a_rate_search_copes_with_both_though_it_never_validates():
    model = Tally(schedule=halving(interval="validation"))
    trainer = make_trainer(GradientAccumulationScheduler({"2 steps": 2}), max_epochs=2, validate_at_end=True)
    Tuner(trainer).lr_find(model, ones(4), ones(1), num_training=5, update_attr=False, early_stop_threshold=None)
    trainer.fit(model, ones(4), ones(1))
    assert (model.validated, model.w) == ([3, 5], 3 + 2 * 0.5)


def test_it_needs_validations_to_count():
    with pytest.raises(InvalidArgument, match="needs validation data"):
        make_trainer(max_epochs=1).fit(Tally(schedule=halving(interval="validation")), ones(1))
    with pytest.raises(InvalidArgument, match='whole "frequency"'):
        rates(halving(interval="validation", frequency="5 steps"))
    with pytest.raises(InvalidArgument, match="frequency"):
        rates(halving(interval="validation", frequency=0))


@pytest.mark.parametrize(
    ("scheduling", "means"),
    [
        ({"2 steps": 2}, [1, 2, 3.5, 5.5, 7, 1.5, 3.5, 5.5, 7]),
        ({0: 3, "4 steps": 1, "6 Steps": 4}, [2, 5, 7, 2, 4, 5, 6.5]),
        ({"0 steps": 4, "1k steps": 1}, [2.5, 6, 2.5, 6]),
    ],
)
def test_the_window_changes_at_its_step_inside_an_epoch(scheduling, means):
    model, seen = Tally(), []
    model.on_before_optimizer_step = lambda optimizer: seen.append(-model.w.grad.item())
    model.on_fit_start = lambda: seen.append(model.trainer.estimated_stepping_batches)
    make_trainer(GradientAccumulationScheduler(scheduling), max_epochs=2).fit(model, numbers(range(1, 8)))
    assert seen == pytest.approx([len(means), *means])


@pytest.mark.parametrize(
    "scheduling",
    [
        {"5 steps": 2, 3: 4},
        {"1M tokens": 2},
        {"5 steps": 0},
        {"soon": 2},
        {"1k steps": 2, "1000 steps": 4},
        {0: 2, "0 steps": 3},
    ],
    ids=str,
)
def test_a_schedule_that_is_unclear_is_refused(scheduling):
    with pytest.raises(InvalidArgument, match="scheduling"):
        GradientAccumulationScheduler(scheduling)


def test_lbfgs_is_refused_before_the_window_grows():
    model = Tally()
    model.configure_optimizers = lambda: torch.optim.LBFGS(model.parameters())
    with pytest.raises(MisconfigurationException, match="LBFGS"):
        make_trainer(GradientAccumulationScheduler({"2 steps": 2}), max_epochs=1).fit(model, ones(8))
    assert not model.seen
