"""Quicker ways to update and to copy. Fusing changes rounding, so it and the side stream are for `speed="max"`."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from truestep.runtime.containers import map_tensors, move_data_to_device

_HOOK_WRAPPER = Optimizer.profile_hook_step(print).__code__


def step_unwrapped(optimizer: Any) -> Any:
    """`optimizer.step()`, without torch's wrapper for hooks and the profiler (25 µs) while none of them is in use."""
    step, own = type(optimizer).step, vars(optimizer).get("step")
    scheduled = hasattr(own, "_wrapped_by_lr_sched") and getattr(own, "__wrapped__", None) is step
    if getattr(step, "__code__", None) is not _HOOK_WRAPPER or not (own is None or scheduled):
        return optimizer.step()
    hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    if hooks or _global_optimizer_pre_hooks or _global_optimizer_post_hooks or torch.autograd._profiler_enabled():
        return optimizer.step()
    if scheduled:
        optimizer._opt_called = True  # All that a scheduler's wrapper does.
    return step.__wrapped__(optimizer)


def fuse(optimizer: Optimizer) -> bool:
    """Have a stock optimizer update in one kernel, where its user left the choice open. Says whether any group does."""
    # Not SGD: fused, it leaves 16-bit CPU weights unchanged, and fails on sparse gradients and on ones that come late.
    if type(optimizer) not in (Adam, AdamW):
        return False
    for group in optimizer.param_groups:
        chosen = group["fused"] is not None or group["foreach"] is not None or group["differentiable"]
        if not chosen and all(map(_fusable, group["params"])):
            group["fused"] = True
            for parameter in group["params"]:
                if "step" in (state := optimizer.state.get(parameter, {})):
                    state["step"] = state["step"].to(parameter.device, torch.float32)
    return any(group["fused"] for group in optimizer.param_groups)


def align_gradients(optimizer: Optimizer) -> None:
    """Fused kernels walk memory in order, so a gradient that was replaced must be laid out like its parameter."""
    for group in optimizer.param_groups:
        for parameter in group["params"] if group.get("fused") else ():
            gradient = parameter.grad
            if type(gradient) is Tensor and not gradient.is_sparse and gradient.stride() != parameter.stride():
                parameter.grad = torch.empty_like(parameter).copy_(gradient)


def _fusable(parameter: Tensor) -> bool:
    plain = type(parameter) is torch.nn.Parameter and parameter.is_floating_point()
    # The CPU kernels walk memory in order, whatever the strides.
    return plain and (parameter.is_cuda or (parameter.is_cpu and parameter.is_contiguous()))


class SideStreamCopier:
    """Pins a batch and copies it on a stream of its own, while the device still works on the last step."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, torch.cuda.Stream(device)

    def __call__(self, batch: Any, device: torch.device) -> Any:
        main = torch.cuda.current_stream(self.device)

        def copy(tensor: Tensor) -> Tensor:
            if not tensor.is_cpu or tensor.layout != torch.strided or tensor.requires_grad:
                return tensor
            on_device = (tensor if tensor.is_pinned() else tensor.pin_memory()).to(self.device, non_blocking=True)
            on_device.record_stream(main)
            return on_device

        with torch.cuda.stream(self.stream):
            batch = map_tensors(batch, copy)
        main.wait_stream(self.stream)
        return move_data_to_device(batch, device)
