"""Changing the size of the accumulation window as training goes on."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from truestep.core.callback import Callback
from truestep.schedule.cadence import is_whole, parse_cadence
from truestep.utilities.exceptions import InvalidArgument

if TYPE_CHECKING:
    from truestep import LightningModule, Trainer


class GradientAccumulationScheduler(Callback):
    """`scheduling` gives the window size from an epoch on, as `{4: 2, 8: 4}`, or from a step, as `{"500 steps": 2}`.

    Until its first entry the size is 1.
    """

    def __init__(self, scheduling: dict[int | str, int]) -> None:
        valid = isinstance(scheduling, Mapping) and all(is_whole(size) and size >= 1 for size in scheduling.values())
        if not scheduling or not valid:
            raise InvalidArgument(
                f"`scheduling` maps epochs from 0 to window sizes from 1, as in {{4: 2}}, but received {scheduling!r}."
            )
        starts = {parse_cadence(start, "scheduling", "epochs", zero=True): size for start, size in scheduling.items()}
        units = {start.unit for start in starts if start.size}
        if units - {"epochs"} and units - {"steps"}:
            raise InvalidArgument(f"`scheduling` goes all by epochs or all by steps, but received {scheduling!r}.")
        if len({start.size for start in starts}) < len(scheduling):
            raise InvalidArgument(f"`scheduling` gives one size for each start, but received {scheduling!r}.")
        self._by_step = units == {"steps"}
        self.scheduling = {0: 1, **{int(start.size): size for start, size in starts.items()}}
        self.epochs = sorted(self.scheduling)

    def going_to_accumulate_grad_batches(self) -> bool:
        return max(self.scheduling.values()) > 1

    def get_accumulate_grad_batches(self, epoch: int) -> int:
        """The size in an epoch, or in a schedule by steps at a step."""
        return self.scheduling[max(start for start in self.epochs if start <= epoch)]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        plan = trainer._run.plan
        if not pl_module.automatic_optimization:
            raise RuntimeError("In manual optimization you accumulate yourself: remove GradientAccumulationScheduler.")
        if plan.accumulate_grad_batches != 1 and not (plan.accumulation_schedule or plan.accumulation_steps):
            raise InvalidArgument(
                f"Give `accumulate_grad_batches={plan.accumulate_grad_batches}` or a GradientAccumulationScheduler, "
                "not both."
            )
        if not self._by_step:
            plan.accumulation_schedule = self.get_accumulate_grad_batches
        elif (budget := plan.pass_limits["train"].budget) and budget.unit == "steps":
            raise InvalidArgument("With accumulation scheduled by step, give `limit_train_batches` in batches.")
        else:
            plan.accumulation_steps = dict(self.scheduling)

    def _apply(self, trainer: Trainer) -> None:
        size = self.get_accumulate_grad_batches(trainer.global_step if self._by_step else trainer.current_epoch)
        if size != trainer.accumulate_grad_batches:
            trainer.accumulate_grad_batches = size

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A resumed run may begin in the middle of an epoch."""
        self._apply(trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._apply(trainer)

    def on_window_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._by_step:
            self._apply(trainer)
