"""What `speed="max"` turns on, besides background checkpoints. It may change rounding, and nothing else."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from truestep.runtime.containers import map_tensors, move_data_to_device


def fuse(optimizer: Optimizer, module: torch.nn.Module) -> bool:
    """Have a stock optimizer update in one kernel, where its user left the choice open. Says whether any group does."""
    if type(optimizer) not in (SGD, Adam, AdamW):
        return False
    sparse = {child.weight for child in module.modules() if getattr(child, "sparse", False) is True}
    for group in optimizer.param_groups:
        chosen = group["fused"] is not None or group["foreach"] is not None or group["differentiable"]
        if not chosen and all(_fusable(parameter) and parameter not in sparse for parameter in group["params"]):
            group["fused"] = True
            for parameter in group["params"]:
                if "step" in (state := optimizer.state.get(parameter, {})):
                    state["step"] = state["step"].to(parameter.device, torch.float32)
    return any(group["fused"] for group in optimizer.param_groups)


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
