"""One loader's position, and the way back to it for each kind of loader."""

import copy
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, IterDataPipe

from truestep.data.batched import batched_fetches
from truestep.data.fingerprint import Witness, fingerprint, matches, witness
from truestep.data.workers import EndMarked, WorkerCrew, iterate_shielded
from truestep.runtime.randomness import RandomState, capture_random, find_generators, restore_random
from truestep.utilities.rank_zero import rank_zero_only

_END = object()


def cursor_for(loader: Any, resumable: bool) -> "Cursor":
    """The cursor for this kind of loader. One that is not `resumable` is only ever restored between passes."""
    if hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict"):
        return StatefulCursor(loader, resumable)
    if _iterates_like_torch(loader) and not isinstance(loader.dataset, IterableDataset):
        return IndexCursor(loader, resumable)
    return ReplayCursor(loader, resumable)


def _iterates_like_torch(loader: Any) -> bool:
    names = ("__iter__", "_get_iterator", "_index_sampler", "collate_fn", "batch_sampler")
    return isinstance(loader, DataLoader) and all(
        getattr(type(loader), name, None) is getattr(DataLoader, name, None) for name in names
    )


def _settings_of(loader: Any) -> dict[str, float]:
    attributes = getattr(getattr(loader, "dataset", None), "__dict__", {})
    return {name: value for name, value in attributes.items() if type(value) in (bool, int, float) and name[0] != "_"}


class IndexTap:
    """Passes a sampler's indices on, noting the random states that they were drawn from."""

    def __init__(self, sampler: Any, generators: dict[str, Any], wrap: bool) -> None:
        self.sampler, self.generators, self.wrap = sampler, generators, wrap
        self.issued: deque[Any] = deque()
        """Indices handed to the loader whose batches have not come back yet."""
        self.before_iter: RandomState | None = None
        self.before_first: RandomState | None = None
        self.prepared: Iterator[Any] | None = None
        self.stopped = False

    def __iter__(self) -> Iterator[Any]:
        self.issued.clear()
        self.stopped = False
        if self.prepared is not None:
            return self.prepared
        self.before_iter, self.before_first = capture_random(self.generators), None
        return self.follow(iter(self.sampler))

    def follow(self, order: Iterator[Any]) -> Iterator[Any]:
        if self.before_first is None:
            self.before_first = capture_random(self.generators)
        for indices in order:
            self.issued.append(indices)
            yield [indices] if self.wrap else indices
            if self.stopped:
                return


