"""What the two finder callbacks share."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from truestep.core.callback import Callback
from truestep.tuner.trial import refuse_sharding
from truestep.utilities.parsing import lightning_setattr

if TYPE_CHECKING:
    from truestep import LightningModule, Trainer


class Finder(Callback):
    """Keeps the setting that a search made in checkpoints, and makes it again for a run that resumes."""

    _searches = True
    _found: dict[str, Any] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        refuse_sharding(trainer)

    def state_dict(self) -> dict[str, Any]:
        return dict(self._found)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._found = dict(state_dict)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        for name, value in (checkpoint.get("callbacks") or {}).get(self.state_key, {}).items():
            lightning_setattr(pl_module, name, value)
