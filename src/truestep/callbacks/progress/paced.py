"""What the built-in bars share: following the run, and deciding when it is worth drawing."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from logging import LogRecord
from time import monotonic
from typing import TYPE_CHECKING, Any

from truestep.callbacks.progress.progress_bar import ProgressBar
from truestep.utilities.exceptions import InvalidArgument
from truestep.utilities.rank_zero import log

if TYPE_CHECKING:
    from truestep import LightningModule, Trainer

# The least seconds between two drawings on a terminal, two lines in a log, and two epochs' final lines in a log.
DRAW_INTERVAL = 0.1
LINE_INTERVAL = 30.0
EPOCH_LINE_INTERVAL = 10.0


@dataclass(slots=True)
class Sweep:
    """One pass over one loader."""

    total: int | None
    began: float
    held_back: int = 0  # the position, when it lies between two that `refresh_rate` shows
    timed: bool = False  # whether this process has seen a batch of it


class PacedProgressBar(ProgressBar, ABC):
    """Counts every batch, but draws by the clock: drawing is slow, and reading the metrics waits for the device.

    A stage is "train", "sanity", "val", "test" or "predict". A resumed run may begin at any hook, so each hook
    opens what an earlier one would have.
    """

    def __init__(self, refresh_rate: float, leave: bool) -> None:
        super().__init__()
        if not isinstance(refresh_rate, int | float) or not refresh_rate >= 0:
            raise InvalidArgument(f"`refresh_rate` must be a positive number, or 0 for no bar, got {refresh_rate!r}.")
        self._refresh_rate = refresh_rate
        self._leave = leave
        self._enabled = True
        self._stride: float = 1  # the position moves this many batches at a time
        self._interval = DRAW_INTERVAL
        self._live = False  # whether bars are being drawn in place, rather than logged
        self._sweeps: dict[str, Sweep] = {}
        self._evaluation = "val"
        self._drawn_at = self._epoch_line_at = -math.inf

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_trainer": None, "_sweeps": {}, "_current_eval_dataloader_idx": None}

    @property
    def refresh_rate(self) -> float:
        return self._refresh_rate

    @property
    def is_enabled(self) -> bool:
        return self._enabled and self.refresh_rate > 0 and (self._trainer is None or self._trainer.is_global_zero)

    @property
    def is_disabled(self) -> bool:
        return not self.is_enabled

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    # What a display provides.

    @abstractmethod
    def _open(self, stage: str) -> None:
        """Make a bar for the stage, unless it has one."""

    @abstractmethod
    def _is_blank(self, stage: str) -> bool:
        """Whether the stage's bar is as `_open` left it."""

    @abstractmethod
    def _label(self, stage: str, description: str, total: int | None) -> None:
        """Say what the stage's bar is about to count."""

    @abstractmethod
    def _time_from(self, stage: str, done: int) -> None:
        """Put the bar at `done`, and measure its rate from here and now."""

    @abstractmethod
    def _move(self, stage: str, done: int) -> None:
        """Set the position without drawing. This runs on every batch."""

    @abstractmethod
    def _draw(self, stage: str, metrics: dict[str, Any] | None) -> None:
        """Draw the bar now. None keeps the metrics as they are."""

    @abstractmethod
    def _erase(self) -> None:
        """Take the bars off the terminal until they are next drawn."""

    @abstractmethod
    def _close(self, stage: str) -> None:
        """Finish the stage's bar, if it has one."""

    # Following the run.

    def _begin(self, stage: str, late: bool = False) -> Sweep:
        """Start counting. It is `late` when the start hook did not run here: after a resume, or in a subclass."""
        self._open(stage)
        description, total = self._outline(stage)
        alone = not self._sweeps
        sweep = self._sweeps[stage] = Sweep(None if total == math.inf else int(total), monotonic())
        if late and not self._is_blank(stage):  # a subclass has set the bar up in its own way
            sweep.timed = True
            return sweep
        self._label(stage, description, sweep.total)
        run = self.trainer._run
        if run.replaying:  # a resume calls the hook again with the clock turned back; the bar is already in place
            return sweep
        self._time_from(stage, run.epoch_batches if stage == "train" else 0)
        if self._live and (alone or sweep.began - self._drawn_at >= self._interval):
            self._show(stage, read_metrics=False)
        return sweep

    def _outline(self, stage: str) -> tuple[str, float]:
        if stage == "train":
            return f"Epoch {self.trainer.current_epoch}", self.total_train_batches
        if stage == "test":
            return self.test_description, self.total_test_batches_current_dataloader
        if stage == "predict":
            return self.predict_description, self.total_predict_batches_current_dataloader
        name = self.sanity_check_description if stage == "sanity" else self.validation_description
        return name, self.total_val_batches_current_dataloader

    def _join_epoch(self) -> None:
        if "train" not in self._sweeps and self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self._begin("train", late=True)

    def _advance(self, stage: str, done: int) -> None:
        sweep = self._sweeps.get(stage) or self._begin(stage, late=True)
        if not sweep.timed:
            sweep.timed = True
            if done > 1:  # resumed: the batches before were not this process's, and finding the place took time
                self._time_from(stage, done)
        last = done == sweep.total
        if done % self._stride and not last:
            sweep.held_back = done
            return
        sweep.held_back = 0
        self._move(stage, done)
        # A long sweep's last batch is always drawn, since a long wait may follow. A short one's would be too many.
        if monotonic() - (sweep.began if last and self._live else self._drawn_at) >= self._interval:
            self._show(stage)

    def _catch_up(self, stage: str) -> None:
        if (sweep := self._sweeps.get(stage)) and sweep.held_back:
            self._move(stage, sweep.held_back)

    def _show(self, stage: str, read_metrics: bool = True) -> None:
        if self.is_enabled:
            if stage == "val" and self._live and "train" in self._sweeps:
                self._draw("train", None)
            wanted = read_metrics and stage == "train"
            self._draw(stage, self.get_metrics(self.trainer, self.trainer.lightning_module) if wanted else None)
        self._drawn_at = monotonic()

    def _show_epoch(self, always: bool = False) -> None:
        self._join_epoch()
        sweep, now = self._sweeps["train"], monotonic()
        self._catch_up("train")
        if self._live:
            due = now - min(sweep.began, self._drawn_at) >= self._interval
        else:
            due = now - self._epoch_line_at >= EPOCH_LINE_INTERVAL
        if always or due:
            self._epoch_line_at = now
            self._show("train")

    def _finish(self, stage: str) -> None:
        self._catch_up(stage)
        self._sweeps.pop(stage, None)
        self._close(stage)
        self.reset_dataloader_idx_tracker()

    def _finish_all(self) -> None:
        for stage in ("sanity", "val", "test", "predict", "train"):
            self._finish(stage)
        self._live = False
        log.removeFilter(self._make_way)

    def _make_way(self, record: LogRecord) -> bool:
        """A filter that lets every message of the framework pass, onto a clean line."""
        if self._live:
            self._erase()
            self._drawn_at = -math.inf
        return True

    def _set_pace(self, live: bool, interval: float = 0.0) -> None:
        self._live = live
        self._interval = max(interval, DRAW_INTERVAL if live else LINE_INTERVAL)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._drawn_at, self._epoch_line_at = monotonic(), -math.inf
        log.addFilter(self._make_way)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._finish_all()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._finish_all()

    def on_sanity_check_start(self, *_: Any) -> None:
        self._open("sanity")

    def on_sanity_check_end(self, *_: Any) -> None:
        self._finish("sanity")

    def on_train_start(self, *_: Any) -> None:
        self._open("train")
        if self.trainer._run.position.in_epoch:
            self._join_epoch()

    def on_train_epoch_start(self, trainer: Trainer, *_: Any) -> None:
        self._begin("train")

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._advance("train", batch_idx + 1)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._show_epoch(always=self._leave and self._live)
        if self._leave and self._live:
            self._finish("train")

    def on_train_end(self, *_: Any) -> None:
        if "train" in self._sweeps:
            self._show_epoch(always=True)
        self._finish("train")

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._evaluation = "sanity" if trainer.sanity_checking else "val"
        self._join_epoch()
        self._open(self._evaluation)

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self.has_dataloader_changed(dataloader_idx):
            self._evaluation = "sanity" if trainer.sanity_checking else "val"
            self._join_epoch()
            self._begin(self._evaluation)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._advance(self._evaluation, batch_idx + 1)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        sweep = self._sweeps.get("val")
        self._finish("sanity" if trainer.sanity_checking else "val")
        self._join_epoch()
        since = min(sweep.began, self._drawn_at) if sweep else self._drawn_at
        if self._live and "train" in self._sweeps and monotonic() - since >= self._interval:
            self._show("train")

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open("test")

    def on_test_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self.has_dataloader_changed(dataloader_idx):
            self._begin("test")

    def on_test_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._advance("test", batch_idx + 1)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finish("test")

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open("predict")

    def on_predict_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self.has_dataloader_changed(dataloader_idx):
            self._begin("predict")

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._advance("predict", batch_idx + 1)

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finish("predict")
