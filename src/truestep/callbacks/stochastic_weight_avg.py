"""Stochastic weight averaging."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from truestep.callbacks.averaging.annealing import CURVES, Annealing
from truestep.callbacks.averaging.batch_norm import measure_batch_norm
from truestep.callbacks.weight_averaging import WeightAveraging
from truestep.engine.optimizers import LRSchedulerConfig
from truestep.schedule.cadence import Cadence, parse_cadence
from truestep.utilities.exceptions import InvalidArgument, MisconfigurationException

if TYPE_CHECKING:
    from truestep import LightningModule, Trainer
    from truestep.engine.run import Run


class StochasticWeightAveraging(WeightAveraging):
    """Average the weights of the last part of training, and end `fit` with that average and its own batch norm.

    Args:
        swa_lrs: The rate to anneal to, or one for each parameter group. None leaves the schedule alone.
        swa_epoch_start: The first epoch that is averaged, counted from 1; a fraction of the run; or how much to
            train first, such as "5k steps".
        annealing_epochs: How long the annealing takes, in epochs or as a string with any unit.
        annealing_strategy: The annealing curve.
        avg_fn: The new average, from the old one, the weight and the samples so far. By default all count alike.
        device: Where the average is kept. None keeps it beside the weights.
        update_every: When to sample. By default each epoch if the start is counted in epochs, and else each step.
    """

    _validates_average = False

    def __init__(
        self,
        swa_lrs: float | list[float] | None = None,
        swa_epoch_start: int | float | str = 0.8,
        annealing_epochs: int | str = 10,
        annealing_strategy: Literal["cos", "linear"] = "cos",
        avg_fn: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None,
        device: torch.device | str | None = "cpu",
        *,
        update_every: int | str | None = None,
    ) -> None:
        super().__init__(device, use_buffers=False, avg_fn=self.avg_fn if avg_fn is None else avg_fn)
        self._rates = list(swa_lrs) if isinstance(swa_lrs, Sequence) else swa_lrs
        rates = self._rates if isinstance(self._rates, list) else [1.0 if swa_lrs is None else swa_lrs]
        if not rates or not all(isinstance(rate, Real) and 0 < float(rate) < math.inf for rate in rates):
            raise InvalidArgument(f"`swa_lrs` takes a rate above 0, a list of them or None, but received {swa_lrs!r}.")
        if annealing_strategy not in CURVES:
            raise InvalidArgument(f"`annealing_strategy` is 'cos' or 'linear', but received {annealing_strategy!r}.")
        self._starts: list[Cadence] = []
        self._fraction = None
        if not isinstance(swa_epoch_start, float):
            start = parse_cadence(swa_epoch_start, "swa_epoch_start", "epochs", zero=isinstance(swa_epoch_start, str))
            counts_from_one = not isinstance(swa_epoch_start, str) and start.unit == "epochs"
            self._starts = [Cadence(start.size - counts_from_one, start.unit)]
        elif 0 <= swa_epoch_start <= 1:
            self._fraction = swa_epoch_start
        else:
            raise InvalidArgument(f"A float `swa_epoch_start` is a fraction from 0 to 1, not {swa_epoch_start!r}.")
        self._length = parse_cadence(annealing_epochs, "annealing_epochs", "epochs", zero=True)
        self._every = None if update_every is None else parse_cadence(update_every, "update_every", "epochs")
        self._cadences = [self._length, *self._starts, *([self._every] if self._every else [])]
        self._curve = annealing_strategy
        self._sampling: Cadence | None = None
        """When samples are taken, once averaging has started."""
        self._annealing: Annealing | None = None

    @staticmethod
    def avg_fn(averaged_model_parameter: Tensor, model_parameter: Tensor, num_averaged: Tensor) -> Tensor:
        """The mean of all samples."""
        return averaged_model_parameter + (model_parameter - averaged_model_parameter) / (num_averaged + 1)

    @property
    def swa_start(self) -> int:
        """The index of the first epoch that is averaged."""
        for start in self._starts:
            if start.unit == "epochs":
                return int(start.size)
        raise MisconfigurationException("`swa_start` is known for a start in epochs, or a fraction of `max_epochs`.")

    def should_update(self, step_idx: int | None = None, epoch_idx: int | None = None) -> bool:
        return self._sampling is not None and self._due(self._sampling, epoch_idx)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage != "fit":
            return
        if any(getattr(callback, "restore_best", False) for callback in trainer._run.callbacks):
            raise MisconfigurationException(
                "`restore_best=True` would discard SWA's average, which is made after the last validation. Keep one "
                "of the two, or use WeightAveraging, whose average is validated and ranked."
            )
        self._sampling = self._annealing = None
        if (part := self._fraction) is not None:
            times = [getattr(callback, "_duration", None) for callback in trainer._run.callbacks]
            limits = [*trainer._run.plan.limits, *(Cadence(time, "seconds") for time in times if time)]
            if not limits:
                raise MisconfigurationException(
                    f"`swa_epoch_start={part}` is a fraction of the run, which has no limit. Give the Trainer "
                    '`max_epochs` or `max_steps`, or give a start such as "5k steps".'
                )
            # As with an int, the epoch or step that completes the fraction is the first one to be averaged.
            self._starts = [Cadence(max(int(limit.size * part) - 1, 0), limit.unit) for limit in limits]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run = trainer._run
        if self._rates is not None:
            self._check_rates(run, final=False)
            if self._sampling:  # A resumed run: the schedulers' states are loaded next.
                self._take_over(run)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        run, by_epoch = trainer._run, any(start.unit == "epochs" for start in self._starts)
        if self._annealing and math.isnan(self._annealing.origin):  # The checkpoint is Lightning's.
            self._annealing.origin = self._annealing.now() - self._annealing.elapsed
            if run.clock.data_ended or not run.position.in_epoch:  # It leaves this sample to the next epoch's start.
                self._average.update(pl_module, self._blend())
        needs_epochs = self._rates and self._length.size and self._length.unit == "epochs"
        if needs_epochs and not by_epoch and run.epoch_length == math.inf:
            raise MisconfigurationException(
                f"SWA is to anneal over {self._length}, but the training data has no length and may never end. "
                'Give `annealing_epochs` another unit, as in "500 steps".'
            )

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_epoch_start(trainer, pl_module)
        self._advance(trainer._run)

    def on_window_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_window_end(trainer, pl_module)
        self._advance(trainer._run)

    def _advance(self, run: Run) -> None:
        if self._sampling:
            if self._annealing and not run.step.automatic:  # The loop steps schedulers only in automatic optimization.
                self._annealing.step()
        elif start := next((start for start in self._starts if start.reached(run.clock)), None):
            self._sampling = self._every or Cadence(1, "epochs" if start.unit == "epochs" else "steps")
            if self._rates is not None:
                self._check_rates(run, final=True)
                annealing = self._take_over(run)
                annealing.origin = annealing.now()
                annealing.step()

    def _check_rates(self, run: Run, final: bool) -> None:
        if len(run.optimizers) != 1:
            raise MisconfigurationException(
                f"`swa_lrs` anneals one optimizer, but there are {len(run.optimizers)}. Leave it out to only average."
            )
        groups = len(run.optimizers[0].param_groups)
        # Fine-tuning may add groups until the start.
        if isinstance(self._rates, list) and (len(self._rates) < groups or (final and len(self._rates) > groups)):
            raise InvalidArgument(f"`swa_lrs={self._rates}` needs one rate for each of the {groups} parameter groups.")

    def _take_over(self, run: Run) -> Annealing:
        """Put the annealing in the place of the module's schedulers."""
        assert self._rates is not None
        intervals = {config.interval for config in run.schedulers}
        interval = "step" if "step" in intervals or self._length.unit != "epochs" else "epoch"
        self._annealing = Annealing(run, self._rates, self._length, self._curve, interval)
        name = run.schedulers[0].name if run.schedulers else None
        run.schedulers[:] = [LRSchedulerConfig(self._annealing, name, interval)]
        return self._annealing

    def _finish(self, run: Run) -> None:
        self._average.put_in(run.module, run.runtime, buffers=False)
        measure_batch_norm(run)

    def state_dict(self) -> dict[str, Any]:
        return {
            "n_averaged": self._average.count,
            "scheduler_state": self._annealing and self._annealing.state_dict(),
            "sampling": self._sampling and (self._sampling.size, self._sampling.unit),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        sampling = state_dict.get("sampling", state_dict["scheduler_state"] and (1, "epochs"))
        self._resumed, self._sampling = True, (self._every or Cadence(*sampling)) if sampling else None
        self._average.restore(int(state_dict["n_averaged"]), state_dict.get("average_model_state") or {})

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        average, state = self._average, checkpoint["state_dict"]
        # Lightning samples at an epoch's start, and must not take the one that ended the epoch before once more.
        sampled = trainer._run.ledger.mark("averaging epochs").epochs if average.count else -1
        own = checkpoint["callbacks"][self.state_key]
        own.update(average_model_state=average.state(pl_module, state), latest_update_epoch=sampled)
        if average.displaced:
            checkpoint["current_model_state"] = average.state(pl_module, state, trained=True)
