"""Drawing from several loaders at once."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from truestep.runtime.containers import map_leaves
from truestep.utilities.exceptions import InvalidArgument

MODES = ("min_size", "max_size_cycle", "max_size", "sequential")


class CombinedLoader:
    """Loaders in any nesting of lists, tuples and dicts. Iterating gives `(batch, batch_idx, dataloader_idx)`.

    `min_size` ends with the shortest loader. `max_size_cycle` ends with the longest and starts the others again;
    `max_size` gives None for those instead. `sequential` runs through one loader after the other.
    """

    def __init__(self, iterables: Any, mode: str = "min_size") -> None:
        if mode not in MODES:
            raise InvalidArgument(f"`mode` is one of {list(MODES)}, but received {mode!r}.")
        self._iterables, self._mode = iterables, mode
        self._flattened: list[Any] = []
        map_leaves(iterables, _is_loader, self._flattened.append)
        self._limits: list[float] | None = None
        self._walk: Walk | None = None

    @property
    def iterables(self) -> Any:
        return self._iterables

    @property
    def flattened(self) -> list[Any]:
        return self._flattened

    @flattened.setter
    def flattened(self, loaders: list[Any]) -> None:
        self._check_count("flattened", loaders)
        self._iterables, self._flattened = self.nest(loaders), loaders

    @property
    def limits(self) -> list[float] | None:
        """The most batches to count from each loader."""
        return self._limits

    @limits.setter
    def limits(self, limits: float | list[float] | None) -> None:
        if isinstance(limits, int | float):
            limits = [limits] * len(self._flattened)
        if limits is not None:
            self._check_count("limits", limits)
        self._limits = limits

    @property
    def sampler(self) -> Any:
        return self.nest([getattr(loader, "sampler", None) for loader in self._flattened])

    @property
    def batch_sampler(self) -> Any:
        return self.nest([getattr(loader, "batch_sampler", None) for loader in self._flattened])

    def nest(self, items: list[Any]) -> Any:
        """One item for each loader, in the shape that the loaders were given in."""
        remaining = iter(items)
        return map_leaves(self._iterables, _is_loader, lambda _: next(remaining))

    def __iter__(self) -> "CombinedLoader":
        self._walk = Walk(self, self._flattened, self._limits or [math.inf] * len(self._flattened)).start()
        return self

    def __next__(self) -> tuple[Any, int, int]:
        if self._walk is None:
            raise RuntimeError("Call `iter()` on a CombinedLoader before `next()`.")
        return next(self._walk)

    def __len__(self) -> int:
        limits = self._limits or [math.inf] * len(self._flattened)
        lengths = [min(length_of(loader), limit) for loader, limit in zip(self._flattened, limits, strict=True)]
        length = combined_length(self._mode, lengths)
        if length == math.inf:
            raise TypeError("This CombinedLoader has no length, because one of its loaders has none.")
        return int(length)

    def reset(self) -> None:
        """Let go of the iterators."""
        self._walk = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_walk": None}

    def _check_count(self, name: str, items: list[Any]) -> None:
        if len(items) != len(self._flattened):
            raise InvalidArgument(f"`{name}` needs {len(self._flattened)} items, one a loader, not {len(items)}.")


class Walk:
    """One pass over the sources of a CombinedLoader."""

    def __init__(self, combined: CombinedLoader, sources: Sequence[Iterable[Any]], limits: Sequence[float]) -> None:
        self.combined, self.sources, self.limits = combined, sources, limits
        self.iterators: list[Iterator[Any]] = []
        self.position = 0
        self.loader = 0
        self.loader_start = 0
        """In sequential mode, the position at which the present loader began."""
        self.exhausted: tuple[int, ...] = ()
        self._sequential = combined._mode == "sequential"
        self._single = _is_loader(combined.iterables)

    def start(self) -> "Walk":
        # A DataLoader draws from the global generator when iterated, so a later loader must not start early.
        self.iterators = [iter(source) for source in (self.sources[:1] if self._sequential else self.sources)]
        return self

    def mark(self) -> tuple[int, int, int, tuple[int, ...]]:
        return self.position, self.loader, self.loader_start, self.exhausted

    def restore(self, mark: Sequence[Any], iterators: Sequence[Iterator[Any]]) -> None:
        self.position, self.loader, self.loader_start, self.exhausted = mark
        self.iterators = list(iterators[self.loader : self.loader + 1] if self._sequential else iterators)

    def __next__(self) -> tuple[Any, int, int]:
        if self._sequential:
            batch = self._next_in_sequence()
        elif self._single:
            batch = next(self.iterators[0])
        else:
            batch = self.combined.nest([self._next_beside(index) for index in range(len(self.sources))])
        self.position += 1
        return batch, self.position - 1 - self.loader_start, self.loader

    def _next_in_sequence(self) -> Any:
        while self.iterators:
            if self.position - self.loader_start < self.limits[self.loader]:
                try:
                    return next(self.iterators[0])
                except StopIteration:
                    pass
            self.loader, self.loader_start = self.loader + 1, self.position
            self.iterators = [iter(source) for source in self.sources[self.loader : self.loader + 1]]
        raise StopIteration

    def _next_beside(self, index: int) -> Any:
        mode = self.combined._mode
        if mode == "max_size" and index in self.exhausted:
            return None
        try:
            return next(self.iterators[index])
        except StopIteration:
            self.exhausted = tuple({*self.exhausted, index})
            if mode == "min_size" or len(self.exhausted) == len(self.sources):
                raise
        if mode == "max_size":
            return None
        self.iterators[index] = iter(self.sources[index])
        try:
            return next(self.iterators[index])
        except StopIteration:
            raise InvalidArgument(
                f'Loader {index} has no batch left to cycle through in mode "max_size_cycle". '
                "Give one that can be iterated again, or choose another mode."
            ) from None


def length_of(loader: Any) -> float:
    """A loader's length, or infinity when it has none."""
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return math.inf


def combined_length(mode: str, lengths: Sequence[float]) -> float:
    return sum(lengths) if mode == "sequential" else (min if mode == "min_size" else max)(lengths, default=0)


def _is_loader(item: Any) -> bool:
    """Containers nest loaders, except a list or tuple of plain numbers or strings, which is data itself."""
    if isinstance(item, list | tuple):
        return bool(item) and all(isinstance(element, int | float | str) for element in item)
    return not isinstance(item, Mapping)
