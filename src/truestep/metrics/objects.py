"""torchmetrics objects, which work here without the library being required."""

import sys
from typing import Any

from torch import Tensor
from torch.nn import Module

from truestep.runtime.containers import map_tensors


def is_torchmetrics(value: Any, kind: str = "Metric") -> bool:
    library = sys.modules.get("torchmetrics")
    return library is not None and isinstance(value, getattr(library, kind))


def metrics_in(module: Module) -> dict[str, Any]:
    if "torchmetrics" not in sys.modules:
        return {}
    return {path: child for path, child in module.named_modules() if is_torchmetrics(child)}


def capture_metric_states(module: Module) -> dict[str, Any]:
    """What the module's metrics have accumulated. They leave it out of their `state_dict`."""
    states = {}
    for path, metric in metrics_in(module).items():
        # Tensors are updated in place; the items of a list are only ever added to.
        state = {
            name: value.detach().clone() if isinstance(value, Tensor) else map_tensors(value, Tensor.detach)
            for name, value in metric.metric_state.items()
        }
        states[path] = (metric.update_count, state)
    return states


def restore_metric_states(module: Module, states: dict[str, Any]) -> None:
    for path, metric in metrics_in(module).items():
        if path in states:
            metric._update_count, state = states[path]
            metric._computed = None
            for name, value in state.items():
                setattr(metric, name, _copied_to(metric.device, value))


def _copied_to(device: Any, state: Any) -> Any:
    return map_tensors(state, lambda tensor: tensor.to(device, copy=True))
