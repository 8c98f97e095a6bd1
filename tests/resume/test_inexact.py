"""What cannot be exact resumes at the right position, and says so once."""

import itertools
import random

import pytest
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.resume.kit import Net, Rows, Stateful, Stream, at, die, every_step, inexact_notices, job, loader, row
from truestep.callbacks import OnExceptionCheckpoint

_ticks = itertools.count()


class SharesTheGenerator(IterableDataset):
    def __iter__(self):
        left = list(range(24))
        while left:
            yield row(left.pop(random.randrange(len(left))))


class OwnIteration(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


def live():
    return DataLoader(Stream(24, lambda: next(_ticks) / 100), batch_size=4)


def private_sampler():
    return loader(sampler=random.Random(next(_ticks)).sample(range(24), 24))


def shifted(shift):
    data = loader(num_workers=1)
    data.dataset.shift = shift
    return data


CASES = {
    "live stream": (live, None, "another batch"),
    "shared generator": (lambda: DataLoader(SharesTheGenerator(), batch_size=4), None, "another batch"),
    "private sampler": (private_sampler, None, "another order"),
    "out of order": (lambda: loader(num_workers=2, in_order=False), None, "in_order=False"),
    "other worker count": (lambda: loader(num_workers=1), loader, "0 workers and had 1"),
    "other kind": (loader, Stateful, "same number and kind"),
    "other dataset": (lambda: shifted(1.0), lambda: shifted(2.0), "shift"),
    "stateful workers": (lambda: StatefulDataLoader(Rows(), 4, num_workers=1), None, "workers' random state"),
    "own iteration": (lambda: OwnIteration(Rows(), 4, num_workers=1, persistent_workers=True), None, "its own way"),
}


@pytest.mark.parametrize("case", CASES)
def test_data_that_cannot_be_repeated(case):
    before, after, reason = CASES[case]
    job(every_step(), data=before, crash=4)
    with inexact_notices() as notices:
        trainer = job(every_step(), data=after or before, ckpt="ck/4.ckpt", max_epochs=2)
    assert (len(trainer.lightning_module.fed), trainer.global_step) == (8, 12)
    assert len(notices) == 1 and reason in notices[0]


def test_exception_inside_a_step():
    job(OnExceptionCheckpoint("."), at("on_after_backward", 4, die), crash=99)
    with inexact_notices() as notices:
        trainer = job(OnExceptionCheckpoint("."), max_epochs=1)
    assert [ids[0] for ids in trainer.lightning_module.fed] == [16, 20]
    assert len(notices) == 1 and "inside a step" in notices[0]


def test_save_before_another_batch_end_hook():
    class HasHook(Net):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            pass

    job(at("on_train_batch_end", 4, lambda trainer: trainer.save_checkpoint("a.ckpt")), make=HasHook, max_steps=4)
    with inexact_notices() as notices:
        assert len(job(make=HasHook, ckpt="a.ckpt").lightning_module.fed) == 14
    assert len(notices) == 1 and "`on_train_batch_end` of module" in notices[0]
