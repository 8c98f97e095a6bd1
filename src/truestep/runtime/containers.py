"""Walking batches: nested lists, tuples, mappings and dataclasses."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, MutableSequence
from typing import Any

import torch
from torch import Tensor


def map_leaves(data: Any, is_leaf: Callable[[Any], bool], change: Callable[[Any], Any]) -> Any:
    """A copy of the containers in `data`, each of its own type, with `change` applied to the leaves."""
    if is_leaf(data):
        return change(data)
    kind = type(data)
    if kind is list:
        return [map_leaves(item, is_leaf, change) for item in data]
    if isinstance(data, tuple):
        items = [map_leaves(item, is_leaf, change) for item in data]
        return kind(*items) if hasattr(data, "_fields") else kind(items)
    if isinstance(data, Mapping):
        changed = {key: map_leaves(value, is_leaf, change) for key, value in data.items()}
        if kind is dict:
            return changed
        if not isinstance(data, MutableMapping):
            return kind(changed)
        # A wrapper's shallow copy may share the store behind it, so only a real dict is filled in place.
        twin = copy.copy(data) if isinstance(data, dict) else kind(changed)
        for key, value in changed.items():
            twin[key] = value
        return twin
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        twin = copy.copy(data)
        for name, value in _fields(data):
            object.__setattr__(twin, name, map_leaves(value, is_leaf, change))
        return twin
    if isinstance(data, list | deque) or (isinstance(data, MutableSequence) and hasattr(data, "data")):
        return kind([map_leaves(item, is_leaf, change) for item in data])
    return data


def map_tensors(data: Any, change: Callable[[Tensor], Any]) -> Any:
    return map_leaves(data, torch.is_tensor, change)


def move_data_to_device(batch: Any, device: torch.device | str) -> Any:
    """Move every tensor in a batch, and every other object that has a `to` method."""
    device = torch.device(device) if isinstance(device, str) else device
    # Only a copy to a CUDA device is ordered with the kernels that then read it.
    non_blocking = device.type == "cuda"

    def move(item: Any) -> Any:
        if isinstance(item, Tensor):
            return item if item.device == device else item.to(device, non_blocking=non_blocking)
        moved = item.to(device)
        return item if moved is None else moved

    return map_leaves(batch, _can_move, move)


def leaves(data: Any) -> Iterator[Any]:
    """The tensors, arrays, numbers and strings in `data`, in order. No iterator inside it is consumed."""
    if isinstance(data, Tensor | str | bytes | Iterator) or hasattr(data, "__array_interface__"):
        yield data
        return
    if isinstance(data, Mapping):
        children: Iterable[Any] = data.values()
    elif dataclasses.is_dataclass(data) and not isinstance(data, type):
        children = (value for _, value in _fields(data))
    elif isinstance(data, Iterable):
        children = data
    else:
        yield data
        return
    for child in children:
        yield from leaves(child)


def batch_sizes(batch: Any) -> Iterator[int]:
    """The first dimension of each tensor in a batch."""
    return (leaf.shape[0] if leaf.ndim else 1 for leaf in leaves(batch) if isinstance(leaf, Tensor))


def batch_size(batch: Any) -> int | None:
    """The first dimension of the first tensor in a batch, if it has one."""
    first = batch[0] if type(batch) in (list, tuple) and batch else batch
    if type(first) is Tensor and (shape := first.shape):
        return shape[0]
    return next(batch_sizes(batch), None)


def _can_move(item: Any) -> bool:
    return type(item) not in (list, dict, tuple) and callable(getattr(item, "to", None))


def _fields(data: Any) -> list[tuple[str, Any]]:
    return [(field.name, getattr(data, field.name)) for field in dataclasses.fields(data) if hasattr(data, field.name)]
