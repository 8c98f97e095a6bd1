"""Windows and epochs close in one way, however they end, and a boundary has one order."""

import pytest
import torch
from torch.utils.data import DataLoader

from tests.kit import Rows, Tally, halving, make_trainer, numbers, ones, plateau, stream
from truestep.callbacks import EarlyStopping, ModelCheckpoint


class Closured(Tally):
    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure=None):
        optimizer.step(closure=optimizer_closure)


@pytest.mark.parametrize("base", [Tally, Closured])
@pytest.mark.parametrize("way_out", ["length", "no length", "wrong length", "limit", "refusal", "stop"])
def test_the_last_window_is_the_mean_of_what_it_holds(base, way_out):
    class Model(base):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if way_out == "refusal" and batch_idx == 5 else None

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.trainer.should_stop = way_out == "stop" and batch_idx == 4

    class Unsized:
        def __iter__(self):
            return iter(numbers([1, 2, 3, 10, 20]))

    class Overstated(Unsized):
        def __len__(self):
            return 9

    short = {"length": numbers([1, 2, 3, 10, 20]), "no length": Unsized(), "wrong length": Overstated()}
    model = Model()
    trainer = make_trainer(
        max_epochs=1, accumulate_grad_batches=3, limit_train_batches=5 if way_out == "limit" else 1.0
    )
    trainer.fit(model, short.get(way_out, numbers([1, 2, 3, 10, 20, 99, 99])), ones(1))
    assert model.w.item() == pytest.approx(2 + 15)
    assert (trainer.global_step, model.validated) == (2, [2])


def test_a_stream_that_runs_dry_closes_its_window_in_every_epoch():
    trainer = make_trainer(max_epochs=2, accumulate_grad_batches=2)
    trainer.fit(Tally(), stream(3, overstated=True))
    assert trainer.global_step == 4


@pytest.mark.filterwarnings("ignore:.*None")
@pytest.mark.parametrize(("skipped", "weight"), [({2}, 1 + 4), ({3}, 1 + 2), ({2, 3}, 1)])
def test_a_step_that_returns_none_counts_as_zero(skipped, weight):
    class Skips(Tally):
        def training_step(self, batch, batch_idx):
            return None if batch_idx in skipped else super().training_step(batch, batch_idx)

    model = Skips()
    make_trainer(max_epochs=1, accumulate_grad_batches=2).fit(model, numbers([1, 1, 4, 8]))
    assert model.w.item() == weight


def test_a_batch_that_is_none_is_skipped():
    model, data = Tally(), DataLoader([1.0, 0.0, 2.0], collate_fn=lambda rows: torch.tensor(rows) if rows[0] else None)
    with pytest.warns(UserWarning, match="None"):
        make_trainer(max_epochs=1).fit(model, data)
    assert model.seen == [[1], [2]]


def test_a_step_limit_fires_the_epoch_end_hooks_but_no_epoch_scheduler():
    ends = []

    class Model(Tally):
        def on_train_epoch_end(self):
            ends.append(self.global_step)

    trainer = make_trainer(max_steps=5)
    trainer.fit(Model(schedule=halving()), ones(3))
    assert (ends, trainer.optimizers[0].param_groups[0]["lr"]) == ([3, 5], 0.5)


@pytest.mark.parametrize(("minimum", "steps"), [({}, 1), ({"min_steps": 5}, 5), ({"min_epochs": "2 epochs"}, 6)])
def test_a_stop_request_waits_for_the_minimum_and_validates_first(minimum, steps):
    class Stops(Tally):
        def on_train_batch_end(self, *_):
            self.trainer.should_stop = True

    model = Stops()
    make_trainer(max_epochs=9, **minimum).fit(model, ones(3), ones(1))
    assert len(model.seen) == model.validated[-1] == steps


def events_of(schedule, data, **options):
    events = []

    class Model(Tally):
        def training_step(self, batch, batch_idx):
            self.log("one", 1.0)
            return super().training_step(batch, batch_idx)

        def on_before_optimizer_step(self, optimizer):
            events.append("update")

        def lr_scheduler_step(self, scheduler, metric):
            events.append("scheduler" if metric is None else "plateau")

        def on_train_batch_end(self, *_):
            events.append("batch end")

        def on_validation_start(self):
            events.append("validation")

        def on_train_epoch_end(self):
            events.append("epoch end")

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=1.0)
            return [optimizer], [make(optimizer) for make in schedule]

    class Logger(Rows):
        def log_metrics(self, metrics, step=None):
            events.extend(["log"] * ("one" in metrics))

    class Saver(ModelCheckpoint):
        def _save_checkpoint(self, trainer, filepath):
            events.append("ranked save" if self.monitor else "save")

    class Stopper(EarlyStopping):
        def _evaluate_stopping_criteria(self, current):
            events.append("early stopping")
            return False, None

    callbacks = Saver(monitor="score"), Saver(every_n_train_steps=1), Stopper("score")
    make_trainer(*callbacks, logger=Logger(), log_every_n_steps=1, max_epochs=1, **options).fit(Model(), data, ones(1))
    return events


def test_the_order_at_a_step_boundary():
    events = events_of([halving(interval="step"), plateau(interval="step")], ones(4), val_check_interval="1 step")
    assert events[:6] == ["update", "scheduler", "batch end", "log", "save", "validation"]
    # EarlyStopping works in `on_validation_end`, which keeps Lightning's place. Its request takes effect afterwards.
    assert events[6:9] == ["early stopping", "plateau", "ranked save"]


def test_the_order_at_the_end_of_an_epoch():
    events = events_of([halving(), plateau()], ones(1))
    assert [event for event in events if event != "save"] == [
        *("update", "scheduler", "batch end", "log", "validation"),
        *("epoch end", "early stopping", "plateau", "ranked save"),
    ]
