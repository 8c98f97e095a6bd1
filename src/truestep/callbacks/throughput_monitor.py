"""Logging batches, samples and FLOPs a second."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from truestep.callbacks.evaluation_rows import logs_batch
from truestep.core.callback import Callback
from truestep.utilities.throughput import Throughput, get_available_flops

if TYPE_CHECKING:
    from truestep import LightningModule, Trainer

_DTYPES = {"16": torch.float16, "bf16": torch.bfloat16, "32": torch.float32, "64": torch.float64}


class ThroughputMonitor(Callback):
    """Logs a `Throughput`, made with `kwargs`, for each stage. Set `flops_per_batch` on the module for FLOP/s.

    `batch_size_fn` gives the samples in a batch, and `length_fn` its items, such as tokens.
    """

    def __init__(
        self, batch_size_fn: Callable[[Any], int], length_fn: Callable[[Any], int] | None = None, **kwargs: Any
    ) -> None:
        self.batch_size_fn, self.length_fn, self.kwargs = batch_size_fn, length_fn, kwargs
        self.available_flops: float | None = kwargs.get("available_flops")
        self._training, self._evaluation = Throughput(**kwargs), Throughput(**kwargs)
        self._since: dict[Throughput, float] = {}
        """When each one's next reading began."""
        self._evaluation_began = 0.0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if "available_flops" not in self.kwargs:
            dtype = _DTYPES.get(trainer.precision.partition("-")[0], trainer.precision)
            self.available_flops = get_available_flops(trainer.strategy.root_device, dtype)
        for meter in (self._training, self._evaluation):
            meter.available_flops = self.available_flops
            meter.world_size = self.kwargs.get("world_size", trainer.world_size)
        if stage == "fit" and not trainer._run.clock.batches:
            self._training.reset()

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        self._since[self._training] = time.perf_counter()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, *_: Any
    ) -> None:
        if batch is None:
            return
        self._read(self._training, pl_module, batch)
        run, cadence = trainer._run, trainer._run.plan.log_cadence
        if cadence and not run.position.held and (run.ledger.due("log", cadence) or trainer.should_stop):
            run.write_row(_row(self._training, "train"))

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._evaluation.reset()
        self._since[self._evaluation] = self._evaluation_began = time.perf_counter()

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, *_: Any, **__: Any
    ) -> None:
        if batch is not None and not trainer.sanity_checking:
            count = self._read(self._evaluation, pl_module, batch)
            if logs_batch(trainer, count):
                trainer._run.write_row(_row(self._evaluation, str(trainer.state.stage)), count)

    def on_validation_end(self, trainer: Trainer, *_: Any) -> None:
        # A run resumed after a validation ends it without having begun it.
        if self._evaluation_began >= self._since.get(self._training, float("inf")):
            self._since[self._training] += time.perf_counter() - self._evaluation_began

    on_test_start = on_predict_start = on_validation_start
    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def state_dict(self) -> dict[str, Any]:
        return {"updates": list(self._training._updates)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._training.reset()
        self._training._updates.extend(state_dict["updates"])

    def _read(self, meter: Throughput, pl_module: LightningModule, batch: Any) -> int:
        """Add a batch to the totals, and give their count of batches."""
        if pl_module.device.type != "cpu":
            torch.accelerator.synchronize(pl_module.device)
        last: dict[str, Any] = meter._updates[-1] if meter._updates else {}
        now, batches = time.perf_counter(), int(last.get("batches", 0)) + 1
        meter.update(
            time=last.get("time", 0.0) + (now - self._since[meter]),
            batches=batches,
            samples=last.get("samples", 0) + int(self.batch_size_fn(batch)),
            lengths=last.get("lengths", 0) + int(self.length_fn(batch)) if self.length_fn else None,
            flops=getattr(pl_module, "flops_per_batch", None),
        )
        self._since[meter] = now
        return batches


def _row(meter: Throughput, stage: str) -> dict[str, float]:
    return {f"{stage}{meter.separator}{name}": value for name, value in meter.compute().items()}
