import math

import pytest

from tests.kit import Tally, make_trainer, ones
from truestep.callbacks import EarlyStopping
from truestep.utilities.exceptions import InvalidArgument


def fit(score, stopper_options, batches=1, **options):
    model, stopper = Tally(score), EarlyStopping(**{"monitor": "score", **stopper_options})
    make_trainer(stopper, **{"max_epochs": 12, **options}).fit(model, ones(batches), ones(1))
    return model, stopper


@pytest.mark.parametrize(
    ("score", "options", "steps", "reason"),
    [
        (lambda w: -w, {}, 12, "NOT_STOPPED"),
        (lambda w: 0, {}, 4, "PATIENCE_EXHAUSTED"),
        (lambda w: -w, {"mode": "max", "patience": 1}, 2, "PATIENCE_EXHAUSTED"),
        (lambda w: -w, {"min_delta": 3}, 4, "PATIENCE_EXHAUSTED"),
        (lambda w: w, {"min_delta": 2, "mode": "max"}, 12, "NOT_STOPPED"),
        (lambda w: abs(w - 3), {"patience": "5 steps"}, 8, "PATIENCE_EXHAUSTED"),
        (lambda w: -w, {"stopping_threshold": -2.5}, 3, "STOPPING_THRESHOLD"),
        (lambda w: w, {"divergence_threshold": 1.5}, 2, "DIVERGENCE_THRESHOLD"),
        (lambda w: math.inf, {}, 1, "NON_FINITE_METRIC"),
        (lambda w: math.nan, {"check_finite": False}, 3, "PATIENCE_EXHAUSTED"),
    ],
)
def test_when_and_why_it_stops(score, options, steps, reason):
    model, stopper = fit(score, options)
    assert (model.w, stopper.stopping_reason.name) == (steps, reason)
    assert stopper.stopped_epoch == (0 if reason == "NOT_STOPPED" else steps - 1)


@pytest.mark.parametrize("at_epoch_end", [None, True, False])
def test_patience_counts_new_values_only(at_epoch_end):
    options = {"patience": 2, "check_on_train_epoch_end": at_epoch_end}
    assert fit(lambda w: 0, options, check_val_every_n_epoch=3)[0].validated == [3, 6, 9]


def test_it_stops_inside_an_epoch():
    assert fit(lambda w: 0, {"patience": 2}, batches=20, val_check_interval=2)[0].w == 6


@pytest.mark.parametrize("minimum", [{"min_epochs": 6}, {"min_steps": 6}])
def test_a_held_back_request_lapses_only_if_the_value_improves(minimum):
    assert fit(lambda w: 0 if w <= 3 else -w, {"patience": 2}, **minimum)[0].w == 12
    assert fit(lambda w: 0, {"patience": 2}, **minimum)[0].w == 6


def test_one_stopper_does_not_withdraw_anothers_request():
    model = Tally(float)
    make_trainer(
        EarlyStopping("score", patience=1), EarlyStopping("score", mode="max"), min_epochs=4, max_epochs=9
    ).fit(model, ones(1), ones(1))
    assert model.w == 4


def test_a_training_value_without_validation():
    class Flat(Tally):
        def on_train_epoch_end(self):
            self.log("flat", 1)

    make_trainer(EarlyStopping("flat", patience=2), max_epochs=9).fit(model := Flat(), ones(1))
    assert model.w == 3


def test_a_misspelt_monitor():
    with pytest.raises(RuntimeError, match=r"'scor'.*\['score'\]"):
        fit(None, {"monitor": "scor"})
    with pytest.warns(RuntimeWarning, match="scor"):
        assert fit(None, {"monitor": "scor", "strict": False})[0].w == 12


@pytest.mark.parametrize("options", [{"mode": "auto"}, {"monitor": None}, {"patience": "soon"}], ids=str)
def test_bad_arguments_are_named(options):
    with pytest.raises(InvalidArgument, match=next(iter(options))):
        fit(None, options)
