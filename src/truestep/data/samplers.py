"""Changing the order in which a DataLoader reads its rows."""

import copy
import math
import os
from collections.abc import Iterator
from itertools import cycle, islice
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
    SequentialSampler,
)

from truestep.data.combined import length_of
from truestep.runtime.randomness import isolated_random
from truestep.runtime.seed import seed_host
from truestep.utilities.exceptions import MisconfigurationException


def with_sampler(loader: DataLoader[Any], sampler: Sampler[Any]) -> DataLoader[Any]:
    """A copy of the loader, of its own class and with its own batching, that reads rows in the sampler's order."""
    twin = copy.copy(loader)
    vars(twin).update(sampler=sampler, _iterator=None)
    if loader.batch_sampler is not None:
        if not hasattr(loader.batch_sampler, "sampler"):
            raise MisconfigurationException(
                f"The batch sampler {type(loader.batch_sampler).__name__} has no `sampler` attribute to replace."
            )
        batch_sampler: Any = copy.copy(loader.batch_sampler)
        batch_sampler.sampler = sampler
        vars(twin).update(batch_sampler=batch_sampler)
    return twin


def unshuffled(loader: Any) -> Any:
    """The loader reading its rows in order, where it has a sampler to replace."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return loader
    in_order = isinstance(loader.sampler, SequentialSampler)
    return loader if in_order else with_sampler(loader, SequentialSampler(loader.dataset))  # type: ignore[arg-type]


def shard_seed() -> int:
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


def sharded(loader: Any, rank: int, ranks: int, training: bool, seed: int = 0, overfit: bool = False) -> Any:
    """This rank's part of a map-style DataLoader. Only training is padded, so that every rank takes each step."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return loader
    batches = loader.batch_sampler
    stock_batches = batches is None or type(batches) is BatchSampler
    sampler: Any = getattr(batches, "sampler", loader.sampler)
    if type(sampler) is DistributedSampler and stock_batches and not training and not sampler.drop_last:
        return with_sampler(loader, _Unpadded(sampler))
    if any(isinstance(part, DistributedSampler) or hasattr(part, "num_replicas") for part in (sampler, batches)):
        return loader
    # Dropping each rank's last rows would drop others than one process does, so there whole batches are dealt out.
    if not stock_batches or (not training and getattr(batches, "drop_last", False)):
        twin = copy.copy(loader)
        vars(twin).update(batch_sampler=_Shard(batches, rank, ranks, training, seed), _iterator=None)
        return twin
    shuffles = type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == len(sampler.data_source)
    if shuffles or (training and type(sampler) is SequentialSampler):
        # As in Lightning, training is shuffled even where the loader is not.
        stock: Any = DistributedSampler(sampler.data_source, ranks, rank, not overfit, seed)
        return with_sampler(loader, stock if training else _Unpadded(stock))
    return with_sampler(loader, _Shard(sampler, rank, ranks, training, seed))


class _Shard(Sampler[Any]):
    """Every `ranks`-th item of a sampler or batch sampler, in its own order."""

    def __init__(self, source: Any, rank: int, ranks: int, padded: bool, seed: int) -> None:
        if length_of(source) == math.inf:
            raise MisconfigurationException(
                f"{type(source).__name__} has no length, so it cannot be divided among ranks. Give each rank its own "
                "part yourself, with `Trainer(use_distributed_sampler=False)`."
            )
        self.source, self.rank, self.num_replicas = source, rank, ranks
        self.padded, self.seed, self.epoch = padded, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        for part in (self.source, getattr(self.source, "sampler", None)):
            if callable(set_epoch := getattr(part, "set_epoch", None)):
                set_epoch(epoch)

    def __len__(self) -> int:
        return math.ceil((len(self.source) - self.rank * (not self.padded)) / self.num_replicas)

    def __iter__(self) -> Iterator[Any]:
        if self.padded and getattr(self.source, "replacement", False) is True:
            # Independent draws may come from each rank's own generator, as they do in Lightning.
            order: Any = list(self.source)
            places = DistributedSampler[int](order, self.num_replicas, self.rank, seed=self.seed + self.epoch)
            yield from (order[place] for place in places)
            return
        # The ranks' generators drift apart, and their shards are disjoint only if all draw the same order.
        with isolated_random():
            seed_host((self.seed + self.epoch) % 2**32)
            order = list(self.source)
        if self.padded and order:
            order = list(islice(cycle(order), math.ceil(len(order) / self.num_replicas) * self.num_replicas))
        yield from order[self.rank :: self.num_replicas]


class _Unpadded(Sampler[int]):
    """A DistributedSampler without the rows that it repeats to make the shards equal."""

    def __init__(self, source: DistributedSampler[int]) -> None:
        self.source, self.set_epoch = source, source.set_epoch

    def __len__(self) -> int:
        return math.ceil((length_of(self.source.dataset) - self.source.rank) / self.source.num_replicas)

    def __iter__(self) -> Iterator[int]:
        return islice(self.source, len(self))
