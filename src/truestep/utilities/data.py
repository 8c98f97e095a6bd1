"""Questions about batches and loaders."""

import math
import os
from typing import Any

from torch.utils.data import IterableDataset

from truestep.data.combined import length_of
from truestep.runtime.containers import batch_sizes
from truestep.utilities.exceptions import InvalidArgument, MisconfigurationException
from truestep.utilities.parsing import AttributeDict as AttributeDict
from truestep.utilities.rank_zero import rank_zero_warn


def extract_batch_size(batch: Any) -> int:
    """The first dimension of the batch's first tensor. Warns if other tensors disagree."""
    sizes = list(batch_sizes(batch))
    if not sizes:
        raise MisconfigurationException(f"The batch, a {type(batch).__name__}, holds no tensor to tell its size by.")
    if len(set(sizes)) > 1:
        rank_zero_warn(f"The batch size is ambiguous: its tensors have the lengths {sizes}. The first is taken.")
    return sizes[0]


def sized_len(dataloader: Any) -> int | None:
    """The length, or None when there is none."""
    return None if (length := length_of(dataloader)) == math.inf else int(length)


def has_len(dataloader: Any) -> bool:
    return sized_len(dataloader) is not None


def has_iterable_dataset(dataloader: Any) -> bool:
    return isinstance(getattr(dataloader, "dataset", None), IterableDataset)


def has_len_all_ranks(
    dataloader: Any, strategy: Any, allow_zero_length_dataloader_with_multiple_devices: bool = False
) -> bool:
    """Whether the loader has a length on every rank. Every rank must call it."""
    lengths = strategy._run.runtime.gather_objects(sized_len(dataloader))
    if 0 in lengths and any(lengths) and not allow_zero_length_dataloader_with_multiple_devices:
        raise RuntimeError(f"The loader is empty on some ranks only: its lengths are {lengths}.")
    return None not in lengths


def suggested_max_num_workers(local_world_size: int) -> int:
    """The most loader workers worth starting in each of this machine's `local_world_size` processes."""
    if local_world_size < 1:
        raise InvalidArgument(f"`local_world_size` is 1 or more, but received {local_world_size!r}.")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // local_world_size - 1)
