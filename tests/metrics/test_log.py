import gc
import math
import sys

import numpy as np
import pytest
import torch

from tests.kit import Rows, Tally, make_trainer, numbers, ones
from truestep.callbacks import Callback
from truestep.loggers import CSVLogger
from truestep.utilities.exceptions import MisconfigurationException


def reduced(data, value=torch.mean, precision=None, **options):
    class Logs(Tally):
        def validation_step(self, batch, batch_idx):
            self.log("x", value(batch), **options)

    return make_trainer(precision=precision).validate(Logs(), data, verbose=False)[0]["x"]


def trained(data, value=torch.mean, trainer_options=None, **options):
    class Logs(Tally):
        def training_step(self, batch, batch_idx):
            self.log("x", value(batch), **options)
            return super().training_step(batch, batch_idx)

    trainer = make_trainer(**{"max_epochs": 1, "logger": Rows(), "log_every_n_steps": 1, **(trainer_options or {})})
    trainer.fit(Logs(), data, ones(1))
    return trainer


@pytest.mark.parametrize(
    ("options", "result"),
    [
        ({}, 3),
        ({"batch_size": 1}, 5),
        ({"batch_size": torch.tensor(2)}, 5),
        ({"reduce_fx": "sum"}, 10),
        ({"reduce_fx": torch.max}, 9),
        ({"reduce_fx": "MIN"}, 1),
        ({"enable_graph": True, "sync_dist": True}, 3),
    ],
)
def test_reductions(options, result):
    assert reduced(numbers([1, 1, 1, 9], 3), **options) == result


@pytest.mark.parametrize("value", [3, 3.0, np.int8(3), np.float32(3), torch.tensor([[3]]), torch.tensor(3.0).half()])
def test_kinds_of_number(value):
    assert reduced(ones(2), lambda batch: value) == 3


@pytest.mark.parametrize("reduce_fx", ["mean", "sum", "max", "min"])
@pytest.mark.parametrize("values", [[math.nan, 1], [1, math.nan, 2]])
def test_nan_is_never_hidden(reduce_fx, values):
    assert math.isnan(reduced(numbers(values), reduce_fx=reduce_fx))


def test_reductions_lose_no_precision():
    assert reduced(ones(1), lambda batch: 1001.0, precision="bf16-true") == 1001
    assert reduced(numbers([2**24, 1, 1, 1]), lambda batch: int(batch), reduce_fx="sum") == 2**24 + 3
    assert reduced(ones(3), lambda batch: torch.tensor(2**60 + 1), reduce_fx="sum") == 3 * 2**60 + 3
    assert reduced(ones(300), lambda batch: batch.bfloat16(), reduce_fx="sum") == 300


def test_a_value_logged_once_at_the_end_is_reported_as_given():
    class Once(Tally):
        def on_validation_epoch_end(self):
            self.log("x", 198487.0)

    assert make_trainer().validate(Once(), ones(1, 1879), verbose=False)[0]["x"] == 198487


def test_a_value_is_recorded_as_it_was_when_logged():
    counter = torch.zeros(())
    trainer = trained(ones(3), lambda batch: counter.add_(1), on_epoch=True)
    counter.zero_()
    assert (trainer.callback_metrics["x_step"], trainer.callback_metrics["x_epoch"]) == (3, 2)


def test_step_and_epoch_values_fork_the_name():
    trainer = trained(numbers([1, 3]), on_epoch=True, prog_bar=True)
    assert (trainer.logger.of("x_step"), trainer.logger.of("x_epoch")) == ([(0, 1), (1, 3)], [(1, 2)])
    assert trainer.callback_metrics["x"] == 2
    assert trainer.progress_bar_metrics == {"x_step": 3, "x_epoch": 2}


def test_logger_false_keeps_a_value_for_callbacks_only():
    trainer = trained(ones(1), logger=False)
    assert "x" in trainer.callback_metrics and "x" not in trainer.logged_metrics and not trainer.logger.of("x")


def test_a_low_precision_step_value_is_shown_in_32_bits():
    assert trained(ones(1), lambda batch: batch.bfloat16()).callback_metrics["x"].dtype == torch.float32


