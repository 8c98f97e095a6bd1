"""Logging the device's memory and load."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from truestep.callbacks.evaluation_rows import logs_batch
from truestep.core.callback import Callback
from truestep.utilities.exceptions import MisconfigurationException
from truestep.utilities.host_stats import host_stats

if TYPE_CHECKING:
    from truestep import LightningModule, Trainer


class DeviceStatsMonitor(Callback):
    """Logs the accelerator's statistics before and after each logged batch.

    The CPU's are included with `cpu_stats=True`, left out with False, and by default logged only for a run on it.
    """

    def __init__(self, cpu_stats: bool | None = None) -> None:
        self._cpu_stats = cpu_stats
        self._due = False
        self._evaluated = 0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and not trainer.loggers:
            raise MisconfigurationException("DeviceStatsMonitor needs a logger, but the Trainer has `logger=False`.")
        self._stats(trainer)  # Fails now if psutil is missing, and starts the interval of its first CPU load.

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._due = trainer.will_log
        self._log(trainer, "start")

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        self._log(trainer, "end")

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._evaluated = 0

    def on_validation_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        self._evaluated += 1
        self._due = logs_batch(trainer, self._evaluated)
        self._log(trainer, "start")

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_validation_batch_end = on_test_batch_end = on_train_batch_end

    def _stats(self, trainer: Trainer) -> dict[str, Any]:
        device = trainer.strategy.root_device
        if device.type == "cpu":
            return {} if self._cpu_stats is False else trainer.accelerator.get_device_stats(device)
        return trainer.accelerator.get_device_stats(device) | (host_stats("cpu") if self._cpu_stats else {})

    def _log(self, trainer: Trainer, moment: str) -> None:
        if self._due and trainer.logger:
            stage = "train" if trainer.training else "test" if trainer.testing else "validation"
            prefix = f"{type(self).__qualname__}.on_{stage}_batch_{moment}{trainer.logger.group_separator}"
            trainer.log_row({prefix + name: value for name, value in self._stats(trainer).items()})
