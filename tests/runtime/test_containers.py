import enum
from collections import OrderedDict, UserDict, UserList, defaultdict, deque, namedtuple
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import MappingProxyType

import pytest
import torch

from tests.kit import Tally, make_trainer
from truestep.runtime.containers import batch_size, move_data_to_device

X = torch.ones(2)
Point = namedtuple("Point", "label x")


@dataclass(frozen=True, slots=True)
class Frozen:
    x: object
    derived: int = field(init=False, default=3)


class Tagged(UserDict):
    def __init__(self, x, tag):
        super().__init__(x=x)
        self.tag = tag


class Series(Sequence):
    def __init__(self, items):
        self.items = list(items)

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


@pytest.mark.parametrize(
    ("batch", "find"),
    [
        *((kind([X]), lambda b: b[0]) for kind in (list, tuple, deque, UserList, Series)),
        *((kind({"x": X}), lambda b: b["x"]) for kind in (dict, OrderedDict, UserDict, MappingProxyType)),
        (defaultdict(list, x=X), lambda b: b["x"] if b.default_factory is list else None),
        (Tagged(X, 7), lambda b: b["x"] if b.tag == 7 else None),
        (Point("a", X), lambda b: b.x),
        (Frozen(X), lambda b: b.x),
        ({"a": ["text", Frozen((None, X))]}, lambda b: b["a"][1].x[1]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_batch_is_moved_in_its_own_shape_and_the_original_stays(batch, find):
    moved = move_data_to_device(batch, "meta")
    assert type(moved) is type(batch) and find(moved).is_meta and find(batch) is X
    assert batch_size(batch) == 2


def test_an_object_moves_itself():
    class InPlace:
        def to(self, device):
            self.device = device

    assert move_data_to_device([InPlace()], "meta")[0].device == torch.device("meta")


class Queue:
    def __init__(self):
        self.left = [1, 2]

    def __iter__(self):
        while self.left:
            yield self.left.pop()


class NotIterable:
    def __iter__(self):
        raise NotImplementedError


@pytest.mark.filterwarnings("ignore:.*nested")
@pytest.mark.parametrize(
    "make", [Queue, NotIterable, lambda: enum.Flag("Kind", ["a"]).a, lambda: torch.nested.nested_tensor([X, X])]
)
def test_an_unusual_batch_reaches_the_step_untouched(make):
    class Takes(Tally):
        def training_step(self, batch, batch_idx):
            assert getattr(batch[0], "left", True)
            return -self.w

    model = Takes()
    make_trainer(max_epochs=1).fit(model, iter([(make(), X)]))
    assert model.w == 1
