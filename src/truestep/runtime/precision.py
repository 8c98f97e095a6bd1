"""The number formats that a run computes in."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from truestep.runtime.containers import map_tensors
from truestep.utilities.exceptions import InvalidArgument


class Precision:
    """Full 32-bit precision, and the base class of the other precision plugins."""

    precision = "32-true"
    scaler: torch.amp.GradScaler | None = None

    def convert_module(self, module: Module) -> Module:
        return module

    def convert_input(self, data: Any) -> Any:
        return data

    def tensor_init_context(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def module_init_context(self) -> AbstractContextManager[Any]:
        return self.tensor_init_context()

    def forward_context(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def train_step_context(self) -> AbstractContextManager[Any]:
        return self.forward_context()

    def val_step_context(self) -> AbstractContextManager[Any]:
        return self.forward_context()

    def test_step_context(self) -> AbstractContextManager[Any]:
        return self.forward_context()

    def predict_step_context(self) -> AbstractContextManager[Any]:
        return self.forward_context()

    def main_params(self, optimizer: Optimizer) -> Iterator[Tensor]:
        return (parameter for group in optimizer.param_groups for parameter in group["params"])

    def clip_gradients(
        self, optimizer: Optimizer, clip_val: float = 0.0, gradient_clip_algorithm: str = "norm"
    ) -> None:
        if clip_val > 0:
            clip = self.clip_grad_by_value if gradient_clip_algorithm == "value" else self.clip_grad_by_norm
            clip(optimizer, clip_val)

    def _by_mesh(self, optimizer: Optimizer) -> dict[Any, list[Tensor]]:
        """The parameters with gradients. No operation of torch's takes tensors that are spread over different ranks."""
        by_mesh: dict[Any, list[Tensor]] = {}
        for parameter in self.main_params(optimizer):
            if parameter.grad is not None:
                by_mesh.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
        return by_mesh

    def unscale_by_mesh(self, optimizer: Optimizer, *args: Any) -> dict[torch.device, Tensor]:
        """The scaler's own unscaling, for sharded parameters. Says for each device whether there was an overflow."""
        scaler: Any = self.scaler
        overflows: dict[torch.device, Any] = {}
        for group in self._by_mesh(optimizer).values():
            part = SimpleNamespace(param_groups=[{"params": group}])
            for device, found in type(scaler)._unscale_grads_(scaler, part, *args).items():
                overflows[device] = torch.maximum(overflows.get(device, found), found)
        return overflows

    def clip_grad_by_value(self, optimizer: Optimizer, clip_val: float) -> None:
        for mesh, group in self._by_mesh(optimizer).items():
            for parameter in cast(list[Any], group) if mesh is not None else ():
                # A gradient may be a sum over ranks that has not been taken yet.
                parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
            torch.nn.utils.clip_grad_value_(group, clip_val)

    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        by_mesh = self._by_mesh(optimizer)
        if set(by_mesh) <= {None}:
            torch.nn.utils.clip_grad_norm_(by_mesh.get(None, []), clip_val)
            return
        norms = [
            torch.nn.utils.get_total_norm([p.grad for p in group if p.grad is not None]) for group in by_mesh.values()
        ]
        # Offloaded gradients have their norm on the host, and the ranks add it up on their devices.
        norms = [
            n.to(m.device_type).full_tensor() if m else n for m, n in zip(by_mesh, cast(list[Any], norms), strict=True)
        ]
        total = torch.stack(
            [norm.to(norms[0].device, torch.promote_types(norm.dtype, torch.float32)) for norm in norms]
        ).norm()
        for group in by_mesh.values():
            torch.nn.utils.clip_grads_with_norm_(group, clip_val, total)

    def state_dict(self) -> dict[str, Any]:
        return self.scaler.state_dict() if self.scaler else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.scaler:
            self.scaler.load_state_dict(state_dict)


class _OneDtype(Precision):
    """Weights, inputs and new tensors all have one dtype."""

    dtype: torch.dtype

    def convert_module(self, module: Module) -> Module:
        return module.to(self.dtype)

    def convert_input(self, data: Any) -> Any:
        return map_tensors(data, lambda tensor: tensor.to(self.dtype) if tensor.is_floating_point() else tensor)

    @contextmanager
    def tensor_init_context(self) -> Iterator[None]:
        previous = torch.get_default_dtype()
        torch.set_default_dtype(self.dtype)
        try:
            yield
        finally:
            torch.set_default_dtype(previous)

    def forward_context(self) -> AbstractContextManager[Any]:
        return self.tensor_init_context()


class DoublePrecision(_OneDtype):
    """`precision="64-true"`."""

    precision = "64-true"
    dtype = torch.float64

    def convert_module(self, module: Module) -> Module:
        return module.double()


class HalfPrecision(_OneDtype):
    """`precision="16-true"` and `"bf16-true"`."""

    def __init__(self, precision: str = "16-true") -> None:
        self.precision, self.dtype = precision, _half_dtype(precision, "true")


class MixedPrecision(Precision):
    """`precision="16-mixed"`, which scales the loss, and `"bf16-mixed"`: the steps run under `torch.autocast`."""

    def __init__(self, precision: str, device: str, scaler: torch.amp.GradScaler | None = None) -> None:
        self.precision, self.dtype, self.device = precision, _half_dtype(precision, "mixed"), device
        if scaler is not None and precision == "bf16-mixed":
            raise InvalidArgument(f'"bf16-mixed" needs no loss scaling, but received {scaler!r}. Leave `scaler` out.')
        self.scaler = torch.amp.GradScaler(device) if scaler is None and precision == "16-mixed" else scaler

    def autocast_context_manager(self) -> torch.autocast:
        # A cached cast would outlive an update made inside the step, and one made under `no_grad` has no gradient.
        return torch.autocast(torch.device(self.device).type, dtype=self.dtype, cache_enabled=False)

    def forward_context(self) -> AbstractContextManager[Any]:
        return self.autocast_context_manager()


def _half_dtype(precision: str, suffix: str) -> torch.dtype:
    dtypes = {f"16-{suffix}": torch.float16, f"bf16-{suffix}": torch.bfloat16}
    if precision not in dtypes:
        raise InvalidArgument(f"This plugin's `precision` is one of {list(dtypes)}, but received {precision!r}.")
    return dtypes[precision]
