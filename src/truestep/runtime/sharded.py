"""Sharding: each rank holds a part of every parameter, through `fully_shard` and tensor parallelism."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, distribute_tensor

from truestep.runtime.distributed import DistributedRuntime
from truestep.utilities.exceptions import MisconfigurationException

Policy = Callable[[nn.Module], list[nn.Module]]
"""Gives the submodules to treat, children before their parents."""


class ShardedRuntime(DistributedRuntime):
    """The module shards itself in `configure_model`, over a mesh of data-parallel by tensor-parallel ranks."""

    sharded = True
    tensor_parallel_size = 1
    saves_shards = True
    """Whether a checkpoint is a folder of shards, and not one file that the first rank gathers."""
    _mesh: DeviceMesh | None = None
    _units: list[Any] | None = None
    _announces = False

    @property
    def mesh(self) -> DeviceMesh | None:
        return self._mesh

    @property
    def data_rank(self) -> int:
        return self.rank // self.tensor_parallel_size

    @property
    def data_size(self) -> int:
        return self.world_size // self.tensor_parallel_size

    @property
    def counts(self) -> bool:
        return self.rank % self.tensor_parallel_size == 0

    @property
    def data_group(self) -> Any:
        return self._mesh.get_group("data_parallel") if self._mesh and self.tensor_parallel_size > 1 else None

    def start(self) -> None:
        super().start()
        self._mesh = self._mesh or self._make_mesh()

    def _make_mesh(self) -> DeviceMesh:
        shape, names = (self.data_size, self.tensor_parallel_size), ("data_parallel", "tensor_parallel")
        return init_device_mesh(self.device.type, shape, mesh_dim_names=names)

    def creation_device(self, empty: bool) -> torch.device:
        """A model to be sharded need not fit on one device."""
        return torch.device("meta" if empty else "cpu")

    def shard(self, module: nn.Module, loading: bool) -> None:
        self._shard(module)
        if not any(isinstance(parameter, DTensor) for parameter in module.parameters()):
            raise MisconfigurationException(
                "No parameter is sharded. In `configure_model`, apply `fully_shard` or `parallelize_module` over "
                '`self.device_mesh`; or use `strategy="fsdp"` or `"ddp"`.'
            )
        units = [child for child in module.modules() if isinstance(child, FSDPModule)]
        managed = {parameter for unit in units for parameter in unit.parameters()}
        loose = [name for name, value in module.named_parameters() if value.requires_grad and value not in managed]
        if loose and self.data_size > 1:
            raise MisconfigurationException(
                f"No `fully_shard` covers {loose[:5]}, so the data-parallel ranks would train them apart. Apply it to "
                "their module, or to `self`."
            )
        self._materialise(module, loading)
        self._units = units
        for unit in units:
            if unit is not module and not hasattr(unit, "_announces_itself"):
                vars(unit)["_announces_itself"] = unit.register_forward_pre_hook(_announce, prepend=True)
            vars(unit)["_runtime"] = self

    def _shard(self, module: nn.Module) -> None:
        """Shard what the module did not."""

    def _materialise(self, root: nn.Module, loading: bool) -> None:
        """Give storage and values to what is on the meta device, a layer at a time and as one process would."""
        made: dict[Tensor, Tensor] = {}
        for name, layer in _children_first(root):
            own = dict(layer.named_parameters(recurse=False)) | dict(layer.named_buffers(recurse=False))
            empty = {key: value for key, value in own.items() if value.is_meta or value in made}
            reset = getattr(layer, "reset_parameters", None) or getattr(layer, "_reset_parameters", None)
            saved = loading and not layer._non_persistent_buffers_set.intersection(empty)
            if empty and reset is None and not saved:
                raise MisconfigurationException(
                    f"{name or type(root).__name__} has {list(empty)} on the meta device, and no `reset_parameters` "
                    "method to give them values."
                )
            for key, value in empty.items():
                whole = torch.zeros(value.shape, dtype=value.dtype, device=self.device)
                setattr(layer, key, nn.Parameter(whole) if isinstance(value, nn.Parameter) else whole)
            if empty and reset is not None and not saved:
                reset()
            for key, value in empty.items():
                whole = getattr(layer, key).detach()
                self.broadcast_tensors([whole])
                if isinstance(value, nn.Parameter):
                    if value not in made:  # Others hold on to the parameter, so its contents change and it does not.
                        torch.utils.swap_tensors(value, nn.Parameter(like(whole, value), value.requires_grad))
                    made[value] = whole = value
                setattr(layer, key, whole)

    def place(self, module: nn.Module) -> None:
        # Sharded parameters stay where `fully_shard` put them, which may be the host.
        module._apply(lambda tensor: tensor if isinstance(tensor, DTensor) else tensor.to(self.device))
        self.broadcast_tensors(t for t in (*module.parameters(), *module.buffers()) if not isinstance(t, DTensor))

    def release(self, module: nn.Module, optimizers: list[torch.optim.Optimizer]) -> None:
        """The shards stay on their devices."""

    def bind_step(self, module: nn.Module, name: str) -> Callable[..., Any]:
        if isinstance(module, FSDPModule) and name not in vars(module):
            register_fsdp_forward_method(module, name)
        step = super().bind_step(module, name)

        def training_step(*args: Any) -> Any:
            returned = None if args[0] is None else step(*args)
            if returned is None and module.automatic_optimization and self.world_size > 1:
                raise MisconfigurationException(
                    "A rank cannot skip a batch of a sharded model, whose backward pass needs every rank. Return "
                    "`loss * 0`, or return -1 from `on_train_batch_start` to end the epoch."
                )
            return returned

        def evaluation_step(*args: Any) -> Any:
            if isinstance(module, FSDPModule):
                _announce(module)
            returned = step(*args)
            for unit in self._units or ():  # Without a backward pass, the outermost would keep their whole weights.
                unit.reshard()
            return returned

        return training_step if name == "training_step" else evaluation_step

    def begin_evaluation(self, module: nn.Module, equal_shards: bool) -> None:
        self.broadcast_tensors(buffer for buffer in module.buffers() if not isinstance(buffer, DTensor))
        super().begin_evaluation(module, equal_shards)
        self._announces = not equal_shards

    def announce(self, unit: Any) -> None:
        """Gather a unit's weights together with the ranks that have no batch left."""
        if self.uneven and self._announces and self._units:
            self._roll_call(("unshard", self._units.index(unit)))
            unit.reshard()
            unit.unshard()

    def _serve(self, request: str, argument: Any) -> None:
        if request == "unshard" and self._units:
            self._units[argument].unshard()
            self._units[argument].reshard()


