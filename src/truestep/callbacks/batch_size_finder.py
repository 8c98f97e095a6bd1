"""A batch-size search as part of a call."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from truestep.callbacks.finder import Finder
from truestep.tuner.batch_size_scaling import SizeSearch, adopt_size
from truestep.tuner.trial import is_skipped

if TYPE_CHECKING:
    from truestep import LightningModule, Trainer


class BatchSizeFinder(Finder):
    """Runs `Tuner.scale_batch_size`'s search when a call starts, and goes on with `optimal_batch_size`."""

    SUPPORTED_MODES = ("power", "binsearch")

    def __init__(
        self,
        mode: str = "power",
        steps_per_trial: int = 3,
        init_val: int = 2,
        max_trials: int = 25,
        batch_arg_name: str = "batch_size",
        margin: float = 0.05,
        max_val: int = 8192,
    ) -> None:
        self._search = SizeSearch(mode, steps_per_trial, init_val, max_trials, batch_arg_name, margin, max_val)
        self.optimal_batch_size = init_val

    def scale_batch_size(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Search now. A subclass may call it from another hook, such as `on_train_epoch_start`."""
        if is_skipped(trainer):
            return
        name = self._search.batch_arg_name
        self._search.check(trainer._run, str(trainer.state.fn))
        self.optimal_batch_size = self._search.run(trainer)
        self._found = {name: self.optimal_batch_size}
        adopt_size(trainer._run, name, self.optimal_batch_size)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.optimal_batch_size = state_dict.get(self._search.batch_arg_name, self.optimal_batch_size)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.scale_batch_size(trainer, pl_module)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "validate":
            self.scale_batch_size(trainer, pl_module)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.scale_batch_size(trainer, pl_module)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.scale_batch_size(trainer, pl_module)
