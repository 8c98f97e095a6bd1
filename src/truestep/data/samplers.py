"""Changing the order in which a DataLoader reads its rows."""

import copy
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, Sampler, SequentialSampler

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
