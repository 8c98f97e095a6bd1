"""Loader workers whose random state travels with their batches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from truestep.runtime.randomness import RandomState, capture_random, find_generators, restore_random
from truestep.runtime.signals import obey_only_parent


def iterate_shielded(loader: Any) -> Any:
    """`iter(loader)`, with workers that leave signals to the trainer, for a loader that no copy can stand in for."""
    user_init = loader.worker_init_fn
    loader.worker_init_fn = partial(_start_worker, user_init)
    try:
        return iter(loader)
    finally:
        loader.worker_init_fn = user_init


def _start_worker(user_init: Callable[[int], None] | None, worker: int) -> None:
    obey_only_parent()
    if user_init is not None:
        user_init(worker)


@dataclass(slots=True)
class WorkerReport:
    """A class of its own, so that the thread that pins batches does not walk through the state."""

    worker: int
    random: RandomState | None
    has_batch: bool = True


class _End:
    """Follows a worker's last sample."""


class EndMarked(IterableDataset[Any]):
    """A stream that marks its end, so that a worker also reports what it drew after its last batch."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __iter__(self) -> Iterator[Any]:
        yield from self.dataset
        yield _End


@dataclass
class WorkerCrew:
    """Stands in for a loader's `worker_init_fn` and `collate_fn`. Each worker runs a copy of it."""

    user_init: Callable[[int], None] | None
    user_collate: Callable[[Any], Any]
    states: dict[int, RandomState]
    """What to put back in each worker when it starts."""
    placeholders: int = 0
    """How many workers get an empty first task, so that batch i stays on worker i mod W."""
    unbatched: bool = False
    """Whether each task is a single index, wrapped in a list so that a task can be empty."""
    fewest: int | None = None
    """For an `EndMarked` stream in batches, the fewest samples that make one."""
    _generators: dict[str, Any] = field(default_factory=dict)

    def init(self, worker: int) -> None:
        info = get_worker_info()
        assert info is not None
        if isinstance(info.dataset, EndMarked):
            object.__setattr__(info, "dataset", info.dataset.dataset)
        _start_worker(self.user_init, worker)
        dataset = info.dataset
        self._generators = find_generators((dataset, self.user_collate))
        if worker in self.states:
            restore_random(self.states[worker], self._generators)
        if self.placeholders and (fetch := getattr(dataset, "__getitems__", None)):
            # The worker has its own copy of the dataset, and a batched fetch need not cope with an empty task.
            def fetch_any(indices: list[Any]) -> Any:
                return [dataset[index] for index in indices] if self.unbatched or not indices else fetch(indices)

            object.__setattr__(dataset, "__getitems__", fetch_any)

    def collate(self, samples: Any) -> tuple[Any, WorkerReport]:
        info = get_worker_info()
        assert info is not None
        if info.id < self.placeholders:
            self.placeholders = 0
            return None, WorkerReport(info.id, None)
        has_batch = samples is not _End
        if self.fewest is not None and samples[-1] is _End:
            samples.pop()
            has_batch = len(samples) >= self.fewest
        batch = self.user_collate(samples[0] if self.unbatched else samples) if has_batch else None
        return batch, WorkerReport(info.id, capture_random(self._generators), has_batch)
