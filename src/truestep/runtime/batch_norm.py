"""Batch normalisation over the batches of all ranks."""

import types
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from truestep.runtime.runtime import Runtime


def sync_batch_norm(module: nn.Module, runtime: Runtime) -> None:
    """Have every batch-norm layer train on joint statistics. The layers keep their class and their keys."""
    for layer in module.modules():
        if isinstance(layer, _BatchNorm) and not isinstance(layer, nn.SyncBatchNorm):
            vars(layer)["forward"] = _SyncedForward(layer, runtime)


def unsync_batch_norm(module: nn.Module) -> None:
    for layer in module.modules():
        if isinstance(vars(layer).get("forward"), _SyncedForward):
            del vars(layer)["forward"]


class _SyncedForward:
    def __init__(self, layer: _BatchNorm, runtime: Runtime) -> None:
        self.layer, self.runtime = layer, runtime

    def __deepcopy__(self, memo: dict[int, Any]) -> "_SyncedForward":
        return _SyncedForward(memo[id(self.layer)], self.runtime)

    def __call__(self, x: Tensor) -> Tensor:
        layer, runtime = self.layer, self.runtime
        if not layer.training or runtime.alone:
            return type(layer).forward(layer, x)
        if type(layer).forward is not _BatchNorm.forward:
            raise NotImplementedError(
                f"`sync_batchnorm` cannot sync {type(layer).__name__}, which has its own forward."
            )
        if not x.is_cuda:
            return self._on_host(x)
        # torch's layer has fused kernels, and needs only these attributes of its own.
        names = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked", "momentum", "eps")
        twin: Any = types.SimpleNamespace(**{name: getattr(layer, name) for name in (*names, "track_running_stats")})
        twin.training, twin.process_group = True, runtime.data_group
        twin._check_input_dim, twin._check_non_zero_input_channels = layer._check_input_dim, lambda _: None
        return nn.SyncBatchNorm.forward(twin, x)

    def _on_host(self, x: Tensor) -> Tensor:
        """torch's SyncBatchNorm needs a GPU."""
        layer, shape = self.layer, (1, -1, *[1] * (x.ndim - 2))
        values = x.transpose(0, 1).flatten(1).double()
        own = torch.stack([values.sum(1), values.square().sum(1), values.new_full((len(values),), values.shape[1])])
        total, squares, count = self.runtime.all_gather(own, self.runtime.data_group, sync_grads=True).sum(0)
        mean = total / count
        variance = squares / count - mean.square()
        if layer.running_mean is not None and layer.running_var is not None and layer.num_batches_tracked is not None:
            layer.num_batches_tracked += 1
            weight = 1 / int(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
            layer.running_mean.lerp_(mean.detach().to(layer.running_mean.dtype), weight)
            layer.running_var.lerp_((variance * count / (count - 1)).detach().to(layer.running_var.dtype), weight)
        normal: Tensor = ((x - mean.view(shape)) * (variance + layer.eps).rsqrt().view(shape)).to(x.dtype)
        return normal * layer.weight.view(shape) + layer.bias.view(shape) if layer.affine else normal
