"""Data parallelism: each rank holds the whole model, and gradients are averaged when a window closes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from truestep.runtime.distributed import DistributedRuntime
from truestep.utilities.exceptions import MisconfigurationException


class _Steps(nn.Module):
    """Lets DistributedDataParallel's `forward` run any function of the module."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        ignored = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
        self._ddp_params_and_buffers_to_ignore = [f"module.{name}" for name in ignored]

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


class _Nothing(torch.autograd.Function):
    """A loss whose gradient for one parameter is zero, whatever the parameter holds."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor, sparse: bool) -> Tensor:
        ctx.form = {"size": parameter.shape, "dtype": parameter.dtype, "device": parameter.device}
        ctx.sparse = sparse
        return parameter.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        zeros = torch.zeros(**ctx.form)
        return zeros.to_sparse(1) if ctx.sparse else zeros, None


class DDPRuntime(DistributedRuntime):
    """`options` go to DistributedDataParallel. `comm_hook` is a communication hook's state, function and wrapper."""

    options: dict[str, Any] = {}
    comm_hook: tuple[Any, Callable[..., Any], Callable[..., Any] | None] | None = None
    _ddp: DistributedDataParallel | None = None
    _module: Any = None
    _ready_order: list[str] | None = None
    _stand_in_loss: Tensor | None = None
    _keeps_apart = False
    _parameters: list[nn.Parameter]
    _trainable: list[bool]

    def place(self, module: nn.Module) -> None:
        super().place(module)
        self._module, self._ddp, self._ready_order = module, None, None
        states = self._shared(module.named_parameters()) + self._shared(module.named_buffers())
        shapes = self.gather_objects([tuple(tensor.shape) for tensor in states])
        if any(other != shapes[0] for other in shapes):
            raise MisconfigurationException("The ranks built different models: their parameters differ in shape.")
        self.broadcast_tensors(states)

    def release(self, module: nn.Module, optimizers: list[torch.optim.Optimizer]) -> None:
        self._ddp = None
        super().release(module, optimizers)

    def _shared(self, named: Iterator[tuple[str, Any]]) -> list[Tensor]:
        ignored = getattr(self._module, "_ddp_params_and_buffers_to_ignore", ())
        return [tensor for name, tensor in named if name not in ignored]

    def _share_buffers(self) -> None:
        if self.options.get("broadcast_buffers") is not False and self.options.get("forward_sync_buffers") is not False:
            self.broadcast_tensors(self._shared(self._module.named_buffers()))

    def begin_evaluation(self, module: nn.Module, equal_shards: bool) -> None:
        self._share_buffers()
        super().begin_evaluation(module, equal_shards)

    def _wrapped(self, may_change: bool = True) -> DistributedDataParallel:
        """DistributedDataParallel syncs only what was trainable when it was built, so it is built again on a change."""
        if self._ddp is not None and (not may_change or self._trainable == [p.requires_grad for p in self._parameters]):
            return self._ddp
        module, options = self._module, {"init_sync": False, **self.options}
        if self._ddp is not None:
            self._ddp = self._ready_order = None
        if not module.automatic_optimization:
            # Each backward pass may reach only one optimizer's parameters, and buffers are shared as a step starts.
            options = {"find_unused_parameters": True, **options, "forward_sync_buffers": False}
            options.pop("broadcast_buffers", None)
        self._parameters = list(module.parameters())
        self._trainable = [parameter.requires_grad for parameter in self._parameters]
        self._ddp = DistributedDataParallel(_Steps(module), **options)
        if self.comm_hook:
            state, hook, wrapper = self.comm_hook
            self._ddp.register_comm_hook(state, wrapper(hook) if wrapper else hook)
        return self._ddp

    def bind_step(self, module: nn.Module, name: str) -> Callable[..., Any]:
        step = super().bind_step(module, name)
        if name != "training_step":
            return step

        def manual_step(*args: Any) -> Any:
            self._wrapped()
            self._share_buffers()
            return step(*args)

        def automatic_step(*args: Any) -> Any:
            return self._forward(lambda: None if args[0] is None else step(*args))

        return automatic_step if module.automatic_optimization else manual_step

    def _forward(self, function: Callable[[], Any]) -> Any:
        ddp = self._wrapped(may_change=self.opens_window)
        if not self.closes_window:
            if ddp.static_graph:
                raise MisconfigurationException(
                    "torch's `static_graph` cannot accumulate gradients. Leave it out, with "
                    "`find_unused_parameters=True` if some parameters get no gradient."
                )
            with ddp.no_sync():
                return ddp(function)
        if self._ready_order is None and self.world_size > 2:
            self._record_ready_order()
        skipped = False

        def with_a_loss() -> Any:
            nonlocal skipped
            skipped = (returned := function()) is None
            return self._loss_of_nothing() if skipped else returned

        returned = ddp(with_a_loss)
        self._stand_in_loss = returned if skipped else None
        return None if skipped else returned

    def backward_without_loss(self) -> bool:
        loss, self._stand_in_loss = self._stand_in_loss, None
        if loss is not None:
            (self.precision.scaler.scale(loss) if self.precision.scaler else loss).backward()
        return loss is not None

    def sync_gradients(self) -> bool:
        self.opens_window, self.closes_window = False, True
        self._forward(lambda: None)
        return self.backward_without_loss()

    def before_manual_backward(self, loss: Tensor) -> Tensor:
        ddp = self._wrapped(may_change=False)
        if self._ready_order is None and self.world_size > 2 and not self._keeps_apart:
            self._record_ready_order()
        with ddp.no_sync() if self._keeps_apart else nullcontext():
            return ddp(lambda: loss)  # type: ignore[no-any-return]

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        outer, self._keeps_apart = self._keeps_apart, True
        try:
            yield
        finally:
            self._keeps_apart = outer

    def _loss_of_nothing(self) -> Tensor:
        """Backward from this, a rank takes part in the average with just the gradient that it already has."""
        parameters = {name: value for name, value in self._module.named_parameters() if value.requires_grad}
        sparse = {child.weight for child in self._module.modules() if getattr(child, "sparse", False) is True}
        # Autograd runs the newest node first, so these gradients are ready in the order of a real backward pass.
        last_first = dict.fromkeys([*(self._ready_order or ()), *reversed(parameters)])
        chosen = [parameters[name] for name in reversed(last_first) if name in parameters]
        return torch.stack([_Nothing.apply(p, p in sparse) for p in chosen]).sum()  # type: ignore[no-untyped-call]

    def _record_ready_order(self) -> None:
        """Torch sorts its buckets by the first backward pass. Among three or more ranks that changes the rounding."""
        order: list[str] = []
        handles: dict[str, Any] = {}
        self._ready_order = order

        def ready(name: str) -> None:
            order.append(name)
            handles.pop(name).remove()

        for name, parameter in self._module.named_parameters():
            if parameter.requires_grad:
                handles[name] = parameter.register_post_accumulate_grad_hook(lambda _, name=name: ready(name))

    def state_dict(self, mid_window: bool) -> dict[str, Any]:
        apart = self.rank > 0 and (
            mid_window or False in map(self.options.get, ("broadcast_buffers", "forward_sync_buffers"))
        )
        buffers = {name: value.to("cpu", copy=True) for name, value in self._module.named_buffers()} if apart else {}
        return {"ready_order": list(self._ready_order or ()), "buffers": buffers}

    def load_state_dict(self, state: dict[str, Any], mid_window: bool) -> list[str]:
        reasons = []
        if state.get("ready_order") and self.options.get("static_graph"):
            reasons.append("with `static_graph` on more than two ranks, the first steps round differently")
        elif state.get("ready_order"):
            ddp, self._ready_order = self._wrapped(), state["ready_order"]
            ddp(self._loss_of_nothing).backward()
        if mid_window:
            self._wrapped().require_forward_param_sync = False
        for name, value in state.get("buffers", {}).items():
            self._module.get_buffer(name).copy_(value)
        stateful = self.comm_hook is not None and hasattr(self.comm_hook[0], "error_dict")
        return reasons + ["the communication hook's state is not saved"] * stateful
