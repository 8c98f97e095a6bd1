"""What a checkpoint leaves out and a search must still put back. Each function adds its undoing to a stack."""

import copy
import pickle
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader

from truestep.checkpoint.progress import capture_switches, set_switches
from truestep.metrics.objects import capture_metric_states, restore_metric_states
from truestep.runtime.randomness import capture_random, find_generators, restore_random
from truestep.utilities.exceptions import MisconfigurationException
from truestep.utilities.rank_zero import rank_zero_warn

_MISSING = object()


class Attributes:
    """An object's attributes, and the items of those that are lists, dicts or sets. Nothing is copied deeper."""

    def __init__(self, owner: Any) -> None:
        self.live: dict[str, Any] = getattr(owner, "__dict__", {})
        self.values = dict(self.live)
        self.items = {name: _items(value) for name, value in self.values.items()}

    def changed(self) -> list[str]:
        def identities(items: list[Any]) -> list[int]:
            return list(map(id, items))

        return [
            name
            for name in self.live | self.values
            if self.live.get(name, _MISSING) is not self.values.get(name, _MISSING)
            or identities(_items(self.live[name])) != identities(self.items[name])
        ]

    def restore(self, only: Iterable[str] | None = None) -> None:
        for name in set(self.changed()).intersection(self.live | self.values if only is None else only):
            if name not in self.values:
                del self.live[name]
                continue
            value = self.live[name] = self.values[name]
            items = self.items[name]
            if isinstance(value, list):
                value[:] = items
            elif isinstance(value, dict | set):
                value.clear()
                value.update(zip(items[::2], items[1::2], strict=True) if isinstance(value, dict) else items)


def _items(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [part for pair in value.items() for part in pair]
    return list(value) if isinstance(value, list | set) else []


def keep_objects(undo: ExitStack, *owners: Any) -> None:
    """Keep these objects' attributes, and the state of the random generators that they hold."""
    for owner in owners:
        undo.callback(Attributes(owner).restore)
        _keep_generators(undo, owner)


def _keep_generators(undo: ExitStack, owner: Any) -> None:
    if generators := find_generators(SimpleNamespace(**getattr(owner, "__dict__", {}))):
        undo.callback(restore_random, capture_random(generators), generators)


def keep_loader(undo: ExitStack, loader: Any) -> None:
    """Keep a loader's position, epoch, generators and workers."""
    if hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict") and not isinstance(loader, DataLoader):
        undo.callback(_set_state, loader, copy.deepcopy(loader.state_dict()))
    batches = getattr(loader, "batch_sampler", None)
    parts = [getattr(holder, name, None) for holder in (loader, batches) for name in ("sampler", "dataset")]
    keep_objects(undo, loader, batches, *parts)
    if isinstance(loader, DataLoader):
        loader._iterator = None  # Its position and its persistent workers are in there, so the search gets its own.


def _set_state(loader: Any, state: Any) -> None:
    # Some loaders hold a loaded state back for their next pass, so one that has not moved is given none.
    if pickle.dumps(loader.state_dict()) != pickle.dumps(state):
        loader.load_state_dict(state)


@contextmanager
def preparing(undo: ExitStack, module: Module, tensors: Iterable[Tensor]) -> Iterator[None]:
    """Keep a module's layers, modes, gradients and metrics and these tensors, and undo whatever is set on it inside.

    What its steps later count or collect in its own public attributes stays: it is how a module reports.
    """
    if any(is_lazy(parameter) for parameter in module.parameters()):
        raise MisconfigurationException(
            "A search cannot put back lazy parameters that have no values yet. Pass one batch through the module first."
        )
    undo.callback(restore_metric_states, module, capture_metric_states(module))
    undo.callback(set_switches, module, capture_switches(module))
    for parameter in module.parameters():
        undo.callback(_set_gradient, parameter, None if parameter.grad is None else parameter.grad.to("cpu", copy=True))
        parameter.grad = None
    for tensor in tensors:
        if not tensor.is_meta:
            undo.callback(_set_data, tensor, tensor.data, tensor.detach().to("cpu", copy=True))
    keep_objects(undo, *list(module.modules())[1:])
    _keep_generators(undo, module)
    own = Attributes(module)
    names = [name for name in own.values if name.startswith("_")]
    undo.callback(_restore_module_attributes, own, names)
    try:
        yield
    finally:
        names += own.changed()


def _restore_module_attributes(own: Attributes, names: list[str]) -> None:
    own.restore([*names, *(name for name, value in own.live.items() if isinstance(value, Tensor))])
    numbers = {name: value for name, value in own.values.items() if type(value) in (int, float)}
    if changed := [name for name, value in numbers.items() if own.live.get(name) != value]:
        rank_zero_warn(
            f"The search's steps changed the module's {changed}. If training depends on them, keep them in buffers or "
            "in `on_save_checkpoint` and `on_load_checkpoint`, so that they are put back."
        )


def _set_gradient(parameter: Tensor, gradient: Tensor | None) -> None:
    parameter.grad = None if gradient is None else gradient.to(parameter.device)


def _set_data(tensor: Tensor, storage: Tensor, values: Tensor) -> None:
    tensor.data = storage.copy_(values)