class FSDPRuntime(ShardedRuntime):
    """Applies `fully_shard` itself, with these options, to the submodules that the policies choose and to the root."""

    options: dict[str, Any] = {}
    mesh_shape: tuple[int, ...] | None = None
    shard_policy: Policy | None = None
    checkpoint_policy: Policy | None = None

    def _make_mesh(self) -> DeviceMesh:
        shape = self.mesh_shape or (self.world_size,)
        return init_device_mesh(self.device.type, shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])

    def _shard(self, module: nn.Module) -> None:
        if isinstance(module, FSDPModule):
            return
        self.broadcast_tensors(t for t in module.parameters() if not t.is_meta and not isinstance(t, DTensor))
        for layer in self.checkpoint_policy(module) if self.checkpoint_policy else ():
            # This form changes no key of the state dict.
            from torch.distributed._composable import checkpoint

            checkpoint(layer)
        for layer in (*(self.shard_policy(module) if self.shard_policy else ()), module):
            if not isinstance(layer, FSDPModule):
                fully_shard(layer, mesh=self._mesh, **self.options)


def like(whole: Tensor, template: Tensor) -> Tensor:
    """This rank's part of a tensor that every rank has, spread as the template is."""
    if not isinstance(template, DTensor) or isinstance(whole, DTensor):
        return whole
    spread = distribute_tensor(whole.detach(), template.device_mesh, template.placements, src_data_rank=None)
    return spread.clone() if template.is_meta else spread.to(template.device, copy=True)


def _announce(unit: Any, *inputs: Any) -> None:
    unit._runtime.announce(unit)


def _children_first(module: nn.Module, name: str = "") -> list[tuple[str, nn.Module]]:
    below = [_children_first(child, f"{name}.{key}".lstrip(".")) for key, child in module.named_children()]
    return [*(pair for pairs in below for pair in pairs), (name, module)]
