"""The operations that the loops need of the hardware. This class does them on one device."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch.nn import Module
from torch.optim import Optimizer

from truestep.runtime.compiling import Compiler
from truestep.runtime.containers import map_tensors
from truestep.runtime.precision import Precision
from truestep.utilities.rank_zero import rank_zero_only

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
    cluster: Any = None
    start_method: str | None = None
    """How multiprocessing is to start the ranks, in a process that is not one of them."""
    sharded = saves_shards = False
    alone = True
    compiler: Compiler | None = None
    opens_window = closes_window = True
    """Set by the loop before each training step."""

    def __init__(self, device: torch.device, precision: Precision) -> None:
        self.device, self.precision = device, precision

    @property
    def data_rank(self) -> int:
        """Which of the `data_size` parts of the data this rank reads."""
        return self.rank

    @property
    def data_size(self) -> int:
        return self.world_size

    @property
    def counts(self) -> bool:
        """Whether this rank's batches count, which they do for one of the ranks that share them."""
        return True

    @property
    def data_group(self) -> Any:
        return None

    @property
    def mesh(self) -> Any:
        return None

    def start(self) -> None:
        """A call begins."""
        rank_zero_only.rank = self.rank

    def finish(self) -> None:
        """The call has ended on this rank."""

    def fail(self, exception: BaseException, jointly: bool) -> None:
        """The call is ending with an exception. Unless all ranks agreed on it, none may wait for another."""

    def creation_device(self, empty: bool) -> torch.device:
        return self.device

    def shard(self, module: Module, loading: bool) -> None:
        """Spread the parameters over the ranks, before any weights are loaded."""

    @contextmanager
    def creating(self, empty: bool = False) -> Iterator[None]:
        """New tensors are on the device and in the run's precision; if `empty`, `torch.nn.init` leaves them be."""
        with self.creation_device(empty), self.precision.module_init_context(), _SkipInit() if empty else nullcontext():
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
        if self.compiler is not None:
            step = self.compiler(step)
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

    def before_manual_backward(self, loss: torch.Tensor) -> torch.Tensor:
        return loss

    def backward_without_loss(self) -> bool:
        """After a step that returned None: do this rank's part for the others. Says whether there is a gradient."""
        return False

    def sync_gradients(self) -> bool:
        """Average the gradients of a window that closed after its last batch. Says whether there is a gradient."""
        return False

    def begin_evaluation(self, module: Module, equal_shards: bool) -> None:
        """The ranks are about to run their shards, which may differ in length."""

    def await_other_shards(self) -> None:
        """This rank's part of a loader is done. Take part in the others' collectives until theirs are."""

    def end_evaluation(self) -> None:
        """Every rank has run all its shards."""

    def any_rows(self, has_rows: bool) -> bool:
        """After an evaluation: whether any rank had a batch."""
        return has_rows

    def call_after_shards(self, hook: Callable[[], Any]) -> None:
        """Call a user's hook that may gather what the evaluation's steps collected."""
        hook()

    def state_dict(self, mid_window: bool) -> dict[str, Any]:
        """What this rank needs, to carry on exactly."""
        return {}

    def load_state_dict(self, state: dict[str, Any], mid_window: bool) -> list[str]:
        """Gives the reasons why the run may not be exact."""
        return []

    def ranks_of(self, group: Any) -> tuple[int, ...]:
        return (self.rank,)

    def barrier(self, patient: bool = False) -> None:
        """Wait for every rank, and if `patient` for as long as a download may take."""

    def broadcast_tensors(self, tensors: Iterable[torch.Tensor]) -> None:
        """Overwrite these with the first rank's."""

    def exchange(self, numbers: list[float]) -> list[list[float]]:
        """Every rank's numbers, in one small message between the hosts."""
        return [numbers]

    def broadcast(self, value: T, source: int = 0) -> T:
        return value

    def gather_objects(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        return [value]

    def collect(self, value: T) -> list[T]:
        """As `gather_objects` on the first rank. The others may get only their own value."""
        return self.gather_objects(value)

    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> torch.Tensor:
        return tensor

    def reduce(self, tensor: T, group: Any = None, reduce_op: Any = "mean") -> T:
        return tensor
