"""The base class of progress bars."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from truestep.core.callback import Callback
from truestep.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from truestep import LightningModule, Trainer


class ProgressBar(Callback):
    """Subclass this for a display of your own. It gives the totals and the metrics; you write the hooks.

    A total is `float("inf")` when the loader has no length.
    """

    def __init__(self) -> None:
        self._trainer: Trainer | None = None
        self._current_eval_dataloader_idx: int | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._trainer = trainer
        if not trainer.is_global_zero:
            self.disable()

    @property
    def trainer(self) -> Trainer:
        if self._trainer is None:
            raise TypeError(f"`{type(self).__name__}` has no trainer until its `setup` has run.")
        return self._trainer

    @property
    def sanity_check_description(self) -> str:
        return "Sanity Checking"

    @property
    def train_description(self) -> str:
        return "Training"

    @property
    def validation_description(self) -> str:
        return "Validation"

    @property
    def test_description(self) -> str:
        return "Testing"

    @property
    def predict_description(self) -> str:
        return "Predicting"

    @property
    def total_train_batches(self) -> int | float:
        """The batches in this training epoch. With no limit of epochs, only as many as the other limits allow."""
        trainer, run = self.trainer, self.trainer._run
        total, plan = trainer.num_training_batches, run.plan
        if trainer.max_epochs not in (None, -1):
            return total
        schedule = plan.accumulation_schedule
        window = schedule(trainer.current_epoch) if schedule else plan.accumulate_grad_batches
        closed = run.epoch_batches - run.position.held
        for limit in plan.limits:
            if limit.unit == "steps" and run.module.automatic_optimization:  # manual steps cannot be foreseen
                total = min(total, closed + int(limit.size - run.clock.steps) * window)
            elif limit.unit == "batches":
                left = limit.size - run.clock.batches + run.position.held
                total = min(total, closed + math.ceil(left / window) * window)
        return total

    @property
    def total_val_batches(self) -> int | float:
        """The batches in one validation, over all loaders; 0 in an epoch that does not validate."""
        trainer = self.trainer
        if not trainer.enable_validation or not trainer._run.plan.validates_in(trainer.current_epoch):
            return 0
        batches = trainer.num_val_batches
        return sum(batches) if isinstance(batches, Sequence) else batches

    @property
    def total_val_batches_current_dataloader(self) -> int | float:
        trainer = self.trainer
        return self._of_loader(trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches)

    @property
    def total_test_batches_current_dataloader(self) -> int | float:
        return self._of_loader(self.trainer.num_test_batches)

    @property
    def total_predict_batches_current_dataloader(self) -> int | float:
        return self._of_loader(self.trainer.num_predict_batches)

    def _of_loader(self, batches: int | float | Sequence[int | float]) -> int | float:
        return batches[self._current_eval_dataloader_idx or 0] if isinstance(batches, Sequence) else batches

    def has_dataloader_changed(self, dataloader_idx: int) -> bool:
        """Make this the current loader, and say whether it was another before."""
        changed = dataloader_idx != self._current_eval_dataloader_idx
        self._current_eval_dataloader_idx = dataloader_idx
        return changed

    def reset_dataloader_idx_tracker(self) -> None:
        """Forget the current loader, when an evaluation ends."""
        self._current_eval_dataloader_idx = None

    def disable(self) -> None:
        """Stop showing progress. This is called on every rank but the first."""
        raise NotImplementedError(f"`{type(self).__name__}` needs a `disable` method, which stops its output.")

    def enable(self) -> None:
        """Show progress again."""
        raise NotImplementedError(f"`{type(self).__name__}` needs an `enable` method, which resumes its output.")

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Print without breaking the display."""
        print(*args, **kwargs)

    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        """What to show beside the bar: the logger's version, then everything logged with `prog_bar=True`."""
        standard, logged = get_standard_metrics(trainer), trainer.progress_bar_metrics
        if both := standard.keys() & logged.keys():
            rank_zero_warn(f"The logged value of {both.pop()!r} takes the place of the progress bar's own.")
        return {**standard, **logged}


def get_standard_metrics(trainer: Trainer) -> dict[str, int | str]:
    """The loggers' version as `v_num`. A version that is text is cut to its last four characters."""
    versions = [logger.version for logger in trainer.loggers]
    version = versions[0] if len(versions) == 1 else "_".join(dict.fromkeys(map(str, versions)))
    if version is None or version == "":
        return {}
    return {"v_num": version[-4:] if isinstance(version, str) else version}
