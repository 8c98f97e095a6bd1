"""`Trainer(on_nonfinite=...)`: an update is never made from a gradient with a NaN or an infinity."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from truestep.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from truestep.engine.run import Run


class NonFiniteGradientError(FloatingPointError, RuntimeError):
    """A gradient holds a NaN or an infinity."""


def gradients_are_finite(run: Run, optimizer: Optimizer) -> bool:
    """Look at the gradients, which waits for the device once. If one is bad, raise or warn as the Trainer was told."""
    parameters = [p for p in run.runtime.precision.main_params(optimizer) if p.grad is not None]
    finite = [_values(parameter.grad).isfinite().all().to(run.runtime.device) for parameter in parameters]
    first_bad = [*(torch.stack(finite).tolist() if finite else []), False].index(False)
    if run.runtime.sharded:  # Other runtimes have already averaged their gradients.
        first_bad = min(run.runtime.gather_objects(first_bad))
    if first_bad == len(parameters):
        return True
    names = {parameter: name for name, parameter in run.module.named_parameters()}
    name = names.get(parameters[first_bad], f"number {first_bad} of the optimizer")
    message = f"At step {run.clock.steps} (epoch {run.clock.epoch}) the gradient of {name} is not finite"
    if run.on_nonfinite == "raise":
        raise NonFiniteGradientError(f'{message}. No update was made; `on_nonfinite="skip"` would go on.')
    rank_zero_warn(f"{message}, so this update is skipped.", category=RuntimeWarning)
    return False


def _values(gradient: Any) -> torch.Tensor:
    local = gradient.to_local() if hasattr(gradient, "to_local") else gradient
    return local.coalesce().values() if local.is_sparse else local  # type: ignore[no-any-return]
