"""Measuring gradients."""

import torch
from torch.linalg import vector_norm

from truestep.utilities.exceptions import InvalidArgument


def grad_norm(module: torch.nn.Module, norm_type: float | str, group_separator: str = "/") -> dict[str, torch.Tensor]:
    """The norm of each parameter's gradient, and of all of them together, ready for `self.log_dict`."""
    order = float(norm_type)
    if not order > 0:
        raise InvalidArgument(f'`norm_type` is a positive number or "inf", but received {norm_type!r}.')
    label = f"grad_{order}_norm"
    gradients = ((name, value.grad) for name, value in module.named_parameters() if value.grad is not None)
    norms = {f"{label}{group_separator}{name}": gradient.detach().norm(order) for name, gradient in gradients}
    if norms:
        norms[f"{label}_total"] = vector_norm(torch.tensor(list(norms.values())), order)
    return norms
