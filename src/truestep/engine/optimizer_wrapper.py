"""The optimizer as user code gets it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from truestep.runtime.compiling import eager
from truestep.utilities.exceptions import InvalidArgument

if TYPE_CHECKING:
    from truestep.engine.run import Run


class LightningOptimizer:
    """Passes for the optimizer that it wraps. Its `step` also unscales, calls the hooks and counts."""

    _optimizer: Optimizer
    _run: Run | None

    def __init__(self, optimizer: Optimizer, run: Run | None = None) -> None:
        vars(self).update(_optimizer=optimizer, _run=run)

    @property
    def optimizer(self) -> Optimizer:
        return self._optimizer

    @eager
    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        """Step the optimizer. In manual optimization each call adds one to `global_step`."""
        if closure is not None and not callable(closure):
            raise InvalidArgument(f"`optimizer.step(closure)` takes a function, but received {closure!r}.")
        run = self._run
        if run is None or not hasattr(run, "step"):
            return self._optimizer.step(closure, **kwargs)
        # Third-party optimizers may insist on a closure.
        result = run.step.step_optimizer(self._optimizer, closure or (lambda: None), **kwargs)
        # Programs keep an optimizer's steps out of `global_step` by blanking this attribute of Lightning's.
        if not run.step.automatic and run.in_step and not hasattr(self._optimizer, "_on_after_step"):
            run.clock.steps += 1
        return result

    @contextmanager
    def toggle_model(self, sync_grad: bool = True) -> Iterator[None]:
        """Only this optimizer's parameters need gradients inside. Without `sync_grad`, ranks keep them apart."""
        assert self._run is not None
        with nullcontext() if sync_grad else self._run.runtime.no_sync(), self._run.module.toggled_optimizer(self):
            yield

    @property  # type: ignore[misc]
    def __class__(self) -> type[Optimizer]:  # type: ignore[override]
        return type(self._optimizer)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._optimizer, name, value)

    def __eq__(self, other: object) -> bool:
        return type(other) is LightningOptimizer and other._optimizer is self._optimizer

    def __hash__(self) -> int:
        return id(self._optimizer)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return LightningOptimizer, (self._optimizer,)

    def __repr__(self) -> str:
        return f"Lightning{self._optimizer!r}"
