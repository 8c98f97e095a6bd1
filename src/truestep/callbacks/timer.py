"""Timing the loops, and limiting the time spent training."""

from __future__ import annotations

import time
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from truestep.core.callback import Callback
from truestep.engine.states import RunningStage
from truestep.schedule.cadence import parse_cadence
from truestep.schedule.position import BY_TIME_LIMIT
from truestep.utilities.exceptions import InvalidArgument
from truestep.utilities.rank_zero import rank_zero_info

if TYPE_CHECKING:
    from truestep import LightningModule, Trainer


class Timer(Callback):
    """Stops training at the end of the "step" or "epoch" in which `duration` runs out. Time counts across resumes."""

    def __init__(
        self,
        duration: str | timedelta | dict[str, float] | None = None,
        interval: str = "step",
        verbose: bool = True,
    ) -> None:
        limit = None if duration is None else parse_cadence(duration, "duration")
        if limit is not None and limit.unit != "seconds":
            raise InvalidArgument(f'`duration` is a time such as "30 min", but received {duration!r}.')
        if interval not in ("step", "epoch"):
            raise InvalidArgument(f'`interval` is "step" or "epoch", but received {interval!r}.')
        self._duration = None if limit is None else limit.size
        self._interval, self._verbose = interval, verbose
        self._started: dict[RunningStage, float] = {}
        self._ended: dict[RunningStage, float] = {}
        self._earlier = 0.0
        """Training time from before this fit."""

    def start_time(self, stage: str = RunningStage.TRAINING) -> float | None:
        return self._started.get(RunningStage(stage))

    def end_time(self, stage: str = RunningStage.TRAINING) -> float | None:
        return self._ended.get(RunningStage(stage))

    def time_elapsed(self, stage: str = RunningStage.TRAINING) -> float:
        """Seconds spent in a stage."""
        start, now = self.start_time(stage), self.end_time(stage) or time.monotonic()
        return (0.0 if start is None else now - start) + (self._earlier if stage == "train" else 0.0)

    def time_remaining(self, stage: str = RunningStage.TRAINING) -> float | None:
        return None if self._duration is None else self._duration - self.time_elapsed(stage)

    def _start(self, stage: RunningStage) -> None:
        self._started[stage] = time.monotonic()
        self._ended.pop(stage, None)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._started.pop(RunningStage.TRAINING, None)
        self._check(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start(RunningStage.TRAINING)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._ended[RunningStage.TRAINING] = time.monotonic()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start(RunningStage.VALIDATING)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._ended[RunningStage.VALIDATING] = time.monotonic()

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start(RunningStage.TESTING)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._ended[RunningStage.TESTING] = time.monotonic()

    def on_window_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._interval == "step":
            self._check(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._check(trainer)

    def _check(self, trainer: Trainer) -> None:
        requests = trainer._run.stop_requests
        if self._duration is not None and BY_TIME_LIMIT not in requests and self.time_elapsed() >= self._duration:
            requests.add(BY_TIME_LIMIT)
            if self._verbose:
                rank_zero_info(f"The time limit is reached, after {timedelta(seconds=int(self.time_elapsed()))}.")

    def state_dict(self) -> dict[str, Any]:
        return {"time_elapsed": {stage.value: self.time_elapsed(stage) for stage in RunningStage}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._earlier = state_dict.get("time_elapsed", {}).get("train", 0.0)
        if RunningStage.TRAINING in self._started:
            self._start(RunningStage.TRAINING)
