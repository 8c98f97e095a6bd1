"""Everything that a run has logged, and the boundary that each value belongs to."""

import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from truestep.metrics.entry import Entry
from truestep.metrics.objects import is_torchmetrics, metrics_in
from truestep.metrics.settings import resolve_settings
from truestep.runtime.containers import batch_size, batch_sizes
from truestep.utilities.exceptions import InvalidArgument, MisconfigurationException
from truestep.utilities.rank_zero import rank_zero_warn

Entries = dict[tuple[str | None, str, int | None], Entry]


class Reading(NamedTuple):
    """A value as a monitor sees it."""

    value: Tensor
    boundary: int
    """The number of the boundary whose weights it measured."""
    serial: int
    """Differs between any two values of a name, so that each can be consumed once."""


class MetricStore:
    """Logging only records a value. Tensors and reductions are made when somebody looks."""

    def __init__(self, among_ranks: bool = False) -> None:
        self.among_ranks = among_ranks
        self.hook: str | None = None
        self.batch_size: int | None = None
        self.boundary = 0
        self.serial = 0
        self.clear()

    def abandon(self) -> None:
        """End the passes that an exception cut short, so that their metric objects start afresh."""
        self.end_pass()
        self.end_pass()

    def clear(self) -> None:
        self.loader: int | None = None
        self.batch: Any = None
        self.training: Entries = {}
        self.entries = self.training
        self.callback_metrics: dict[str, Any] = {}
        self.logged_metrics: dict[str, Any] = {}
        self.bar_metrics: dict[str, Tensor] = {}
        self.from_graphs: list[tuple[Any, ...]] = []
        self._bar_numbers: dict[str, float] = {}
        self.watched = False
        """Whether user code may hold one of the dicts, which must then be kept current."""
        self.closing = False
        """Whether the pass is over, so that its epoch values are to be seen."""
        self._readings: dict[str, Reading] = {}

    def log(self, module: Module, name: str, value: Any, arguments: tuple[Any, ...], weight: Any) -> None:
        entry = self.entries.get((self.hook, name, self.loader))
        if entry is None or entry.arguments != arguments:
            entry = self._entry_for(name, value, arguments, weight)
        entry.boundary = self.boundary
        entry.serial = self.serial = self.serial + 1
        if isinstance(value, Tensor) and value.numel() == 1:
            if entry.settings.keep_graph:
                value = value.clone().squeeze()
            else:
                # Reading a CPU tensor waits for nothing, and is the cheapest copy of it.
                value = value.item() if value.is_cpu else value.detach().clone().squeeze()
        elif type(value) is not float:
            if is_torchmetrics(value):
                self._log_object(entry, module, value)
                return
            value = _number(name, value)
        entry.value, entry.step_weight = value, self.batch_size if weight is None else weight
        if entry.on_epoch:
            entry.add(value, self._weight(name, weight) if entry.weighted else 1)
        if entry.settings.on_window:
            weight = self._weight(name, weight) if entry.settings.reduction == "mean" else 1
            entry.add_to_window(value, weight, self.boundary)

    def offer_windows(self) -> None:
        """Put this rank's part of each open window up for syncing again, even if the last batch did not add to it."""
        for entry in self.training.values():
            if entry.window is not None and entry.settings.sync and entry.window.boundary == self.boundary:
                entry.show_window()
                entry.step_synced = 0

    def log_from_graphs(self, module: Module) -> None:
        """Record what compiled code has logged."""
        outer = self.hook
        while self.from_graphs:
            self.hook, *call = self.from_graphs.pop(0)
            self.log(module, *call)
        self.hook = outer

    def _entry_for(self, name: str, value: Any, arguments: tuple[Any, ...], weight: Any) -> Entry:
        settings = resolve_settings(self.hook, name, self.loader, arguments)
        key = (self.hook, name, self.loader)
        entry = self.entries.get(key)
        if entry is not None and entry.arguments is not None and entry.settings != settings:
            raise MisconfigurationException(
                f"`self.log({name!r})` was called twice in `{self.hook}` with different arguments. Use the same ones, "
                "or two names."
            )
        if entry is None or entry.settings != settings:
            if any(
                other[0] == self.hook and e.settings.name == settings.name
                for other, e in self.entries.items()
                if other != key
            ):
                raise MisconfigurationException(
                    f"`self.log({name!r}, add_dataloader_idx=False)` was called for two loaders. Use two names."
                )
            floating = isinstance(value, Tensor) and value.is_floating_point()
            default = torch.promote_types(torch.get_default_dtype(), torch.float32)
            entry = self.entries[key] = Entry(settings, value.dtype if floating else default)
            if (
                entry.weighted
                and weight is None
                and len(set(batch_sizes(self.batch))) > 1
                and not is_torchmetrics(value)
            ):
                rank_zero_warn(
                    f"The tensors in the batch differ in length, so {name!r} is weighted by the first one's, "
                    f"{batch_size(self.batch)}. To be sure, give `self.log(..., batch_size=)`."
                )
        entry.arguments = arguments
        return entry

    def _weight(self, name: str, given: Any) -> Any:
        if isinstance(given, Tensor):
            return given.item() if given.is_cpu else given
        if given is not None:
            return given if type(given) is int else _number(name, given)
        if self.batch is None:
            return 1
        if self.batch_size is None:
            self.batch_size = batch_size(self.batch)
            if self.batch_size is None:
                raise MisconfigurationException(
                    f"The batch holds no tensor to tell its size by. Give `self.log({name!r}, ..., batch_size=)`."
                )
        return self.batch_size

    def _log_object(self, entry: Entry, module: Module, metric: Any) -> None:
        if entry.settings.on_window:
            raise InvalidArgument(f"`on_window` takes numbers, not the metric logged as {entry.settings.name!r}.")
        if entry.metric is not metric:
            paths = (path for path, child in metrics_in(module).items() if child is metric)
            entry.metric, entry.metric_path = metric, next(paths, None)
        latest = metric._forward_cache
        if entry.settings.on_step and latest is not None:
            if not isinstance(latest, Tensor) or latest.numel() != 1:
                raise InvalidArgument(f"The metric logged as {entry.settings.name!r} gave {latest!r}, not one number.")
            entry.value = latest.detach().squeeze()

    def refresh(self) -> None:
        """Bring the three dicts up to date."""
        for entry in self.entries.values():
            settings = entry.settings
            if settings.on_step and entry.step_shown != entry.serial:
                entry.step_shown = entry.serial
                if (value := entry.step_value()) is not None:
                    reading = Reading(value, entry.boundary, entry.serial)
                    self._show(entry, entry.step_name, reading, monitored=self.entries is self.training)
            if self.closing and settings.on_epoch and entry.epoch_shown != entry.serial:
                entry.epoch_shown = entry.serial
                # Among several ranks this may run on one alone, so it must not compute what needs them all.
                joint = (
                    self.among_ranks and entry.is_shared and (entry.metric is not None or entry.synced == entry.serial)
                )
                if (value := entry.joint if joint else entry.epoch_value()) is not None:
                    self.serial += 1
                    self._show(entry, entry.epoch_name, Reading(value, self.boundary, self.serial), monitored=True)

    def bar_numbers(self, wait: bool) -> dict[str, float]:
        """The values for the progress bar. Those on a device are read only if the caller may `wait` for it."""
        self.refresh()
        self._bar_numbers.update({name: v.item() for name, v in self.bar_metrics.items() if wait or v.is_cpu})
        return self._bar_numbers

    def watch(self) -> "MetricStore":
        """Refresh, now and after every batch from now on."""
        self.watched = True
        self.refresh()
        return self

    def _show(self, entry: Entry, name: str, reading: Reading, monitored: bool) -> None:
        if entry.settings.logger:
            self.logged_metrics[name] = reading.value
        if entry.settings.prog_bar:
            self.bar_metrics[name] = reading.value
        if monitored:
            for key in (entry.settings.name, name):
                self._readings[key], self.callback_metrics[key] = reading, reading.value

    def reading(self, name: str) -> Reading | None:
        """The latest value of a name. One written straight into `callback_metrics` belongs to the present boundary."""
        self.refresh()
        if name not in self.callback_metrics:
            return None
        value, reading = self.callback_metrics[name], self._readings.get(name)
        return reading if reading and reading.value is value else self.present(value)

    def present(self, value: Any) -> Reading:
        return Reading(torch.as_tensor(value).detach().squeeze(), self.boundary, -1 - self.boundary)

    def present_values(self) -> dict[str, tuple[float, torch.dtype]]:
        """The values of the present boundary, as plain data."""
        self.refresh()
        current = {name: r.value for name, r in self._readings.items() if r.boundary == self.boundary}
        return {name: (v.item(), v.dtype) for name, v in current.items() if self.callback_metrics.get(name) is v}

    def names(self) -> set[str]:
        """What can be monitored now, or when this training epoch ends."""
        self.refresh()
        coming = (entry for entry in self.training.values() if entry.on_epoch)
        return {*self.callback_metrics, *(name for entry in coming for name in (entry.settings.name, entry.epoch_name))}

    def step_row(self) -> dict[str, float]:
        """The latest value of everything that is logged on each step."""
        return {
            entry.step_name: value.item()
            for entry in self.entries.values()
            if entry.settings.on_step and entry.settings.logger and entry.settings.loader == self.loader
            if (value := entry.step_value()) is not None
        }

    def epoch_row(self, loader: int | None = None) -> dict[str, float]:
        """The epoch's values: all of them, or those of one loader and of none."""
        self.refresh()
        return {
            entry.epoch_name: self.logged_metrics[entry.epoch_name].item()
            for entry in self.entries.values()
            if entry.on_epoch and entry.settings.logger and entry.epoch_name in self.logged_metrics
            if loader is None or entry.settings.loader in (None, loader)
        }

    def begin_evaluation(self) -> None:
        self.refresh()
        self.entries, self.closing = {}, False

    def close_pass(self) -> None:
        self.closing, self.batch, self.batch_size, self.loader = True, None, None, None

    def end_pass(self) -> None:
        """Forget the pass's sums, and go back to training."""
        for entry in self.entries.values():
            if entry.metric is not None:
                entry.metric.reset()
        self.entries.clear()
        self.entries, self.closing, self.batch, self.loader = self.training, False, None, None

    def state_dict(self) -> dict[str, Any]:
        """The training epoch's sums, and the latest values."""
        self.refresh()
        shown = (self.callback_metrics, self.logged_metrics, self.bar_metrics)
        current = {name: r for name, r in self._readings.items() if self.callback_metrics.get(name) is r.value}
        return {
            "entries": [(key, entry.state_dict()) for key, entry in self.training.items()],
            "shown": [{name: pair for name, value in values.items() if (pair := _pair(value))} for values in shown],
            "stamps": {name: reading[1:] for name, reading in current.items()},
            "counters": (self.boundary, self.serial, self.closing and self.entries is self.training),
        }

    def load_state_dict(self, state: dict[str, Any], module: Module) -> list[str]:
        """Gives the reasons why the epoch's values may differ from the first run's."""
        self.boundary, self.serial, self.closing = state["counters"]
        self.training.clear()
        self.training.update({key: Entry.from_state_dict(saved) for key, saved in state["entries"]})
        self.entries, metrics = self.training, metrics_in(module)
        for entry in self.training.values():
            entry.metric = metrics.get(entry.metric_path or "")
        shown = (self.callback_metrics, self.logged_metrics, self.bar_metrics)
        for values, saved in zip(shown, state["shown"], strict=True):
            values.clear()
            values.update({name: torch.tensor(number, dtype=dtype) for name, (number, dtype) in saved.items()})
        self._readings = {name: Reading(self.callback_metrics[name], *stamp) for name, stamp in state["stamps"].items()}
        return [
            f"the metric logged as {entry.settings.name!r} is not an attribute of the module"
            for entry in self.training.values()
            if entry.on_epoch and entry.total is None and entry.metric is None
        ]


def _number(name: str, value: Any) -> float:
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    found = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
    raise InvalidArgument(
        f"`self.log({name!r})` takes a number, a tensor with one element or a torchmetrics Metric, but received "
        f"{found}. Reduce it first, as with `.mean()`, or use `self.log_dict` for several values."
    )


def _pair(value: Any) -> tuple[float, torch.dtype] | None:
    tensor = torch.as_tensor(value) if isinstance(value, Tensor | numbers.Real) else None
    return (tensor.item(), tensor.dtype) if tensor is not None and tensor.numel() == 1 else None
