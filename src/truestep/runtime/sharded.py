"""Sharding: each rank holds a part of every parameter, through `fully_shard` and tensor parallelism."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from truestep.runtime.distributed import DistributedRuntime
from truestep.runtime.materialise import materialise
from truestep.runtime.randomness import capture_device_random, capture_random, restore_device_random, restore_random
from truestep.utilities.exceptions import MisconfigurationException

Policy = Callable[[nn.Module], list[nn.Module]]
"""Gives the submodules to treat, children before their parents."""

_FORWARD, _BY_POLICY = "_as_forward", "_sharded_by_policy"


class ShardedRuntime(DistributedRuntime):
    """The module shards itself in `configure_model`, over a mesh of data-parallel by tensor-parallel ranks."""

    sharded = True
    tensor_parallel_size = 1
    saves_shards = True
    """Whether a checkpoint is a folder of shards, and not one file that the first rank gathers."""
    _mesh: DeviceMesh | None = None
    _module: Any = None
    _roots: tuple[Any, ...] = ()
    """The outermost modules under `fully_shard`."""
    _groups: tuple[Any, ...] = ()
    """torch's groups of parameters, each of which is gathered in one collective."""
    _buffer_marks: dict[str, tuple[int, int]] = {}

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
        if self.tensor_parallel_size > 1:  # Ranks that share batches must shuffle and drop out alike, seeded or not.
            states = self.gather_objects((capture_random(), capture_device_random(self.device)))
            host, device = states[self.data_rank * self.tensor_parallel_size]
            restore_random(host)
            restore_device_random(device, self.device)

    def _make_mesh(self) -> DeviceMesh:
        shape, names = (self.data_size, self.tensor_parallel_size), ("data_parallel", "tensor_parallel")
        return init_device_mesh(self.device.type, shape, mesh_dim_names=names)

    def creation_device(self, empty: bool) -> torch.device:
        """A model to be sharded need not fit on one device."""
        return torch.device("meta" if empty else "cpu")

    def shard(self, module: nn.Module, loading: bool) -> None:
        for unit in _units(module):
            unit.reshard()
        self._shard(module)
        if not any(isinstance(parameter, DTensor) for parameter in module.parameters()):
            raise MisconfigurationException(
                "No parameter is sharded. In `configure_model`, apply `fully_shard` or `parallelize_module` over "
                '`self.device_mesh`; or use `strategy="fsdp"` or `"ddp"`.'
            )
        self._module, self._roots = module, tuple(_outermost(module))
        groups = (group for unit in _units(module) for group in unit._get_fsdp_state()._fsdp_param_groups)
        self._groups = tuple(dict.fromkeys(groups))
        managed = {parameter.sharded_param for group in self._groups for parameter in group.fsdp_params}
        loose = [name for name, value in module.named_parameters() if value.requires_grad and value not in managed]
        if loose and self.data_size > 1:
            raise MisconfigurationException(
                f"No `fully_shard` covers {loose[:5]}, so the data-parallel ranks would train them apart. Apply it to "
                "their module, or to `self`."
            )
        materialise(module, self.device, self.broadcast_tensors, loading and bool(module.strict_loading))
        self._buffer_marks = {name: (id(buffer), buffer._version) for name, buffer in module.named_buffers()}
        for root in self._roots:
            # Ranks that used different parameters would otherwise add up gradients that do not belong together.
            root.set_reduce_scatter_unused_params(self.data_size > 1)

    def _shard(self, module: nn.Module) -> None:
        """Shard what the module did not."""

    def place(self, module: nn.Module) -> None:
        # Sharded parameters stay where `fully_shard` put them, which may be the host.
        module._apply(lambda tensor: tensor if isinstance(tensor, DTensor) else tensor.to(self.device))
        self.broadcast_tensors(t for t in module.parameters() if not isinstance(t, DTensor))
        self.broadcast_tensors(t for t in module.buffers() if not isinstance(t, DTensor))
        for parameter in module.parameters():
            for group in self._copies_of(parameter) if isinstance(parameter, DTensor) else ():
                local = parameter.detach().to_local()  # type: ignore[attr-defined]
                dist.broadcast(values := local.to(self.device).contiguous(), group=group, group_src=0)
                local.copy_(values)
        if self.precision.scaler is not None:
            vars(self.precision.scaler)["_unscale_grads_"] = self.precision.unscale_by_mesh

    def _copies_of(self, parameter: DTensor) -> list[Any]:
        """The groups of ranks that hold the same part of a parameter, which each may have initialised differently."""
        mesh = parameter.device_mesh
        groups = [mesh.get_group(dim) for dim, placement in enumerate(parameter.placements) if placement.is_replicate()]
        if self._mesh and mesh.mesh_dim_names == ("data_parallel",):
            groups.append(self._mesh.get_group("tensor_parallel"))
        return [group for group in groups if group.size() > 1]

    def release(self, module: nn.Module, optimizers: list[torch.optim.Optimizer]) -> None:
        """The shards stay on their devices."""
        self._stop_announcing()
        self.forget_forward()
        getattr(self.precision.scaler, "__dict__", {}).pop("_unscale_grads_", None)

    def forget_forward(self) -> None:
        """Drop gathered weights, and the order of the forward passes, by which a later backward pass would prefetch."""
        for root in self._roots:
            state = root._get_fsdp_state()
            if state._is_root and (state._comm_ctx.post_forward_order or state._state_ctx.iter_forward_root):
                root.reset_iter_state()
        for group in self._groups:
            group.reshard()

    def bind_forward(self, module: nn.Module, name: str) -> Callable[..., Any]:
        """The step, with the weights gathered, for when no backward pass follows."""
        step = super().bind_step(module, name)

        def forward_only(*args: Any) -> Any:
            self.forget_forward()
            returned = _as_forward(module, step, *args)
            self.forget_forward()
            return returned

        return forward_only

    def bind_step(self, module: nn.Module, name: str) -> Callable[..., Any]:
        if name != "training_step":
            return self.bind_forward(module, name)
        step = super().bind_step(module, name)
        if not module.automatic_optimization:
            return partial(self._manual_step, module, step)
        inner = [group for group in self._groups if module not in group.modules]
        usual = min(len(inner), 1)

        def training_step(*args: Any) -> Any:
            nonlocal usual
            self.forget_forward()  # A hook may have run the model since, and weights gathered then are out of date.
            returned = _as_forward(module, step if args[0] is not None else lambda *_: None, *args)
            ran = sum(len(group._post_forward_indices) for group in inner)
            if returned is None and ran < usual and self.data_size > 1:
                raise MisconfigurationException(
                    "This rank skipped a batch without running the sharded layers, for which the other ranks wait. "
                    "Return None after the forward pass, or -1 from `on_train_batch_start` to end the epoch."
                )
            usual = usual if returned is None else ran
            # The backward pass needs every rank, so a batch that one skips is skipped by all.
            if any(skips for (skips,) in self.exchange([returned is None])):
                self.forget_forward()
                return None
            return returned

        return training_step

    def _manual_step(self, module: nn.Module, step: Callable[..., Any], *args: Any) -> Any:
        """Backward passes and updates come inside the step, so the root's weights are gathered as its layers run."""
        self.forget_forward()
        with ExitStack() as stack:
            stack.enter_context(register_optimizer_step_pre_hook(self._before_manual_update))
            if isinstance(module, FSDPModule):
                module._get_fsdp_state()._lazy_init()
                for layer in _outside_units(module):
                    stack.enter_context(layer.register_forward_pre_hook(partial(_gather, module), prepend=True))
            return step(*args)

    def before_manual_backward(self, loss: Tensor) -> Tensor:
        return _as_forward(self._module, lambda: loss)  # type: ignore[no-any-return]

    def _before_manual_update(self, *_: Any) -> None:
        for group in self._groups:
            if group.is_unsharded and any(held.unsharded_param.grad is not None for held in group.fsdp_params):
                raise MisconfigurationException(
                    "The gradients were not averaged over the ranks. With a sharded model, call "
                    "`self.manual_backward(loss)` in place of `loss.backward()`."
                )
            group.reshard()

    def begin_evaluation(self, module: nn.Module, equal_shards: bool) -> None:
        self.forget_forward()
        self.broadcast_tensors(buffer for buffer in module.buffers() if not isinstance(buffer, DTensor))
        super().begin_evaluation(module, equal_shards)
        for index, group in enumerate(self._groups) if not equal_shards and self.data_size > 1 else ():
            group.unshard = partial(self._announce, index)

    def _announce(self, index: int, async_op: bool = False) -> None:
        """Gather a group's weights together with the ranks that have no batch left."""
        group = self._groups[index]
        if self.uneven and not group.is_unsharded and group._all_gather_result is None:
            request = ("unshard", index)
            if any(other and other != request for other in self._roll_call(request)):
                raise MisconfigurationException(
                    "The ranks run the sharded layers in different orders, but must gather each of them together. "
                    "Have every batch take one path through them, or leave the layers that differ to the root."
                )
        type(group).unshard(group, async_op)

    def _serve(self, request: str, argument: Any) -> None:
        if request == "unshard":
            group = self._groups[argument]
            group.reshard()
            group.lazy_init()
            type(group).unshard(group)
            group.wait_for_unshard()
            group.reshard()

    def end_evaluation(self) -> None:
        super().end_evaluation()
        self._stop_announcing()
        self.forget_forward()

    def _stop_announcing(self) -> None:
        for group in self._groups:
            vars(group).pop("unshard", None)

    def state_dict(self, mid_window: bool) -> dict[str, Any]:
        """The buffers that this rank has changed. The checkpoint's own are those of the first rank."""
        buffers = self._module.named_buffers() if self.rank and self._module is not None else ()
        changed = ((name, b) for name, b in buffers if self._buffer_marks.get(name) != (id(b), b._version))
        return {"own_buffers": {name: b.detach().to("cpu", copy=True) for name, b in changed if type(b) is Tensor}}

    def load_state_dict(self, state: dict[str, Any], mid_window: bool) -> list[str]:
        self.forget_forward()
        saved = state.get("own_buffers", {})
        for name, buffer in self._module.named_buffers():
            if name in saved and saved[name].shape == buffer.shape:
                buffer.copy_(saved[name])
        return []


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
            if _BY_POLICY not in vars(module) and (self.shard_policy or self.checkpoint_policy):
                raise MisconfigurationException(
                    "The module has applied `fully_shard` to itself, so no policy can be applied inside it. Leave the "
                    "root to FSDPStrategy, or leave the policies out."
                )
            return
        self.broadcast_tensors(t for t in module.parameters() if not t.is_meta and not isinstance(t, DTensor))
        for layer in self.checkpoint_policy(module) if self.checkpoint_policy else ():
            # This form changes no key of the state dict.
            from torch.distributed._composable import checkpoint

            checkpoint(layer)
        uses, chosen = _uses(module), self.shard_policy(module) if self.shard_policy else []
        # A tied weight is sharded once, so it goes with the smallest unit that has all of its layers.
        untied = [layer for layer in chosen if all(uses[weight] == count for weight, count in _uses(layer).items())]
        for layer in (*untied, module):
            if not isinstance(layer, FSDPModule):
                fully_shard(layer, mesh=self._mesh, **self.options)
        vars(module)[_BY_POLICY] = True


def _as_forward(root: nn.Module, step: Callable[..., Any], *args: Any) -> Any:
    """Call `step` between the hooks that `fully_shard` put around the root's `forward`."""
    if not isinstance(root, FSDPModule):
        return step(*args)
    if _FORWARD not in vars(root):  # Registering the steps themselves would hide their signatures.
        vars(root)[_FORWARD] = lambda call, *inputs: call(*inputs)
        register_fsdp_forward_method(root, _FORWARD)
    return vars(root)[_FORWARD](step, *args)


def _gather(root: FSDPModule, *_: Any) -> None:
    root.unshard()


def _units(module: nn.Module) -> list[FSDPModule]:
    return [layer for layer in module.modules() if isinstance(layer, FSDPModule)]


def _outermost(module: nn.Module) -> Iterator[FSDPModule]:
    if isinstance(module, FSDPModule):
        yield module
    else:
        for child in module.children():
            yield from _outermost(child)


def _outside_units(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if not isinstance(child, FSDPModule):
            yield from (child, *_outside_units(child))


def _uses(module: nn.Module) -> Counter[Tensor]:
    """How many layers hold each parameter."""
    return Counter(weight for layer in module.modules() for weight in layer.parameters(recurse=False))
