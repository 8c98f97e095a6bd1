"""Where the loop stands between two ticks of the clock, and what it still owes there."""

import copy
from dataclasses import dataclass, field
from typing import Any

from truestep.schedule.clock import Clock

BY_USER = "trainer.should_stop"
BY_A_RANK = "a rank's request"
BY_TIME_LIMIT = "the time limit"
"""Who asks a run to stop, besides callbacks, which go by their state keys."""


@dataclass(slots=True)
class Position:
    in_epoch: bool = False
    epoch_start: Clock = field(default_factory=Clock)
    epoch_random: dict[str, Any] | None = None
    """The random state that the user's epoch-start hooks ran from."""
    start_random: dict[str, Any] | None = None
    """The same for `on_train_start`."""
    held: int = 0
    """The batches in the open accumulation window."""
    window: int = 1
    """The batches that the open window is expected to hold."""
    weight: float = 0
    """What the window holds on an average rank: batches, or with `loss_weighting` samples or tokens."""
    divisor: float = 1
    """What that was expected to come to, and so what its gradient has been divided by."""
    has_gradient: bool = False
    """Whether a batch of the open window returned a loss."""
    uncounted: tuple[int, int] = (0, 0)
    """The samples and tokens that the other ranks have not been told of, and the clock does not have yet."""
    out_of_data: bool = False
    """Whether some rank's data has ended."""
    settling: bool = False
    """Whether the last window's boundary is still being worked off."""
    owed: list[str] = field(default_factory=list)
    """The tasks left at this boundary, the one in hand first."""
    called: list[str] = field(default_factory=list)
    """Whose hooks the task in hand has called."""
    validated_at: int = -1
    """The boundary of the last validation."""
    savers_await_validation: bool = False
    """Whether the checkpoint callbacks have yet to hear of that validation."""
    epochs_wound_up: int = 0
    shard_seed: int | None = None
    """What the ranks' shards are shuffled by, which a restart keeps however it was seeded."""
    evaluated_batches: dict[int, int] = field(default_factory=dict)
    """For each evaluation loader, the step of its next `on_step` row. New loaders start at 0."""

    def state_dict(self) -> dict[str, Any]:
        state = {name: copy.copy(getattr(self, name)) for name in self.__slots__}
        return {**state, "epoch_start": self.epoch_start.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, Clock().load_state_dict(value) if name == "epoch_start" else copy.copy(value))
