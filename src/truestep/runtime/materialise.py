"""Laying whole tensors out as shards, and giving values to a model that was built on the meta device."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from truestep.utilities.exceptions import MisconfigurationException


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor. If it is sharded, every rank takes part."""
    if not isinstance(tensor, DTensor):
        return tensor
    return cast(DTensor, tensor.detach().to(tensor.device_mesh.device_type)).full_tensor()


def like(tensor: Tensor, template: Tensor) -> Tensor:
    """The tensor's values, spread over the ranks as the template's are."""
    if _layout(tensor) == _layout(template):
        return tensor
    if not isinstance(template, DTensor):
        return whole(tensor)
    spread = distribute_tensor(whole(tensor).detach(), template.device_mesh, template.placements, src_data_rank=None)
    return spread.clone() if template.is_meta else spread.to(template.device, copy=True)


def _layout(tensor: Tensor) -> Any:
    return (tensor.device_mesh, tensor.placements) if isinstance(tensor, DTensor) else None


def materialise(root: nn.Module, device: torch.device, share: Callable[[list[Tensor]], None], loading: bool) -> None:
    """Run each `reset_parameters` on whole tensors, in the order of construction, and keep this rank's part.

    `share` overwrites tensors with the first rank's. If `loading`, a checkpoint has every value that is saved.
    """
    empty = {layer: {k: v for k, v in _own(layer).items() if v.is_meta} for layer in root.modules()}
    seen: set[nn.Module] = set()
    made: dict[Tensor, Tensor] = {}
    held: list[tuple[nn.Module, str]] = []

    def visit(layer: nn.Module, name: str, parent_resets: bool) -> None:
        seen.add(layer)
        own, below = empty[layer], [(part, key) for part in layer.modules() for key in _own(part)]
        reset = getattr(layer, "reset_parameters", None) or getattr(layer, "_reset_parameters", None)
        wanted = bool(own or (below and all(key in empty[part] for part, key in below)))
        if loading and not any(key in empty[part] and key in part._non_persistent_buffers_set for part, key in below):
            wanted = False
        unsaved = [key for key in own if not loading or key in layer._non_persistent_buffers_set]
        if unsaved and reset is None and not parent_resets:
            raise MisconfigurationException(
                f"{name or type(root).__name__} has {unsaved} on the meta device, and no `reset_parameters` method to "
                "give them values."
            )
        reset = reset if wanted else None
        for key, value in own.items():
            zeros = torch.zeros(value.shape, dtype=value.dtype, device=device)
            setattr(layer, key, nn.Parameter(zeros) if isinstance(value, nn.Parameter) else zeros)
            held.append((layer, key))
        for key, child in layer.named_children():
            if child not in seen:
                visit(child, f"{name}.{key}".lstrip("."), parent_resets or reset is not None)
        if reset is not None:
            reset()
        if not parent_resets:  # A parent's method may set its children's values too, so they stay whole for it.
            for part, key in held:
                keep(part, key)
            held.clear()

    def keep(layer: nn.Module, key: str) -> None:
        old, values = empty[layer][key], getattr(layer, key).detach()
        if old not in made:
            share([values])
            made[old] = like(values, old)
            if isinstance(old, nn.Parameter):  # Others hold on to the parameter, so only its contents change.
                torch.utils.swap_tensors(old, nn.Parameter(made[old], old.requires_grad))
                made[old] = old
        setattr(layer, key, made[old])

    if any(empty.values()):
        visit(root, "", False)


def _own(layer: nn.Module) -> dict[str, Tensor]:
    return {key: value for key, value in (layer._parameters | layer._buffers).items() if value is not None}
