"""Fetching a batch of a TensorDataset with one indexing operation for each tensor, not one for each row."""

from array import array
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map


def batched_fetches(loader: DataLoader[Any], iterator: Iterator[Any]) -> Iterator[Any]:
    """The batches that the loader's iterator would give. It stands aside for anything but stock classes."""
    stock = type(loader) is DataLoader and loader.collate_fn is default_collate and loader.batch_sampler is not None
    if not stock or loader.num_workers or loader.pin_memory or _tensors_of(loader.dataset) is None:
        return iterator
    fetchers = (TensorDataset.__getitem__, Subset.__getitem__, Subset.__getitems__)
    patched = any(fetcher.__module__ != TensorDataset.__module__ for fetcher in fetchers)
    if patched or default_collate_fn_map.get(Tensor) is not collate_tensor_fn:
        return iterator
    # torch's iterator has drawn its seed and begun its order, and only its fetching is replaced.
    return (_fetch(loader.dataset, indices) for indices in iterator._sampler_iter)  # type: ignore[attr-defined]


def _tensors_of(dataset: Any) -> tuple[Tensor, ...] | None:
    while type(dataset) is Subset and len(vars(dataset)) == 2:
        dataset = dataset.dataset
    return dataset.tensors if type(dataset) is TensorDataset and len(vars(dataset)) == 1 else None


def _fetch(dataset: Any, indices: Any) -> Any:
    source: Any = dataset
    rows = indices
    while type(source) is Subset:
        rows = list(map(source.indices.__getitem__, rows))
        source = source.dataset
    try:
        index = torch.frombuffer(array("q", rows), dtype=torch.int64)
        if _are_positions(rows) and all(map(_is_plain, source.tensors)):
            return [tensor.index_select(0, index) for tensor in source.tensors]
    except (TypeError, ValueError, IndexError, RuntimeError):
        pass  # Slices, negative indices and mistakes get what row-by-row indexing gives them.
    return default_collate([dataset[position] for position in indices])


def _are_positions(rows: Any) -> bool:
    """Bools and tensors of one element convert to integers too, but index in another way."""
    if set(map(type, rows)) == {int}:
        return True
    return all(getattr(row, "ndim", None) == 0 and str(row.dtype).endswith("int64") for row in rows)


def _is_plain(tensor: Any) -> bool:
    plain = type(tensor) is Tensor and tensor.is_cpu and tensor.layout is torch.strided
    return plain and tensor.is_contiguous() and not (tensor.requires_grad or tensor.is_quantized)
