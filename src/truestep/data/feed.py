"""The feed owns a pass over the data: its iterators, the look-ahead and the position."""

import math
from collections import deque
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from truestep.data.combined import CombinedLoader, Walk, combined_length, length_of
from truestep.data.cursors import IndexCursor, ReplayCursor, StatefulCursor, cursor_for
from truestep.runtime.randomness import RandomState, capture_random, find_generators, restore_random


class _Fetch(NamedTuple):
    """Where everything stood just before one fetch."""

    walk: tuple[Any, ...]
    cursors: list[dict[str, Any]]
    random: RandomState | None


class Feed:
    """Batches from a CombinedLoader, `lengths[i]` at most from each loader.

    Without a length it fetches one batch ahead, to know the last. A `resumable` feed can be restored in mid-pass.
    """

    def __init__(self, loaders: CombinedLoader, lengths: list[float], resumable: bool = False) -> None:
        self.loaders, self.lengths, self.resumable = loaders, lengths, resumable
        self.length = combined_length(loaders._mode, lengths)
        self.separate = loaders._mode == "sequential"
        """Whether each batch comes from one loader."""
        self.guarded = False
        """Whether a snapshot may be taken between a fetch and its step, and so needs the random state before it."""
        self.equal_shards = False
        """Whether every rank is sure to get the same number of batches."""
        self.is_last = False
        self._make_cursors()

    def _make_cursors(self) -> None:
        self.cursors = [cursor_for(loader, self.resumable) for loader in self.loaders.flattened]
        self._generators: dict[str, Any] = {}
        self._end_pass()

    def _end_pass(self) -> None:
        self._walk: Walk | None = None
        self._pass_length: float = 0
        self._ready: deque[tuple[tuple[Any, int, int], Any]] = deque()
        self._indices: Any = ()
        self._untrained: deque[_Fetch] = deque()

    @property
    def is_open(self) -> bool:
        return self._walk is not None

    @property
    def keeps_its_length(self) -> bool:
        """Whether the data cannot end before its stated length."""
        return all(isinstance(cursor, IndexCursor) for cursor in self.cursors)

    @property
    def repeatable(self) -> bool:
        return all(cursor.repeatable for cursor in self.cursors)

    @property
    def indices(self) -> list[Any]:
        """The sampler's indices of the batch last taken, if it came from one map-style DataLoader."""
        return list(self._indices) if isinstance(self._indices, list | tuple) else [self._indices]

    def batch_geometry(self) -> tuple[int | None, float]:
        """The batch size and the number of rows on this rank, as far as a single DataLoader states them."""
        loader = self.loaders.iterables
        if not isinstance(loader, DataLoader):
            return None, math.inf
        return loader.batch_size, length_of(loader.sampler if self.keeps_its_length else loader.dataset)

    def set_epoch(self, epoch: int) -> None:
        for loader in self.loaders.flattened:
            samplers = (getattr(holder, "sampler", None) for holder in (loader, getattr(loader, "batch_sampler", None)))
            for sampler in {id(sampler): sampler for sampler in samplers}.values():
                if callable(set_epoch := getattr(sampler, "set_epoch", None)):
                    set_epoch(epoch)

    def open(self, most: float = math.inf) -> None:
        """Begin a pass, taking `most` batches of each loader at most."""
        self.close()
        self._new_walk(most).start()
        if self._pass_length == math.inf:
            self._fetch()

    def _new_walk(self, most: float = math.inf) -> Walk:
        lengths = [min(length, most) for length in self.lengths]
        self._walk = Walk(self.loaders, self.cursors, lengths)
        self._pass_length = combined_length(self.loaders._mode, lengths)
        self._looks_ahead, self.is_last = self._pass_length == math.inf, False
        self._generators = find_generators(self.loaders.flattened) if self.resumable else {}
        return self._walk

    def take(self) -> tuple[Any, int, int] | None:
        """The next batch with its index and its loader's, or None at the end."""
        walk = self._walk
        assert walk is not None
        if walk.position < self._pass_length:
            self._fetch()
        if not self._ready:
            return None
        item, self._indices = self._ready.popleft()
        self.is_last = not self._ready and walk.position >= self._pass_length
        return item

    def _fetch(self) -> None:
        walk = self._walk
        assert walk is not None
        if self.resumable:
            needs_random = self._looks_ahead or self.guarded or not walk.position
            random = capture_random(self._generators) if needs_random else None
            self._untrained.append(_Fetch(walk.mark(), [cursor.mark() for cursor in self.cursors], random))
            if random and not self._generators and isinstance(first := self.cursors[0], ReplayCursor):
                first.known_random = random
        try:
            self._ready.append((next(walk), self.cursors[walk.loader].indices))
        except StopIteration:
            self._pass_length = walk.position

    def trained(self) -> None:
        """The batch last taken is done, and a resumed run carries on after it."""
        self._untrained.popleft()

    def skip_loader(self) -> None:
        """Take no more from the loader that gave the last batch."""
        walk = self._walk
        assert walk is not None
        if not self.separate:
            self._pass_length = 0
            self._ready.clear()
        elif not self._ready or self._ready[0][0][1]:  # A look-ahead with index 0 is already the next loader's.
            walk.limits = [0 if index == walk.loader else limit for index, limit in enumerate(walk.limits)]
            self._ready.clear()
            if self._looks_ahead:
                self._fetch()

    def close(self) -> None:
        for cursor in self.cursors:
            cursor.close()
        self._end_pass()

    def shut_down(self) -> None:
        for cursor in self.cursors:
            cursor.shut_down()
        self._end_pass()

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch trained on, and the random state to carry on from."""
        present = capture_random(find_generators(self.loaders.flattened))
        untrained = list(self._untrained) or [
            _Fetch(self._walk.mark() if self._walk else (), [cursor.mark() for cursor in self.cursors], None)
        ]
        looks_ahead = self.is_open and self._looks_ahead
        # A batch that was taken but not trained on is fetched again, so time goes back to just before that fetch.
        in_flight = len(self._untrained) > looks_ahead
        first = untrained[0]
        return {
            "walk": first.walk,
            "cursors": [cursor.export(mark) for cursor, mark in zip(self.cursors, first.cursors, strict=True)],
            "look_ahead": first.random if looks_ahead else None,
            "random": (in_flight and untrained[-1].random) or present,
        }

    def _fits(self, state: dict[str, Any]) -> bool:
        return [saved["kind"] for saved in state["cursors"]] == [type(cursor).__name__ for cursor in self.cursors]

    def head_start(self, state: dict[str, Any], first_epoch: bool) -> None:
        """Do the part of `load_state_dict` that the first run did before its hooks could change the datasets."""
        if self._fits(state):
            for cursor, saved in zip(self.cursors[: 1 if self.separate else None], state["cursors"], strict=False):
                cursor.head_start(saved, first_epoch, looked_ahead=self.length == math.inf)

    def load_state_dict(self, state: dict[str, Any]) -> list[str]:
        """Go back to a position. Gives the reasons why what follows may differ from the first run."""
        if not self._fits(state):
            if state["walk"]:
                self.seek(state["walk"][0])
            return ["the loaders are not of the same number and kind as before"]
        reasons = [cursor.restore(saved) for cursor, saved in zip(self.cursors, state["cursors"], strict=True)]
        if state["walk"]:
            self._new_walk().restore(state["walk"], self.cursors)
            if self._looks_ahead:
                if state["look_ahead"]:
                    restore_random(state["look_ahead"], self._generators)
                self._fetch()
        return [reason for reason in reasons if reason]

    def load_random(self, state: dict[str, Any]) -> None:
        restore_random(state["random"], find_generators(self.loaders.flattened))

    def seek(self, position: int, loader_states: list[Any] | None = None) -> None:
        """Open a pass at a position of which nothing else is known, except what stateful loaders saved themselves."""
        walk, states = self._new_walk(), iter(loader_states or ())
        if self.separate:
            walk.start()
            while walk.position < position and next(walk, None):
                pass
        else:
            for cursor in self.cursors:
                length = length_of(cursor.loader)
                if isinstance(cursor, StatefulCursor) and (saved := next(states, None)) is not None:
                    cursor.loader.load_state_dict(saved)
                    iter(cursor).count = position
                elif self.loaders._mode == "max_size_cycle" and length < min(position, self.length):
                    cursor.seek(position % int(length))
                else:
                    cursor.seek(position)
            walk.restore((position, 0, 0, ()), self.cursors)
        if self._looks_ahead:
            self._fetch()

    def __getstate__(self) -> dict[str, Any]:
        names = ("loaders", "lengths", "resumable", "length", "separate", "guarded", "equal_shards", "is_last")
        return {name: getattr(self, name) for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._make_cursors()
