"""Saving a run that is ending badly."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from truestep.callbacks.checkpoint import Checkpoint
from truestep.utilities.cloud_io import PathLike
from truestep.utilities.exceptions import InvalidArgument
from truestep.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from truestep import LightningModule, Trainer


class OnExceptionCheckpoint(Checkpoint):
    """Saves when training ends with an exception or a signal. The next `fit` resumes from the newest checkpoint."""

    FILE_EXTENSION = ".ckpt"

    def __init__(self, dirpath: PathLike, filename: str = "on_exception") -> None:
        if not filename:
            raise InvalidArgument("`filename` cannot be empty.")
        self.dirpath, self.filename = dirpath, filename

    @property
    def ckpt_path(self) -> str:
        return os.path.join(self.dirpath, self.filename + self.FILE_EXTENSION)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        run = trainer._run
        if not run.worth_rescuing:
            return
        if run.io.exists(self.ckpt_path) and run.has_nan():
            rank_zero_warn(f"The parameters have gone NaN, so {self.ckpt_path} is kept as it is.")
        else:
            trainer.save_checkpoint(self.ckpt_path)
        run.rescued = True

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """A fit that reaches its end has no more use for the file, but the one resumed from is never deleted."""
        resumed_from = str(trainer.ckpt_path)
        if stage == "fit" and os.path.abspath(resumed_from) != os.path.abspath(self.ckpt_path):
            trainer.strategy.remove_checkpoint(self.ckpt_path)
