"""A learning-rate search as part of a fit."""

from __future__ import annotations

from typing import TYPE_CHECKING

from truestep.callbacks.finder import Finder
from truestep.tuner.lr_finder import RateSearch, _LRFinder, adopt_rate
from truestep.tuner.trial import is_skipped

if TYPE_CHECKING:
    from truestep import LightningModule, Trainer


class LearningRateFinder(Finder):
    """Runs `Tuner.lr_find`'s search when a fit starts, and trains at the suggestion. `optimal_lr` holds the outcome."""

    SUPPORTED_MODES = ("linear", "exponential")

    def __init__(
        self,
        min_lr: float = 1e-8,
        max_lr: float = 1,
        num_training_steps: int = 100,
        mode: str = "exponential",
        early_stop_threshold: float | None = 4.0,
        update_attr: bool = True,
        attr_name: str = "",
    ) -> None:
        self._search = RateSearch(
            min_lr, max_lr, num_training_steps, mode, early_stop_threshold, update_attr, attr_name
        )
        self.optimal_lr: _LRFinder | None = None

    def lr_find(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Search now. A subclass may call it from another hook, such as `on_train_epoch_start`."""
        name = self._search.attribute(pl_module)
        if is_skipped(trainer):
            return
        self.optimal_lr = self._search.run(trainer)
        if name and (rate := self.optimal_lr.suggestion()) is not None:
            self._found = {name: rate}
            adopt_rate(trainer._run, name, rate)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.lr_find(trainer, pl_module)
