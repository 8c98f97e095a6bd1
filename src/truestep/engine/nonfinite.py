"""`Trainer(on_nonfinite=...)`: an update is never made from a gradient with a NaN or an infinity."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.utils import get_total_norm
from torch.optim import LBFGS, Optimizer

from truestep.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from truestep.engine.run import Run


class NonFiniteGradientError(FloatingPointError, RuntimeError):
    """A gradient holds a NaN or an infinity."""


def gradients_are_finite(run: Run, optimizer: Optimizer) -> bool:
    """Look at the gradients, which waits for the device once. If one is bad, raise or warn as the Trainer was told."""
    runtime = run.runtime
    parameters = list(runtime.precision.main_params(optimizer))
    gradients = {index: _values(p.grad) for index, p in enumerate(parameters) if p.grad is not None}
    first_bad = len(parameters)
    if not get_total_norm(gradients.values()).isfinite():  # The norm of finite values may overflow too.
        first_bad = next((index for index, values in gradients.items() if not values.isfinite().all()), first_bad)
    if runtime.world_size > 1 and (runtime.sharded or run.step.automatic):
        first_bad = int(min(index for (index,) in runtime.exchange([first_bad])))
    if first_bad == len(parameters):
        return True
    names = {parameter: name for name, parameter in run.module.named_parameters()}
    name = names.get(parameters[first_bad], f"number {first_bad} of the optimizer")
    message = f"At step {run.clock.steps} (epoch {run.clock.epoch}) the gradient of {name} is not finite"
    if run.on_nonfinite == "raise":
        raise NonFiniteGradientError(f'{message}. No update was made; `on_nonfinite="skip"` would go on.')
    rank_zero_warn(f"{message}, so this update is skipped.", category=RuntimeWarning)
    return False


@contextmanager
def undone_on_error(optimizer: LBFGS) -> Iterator[None]:
    """LBFGS moves the weights between its evaluations. If a later one is bad, they go back, and its history goes."""
    before = {parameter: parameter.detach().clone() for parameter in optimizer.param_groups[0]["params"]}
    try:
        yield
    except Exception:
        for parameter, old in before.items():
            if not torch.equal(parameter, old):
                parameter.detach().copy_(old)
                optimizer.state.clear()
        raise


def guarding_statistics(run: Run, step: Callable[..., Any]) -> Callable[..., Any]:
    """The step, after which a batch norm that a bad batch has spoilt gets its statistics back."""
    layers = [layer for layer in run.module.modules() if isinstance(layer, _NormBase)] if run.on_nonfinite else []

    def guarded(*args: Any) -> Any:
        # Through `data`, because the backward pass has saved these buffers and would refuse a changed version.
        groups = [[buffer.data for buffer in layer.buffers(recurse=False)] for layer in layers if layer.training]
        kept = [(group, [buffer.clone() for buffer in group]) for group in groups if group]
        returned = step(*args)
        for group, before in kept:
            sound = torch.stack([buffer.isfinite().all() for buffer in group]).all()
            for buffer, old in zip(group, before, strict=True):
                buffer.copy_(torch.where(sound, buffer, old))
        return returned

    return guarded if layers else step


def _values(gradient: Any) -> torch.Tensor:
    local = gradient.to_local() if hasattr(gradient, "to_local") else gradient
    return local.coalesce().values() if local.is_sparse else local  # type: ignore[no-any-return]
