"""Walking batches: nested lists, tuples, mappings and dataclasses."""

import copy
import dataclasses
from collections import UserDict, UserString
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

_DEEPEST = 32  # Some objects yield their own kind for ever, as a sparse matrix does.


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
        twin = copy.copy(data) if isinstance(data, dict | UserDict) else kind(changed)
        for key, value in changed.items():
            twin[key] = value
        return twin
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        twin = copy.copy(data)
        for name, value in _fields(data):
            object.__setattr__(twin, name, map_leaves(value, is_leaf, change))
        return twin
    if isinstance(data, Sequence) and not isinstance(data, str | bytes | bytearray | memoryview | range | UserString):
        pairs = [(item, map_leaves(item, is_leaf, change)) for item in data]
        return data if all(old is new for old, new in pairs) else kind([new for _, new in pairs])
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


def leaves(data: Any, any_iterable: bool = False, depth: int = 0) -> Iterator[Any]:
    """What the containers in `data` hold, in order. Other iterables may change when walked, so only on request."""
    if isinstance(data, Tensor | str | bytes | Iterator) or hasattr(data, "__array_interface__") or depth > _DEEPEST:
        yield data
        return
    if isinstance(data, Mapping):
        children: Iterable[Any] = data.values()
    elif dataclasses.is_dataclass(data) and not isinstance(data, type):
        children = (value for _, value in _fields(data))
    elif isinstance(data, Iterable if any_iterable else list | tuple):
        children = data
    else:
        yield data
        return
    for child in children:
        yield from leaves(child, any_iterable, depth + 1)


def batch_sizes(batch: Any) -> Iterator[int]:
    """The first dimension of each tensor in a batch."""
    return (leaf.size(0) if leaf.ndim else 1 for leaf in leaves(batch, any_iterable=True) if isinstance(leaf, Tensor))


def batch_size(batch: Any, any_iterable: bool = True) -> int | None:
    """The first dimension of the first tensor in a batch, if there is one that can be reached."""
    first = batch[0] if type(batch) in (list, tuple) and batch else batch
    if type(first) is Tensor and first.ndim:
        return first.size(0)
    for leaf in leaves(batch, any_iterable):
        if isinstance(leaf, Tensor):
            return leaf.size(0) if leaf.ndim else 1
        if not any_iterable and isinstance(leaf, Iterable) and not isinstance(leaf, str | bytes):
            break
    return None


def _can_move(item: Any) -> bool:
    return type(item) not in (list, dict, tuple) and callable(getattr(item, "to", None))


def _fields(data: Any) -> list[tuple[str, Any]]:
    return [(field.name, getattr(data, field.name)) for field in dataclasses.fields(data) if hasattr(data, field.name)]
