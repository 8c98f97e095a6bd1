import pytest
import torch

from tests.callbacks.averaging.nets import Net, assert_same, one_cycle, rows
from tests.kit import halving, make_trainer, plateau
from truestep.callbacks import Callback, EMAWeightAveraging, ModelCheckpoint, StochasticWeightAveraging

SETUPS = {
    "ema": (lambda: EMAWeightAveraging(decay=0.7, update_every_n_steps=2, update_starting_at_step=4), None),
    "ema by epoch": (lambda: EMAWeightAveraging(None, False, 0.7, "7 samples", None, 1), halving()),
    "swa": (lambda: StochasticWeightAveraging(0.01, 2, 2), None),
    "swa after a plateau": (lambda: StochasticWeightAveraging(0.01, 2, 2), plateau()),
    "swa after one cycle": (lambda: StochasticWeightAveraging([0.01, 0.02], 2, 2), one_cycle),
    "swa in steps": (lambda: StochasticWeightAveraging(0.01, "4 steps", "20 samples", update_every="2 steps"), None),
    "swa without rates": (lambda: StochasticWeightAveraging(None, 2), one_cycle),
}
pytestmark = [pytest.mark.parametrize("setup", SETUPS), pytest.mark.filterwarnings("error:.*not exact")]


class Hooked(Net):
    def on_train_epoch_start(self):
        """A resume runs this hook again, between a second capture and restore."""


class SaveEverywhere(Callback):
    def __init__(self):
        self.paths = []

    def save(self, trainer, *args):
        self.paths.append(f"{len(self.paths)}.ckpt")
        trainer.save_checkpoint(self.paths[-1])

    on_train_epoch_start = on_train_batch_end = on_validation_batch_end = on_validation_end = on_train_epoch_end = save


def fit(setup, *callbacks, path=None, **options):
    make, schedule = SETUPS[setup]
    model = Hooked(schedule)
    make_trainer(make(), *callbacks, **options).fit(model, rows(), rows(4, shuffle=False), ckpt_path=path)
    return model


def test_from_every_point_of_a_run(setup):
    whole = fit(setup, saver := SaveEverywhere(), max_epochs=3)
    for path in saver.paths:
        resumed = fit(setup, path=path, max_epochs=3)
        assert_same(resumed, whole)
        assert resumed.scores.items() <= whole.scores.items()


@pytest.mark.parametrize("steps", [2, 6, 8])
def test_from_the_final_checkpoint_into_the_same_and_a_longer_run(setup, steps):
    short = fit(setup, ModelCheckpoint(".", save_last=True), max_steps=steps)
    assert_same(short, torch.load("last.ckpt")["state_dict"])
    for limit, whole in ((steps, short), (11, fit(setup, max_steps=11))):
        assert_same(fit(setup, path="last.ckpt", max_steps=limit), whole)


def test_with_16_bit_weights(setup):
    fit(setup, ModelCheckpoint(".", save_last=True), max_epochs=3, precision="bf16-true")
    resumed, whole = (fit(setup, path=path, max_epochs=4, precision="bf16-true") for path in ("last.ckpt", None))
    assert_same(resumed, whole)
