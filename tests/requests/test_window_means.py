from math import nan

import pytest
import torch
import torchmetrics

from tests.kit import Rows, Tally, make_trainer, numbers
from tests.requests.test_loss_weighting import Overstated, Sized, batches
from truestep.callbacks import LambdaCallback, ModelCheckpoint
from truestep.utilities.exceptions import InvalidArgument, MisconfigurationException


def logged(log, data, *callbacks, **options):
    """The rows of a run in windows of three, whose step calls `log(model, batch)`."""
    model, rows = Tally(), Rows()
    model.training_step = lambda batch, batch_idx: log(model, batch) or -model.w
    settings = {"max_epochs": 1, "accumulate_grad_batches": 3, "log_every_n_steps": 1, **options}
    make_trainer(*callbacks, logger=rows, **settings).fit(model, data)
    return rows


def mean(model, batch):
    model.log("x", batch.mean(), on_window=True)


@pytest.mark.parametrize("wrap", [Sized, Overstated])
def test_each_row_is_the_mean_over_its_windows_samples(wrap):
    rows = logged(mean, wrap(batches([1], [2, 2, 2], [4, 4], [3, 3, 3], [7])), max_epochs=2)
    assert rows.of("x") == [(0, 2.5), (1, 4), (2, 2.5), (3, 4)]


def test_a_row_holds_one_window_however_seldom_it_is_written():
    assert logged(mean, numbers(range(12)), log_every_n_steps=2).of("x") == [(1, 4), (3, 10)]


@pytest.mark.parametrize(("reduction", "values"), [("sum", [9, 2]), ("max", [5, 2]), ("min", [1, 2])])
def test_other_reductions(reduction, values):
    def log(model, batch):
        model.log_dict({"x": batch[0]}, on_window=True, reduce_fx=reduction)

    assert logged(log, numbers([1, 1, 5, 5, 3, 3, 2], 2)).of("x") == list(enumerate(values))


def test_the_epochs_value_is_unchanged():
    rows = logged(
        lambda model, batch: model.log("x", batch.mean(), on_window=True, on_epoch=True), numbers([1, 2, 3, 10])
    )
    assert (rows.of("x_step"), rows.of("x_epoch")) == ([(0, 2), (1, 10)], [(1, 4)])


def test_batches_that_log_nothing_or_weigh_nothing_are_left_out():
    def log(model, batch):
        if batch != 0:
            model.log("x", nan if batch < 0 else batch, on_window=True, batch_size=batch.clamp(min=0))

    rows = logged(log, numbers([1, 3, 0, -1, 2, -1, -1, -1, -1]))
    assert rows.of("x") == [(0, 2.5), (1, 2)]


def test_16_bit_values_are_summed_widely():
    rows = logged(lambda model, batch: model.log("x", batch.half(), on_window=True), numbers([60000] * 3))
    assert rows.of("x") == [(0, 60000)]


def test_from_a_batch_end_hook_and_for_a_monitor():
    saver = ModelCheckpoint("ck", monitor="x", every_n_train_steps=1)
    after = LambdaCallback(on_train_batch_end=lambda _, model, outputs, batch, index: mean(model, batch))
    assert logged(lambda *_: None, numbers([9, 9, 0, 1, 2, 3]), after, saver).of("x") == [(0, 6), (1, 2)]
    assert saver.best_model_score == 2


def test_in_manual_optimization_a_window_is_a_batch():
    model, rows = Tally(), Rows()
    model.automatic_optimization, model.training_step = False, lambda batch, batch_idx: mean(model, batch)
    make_trainer(max_epochs=1, logger=rows, log_every_n_steps=1).fit(model, numbers([1, 5]))
    assert rows.of("x") == [(0, 1), (1, 5)]


def test_where_there_is_no_window_it_is_refused():
    with pytest.raises(MisconfigurationException, match="each step of training"):
        logged(lambda model, _: model.log("x", 1.0, on_window=True, on_step=False, on_epoch=True), numbers([1]))
    with pytest.raises(InvalidArgument, match="takes numbers"):
        logged(lambda model, _: model.log("x", torchmetrics.MeanMetric(), on_window=True), numbers([1]))
    model = Tally()
    model.validation_step = lambda *_: model.log("x", torch.ones(()), on_window=True, on_step=True)
    with pytest.raises(MisconfigurationException, match="each step of training"):
        make_trainer().validate(model, numbers([1]))
