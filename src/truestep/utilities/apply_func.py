"""Changing the values inside nested lists, tuples, mappings and dataclasses."""

from collections.abc import Callable
from typing import Any

import torch

from truestep.runtime.containers import map_leaves, map_tensors
from truestep.runtime.containers import move_data_to_device as move_data_to_device
from truestep.utilities.exceptions import InvalidArgument


def apply_to_collection(
    data: Any, dtype: Any, function: Callable[..., Any], *args: Any, wrong_dtype: Any = (), **kwargs: Any
) -> Any:
    """A copy of the containers, with `function` applied to each value that is a `dtype` and no `wrong_dtype`."""

    def is_chosen(item: Any) -> bool:
        return isinstance(item, dtype) and not isinstance(item, wrong_dtype or ())

    return map_leaves(data, is_chosen, lambda item: function(item, *args, **kwargs))


def convert_to_tensors(data: Any, device: torch.device | str) -> Any:
    """Make each number and array a tensor on the device."""
    data = map_leaves(data, lambda item: isinstance(item, int | float) or hasattr(item, "__array__"), torch.as_tensor)
    return move_data_to_device(data, device)


def convert_tensors_to_scalars(data: Any) -> Any:
    """Make each tensor a Python number."""

    def scalar(tensor: torch.Tensor) -> Any:
        if tensor.numel() != 1:
            raise InvalidArgument(f"A scalar has one element, but received a tensor of shape {tuple(tensor.shape)}.")
        return tensor.item()

    return map_tensors(data, scalar)