def test_accumulation_writes_one_row_an_update():
    trainer = trained(numbers([1, 2, 3]), trainer_options={"max_epochs": 2, "accumulate_grad_batches": 2})
    assert trainer.logger.of("x") == [(0, 2), (1, 3), (2, 2), (3, 3)]


def test_a_validation_inside_the_epoch_does_not_cut_its_mean():
    options = {"max_epochs": 2, "val_check_interval": 2}
    trainer = trained(numbers([1, 2, 3, 10]), trainer_options=options, on_step=False, on_epoch=True)
    assert trainer.logger.of("x") == [(3, 4), (7, 4)]


@pytest.mark.parametrize("enable_graph", [False, True])
def test_the_graph_is_kept_only_on_request(enable_graph):
    leaf = torch.ones((), requires_grad=True)
    metrics = trained(ones(2), lambda batch: 2 * leaf, on_epoch=True, enable_graph=enable_graph).callback_metrics
    assert metrics["x_step"].requires_grad == metrics["x_epoch"].requires_grad == enable_graph


def test_several_loaders_are_kept_apart():
    class Logs(Tally):
        def test_step(self, batch, batch_idx, dataloader_idx=0):
            self.log("x", batch.mean())
            self.log_dict({f"own{dataloader_idx}": batch.mean()}, add_dataloader_idx=False)

        def on_test_epoch_end(self):
            self.log("both", 9)

    assert make_trainer().test(Logs(), [numbers([1, 3]), numbers([5])], verbose=False) == [
        {"x/dataloader_idx_0": 2, "own0": 2, "both": 9},
        {"x/dataloader_idx_1": 5, "own1": 5, "both": 9},
    ]


def test_a_callback_logs_too_and_step_names_the_rows_step():
    class Logs(Callback):
        def on_train_epoch_end(self, trainer, module):
            self.log_dict({"step": 100 + trainer.current_epoch, "x": 1})

    logger = Rows()
    make_trainer(Logs(), max_epochs=2, logger=logger).fit(Tally(), ones(1))
    assert logger.rows == [(100, {"x": 1}), (101, {"x": 1})]


@pytest.mark.parametrize(
    ("hook", "log", "message"),
    [
        ("on_train_batch_end", lambda m: m.log("x", torch.ones(2)), r"shape \(2,\)"),
        ("on_train_batch_end", lambda m: m.log("x", {"a": 1}), "log_dict"),
        ("on_train_batch_end", lambda m: m.log("x", "1"), "str"),
        ("on_train_batch_end", lambda m: m.log("x", 1, reduce_fx=torch.std), "mean, sum, max or min"),
        ("on_train_batch_end", lambda m: m.log("x", 1, on_step=False), "Turn one on"),
        ("on_train_batch_end", lambda m: (m.log("x", 1), m.log("x", 1, on_epoch=True)), "different arguments"),
        ("on_train_epoch_end", lambda m: m.log("x", 1, on_step=True), "has no step"),
        ("on_fit_start", lambda m: m.log("x", 1), "on_fit_start"),
        ("on_validation_end", lambda m: m.log("x", 1), "on_validation_end"),
    ],
)
def test_what_cannot_be_logged(hook, log, message):
    model = type("Model", (Tally,), {hook: lambda self, *_: log(self)})()
    with pytest.raises(MisconfigurationException, match=message):
        make_trainer(max_epochs=1).fit(model, ones(1), ones(1))


def test_a_mean_needs_a_batch_size():
    with pytest.raises(MisconfigurationException, match="batch_size"):
        make_trainer().validate(Tally(), range(3))


def test_logging_keeps_memory_flat(tmp_path):
    blocks = []

    def value(batch):
        if batch in (150, 550):
            gc.collect()
            blocks.append(sys.getallocatedblocks())
        return batch

    class Logs(Tally):
        def training_step(self, batch, batch_idx):
            self.log("x", value(batch), on_epoch=True)
            return self(batch).mean()

        def on_before_optimizer_step(self, optimizer):
            pass

    make_trainer(max_epochs=1, logger=CSVLogger(tmp_path), log_every_n_steps=1).fit(Logs(), numbers(range(552)))
    assert blocks[1] - blocks[0] < 800
