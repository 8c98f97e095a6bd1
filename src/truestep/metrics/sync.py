"""Reducing logged values over ranks: by name, as sums and weights, whichever ranks logged them and in what order."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from truestep.metrics.entry import Entry
from truestep.metrics.objects import metrics_in
from truestep.metrics.settings import Settings
from truestep.metrics.store import MetricStore
from truestep.runtime.distributed import gather_metric_state
from truestep.runtime.runtime import Runtime


def prepare_metric_objects(module: Module, runtime: Runtime) -> None:
    """Have torchmetrics gather its states in a way that takes empty shards, and counts each row once."""
    for metric in metrics_in(module).values() if runtime.world_size > 1 else ():
        metric.dist_sync_fn = metric.dist_sync_fn or gather_metric_state
        metric.process_group = metric.process_group or runtime.data_group


def sync_epoch(store: MetricStore, runtime: Runtime, module: Module) -> None:
    """Reduce the epoch values that changed on any rank. Every rank calls this at the same point."""
    if runtime.world_size == 1:
        store.refresh()
        return
    shared = {key: entry for key, entry in store.entries.items() if entry.on_epoch and entry.is_shared}
    reports = runtime.gather_objects(
        (runtime.rank, runtime.counts, {key: entry.state_dict() for key, entry in shared.items()})
    )
    changed = {
        key: state for *_, states in reports for key, state in states.items() if state["serial"] != state["synced"]
    }
    metrics = metrics_in(module)
    for key, state in changed.items():
        entry = _local_entry(store, key, state["settings"], state["dtype"])
        entry.synced = entry.serial = store.serial = store.serial + 1
        entry.metric = entry.metric if entry.metric is not None else metrics.get(state["metric_path"])
        if entry.metric is not None:
            entry.joint = entry.epoch_value()
            continue
        joint = Entry(entry.settings, entry.dtype)
        for rank, counts, states in reports:
            if counts and key in states and states[key]["total"] is not None and entry.settings.includes(rank):
                joint.merge(states[key]["total"], states[key]["weight"])
        entry.joint = joint.epoch_value()
    store.refresh()


class StepValues:
    """The synced step values, as slots in the one message that the ranks exchange after each batch."""

    def __init__(self, store: MetricStore, runtime: Runtime) -> None:
        self.store, self.runtime = store, runtime
        self.slots: dict[Any, tuple[tuple[Any, ...], torch.dtype]] = {}

    def _waiting(self, read_device: bool) -> dict[Any, Entry]:
        return {
            key: entry
            for key, entry in self.store.training.items()
            if entry.settings.sync and entry.step_synced != entry.serial and entry.settings.on_step
            if entry.value is not None and (read_device or not isinstance(entry.value, Tensor))
        }

    def numbers(self, read_device: bool) -> list[float]:
        """Whether there are names without a slot, then each slot's value and weight. An absent value weighs nothing."""
        waiting = self._waiting(read_device)
        numbers = [float(not waiting.keys() <= self.slots.keys())]
        for key in self.slots:
            entry = waiting.get(key) if self.runtime.counts else None
            numbers += (0, 0) if entry is None else (float(entry.value), float(entry.step_weight or 1))
        return numbers

    def take(self, rows: list[list[float]], read_device: bool) -> None:
        """Replace each rank's own values with those of all ranks."""
        if any(row[0] for row in rows):
            own = {key: (tuple(entry.settings), entry.dtype) for key, entry in self._waiting(read_device).items()}
            for slots in self.runtime.gather_objects(own):
                self.slots |= slots
            rows = self.runtime.exchange(self.numbers(read_device))
        store = self.store
        for index, (key, (settings, dtype)) in enumerate(self.slots.items()):
            column = [(rank, row[2 * index + 1], row[2 * index + 2]) for rank, row in enumerate(rows)]
            if not any(weight for *_, weight in column):
                continue
            entry = _local_entry(store, key, settings, dtype)
            if parts := [(value, weight) for rank, value, weight in column if weight and entry.settings.includes(rank)]:
                entry.value, entry.boundary = _reduced(parts, entry.settings.reduction), store.boundary
                entry.step_synced = entry.serial = store.serial = store.serial + 1


def _reduced(parts: list[tuple[float, float]], reduction: str) -> float:
    values = [value for value, _ in parts]
    if reduction == "mean":
        return sum(value * weight for value, weight in parts) / sum(weight for _, weight in parts)
    if reduction == "sum" or any(value != value for value in values):
        total = float(sum(values))
        return int(total) if total.is_integer() else total
    return max(values) if reduction == "max" else min(values)


def _local_entry(store: MetricStore, key: Any, settings: tuple[Any, ...], dtype: torch.dtype) -> Entry:
    """This rank's entry, which it may never have logged."""
    if key not in store.entries:
        store.entries[key] = Entry(Settings(*settings), dtype)
    return store.entries[key]
