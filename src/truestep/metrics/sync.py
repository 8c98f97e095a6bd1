"""Reducing logged values over ranks: by name, as sums and weights, whichever ranks logged them and in what order."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from truestep.metrics.entry import Entry
from truestep.metrics.objects import metrics_in
from truestep.metrics.settings import Settings
from truestep.metrics.store import MetricStore
from truestep.runtime.containers import map_tensors
from truestep.runtime.distributed import for_the_wire
from truestep.runtime.job import JOB
from truestep.runtime.runtime import Runtime


def prepare_metric_objects(module: Module, runtime: Runtime) -> None:
    """Have torchmetrics gather its states in a way that takes empty shards, and counts each row once."""
    for metric in metrics_in(module).values() if runtime.world_size > 1 else ():
        vars(metric)["_sync_dist"] = partial(_join_states, metric, runtime.counts)


def _join_states(metric: Any, counts: bool, dist_sync_fn: Any = None, process_group: Any = None) -> None:
    """One message for all states. torchmetrics sends one for each item of a list, which unequal shards cannot."""
    reduce = partial(type(metric)._sync_dist, metric)
    if process_group or metric.process_group or metric.dist_sync_fn or JOB.control is None:
        reduce(dist_sync_fn, process_group=process_group)
        return
    messages = JOB.roll_call(("value", map_tensors(metric.metric_state, for_the_wire) if counts else None))
    states = [map_tensors(m[1], lambda tensor: tensor.to(metric.device)) for m in messages if m and m[1] is not None]
    of_ranks = {}
    for name, own in metric.metric_state.items():
        parts = [state[name] for state in states]
        if any(isinstance(part, list) for part in parts):
            items = [item for part in parts for item in (part if isinstance(part, list) else [part])]
            if all(isinstance(item, Tensor) for item in items):  # A metric gathers anything else itself.
                setattr(metric, name, items)
        elif parts:
            setattr(metric, name, own := own.view_as(own))  # Two states may be one tensor.
            of_ranks[id(own)] = parts
    reduce(lambda tensor, group: of_ranks.get(id(tensor), [tensor]))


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
    for metric in metrics.values():
        metric._computed = None  # A rank that had no rows would answer from its cache, and leave the others waiting.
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


class EvaluationRows:
    """The step rows of one evaluation. From the first synced value on, they wait until every rank is through."""

    def __init__(self, store: MetricStore, runtime: Runtime, write: Callable[[dict[str, float], int], None]) -> None:
        self.store, self.runtime, self.write = store, runtime, write
        self.batches = Counter[int]()
        self.waiting: list[tuple[dict[str, float], int, tuple[int, int], dict[str, Settings]]] = []
        self.values: dict[tuple[str, int, int], tuple[float, float]] = {}

    def add(self, loader: int, step: int) -> None:
        store, row, place, synced = self.store, self.store.step_row(), (loader, self.batches[loader]), {}
        self.batches[loader] += 1
        for entry in store.entries.values() if row and self.runtime.world_size > 1 else ():
            if entry.settings.sync and entry.settings.on_step and entry.step_name in row:
                synced[entry.step_name] = entry.settings
                if self.runtime.counts and entry.step_synced != entry.serial:
                    entry.step_synced = entry.serial
                    self.values[entry.step_name, *place] = (row[entry.step_name], float(entry.step_weight or 1))
        if synced or self.waiting:
            self.waiting.append((row, step, place, synced))
        else:
            self.write(row, step)

    def flush(self) -> None:
        """Every rank calls this at the same point."""
        of_ranks = list(enumerate(self.runtime.gather_objects(self.values)))
        for row, step, place, synced in self.waiting:
            for name, settings in synced.items():
                key = (name, *place)
                if parts := [values[key] for rank, values in of_ranks if key in values and settings.includes(rank)]:
                    row[name] = _reduced(parts, settings.reduction)
            self.write(row, step)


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
