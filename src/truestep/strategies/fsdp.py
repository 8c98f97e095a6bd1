from __future__ import annotations

import functools
import math
from datetime import timedelta
from typing import Any

import torch
from torch import nn

from truestep.accelerators import Accelerator
from truestep.plugins import CheckpointIO, Precision
from truestep.runtime.cluster import ClusterEnvironment
from truestep.runtime.runtime import Runtime
from truestep.strategies.parallel import DEFAULT_TIMEOUT, ParallelStrategy
from truestep.utilities.exceptions import InvalidArgument

_RESHARDS = {"FULL_SHARD": None, "HYBRID_SHARD": None, "SHARD_GRAD_OP": False, "_HYBRID_SHARD_ZERO2": False}
_ALWAYS_SO = {"use_orig_params": True, "sync_module_states": True, "limit_all_gathers": True}


class FSDPStrategy(ParallelStrategy):
    """Shards parameters, gradients and optimizer state over the ranks, with torch's `fully_shard`.

    A policy is a set of module classes, or one of torch's wrapping policies. `state_dict_type="sharded"` saves a
    folder in which each rank writes its own part; "full" gathers one file.
    """

    def __init__(
        self,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
        process_group_backend: str | None = None,
        timeout: timedelta | None = DEFAULT_TIMEOUT,
        cpu_offload: Any = None,
        mixed_precision: Any = None,
        auto_wrap_policy: Any = None,
        activation_checkpointing: type[nn.Module] | list[type[nn.Module]] | None = None,
        activation_checkpointing_policy: Any = None,
        sharding_strategy: Any = "FULL_SHARD",
        state_dict_type: str = "full",
        device_mesh: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(accelerator, parallel_devices, cluster_environment, checkpoint_io, precision_plugin)
        self.sharding_strategy = str(getattr(sharding_strategy, "name", sharding_strategy)).upper()
        if self.sharding_strategy not in _RESHARDS:
            raise InvalidArgument(
                f"`sharding_strategy` is one of {list(_RESHARDS)}, but received {sharding_strategy!r}. "
                'For no sharding, use `strategy="ddp"`.'
            )
        if state_dict_type not in ("full", "sharded"):
            raise InvalidArgument(f'`state_dict_type` is "full" or "sharded", but received {state_dict_type!r}.')
        if refused := {name: value for name, value in kwargs.items() if _ALWAYS_SO.get(name, ...) is not value}:
            raise InvalidArgument(
                f"FSDPStrategy runs on `fully_shard`, which has nothing like {refused}. Leave that out, or apply "
                "`fully_shard` yourself in `configure_model` under ModelParallelStrategy."
            )
        if activation_checkpointing is not None and activation_checkpointing_policy is not None:
            raise InvalidArgument("Give `activation_checkpointing` or `activation_checkpointing_policy`, not both.")
        if getattr(mixed_precision, "buffer_dtype", None) not in (None, torch.float32):
            raise InvalidArgument("`fully_shard` does not cast buffers. Leave `buffer_dtype` out of `mixed_precision`.")
        if getattr(mixed_precision, "keep_low_precision_grads", False):
            raise InvalidArgument(
                "`fully_shard` keeps gradients in the weights' dtype, not `keep_low_precision_grads`."
            )
        if mixed_precision is not None and not hasattr(mixed_precision, "param_dtype"):
            raise InvalidArgument(
                f"`mixed_precision` is torch's MixedPrecision or MixedPrecisionPolicy, not {mixed_precision!r}."
            )
        self.cpu_offload = bool(getattr(cpu_offload, "offload_params", cpu_offload))
        self.mixed_precision, self._state_dict_type = mixed_precision, state_dict_type
        self._mesh_shape = None if device_mesh is None else tuple(getattr(device_mesh, "shape", device_mesh))
        self._shard_policy = _policy(auto_wrap_policy, "auto_wrap_policy")
        checkpointed = activation_checkpointing_policy or activation_checkpointing
        self._checkpoint_policy = _policy(checkpointed, "activation_checkpointing_policy")
        self._process_group_backend, self._timeout = process_group_backend, timeout

    def _make_runtime(self, devices: list[torch.device], num_nodes: int, precision: Precision) -> Runtime:
        # Importing torch's sharding takes a second.
        from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy

        from truestep.runtime.sharded import FSDPRuntime

        runtime = self._build(FSDPRuntime, devices, num_nodes, precision)
        hybrid = (runtime.world_size // len(devices), len(devices)) if "HYBRID" in self.sharding_strategy else None
        runtime.mesh_shape = shape = self._mesh_shape or hybrid
        if shape and (len(shape) > 2 or math.prod(shape) != runtime.world_size):
            raise InvalidArgument(f"`device_mesh={shape}` must be one or two sizes that come to {runtime.world_size}.")
        if hybrid and shape and len(shape) != 2:
            raise InvalidArgument(f"{self.sharding_strategy} needs a `device_mesh` of (replicas, shards), not {shape}.")
        runtime.options = {"reshard_after_forward": _RESHARDS[self.sharding_strategy]}
        if self.cpu_offload and devices[0].type != "cpu":
            runtime.options["offload_policy"] = CPUOffloadPolicy()
        if (mixed := self.mixed_precision) is not None:
            own = isinstance(mixed, MixedPrecisionPolicy)
            runtime.options["mp_policy"] = mixed if own else MixedPrecisionPolicy(mixed.param_dtype, mixed.reduce_dtype)
        runtime.shard_policy, runtime.checkpoint_policy = self._shard_policy, self._checkpoint_policy
        runtime.saves_shards = self._state_dict_type == "sharded"
        return runtime


def _policy(given: Any, name: str) -> Any:
    if given is None:
        return None
    if isinstance(given, type):
        given = [given]
    if isinstance(given, set | frozenset | list | tuple) and all(isinstance(kind, type) for kind in given):
        return functools.partial(_of_classes, tuple(given))
    if hasattr(given, "_module_classes"):
        return functools.partial(_of_classes, tuple(given._module_classes))
    if not callable(given) or isinstance(given, nn.Module):
        raise InvalidArgument(f"`{name}` is a set of module classes or a wrapping policy, but received {given!r}.")
    return functools.partial(_by_function, given)


def _of_classes(kinds: tuple[type, ...], root: nn.Module) -> list[nn.Module]:
    return [layer for layer in reversed(list(root.modules())) if isinstance(layer, kinds) and layer is not root]


def _by_function(policy: Any, root: nn.Module) -> list[nn.Module]:
    """Ask a function in the form of torch's `size_based_auto_wrap_policy` about each layer."""
    chosen: list[nn.Module] = []

    def visit(layer: nn.Module) -> int:
        size = sum(parameter.numel() for parameter in layer.parameters())
        if not policy(module=layer, recurse=True, nonwrapped_numel=size):
            return 0
        taken = sum(visit(child) for child in layer.children())
        if layer is root or not policy(module=layer, recurse=False, nonwrapped_numel=size - taken):
            return taken
        chosen.append(layer)
        return size

    visit(root)
    return chosen
