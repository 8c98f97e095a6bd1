"""Logging the learning rates."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch.optim import Optimizer

from truestep.core.callback import Callback
from truestep.utilities.exceptions import InvalidArgument, MisconfigurationException
from truestep.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from truestep import LightningModule, Trainer


class LearningRateMonitor(Callback):
    """Log the rate that each parameter group is about to train with.

    A rate is named after its scheduler's `name`, or else its optimizer: `lr-Adam`, then `lr-Adam-1` for a second one.
    A group adds its own `name`, or `pg1`, `pg2` ... when there are several: `lr-Adam/pg1`.

    Args:
        logging_interval: "step" or "epoch". None follows each scheduler's own interval.
        log_momentum: Also log `<name>-momentum`, which is the first beta for optimizers that have betas.
        log_weight_decay: Also log `<name>-weight_decay`.
    """

    def __init__(
        self,
        logging_interval: Literal["step", "epoch"] | None = None,
        log_momentum: bool = False,
        log_weight_decay: bool = False,
    ) -> None:
        if logging_interval not in (None, "step", "epoch"):
            raise InvalidArgument(f"`logging_interval` must be 'step', 'epoch' or None, got {logging_interval!r}.")
        self.logging_interval = logging_interval
        self.log_momentum = log_momentum
        self.log_weight_decay = log_weight_decay
        self.lrs: dict[str, list[float]] = {}
        self.last_momentum_values: dict[str, float | None] = {}
        self.last_weight_decay_values: dict[str, float | None] = {}

    def on_train_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if not trainer.loggers:
            raise MisconfigurationException(
                "`LearningRateMonitor` has nowhere to write, as the Trainer has no logger. Give it one, or remove the"
                " callback."
            )
        groups = {
            name: group for stem, optimizer, _ in _sources(trainer) for name, group in _named_groups(stem, optimizer)
        }
        if self.log_momentum and (without := [name for name, group in groups.items() if _momentum(group) is None]):
            rank_zero_warn(
                f"`log_momentum=True`, but some optimizers do not have momentum: 0 is logged for {', '.join(without)}.",
                category=RuntimeWarning,
            )
        self.lrs = {name: [] for name in groups}
        self.last_momentum_values = {f"{name}-momentum": None for name in groups}
        self.last_weight_decay_values = {f"{name}-weight_decay": None for name in groups}

    def on_train_epoch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if self.logging_interval != "step":
            self._log(trainer, "epoch")

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self.logging_interval != "epoch" and trainer.will_log:
            self._log(trainer, "step")

    def _log(self, trainer: Trainer, now: str) -> None:
        row: dict[str, float] = {}
        for stem, optimizer, interval in _sources(trainer):
            if self.logging_interval is None and interval not in (None, now, "validation" * (now == "step")):
                continue
            for name, group in _named_groups(stem, optimizer):
                if name == f"{stem}/pg1" and name not in self.lrs:  # a lone group has been joined by another
                    self.lrs[name] = self.lrs.pop(stem, [])
                row[name] = _plain(group["lr"])
                self.lrs.setdefault(name, []).append(row[name])
                if self.log_momentum:
                    key = f"{name}-momentum"
                    row[key] = self.last_momentum_values[key] = _plain(_momentum(group) or 0)
                if self.log_weight_decay:
                    key = f"{name}-weight_decay"
                    row[key] = self.last_weight_decay_values[key] = _plain(group.get("weight_decay", 0))
        # Some optimizers work out their own rate, and hold None.
        if row := {name: value for name, value in row.items() if value is not None}:
            trainer.callback_metrics.update({name: torch.tensor(value) for name, value in row.items()})
            trainer.log_row(row)


def _sources(trainer: Trainer) -> Iterator[tuple[str, Optimizer, str | None]]:
    """Each scheduler's name, optimizer and interval, then the optimizers that have no scheduler."""
    scheduled = [(config.name, config.scheduler.optimizer, config.interval) for config in trainer.lr_scheduler_configs]
    covered = {id(optimizer) for _, optimizer, _ in scheduled}
    bare = [(None, optimizer, None) for optimizer in trainer.optimizers if id(optimizer) not in covered]
    seen: Counter[type] = Counter()
    for name, optimizer, interval in [*scheduled, *bare]:
        if name is None:
            kind = type(optimizer)
            name = f"lr-{kind.__name__}" + (f"-{seen[kind]}" if seen[kind] else "")
            seen[kind] += 1
        yield name, optimizer, interval


def _named_groups(stem: str, optimizer: Optimizer) -> Iterator[tuple[str, dict[str, Any]]]:
    groups = optimizer.param_groups
    if len(groups) == 1 and not groups[0].get("name"):
        return iter([(stem, groups[0])])
    names = [f"{stem}/{group.get('name', f'pg{number}')}" for number, group in enumerate(groups, 1)]
    if len(set(names)) < len(names):
        raise MisconfigurationException(
            f"An optimizer's parameter groups cannot have identical `name` values, or their rates could not be told"
            f" apart. Got {names}."
        )
    return zip(names, groups, strict=True)


def _momentum(group: dict[str, Any]) -> Any:
    return group["betas"][0] if group.get("betas") else group.get("momentum")


def _plain(value: Any) -> Any:
    """A number that later steps cannot change: schedulers update a tensor rate in place."""
    return value.item() if isinstance(value, torch.Tensor) else value
