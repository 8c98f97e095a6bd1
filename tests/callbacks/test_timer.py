import time
from datetime import timedelta

import pytest

from tests.kit import Tally, make_trainer, ones
from truestep.callbacks import StochasticWeightAveraging, Timer
from truestep.utilities.exceptions import InvalidArgument


@pytest.fixture
def model(monkeypatch):
    """A model for which each training batch takes ten seconds, and nothing else takes any."""
    model = Tally()
    monkeypatch.setattr(time, "monotonic", lambda: 100 + 10.0 * len(model.seen))
    return model


@pytest.mark.parametrize("limit", ["25 s", "00:00:00:25", timedelta(seconds=25), {"seconds": 25}])
def test_max_time_stops_after_the_step_and_validates(model, limit):
    make_trainer(max_time=limit).fit(model, ones(5), ones(1))
    assert (model.w, model.validated) == (3, [3])


def test_it_waits_for_the_open_window(model):
    make_trainer(max_time="25 s", accumulate_grad_batches=2).fit(model, ones(9))
    assert len(model.seen) == 4


def test_by_epoch_it_lets_the_epoch_finish(model):
    timer = Timer("25 s", interval="epoch")
    make_trainer(timer).fit(model, ones(5), ones(1))
    assert (model.w, timer.time_elapsed(), timer.time_remaining(), timer.time_elapsed("validate")) == (5, 50, -25, 0)
    assert (timer.start_time(), timer.end_time(), timer.start_time("test")) == (100, 150, None)


def test_earlier_time_counts(model):
    timer = Timer("1 min")
    timer.load_state_dict({"time_elapsed": {"train": 45}})
    make_trainer(timer).fit(model, ones(9))
    assert (model.w, timer.state_dict()["time_elapsed"]["train"]) == (2, 65)


@pytest.mark.parametrize("options", [{"duration": 60}, {"duration": "5 steps"}, {"interval": "batch"}], ids=str)
def test_bad_arguments_are_named(options):
    with pytest.raises(InvalidArgument, match=next(iter(options))):
        Timer(**options)


def test_an_epoch_that_ends_with_the_time_limit_is_still_averaged(model):
    averaging = StochasticWeightAveraging(swa_epoch_start=1)
    make_trainer(averaging, max_time="120 s", max_epochs=9, val_check_interval="5 steps").fit(model, ones(4), ones(1))
    assert model.w.item() == (4 + 8 + 12) / 3
