"""Changing the size of the accumulation window as training goes on."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from truestep.core.callback import Callback
from truestep.schedule.cadence import is_whole
from truestep.utilities.exceptions import InvalidArgument

if TYPE_CHECKING:
    from truestep import LightningModule, Trainer


class GradientAccumulationScheduler(Callback):
    """`scheduling` maps an epoch's index to the window size from then on: `{4: 2, 8: 4}` starts with 1."""

    def __init__(self, scheduling: dict[int, int]) -> None:
        valid = isinstance(scheduling, Mapping) and all(
            is_whole(epoch) and epoch >= 0 and is_whole(size) and size >= 1 for epoch, size in scheduling.items()
        )
        if not scheduling or not valid:
            raise InvalidArgument(
                f"`scheduling` maps epochs from 0 to window sizes from 1, as in {{4: 2}}, but received {scheduling!r}."
            )
        self.scheduling = {0: 1, **scheduling}
        self.epochs = sorted(self.scheduling)

    def going_to_accumulate_grad_batches(self) -> bool:
        return max(self.scheduling.values()) > 1

    def get_accumulate_grad_batches(self, epoch: int) -> int:
        return self.scheduling[max(start for start in self.epochs if start <= epoch)]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        plan = trainer._run.plan
        if not pl_module.automatic_optimization:
            raise RuntimeError("In manual optimization you accumulate yourself: remove GradientAccumulationScheduler.")
        if plan.accumulate_grad_batches != 1 and plan.accumulation_schedule is None:
            raise InvalidArgument(
                f"Give `accumulate_grad_batches={plan.accumulate_grad_batches}` or a GradientAccumulationScheduler, "
                "not both."
            )
        plan.accumulation_schedule = self.get_accumulate_grad_batches

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A resumed run may begin in the middle of an epoch."""
        trainer.accumulate_grad_batches = self.get_accumulate_grad_batches(trainer.current_epoch)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.accumulate_grad_batches = self.get_accumulate_grad_batches(trainer.current_epoch)
