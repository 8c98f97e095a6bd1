import gc

import pytest
import torch
from torch.utils.data import DataLoader

from tests.kit import kit_for, make_trainer, ones
from tests.tuner.subjects import Bowl
from truestep.callbacks import BatchSizeFinder
from truestep.tuner import Tuner
from truestep.utilities.exceptions import InvalidArgument, MisconfigurationException


@pytest.fixture(autouse=True)
def quick_garbage_collection():
    gc.freeze()
    yield
    gc.unfreeze()


def search(model, trainer=None, **options):
    return Tuner(trainer or make_trainer(max_epochs=1)).scale_batch_size(model, **options)


@pytest.mark.parametrize(
    ("room", "options", "size"),
    [
        (100, {}, 64),
        (100, {"mode": "binsearch"}, 95),
        (100, {"mode": "binsearch", "margin": 0}, 100),
        (5, {"init_val": 32}, 4),
        (5, {"init_val": 32, "mode": "binsearch", "margin": 0}, 5),
        (999, {}, 300),
        (999, {"init_val": 512}, 300),
        (999, {"max_val": 50}, 50),
        (999, {"max_trials": 3}, 8),
    ],
)
def test_the_size_found_is_one_that_ran(room, options, size):
    model = Bowl(rows=300, room=room)
    assert search(model, **options) == model.batch_size == size and size in model.sizes and model.w.item() == 0


def test_validation_must_fit_too():
    class Tight(Bowl):
        val_dataloader = Bowl.train_dataloader

        def validation_step(self, batch, batch_idx):
            self.validated.append(len(batch))
            if len(batch) > 4:
                raise torch.OutOfMemoryError

    model = Tight()
    model.validated = []
    assert search(model) == 4 and model.validated == [2, 2, 2, 4, 4, 4, 8]


@pytest.mark.parametrize("options", [{"limit_train_batches": 0.25}, {"val_check_interval": 3}])
def test_the_size_leaves_enough_batches_for_the_plan(options):
    class Validated(Bowl):
        val_dataloader = Bowl.train_dataloader

        def validation_step(self, batch, batch_idx):
            pass

    assert search(Validated(), make_trainer(max_epochs=1, **options)) == 8


def test_no_size_fits():
    model = Bowl(batch_size=7, room=0)
    with pytest.raises(torch.OutOfMemoryError, match="even with `batch_size` at 1"):
        search(model)
    assert model.batch_size == 7


def test_a_size_that_the_loaders_ignore_is_an_error():
    class Deaf(Bowl):
        def train_dataloader(self):
            return ones(32)

    with pytest.raises(MisconfigurationException, match="stayed at"):
        search(Deaf())


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"batch_arg_name": "absent"}, MisconfigurationException, "absent"),
        ({"train_dataloaders": ones(1)}, MisconfigurationException, "passed in"),
        ({"mode": "guess"}, InvalidArgument, "guess"),
        ({"method": "train"}, InvalidArgument, "method"),
        ({"init_val": 0}, InvalidArgument, "init_val"),
        ({"margin": 1}, InvalidArgument, "margin"),
    ],
)
def test_bad_input_is_refused_before_any_step(options, error, words):
    model = Bowl()
    with pytest.raises(error, match=words):
        search(model, **options)
    assert not model.sizes


def test_the_size_changes_between_epochs_only():
    class Later(BatchSizeFinder):
        def on_fit_start(self, *args):
            pass

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                self.scale_batch_size(trainer, module)
                module.sizes.clear()

    class Inside(Later):
        def on_train_batch_end(self, trainer, module, *args):
            self.scale_batch_size(trainer, module)

    model, finder = Bowl(room=20), Later()
    make_trainer(finder, max_epochs=3).fit(model)
    assert model.sizes == [16] * 4 and finder.optimal_batch_size == 16
    with pytest.raises(MisconfigurationException, match="between epochs"):
        make_trainer(Inside(), max_epochs=1).fit(Bowl())


def test_lightning_returns_a_size_that_does_not_fit():
    sizes = []
    for library in ("truestep", "lightning.pytorch"):
        kit = kit_for(library)

        class Small(kit.Tally):
            batch_size = 2

            def on_train_batch_start(self, batch, batch_idx):
                if len(batch) > 5:
                    raise torch.OutOfMemoryError("CUDA out of memory.")

            def train_dataloader(self):
                return DataLoader(torch.ones(200), self.batch_size)

            val_dataloader = train_dataloader

        tuner = pytest.importorskip(f"{library}.tuner").Tuner(kit.make_trainer(max_epochs=1))
        sizes.append(tuner.scale_batch_size(Small(), init_val=32))
    assert sizes == [4, 32]