class Cursor:
    """An iterable over a loader that knows where it is. `iter()` opens a pass."""

    repeatable = True
    """Whether a pass can be opened and thrown away without losing data."""
    indices: Any = ()
    """The sampler's indices of the last batch, where there is a sampler."""

    def __init__(self, loader: Any, resumable: bool) -> None:
        self.loader, self.resumable = loader, resumable
        self.workers: int = getattr(loader, "num_workers", 0) if isinstance(loader, DataLoader) else 0
        self.persistent: bool = self.workers > 0 and loader.persistent_workers
        self.generators: dict[str, Any] = {}
        self.count = 0
        """The batches drawn in this pass."""
        self._iterator: Iterator[Any] | None = None
        self._stand_in: Any = None
        self._started: RandomState | None = None
        """The random state from which the iterator, and so each worker, was seeded."""
        self._worker_states: dict[int, RandomState] = {}
        self._settings: dict[str, float] = {}
        """The dataset's plain numbers as the workers copied them."""
        self._tap: IndexTap | None = None
        self._restored_early: list[str | None] = []

    def __iter__(self) -> "Cursor":
        self.count, self.generators = 0, find_generators(self.loader)
        self._open()
        return self

    def __next__(self) -> Any:
        raise NotImplementedError

    def _open(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """End the pass."""
        if self.persistent and self._iterator is not None and self._tap is not None:
            # The workers finish what was prefetched either way, and the next pass starts from their state after it.
            self._tap.stopped = True
            for delivery in self._iterator:
                self._receive(delivery)
        self._iterator = None
        if not self.persistent:
            self._stand_in = None

    def shut_down(self) -> None:
        """Let persistent workers go as well."""
        self._iterator = self._stand_in = None

    def mark(self) -> dict[str, Any]:
        """The position, cheaply enough to take before every fetch. `export` makes it plain data."""
        return {
            "open": self._iterator is not None,
            "count": self.count,
            "started": self._started,
            "worker_states": self._worker_states,
            "settings": self._settings,
        }

    def export(self, mark: dict[str, Any]) -> dict[str, Any]:
        last = {"last": fingerprint(mark["last"])} if "last" in mark else {}
        return {**mark, **last, "kind": type(self).__name__, "workers": self.workers}

    def head_start(self, state: dict[str, Any], first_epoch: bool, looked_ahead: bool) -> None:
        """Do the part of `restore` that the first run did before its hooks could change the dataset."""
        if self.workers and (self.persistent or first_epoch) and not self._changed_settings(state):
            self._restored_early.append(self.restore(state))

    def restore(self, state: dict[str, Any]) -> str | None:
        """Go back to an exported position. Gives the reason, if what follows may differ from the first run."""
        if self._restored_early:
            return self._restored_early.pop()
        self.generators, self._started = find_generators(self.loader), state["started"]
        same_workers = state["workers"] == self.workers
        self._worker_states = state["worker_states"] if same_workers else {}
        reason = self._restore(state)
        if not same_workers:
            return f"a loader has {self.workers} workers and had {state['workers']}"
        if self.workers and not self.loader.in_order:
            return "a loader has `in_order=False`"
        if (state["open"] or self.persistent) and (changed := self._changed_settings(state)):
            return f"the loader's workers had started with other values of the dataset's {changed}"
        return reason

    def _changed_settings(self, state: dict[str, Any]) -> list[str]:
        now = _settings_of(self.loader)
        return [name for name, then in state.get("settings", {}).items() if repr(now.get(name)) != repr(then)]

    def _restore(self, state: dict[str, Any]) -> str | None:
        raise NotImplementedError

    def seek(self, count: int) -> None:
        """Open a pass and go past `count` batches, when only the position is known."""
        deque(islice(iter(self), count), maxlen=0)

    def _new_tap(self, placeholders: int = 0) -> IndexTap:
        batched = self.loader.batch_sampler is not None
        sampler = self.loader.batch_sampler if batched else self.loader.sampler
        self._tap = tap = IndexTap(sampler, self.generators, wrap=placeholders > 0 and not batched)
        if isinstance(self.loader.dataset, IterableDataset):
            tap.issued = deque(maxlen=0)  # A stream's indices mean nothing.
        self._stand_in = self._loader_with(placeholders, **{"batch_sampler" if batched or tap.wrap else "sampler": tap})
        return tap

    def _start_with(self, tap: IndexTap, order: Iterator[Any]) -> None:
        if self._started is not None:
            restore_random(self._started, self.generators)
        tap.prepared = order
        self._iterator = batched_fetches(self.loader, iter(self._stand_in))
        tap.prepared = None

    def _loader_with(self, placeholders: int = 0, **changes: Any) -> Any:
        """A shallow copy of the DataLoader with the same order and random stream, whose workers report their state."""
        if self.workers:
            unbatched = placeholders > 0 and self.loader.batch_sampler is None
            init, collate = self.loader.worker_init_fn, self.loader.collate_fn
            crew = WorkerCrew(init, collate, self._worker_states, placeholders, unbatched)
            if self.persistent and isinstance(self.loader.dataset, IterableDataset):
                if self.loader.batch_sampler is not None:
                    crew.fewest = self.loader.batch_size if self.loader.drop_last else 1
                changes.update(dataset=EndMarked(self.loader.dataset), drop_last=False)
            changes.update(worker_init_fn=crew.init, collate_fn=crew.collate)
            self._settings = _settings_of(self.loader)
        stand_in = copy.copy(self.loader)
        vars(stand_in).update(changes, _iterator=None)
        return stand_in

    def _start_idle(self) -> None:
        """Start persistent workers as the first run had them between two passes."""
        self._start_with(self._new_tap(), iter(()))
        self._iterator = None

    def _receive(self, delivery: Any) -> Any:
        batch, report = delivery
        if report.random is not None:
            self._worker_states = {**self._worker_states, report.worker: report.random}
        return batch


class StatefulCursor(Cursor):
    """A loader with `state_dict` and `load_state_dict` keeps its own position."""

    repeatable = False
    _used = False

    def _open(self) -> None:
        self._iterator, self._used = (iterate_shielded if self.workers else iter)(self.loader), True

    def __next__(self) -> Any:
        assert self._iterator is not None
        batch = next(self._iterator, _END)
        if batch is _END and not self.count:
            # The last pass stopped at the stated length, so the loader only now saw its end and rewound.
            self._open()
            batch = next(self._iterator, _END)
        if batch is _END:
            raise StopIteration
        self.count += 1
        return batch

    def mark(self) -> dict[str, Any]:
        # Asking torchdata's loader for its state before it has an iterator would make one.
        return {**super().mark(), "state": copy.deepcopy(self.loader.state_dict()) if self._used else None}

    def _restore(self, state: dict[str, Any]) -> str | None:
        if state["state"] is not None:
            self.loader.load_state_dict(state["state"])
            self._open()  # Some loaders apply the state only when they are iterated.
            self.count = state["count"]
        if not state["open"]:
            self.close()
        return "a stateful loader does not keep its workers' random state" if self.workers else None


class IndexCursor(Cursor):
    """A map-style DataLoader. To resume, its order is drawn again and indices are skipped, so nothing is loaded."""

    def _open(self) -> None:
        if self._stand_in is None or not self.persistent:
            self._worker_states = {}
            self._started = capture_random(self.generators) if self.workers else None
            self._new_tap()
        self._iterator, self.indices = batched_fetches(self.loader, iter(self._stand_in)), ()

    def __next__(self) -> Any:
        assert self._iterator is not None and self._tap is not None
        batch = next(self._iterator)
        self.count += 1
        self.indices = self._tap.issued.popleft()
        return self._receive(batch) if self.workers else batch

    def mark(self) -> dict[str, Any]:
        mark, tap = super().mark(), self._tap
        if tap is not None and mark["open"]:
            mark["order"] = (tap.before_iter, tap.before_first, len(tap.issued), self.indices)
        return mark

    def export(self, mark: dict[str, Any]) -> dict[str, Any]:
        if "order" in mark:
            mark = {**mark, "order": mark["order"][:3], "last": witness(mark["order"][3])}
        return super().export(mark)

    def _restore(self, state: dict[str, Any]) -> str | None:
        if not state["open"]:
            if self.persistent and self._started is not None:
                self._start_idle()
            return None
        count = self.count = state["count"]
        placeholders = count % self.workers if self.workers else 0
        tap = self._new_tap(placeholders)
        tap.before_iter, tap.before_first, prefetched = state["order"]
        assert tap.before_iter is not None
        restore_random(tap.before_iter, self.generators)
        order = iter(tap.sampler)
        if tap.before_first is not None:
            restore_random(tap.before_first, self.generators)
        if count:
            self.indices = next(islice(order, count - 1, None), ())
        ahead = list(islice(order, prefetched))
        self._start_with(tap, chain([[]] * placeholders, tap.follow(chain(ahead, order))))
        assert self._iterator is not None
        deque(islice(self._iterator, placeholders), maxlen=0)
        if count and not matches(state["last"], witness(self.indices)):
            return "the sampler gave another order than before: the data or batch size changed, or it has private state"
        return None

    def seek(self, count: int) -> None:
        now = capture_random(find_generators(self.loader))
        position = {"open": True, "count": count, "order": (now, now, 0), "last": []}
        self.restore({**position, "started": now, "workers": self.workers, "worker_states": {}})


class ReplayCursor(Cursor):
    """Any other iterable. To resume, it is run again from the start of the pass."""

    known_random: RandomState | None = None
    """The state before the next fetch, when the feed has just captured it anyway."""

    def __init__(self, loader: Any, resumable: bool) -> None:
        super().__init__(loader, resumable)
        self.repeatable = not isinstance(loader, Iterator)
        self._reports = self.workers > 0 and _iterates_like_torch(loader)
        if self.persistent and isinstance(loader.dataset, IterDataPipe):  # torch seeds and shards these by their type.
            self._reports = False
        self._head: list[Any] | None = None
        """What `head_start` fetched, if it opened the pass."""
        self._earlier = 0
        """What earlier passes drew from an iterator that never starts over."""
        self._workers_at_open: dict[int, RandomState] = {}
        self._before_first: RandomState | None = None
        self._before_last: RandomState | None = None
        self._last: Witness = []

    def __iter__(self) -> Cursor:
        self._earlier += 0 if self.repeatable else self.count
        return super().__iter__()

    def _open(self) -> None:
        self.known_random = None
        if self._stand_in is not None and self.persistent:
            self._iterator = iter(self._stand_in)
        else:
            self._worker_states = {}
            self._started = capture_random(self.generators)
            self._start_from(None)
        self._workers_at_open = self._worker_states

    def _start_from(self, state: RandomState | None) -> None:
        if state is not None:
            restore_random(state, self.generators)
        if self._reports and self.persistent:
            self._new_tap()
        else:
            self._stand_in = self._loader_with() if self._reports else self.loader
        self._iterator = iter(self._stand_in)

    def __next__(self) -> Any:
        before = None
        if self.resumable and not self.workers:
            before, self.known_random = self.known_random or capture_random(self.generators), None
        batch = self._fetch()
        if self.resumable:
            self._before_last, self._last = before, witness(batch)
            if self.count == 1:
                self._before_first = before
        return batch

    def _fetch(self) -> Any:
        assert self._iterator is not None
        batch = next(self._iterator)
        while self._reports and not batch[1].has_batch:
            self._receive(batch)
            batch = next(self._iterator)
        self.count += 1
        return self._receive(batch) if self._reports else batch

    def head_start(self, state: dict[str, Any], first_epoch: bool, looked_ahead: bool) -> None:
        super().head_start(state, first_epoch, looked_ahead)
        if first_epoch and not self.workers and state["open"] and state["count"]:
            self.generators = find_generators(self.loader)
            self._start_from(state["started"])
            restore_random(state["fetches"][0], self.generators)
            assert self._iterator is not None
            self._head = list(islice(self._iterator, looked_ahead))

    def mark(self) -> dict[str, Any]:
        mark = super().mark()
        mark.update(earlier=self._earlier, last=self._last, fetches=(self._before_first, self._before_last))
        if mark["open"]:
            mark["worker_states"] = self._workers_at_open
        return mark

    def _restore(self, state: dict[str, Any]) -> str | None:
        from tqdm.auto import tqdm

        self._earlier, count = state["earlier"], state["count"]
        unreported = "a loader that iterates in its own way has persistent workers"
        if self.repeatable and not state["open"]:
            if not self.persistent or self._started is None:
                return None
            if not self._reports:
                return unreported
            self._start_idle()
            return None
        self._workers_at_open, head, self._head = self._worker_states, self._head, None
        if head is None:
            self._start_from(self._started)
        self._before_first, self._before_last = state["fetches"]
        puts_back = {self._earlier: self._before_first, self._earlier + count - 1: self._before_last} if count else {}
        batches = range(self._earlier + count)
        try:
            for index in tqdm(batches, "Replaying data", leave=False, delay=1, disable=rank_zero_only.rank > 0):
                if before := puts_back.get(index):
                    restore_random(before, self.generators)
                batch = head.pop() if head else self._fetch()
        except StopIteration:
            return "the data ended before the saved position"
        finally:
            self.count = count
        if not state["open"]:
            self.close()
        if count and self.resumable:
            self._last = witness(batch)
            if not matches(state["last"], self._last):
                return "replaying the data gave another batch than before: it is live, or has private or shared state"
        return unreported if self.persistent and not self._reports else None
