"""The operations that the loops need of the hardware. This class does them on one device."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch.nn import Module
from torch.optim import Optimizer

from truestep.runtime.containers import map_tensors
from truestep.runtime.precision import Precision

T = TypeVar("T")

_STEP_CONTEXTS = {
    "training_step": "train_step_context",
    "validation_step": "val_step_context",
    "test_step": "test_step_context",
    "predict_step": "predict_step_context",
}


class _SkipInit(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))


class Runtime:
    """One process on one device."""

    rank = local_rank = node_rank = 0
    world_size = 1

    def __init__(self, device: torch.device, precision: Precision) -> None:
        self.device, self.precision = device, precision

    @contextmanager
    def creating(self, empty: bool = False) -> Iterator[None]:
        """New tensors are on the device and in the run's precision; if `empty`, `torch.nn.init` leaves them be."""
        with self.device, self.precision.module_init_context(), _SkipInit() if empty else nullcontext():
            yield

    def place(self, module: Module) -> None:
        module.to(self.device)

    def release(self, module: Module, optimizers: list[Optimizer]) -> None:
        """Give the device's memory back."""
        if self.device.type == "cpu":
            return
        module.cpu()
        for optimizer in optimizers:
            for parameter, state in optimizer.state.items():
                optimizer.state[parameter] = map_tensors(state, torch.Tensor.cpu)

    def bind_step(self, module: Module, name: str) -> Callable[..., Any]:
        """The module's step method, ready to call."""
        step: Callable[..., Any] = getattr(module, name)
        if type(self.precision) is Precision:
            return step
        context = getattr(self.precision, _STEP_CONTEXTS[name])

        def step_in_context(*args: Any) -> Any:
            with context():
                return step(*args)

        return step_in_context

    def no_sync(self) -> AbstractContextManager[Any]:
        """A context in which gradients stay on their rank."""
        return nullcontext()

    def check_group(self, group: Any) -> None:
        """Refuse a process group that logged values cannot be reduced over. A lone process is all of any group."""

    def barrier(self) -> None:
        """Wait for every rank."""

    def broadcast(self, value: T, source: int = 0) -> T:
        return value

    def gather_objects(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        return [value]

    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> torch.Tensor:
        return tensor

    def reduce(self, tensor: T, group: Any = None, reduce_op: Any = "mean") -> T:
        return tensor
