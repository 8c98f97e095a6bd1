"""Stopping when a value no longer improves."""

from __future__ import annotations

import math
from collections.abc import Callable
from enum import Enum
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from truestep.core.callback import Callback
from truestep.engine import monitors
from truestep.schedule.cadence import is_whole, parse_cadence
from truestep.utilities.exceptions import InvalidArgument
from truestep.utilities.rank_zero import log, rank_prefixed_message

if TYPE_CHECKING:
    from truestep import LightningModule, Trainer


class EarlyStoppingReason(Enum):
    NOT_STOPPED = 0
    STOPPING_THRESHOLD = 1
    DIVERGENCE_THRESHOLD = 2
    PATIENCE_EXHAUSTED = 3
    NON_FINITE_METRIC = 4


class EarlyStopping(Callback):
    """Asks the run to stop after `patience` values in a row that do not beat the best by `min_delta`.

    `patience` may also be a span, such as "5000 steps". Each value is consumed once. A request that `min_epochs` or
    `min_steps` holds back lapses if the value improves again.
    """

    mode_dict = {"min": torch.lt, "max": torch.gt}
    order_dict = {"min": "<", "max": ">"}
    _monitors = True

    def __init__(
        self,
        monitor: str,
        min_delta: float = 0.0,
        patience: int | str = 3,
        verbose: bool = False,
        mode: str = "min",
        strict: bool = True,
        check_finite: bool = True,
        stopping_threshold: float | None = None,
        divergence_threshold: float | None = None,
        check_on_train_epoch_end: bool | None = None,
        log_rank_zero_only: bool = False,
    ) -> None:
        if mode not in self.mode_dict:
            raise InvalidArgument(f'`mode` is "min" or "max", but received {mode!r}.')
        if not isinstance(monitor, str):
            raise InvalidArgument(f"`monitor` is the name of a logged value, but received {monitor!r}.")
        self._span = None if is_whole(patience) or patience == math.inf else parse_cadence(patience, "patience")
        self.monitor, self.patience, self.verbose, self.mode, self.strict = monitor, patience, verbose, mode, strict
        self.min_delta = min_delta if mode == "max" else -min_delta
        self.check_finite, self.log_rank_zero_only = check_finite, log_rank_zero_only
        self.stopping_threshold, self.divergence_threshold = stopping_threshold, divergence_threshold
        self._check_on_train_epoch_end = check_on_train_epoch_end
        self.wait_count = self.stopped_epoch = 0
        self.best_score = torch.tensor(math.inf if mode == "min" else -math.inf)
        self.stopping_reason = EarlyStoppingReason.NOT_STOPPED
        self.stopping_reason_message: str | None = None
        self._span_is_over = False

    @property
    def state_key(self) -> str:
        return self._generate_state_key(monitor=self.monitor, mode=self.mode)

    @property
    def monitor_op(self) -> Callable[..., Tensor]:
        return self.mode_dict[self.mode]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._span and stage == "fit":
            trainer._run.require_unit(self._span.unit, "EarlyStopping", at_update=False)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A run that ran out of patience goes on if it is resumed with more."""
        self._read_span(trainer)
        if self.stopping_reason is EarlyStoppingReason.PATIENCE_EXHAUSTED and not self._out_of_patience():
            self._withdraw(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._checks_at_epoch_end(trainer):
            self._run_early_stopping_check(trainer)
        elif not trainer.fast_dev_run:
            monitors.require(trainer._run, self.monitor, "EarlyStopping", self.strict)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking and not self._checks_at_epoch_end(trainer):
            self._run_early_stopping_check(trainer)

    def _checks_at_epoch_end(self, trainer: Trainer) -> bool:
        if not trainer._run.validates:
            return True
        chosen = self._check_on_train_epoch_end
        # As in Lightning, an interval of one batch counts as the default here, and patience stays in epochs.
        return trainer.val_check_interval == trainer.check_val_every_n_epoch == 1 if chosen is None else chosen

    def _run_early_stopping_check(self, trainer: Trainer) -> None:
        run = trainer._run
        if trainer.fast_dev_run:
            return
        monitors.require(run, self.monitor, "EarlyStopping", self.strict)
        if (reading := monitors.consume(run, self.monitor, self.state_key)) is None:
            return
        best = self.best_score
        self._read_span(trainer)
        stop, message = self._evaluate_stopping_criteria(reading.value)
        if self.best_score is not best:
            run.ledger.serve(self.state_key)
        if stop:
            run.stop_requests.add(self.state_key)
            self.stopped_epoch, self.stopping_reason_message = trainer.current_epoch, message
        elif self.best_score is not best:
            self._withdraw(trainer)
        if message and self.verbose and (trainer.is_global_zero or not self.log_rank_zero_only):
            log.info(rank_prefixed_message(message, trainer.global_rank if trainer.world_size > 1 else None))

    def _evaluate_stopping_criteria(self, current: Tensor) -> tuple[bool, str | None]:
        """Whether to stop, and what to say."""
        reasons, better, now = EarlyStoppingReason, self.monitor_op, f"{self.monitor} is {current:.5g}"
        if self.check_finite and not current.isfinite():
            return self._stop(reasons.NON_FINITE_METRIC, f"{now}, which is not finite.")
        if self.stopping_threshold is not None and better(current, self.stopping_threshold):
            return self._stop(reasons.STOPPING_THRESHOLD, f"{now}, past the goal of {self.stopping_threshold}.")
        if self.divergence_threshold is not None and better(-current, -self.divergence_threshold):
            return self._stop(reasons.DIVERGENCE_THRESHOLD, f"{now}, past the bound of {self.divergence_threshold}.")
        if better(current - self.min_delta if self.min_delta else current, self.best_score.to(current.device)):
            self.best_score, self.wait_count = current, 0
            return False, f"{now}, the best so far."
        self.wait_count += 1
        if self._out_of_patience():
            waited = f"has not improved on {self.best_score:.5g} in {self.wait_count} checks."
            return self._stop(reasons.PATIENCE_EXHAUSTED, f"{self.monitor} {waited}")
        return False, None

    def _stop(self, reason: EarlyStoppingReason, message: str) -> tuple[bool, str]:
        self.stopping_reason = reason
        return True, f"{message} Stopping."

    def _withdraw(self, trainer: Trainer) -> None:
        trainer._run.stop_requests.discard(self.state_key)
        self.stopping_reason, self.stopping_reason_message = EarlyStoppingReason.NOT_STOPPED, None
        self.stopped_epoch = 0

    def _read_span(self, trainer: Trainer) -> None:
        run = trainer._run
        self._span_is_over = self._span is not None and self._span.reached(run.clock, run.ledger.mark(self.state_key))

    def _out_of_patience(self) -> bool:
        return self._span_is_over if self._span else self.wait_count >= float(self.patience)

    def state_dict(self) -> dict[str, Any]:
        return {
            "wait_count": self.wait_count,
            "stopped_epoch": self.stopped_epoch,
            "best_score": self.best_score,
            "patience": self.patience,
            "stopping_reason": self.stopping_reason.value,
            "stopping_reason_message": self.stopping_reason_message,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """`patience` stays as it was given."""
        self.wait_count, self.stopped_epoch = state_dict["wait_count"], state_dict["stopped_epoch"]
        self.best_score = state_dict["best_score"]
        self.stopping_reason = EarlyStoppingReason(state_dict.get("stopping_reason", 0))
        self.stopping_reason_message = state_dict.get("stopping_reason_message")
