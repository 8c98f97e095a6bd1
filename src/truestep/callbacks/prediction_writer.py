"""Writing predictions out as they are made."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from truestep.core.callback import Callback
from truestep.utilities.enums import LightningEnum
from truestep.utilities.exceptions import InvalidArgument

if TYPE_CHECKING:
    from truestep import LightningModule, Trainer


class WriteInterval(LightningEnum):
    BATCH = "batch"
    EPOCH = "epoch"
    BATCH_AND_EPOCH = "batch_and_epoch"

    @property
    def on_batch(self) -> bool:
        return self is not WriteInterval.EPOCH

    @property
    def on_epoch(self) -> bool:
        return self is not WriteInterval.BATCH


class BasePredictionWriter(Callback):
    """Override `write_on_batch_end`, `write_on_epoch_end` or both. Each rank is given its own predictions."""

    def __init__(self, write_interval: Literal["batch", "epoch", "batch_and_epoch"] = "batch") -> None:
        if write_interval not in list(WriteInterval):
            raise InvalidArgument(
                f"`write_interval` is one of {list(map(str, WriteInterval))}, but received {write_interval!r}."
            )
        self.interval = WriteInterval(write_interval.lower())
        self._collects_predictions = self.interval.on_epoch

    def write_on_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        prediction: Any,
        batch_indices: Sequence[int] | None,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int,
    ) -> None:
        """Write one batch's prediction. `batch_indices` are its rows in the dataset, or empty for a stream."""
        raise NotImplementedError(f'With `write_interval="{self.interval}"`, override `write_on_batch_end`.')

    def write_on_epoch_end(
        self, trainer: Trainer, pl_module: LightningModule, predictions: Sequence[Any], batch_indices: Sequence[Any]
    ) -> None:
        """Write all predictions. `batch_indices[loader][batch]` are a batch's rows in the dataset."""
        raise NotImplementedError(f'With `write_interval="{self.interval}"`, override `write_on_epoch_end`.')

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self.interval.on_batch:
            indices = trainer._run.feeds["predict"].indices
            self.write_on_batch_end(trainer, pl_module, outputs, indices, batch, batch_idx, dataloader_idx)

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.interval.on_epoch:
            indices = [loader if any(loader) else [] for loader in trainer._run.predicted_indices]
            self.write_on_epoch_end(trainer, pl_module, trainer._run.predictions, indices)
