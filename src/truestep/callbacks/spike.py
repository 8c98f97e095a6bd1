"""Stopping a run whose loss spikes."""

from __future__ import annotations

import json
import math
import os
from collections import deque
from typing import TYPE_CHECKING, Any, Literal

from truestep.checkpoint.atomic import replacing
from truestep.core.callback import Callback
from truestep.utilities.exceptions import InvalidArgument, MisconfigurationException

if TYPE_CHECKING:
    from truestep import LightningModule, Trainer


class TrainingSpikeException(RuntimeError):
    """The loss spiked in this batch."""

    def __init__(self, batch_idx: int, *args: Any) -> None:
        super().__init__(batch_idx, *args)

    def __str__(self) -> str:
        return f"Training spike detected in batch {self.args[0]}"


class SpikeDetection(Callback):
    """Raises `TrainingSpikeException` when a loss, on any rank, is worse than the one before and far from the mean.

    The mean is that of the last `window` losses. Far is by `atol` and by `rtol` times the mean; None waives either.
    The first `warmup` batches of each epoch are not judged. The indices of the batch and of the one before it are
    written to `exclude_batches_path`.
    """

    def __init__(
        self,
        mode: Literal["min", "max"] = "min",
        window: int = 10,
        warmup: int = 1,
        atol: float | None = None,
        rtol: float | None = 2.0,
        exclude_batches_path: str | os.PathLike[str] | None = None,
        finite_only: bool = True,
    ) -> None:
        if mode not in ("min", "max"):
            raise InvalidArgument(f'`mode` is "min" or "max", but received {mode!r}.')
        if not isinstance(window, int) or window < 1:
            raise InvalidArgument(f"`window` is a number of batches from 1, but received {window!r}.")
        self.mode, self.warmup, self.atol, self.rtol = mode, warmup, atol, rtol
        self.exclude_batches_path, self.finite_only = exclude_batches_path, finite_only
        self.bad_batches: list[int] = []
        self._losses: deque[list[float | None]] = deque(maxlen=window)
        """For each recent batch, the loss of every rank: so all ranks have the same state, and decide alike."""

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        loss = (outputs or {}).get("loss")
        if loss is None and batch is not None and not pl_module.automatic_optimization:
            raise MisconfigurationException("SpikeDetection needs `training_step` to return the loss.")
        run = trainer._run
        losses = run.runtime.gather_objects(None if loss is None else loss.item() * run.position.window)
        if batch_idx >= self.warmup and any(self._is_spike(loss, rank) for rank, loss in enumerate(losses)):
            self.bad_batches += range(max(batch_idx - 1, 0), batch_idx + 1)
            if trainer.is_global_zero:
                path = os.fspath(self.exclude_batches_path or trainer.default_root_dir)
                with replacing(path if path.endswith(".json") else os.path.join(path, "skip_batches.json")) as file:
                    file.write(json.dumps(self.bad_batches, indent=4).encode())
            trainer.strategy.barrier()
            raise TrainingSpikeException(batch_idx)
        self._losses.append(losses)

    def _is_spike(self, loss: float | None, rank: int) -> bool:
        if loss is None:
            return False
        if self.finite_only and not math.isfinite(loss):
            return True
        earlier = (losses[rank % len(losses)] for losses in self._losses)  # The ranks may be more after a resume.
        known = [value for value in earlier if value is not None and math.isfinite(value)]
        if not known:
            return False
        mean, sign = sum(known) / len(known), 1 if self.mode == "min" else -1
        return sign * (loss - known[-1]) > 0 and abs(loss - mean) >= max(self.atol or 0, abs((self.rtol or 0) * mean))

    def state_dict(self) -> dict[str, Any]:
        return {"bad_batches": list(self.bad_batches), "losses": list(self._losses)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.bad_batches = list(state_dict["bad_batches"])
        self._losses = deque(state_dict.get("losses", ()), self._losses.maxlen)
