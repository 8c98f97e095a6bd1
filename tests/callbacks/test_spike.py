import json
import math
import pickle
import random
from pathlib import Path

import pytest

from tests.callbacks.backbone import BOTH, OURS, THEIRS, saver
from tests.kit import ones
from truestep.callbacks import SpikeDetection
from truestep.callbacks.spike import TrainingSpikeException
from truestep.utilities.exceptions import InvalidArgument, MisconfigurationException


def spike_in(kit, losses, options=None, *callbacks, ckpt_path=None, batches=None, **flags):
    """The message that these losses end a run with, or None."""
    batches = batches or len(losses)

    class Scripted(kit.Tally):
        def training_step(self, batch, batch_idx):
            return self.w * 0 + losses[self.current_epoch * batches + batch_idx]

    detector = kit.callbacks.SpikeDetection(**options or {})
    trainer = kit.make_trainer(detector, *callbacks, max_epochs=len(losses) // batches, **flags)
    try:
        trainer.fit(Scripted(), ones(batches), ckpt_path=ckpt_path)
    except RuntimeError as error:
        assert type(error).__name__ == "TrainingSpikeException"
        return str(error), trainer.current_epoch
    return None


@pytest.mark.parametrize("seed", range(20))
def test_spikes_are_lightnings(seed):
    pick = random.Random(seed).choice
    options = {
        "mode": pick(["min", "min", "max"]),
        "window": pick([1, 2, 5]),
        "warmup": pick([0, 1, 3]),
        "atol": pick([None, 1.1, 5.1]),
        "rtol": pick([None, 0.51, 2.01]),
        "finite_only": pick([True, False]),
    }
    losses = [1] + [pick([1, 1, 1, 2, 2, 3, 0.5, 9, 9, -4]) for _ in range(11)]
    losses[pick([5, 8, 10, 11])] = pick([1, 1, math.nan])
    assert spike_in(OURS, losses, options, batches=6) == spike_in(THEIRS, losses, options, batches=6)


@pytest.mark.parametrize("path", [None, "folder", "folder/bad.json"])
def test_the_file_is_lightnings(path, tmp_path, monkeypatch):
    files = []
    for kit in BOTH:
        (home := tmp_path / kit.lib.__name__).mkdir()
        monkeypatch.chdir(home)
        assert spike_in(kit, [1, 1, 1, 9], {"exclude_batches_path": path}, default_root_dir="root")
        files.append({file: file.read_text() for file in Path().rglob("*.json")})
    assert files[0] == files[1]
    assert list(map(json.loads, files[0].values())) == [[2, 3]]


def test_a_resumed_run_remembers_the_losses():
    losses = [1, 1, 1, 1, 2.5, 4.5, 1, 9]
    expected = spike_in(OURS, losses, None, saver(OURS), batches=4)
    assert expected == ("Training spike detected in batch 1", 1)
    for path in Path("saved").iterdir():
        assert spike_in(OURS, losses, batches=4, ckpt_path=path) == expected
    assert not spike_in(OURS, losses, {"rtol": 50}, batches=4, ckpt_path="saved/04-epoch.ckpt")
    assert spike_in(THEIRS, losses, None, saver(THEIRS), batches=4) == expected
    with pytest.raises(AttributeError, match="running"):
        spike_in(THEIRS, losses, batches=4, ckpt_path="saved/04-epoch.ckpt")


@pytest.mark.parametrize(
    ("losses", "options"), [([1, 1], {"warmup": 0}), ([3, math.nan, 9], {"warmup": 2, "mode": "max"})]
)
def test_a_loss_that_is_no_worse_than_the_last_finite_one_is_no_spike(losses, options):
    assert [bool(spike_in(kit, losses, {"rtol": None, **options})) for kit in BOTH] == [False, True]


def test_a_change_of_accumulation_is_no_spike():
    for kit, stops in zip(BOTH, (False, True), strict=True):
        schedule = kit.callbacks.GradientAccumulationScheduler({0: 8, 1: 1})
        assert bool(spike_in(kit, [1] * 18, {"warmup": 0}, schedule, batches=9)) == stops


def test_manual_optimization_must_return_the_loss():
    model = OURS.Tally()
    model.automatic_optimization, model.training_step = False, lambda batch, batch_idx: None
    with pytest.raises(MisconfigurationException, match="return the loss"):
        OURS.make_trainer(SpikeDetection(), max_epochs=1).fit(model, ones(1))


def test_the_exception_crosses_processes():
    assert str(pickle.loads(pickle.dumps(TrainingSpikeException(3)))) == "Training spike detected in batch 3"


@pytest.mark.parametrize("options", [{"mode": "low"}, {"window": 0}])
def test_bad_arguments_are_refused(options):
    with pytest.raises(InvalidArgument, match=next(iter(options))):
        SpikeDetection(**options)


def test_a_steady_loss_stays_steady_where_the_window_changes_size():
    assert spike_in(OURS, [1.0] * 10, {"rtol": 0.1}, batches=5, accumulate_grad_batches=4) is None
