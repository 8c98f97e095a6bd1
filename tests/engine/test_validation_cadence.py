import time
from datetime import timedelta

import numpy as np
import pytest
import torch

from tests.kit import Tally, make_trainer, numbers, ones, stream
from truestep.callbacks import LambdaCallback, ModelCheckpoint


def validated(data, *callbacks, **options):
    model = Tally()
    make_trainer(*callbacks, **options).fit(model, data, ones(1))
    return model.validated


def test_67_batches_in_windows_of_3_validate_and_save_every_5_steps(tmp_path):
    class Watched(Tally):
        def on_validation_end(self):
            assert len(self.seen) % 67 % 3 == 0

    model = Watched()
    options = {"accumulate_grad_batches": 3, "val_check_interval": 15, "check_val_every_n_epoch": None}
    make_trainer(ModelCheckpoint(tmp_path, save_top_k=-1), max_epochs=4, **options).fit(model, ones(67), ones(1))
    saved = sorted(torch.load(path)["global_step"] for path in tmp_path.glob("*.ckpt"))
    assert model.validated == saved == list(range(5, 93, 5))


@pytest.mark.parametrize(
    ("data", "options", "steps"),
    [
        (stream(4, overstated=True), {}, [4, 8]),
        (stream(5), {"accumulate_grad_batches": 2}, [3, 6]),
        (stream(5), {"val_check_interval": 2}, [2, 4, 7, 9]),
        (ones(3), {"max_epochs": 5, "val_check_interval": 5, "check_val_every_n_epoch": None}, [5, 10, 15]),
        (ones(10), {"max_epochs": 3, "accumulate_grad_batches": 3, "val_check_interval": "4 steps"}, [4, 8, 12]),
        (ones(4, 4), {"val_check_interval": "10 samples"}, [3, 5, 8]),
        (ones(3), {"check_val_every_n_epoch": "2 steps"}, [2, 4, 6]),
        (ones(3), {"check_val_every_n_epoch": "2 epochs"}, [6]),
        (ones(5), {"val_check_interval": 0.4}, [2, 4, 7, 9]),
        (ones(4), {"val_check_interval": np.int64(2)}, [2, 4, 6, 8]),
        (ones(4), {"val_check_interval": np.float32(0.5)}, [2, 4, 6, 8]),
        (ones(3), {"limit_val_batches": 0}, []),
        (ones(3), {"max_steps": 4}, [3]),
    ],
)
def test_steps_of_validation(data, options, steps):
    assert validated(data, **{"max_epochs": 2, **options}) == steps


def test_validating_after_every_batch_loses_no_gradient():
    model = Tally()
    make_trainer(max_epochs=1, accumulate_grad_batches=4, val_check_interval=1).fit(
        model, numbers([1, 2, 3, 6]), ones(1)
    )
    assert (model.w.item(), model.validated) == (3, [1])


@pytest.mark.parametrize("interval", ["1 min", "00:00:01:00", timedelta(minutes=1), {"seconds": 60}])
def test_an_interval_in_time_does_not_drift(monkeypatch, interval):
    model = Tally()
    monkeypatch.setattr(time, "monotonic", lambda: 25.0 * len(model.seen))
    make_trainer(max_epochs=2, val_check_interval=interval).fit(model, ones(6), ones(1))
    assert model.validated == [3, 5, 8, 10, 12]


@pytest.mark.parametrize(
    ("start", "name", "value", "steps"),
    [
        ({"limit_val_batches": 0}, "limit_val_batches", 1.0, [12, 16]),
        ({}, "limit_val_batches", 0, [4, 8]),
        ({"check_val_every_n_epoch": 100}, "check_val_every_n_epoch", 1, [12, 16]),
        ({}, "val_check_batch", 2, [4, 8, 10, 12, 14, 16]),
    ],
)
def test_a_callback_can_change_when_validation_runs(start, name, value, steps):
    def change(trainer, module):
        if trainer.current_epoch == 2:
            setattr(trainer, name, value)

    assert validated(ones(4), LambdaCallback(on_train_epoch_start=change), max_epochs=4, **start) == steps
