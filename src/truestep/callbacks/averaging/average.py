"""One running average of a module's weights. Of a sharded weight, each rank averages its own shard."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from truestep.checkpoint.weights import plain_keys

if TYPE_CHECKING:
    from truestep.runtime.runtime import Runtime

Blend = Callable[[list[Tensor], list[Tensor], Tensor], None]
"""Moves averages towards weights in place, given the samples so far: torch's `multi_avg_fn`."""


def one_by_one(avg_fn: Callable[[Tensor, Tensor, Tensor], Tensor], averages: Any, weights: Any, count: Tensor) -> None:
    """With `avg_fn` bound, a `Blend`."""
    for average, weight in zip(averages, weights, strict=True):
        average.copy_(avg_fn(average, weight, count))


class Average:
    """Holds one copy of the weights: the average, or the trained weights while the average is in the module."""

    def __init__(self, device: torch.device | str | int | None, use_buffers: bool) -> None:
        self.device, self.use_buffers = None if device is None else torch.device(device), use_buffers
        self.restore(0, {})

    def restore(self, count: int, saved: dict[str, Any]) -> None:
        """Start from saved averages. They are placed on first use, since the module may yet be moved or sharded."""
        self.count, self._saved = count, saved if count else {}
        self.tensors: dict[str, Tensor] = {}
        self.displaced: dict[str, Tensor] = {}

    def weights(self, module: Module) -> dict[str, Tensor]:
        """The module's parameters and saved buffers, each once."""
        weights = dict(_aliases(module).values())
        for name in self._saved.keys() & weights.keys():
            if self._saved[name].shape == weights[name].shape:
                self.tensors[name] = self._copy(_shard(self._saved[name], weights[name]), weights[name])
        self._saved = {}
        return weights

    def _copy(self, values: Tensor, weight: Tensor) -> Tensor:
        # In 16 bits, a step of a thousandth of the distance is rounded away, and the average stands still.
        dtype = torch.promote_types(weight.dtype, torch.float32) if self._blends(weight) else weight.dtype
        return values.detach().to(self.device or weight.device, dtype, copy=True)

    def _blends(self, weight: Tensor) -> bool:
        return (weight.is_floating_point() or weight.is_complex()) and (
            self.use_buffers or isinstance(weight, Parameter)
        )

    @torch.no_grad()
    def update(self, module: Module, blend: Blend) -> None:
        """Take in the module's present weights."""
        count = torch.tensor(self.count)
        groups: dict[Any, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        for name, weight in self.weights(module).items():
            average, values = self.tensors.get(name), _local(weight)
            if average is None or average.shape != values.shape or not self._blends(weight):
                self.tensors[name] = self._copy(values, weight)
            elif (kind := (average.device, average.dtype)) == (values.device, values.dtype):
                groups[kind][0].append(average)
                groups[kind][1].append(values)
            else:  # Converted one at a time, so that there is never a second whole copy.
                blend([average], [values.to(average)], count)
        for averages, weights in groups.values():
            blend(averages, weights, count)
        self.count += 1

    @torch.no_grad()
    def put_in(self, module: Module, runtime: Runtime, buffers: bool = True) -> None:
        """Give the module the average, if there is one, and keep its own weights for `take_out`."""
        if not self.count or self.displaced:
            return
        weights = self.weights(module)
        for name, weight in weights.items():
            average, values = self.tensors.get(name), _local(weight)
            self.displaced[name] = values.to(self.device or values.device, copy=True)
            if average is not None and average.shape == values.shape and (buffers or isinstance(weight, Parameter)):
                values.copy_(average)
                if average.dtype == values.dtype:
                    del self.tensors[name]
            else:
                self.tensors.pop(name, None)
        if runtime.world_size > 1:  # Buffers drift apart, and a checkpoint holds those of the first rank.
            own = {name: t for name, t in weights.items() if not isinstance(t, Parameter) and _local(t) is t}
            for name, values in runtime.broadcast({name: t.cpu() for name, t in own.items()}).items():
                own[name].copy_(values)

    @torch.no_grad()
    def take_out(self, module: Module) -> None:
        """Give the module its own weights back."""
        for name, weight in self.weights(module).items() if self.displaced else ():
            if name in self.displaced:
                if name not in self.tensors:
                    self.tensors[name] = self._copy(_local(weight), weight)
                _local(weight).copy_(self.displaced.pop(name))
        self.displaced = {}

    @torch.no_grad()
    def state(self, module: Module, state: dict[str, Any], trained: bool = False) -> dict[str, Any]:
        """The module's `state`, with the averages in it or else the trained weights, wherever they are now."""
        self.weights(module)
        source, result = self.displaced if trained else self.tensors, copy.copy(state)
        for key, (name, weight) in _aliases(module).items():
            if key in state and name in source and source[name].shape == _local(weight).shape:
                result[key] = _whole(source[name], weight)
        return result


def _aliases(module: Module) -> dict[str, tuple[str, Tensor]]:
    """For each key of the module's state, the first key of the same tensor, and that tensor."""
    # Asking for the state also makes FSDP put its shards back in place of gathered parameters.
    state, first = plain_keys(Module.state_dict(module, keep_vars=True)), dict[int, str]()
    return {
        key: (first.setdefault(id(tensor), key), tensor)
        for key, tensor in state.items()
        if isinstance(tensor, Tensor) and not key.endswith("_extra_state")
    }


def _local(tensor: Any) -> Tensor:
    local: Tensor = tensor.to_local() if hasattr(tensor, "placements") else tensor
    return local


def _shard(saved: Tensor, weight: Any) -> Tensor:
    """This rank's part of a saved tensor."""
    if hasattr(weight, "placements") or hasattr(saved, "placements"):
        from truestep.runtime.materialise import like

        saved = like(saved, weight)
    return _local(saved)


def _whole(values: Tensor, weight: Any) -> Tensor:
    """This rank's part as a tensor that is laid out like `weight`."""
    if not hasattr(weight, "placements"):
        return values
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(values, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride())
