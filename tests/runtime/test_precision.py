import math

import pytest
import torch

from tests.kit import Tally, halving, make_trainer, numbers, ones
from truestep.plugins import MixedPrecision
from truestep.utilities.exceptions import InvalidArgument


def scaled(**options):
    return make_trainer(max_epochs=1, plugins=MixedPrecision("16-mixed", "cpu"), **options)


@pytest.mark.parametrize(
    ("precision", "stored", "computed"),
    [
        (64, torch.float64, torch.float64),
        ("32-true", torch.float32, torch.float32),
        ("16-true", torch.float16, torch.float16),
        ("bf16-true", torch.bfloat16, torch.bfloat16),
        ("bf16-mixed", torch.float32, torch.bfloat16),
    ],
)
def test_dtypes_in_training_and_prediction(precision, stored, computed):
    dtypes = set()

    class Model(Tally):
        def forward(self, batch):
            dtypes.add((self.w.dtype, batch.dtype, (batch[None] @ batch[None]).dtype))
            return super().forward(batch)

    model, trainer = Model(), make_trainer(max_epochs=1, precision=precision)
    trainer.fit(model, ones(2))
    trainer.predict(model, ones(1))
    assert (dtypes, model.w.item()) == ({(stored, stored, computed)}, 2)
    assert torch.get_default_dtype() == torch.float32
    with trainer.init_module():
        assert torch.nn.Linear(1, 1).weight.dtype == stored


def test_16_mixed_on_the_cpu_falls_back_and_says_so():
    with pytest.warns(UserWarning, match="bf16-mixed"):
        assert make_trainer(precision="16-mixed").precision == "bf16-mixed"


def test_a_dropped_update_takes_no_point_of_the_schedule():
    model, trainer = Tally(schedule=halving(interval="step")), scaled()
    trainer.fit(model, numbers([math.inf, 1, 1]))
    assert (model.w.item(), trainer.global_step, trainer.scaler.get_scale()) == (1.5, 3, 2**15)


def test_clipping_sees_unscaled_means():
    model = Tally()
    scaled(accumulate_grad_batches=2, gradient_clip_val=3).fit(model, numbers([1, 3, 8]))
    assert model.w.item() == pytest.approx(2 + 3)


@pytest.mark.parametrize(
    "make",
    [
        lambda: make_trainer(precision="8-true"),
        lambda: scaled(precision="bf16-mixed"),
        lambda: MixedPrecision("16-true", "cpu"),
        lambda: MixedPrecision("bf16-mixed", "cpu", torch.amp.GradScaler("cpu")),
    ],
)
def test_bad_input(make):
    with pytest.raises(InvalidArgument, match="16-mixed"):
        make()
