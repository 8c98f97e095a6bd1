"""The learning-rate range test."""

from __future__ import annotations

import math
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from truestep.checkpoint.snapshot import has_nan
from truestep.core.callback import Callback
from truestep.engine.nonfinite import NonFiniteGradientError
from truestep.engine.optimizers import configure_optimizers
from truestep.runtime.randomness import isolated_random
from truestep.schedule.cadence import is_whole
from truestep.tuner.trial import Trial, progress_bar
from truestep.tuner.undo import keep_objects
from truestep.utilities.exceptions import InvalidArgument, MisconfigurationException
from truestep.utilities.parsing import lightning_getattr, lightning_hasattr, lightning_setattr
from truestep.utilities.rank_zero import rank_zero_info, rank_zero_warn

if TYPE_CHECKING:
    from truestep import LightningModule, Trainer
    from truestep.engine.run import Run

_SMOOTHING = 0.98


class _LRFinder:
    """The outcome of a rate search. `results` holds each step's "lr" and smoothed "loss"."""

    def __init__(self, mode: str, lr_min: float, lr_max: float, num_training: int) -> None:
        self.mode, self.lr_min, self.lr_max, self.num_training = mode, lr_min, lr_max, num_training
        self.results: dict[str, list[float]] = {"lr": [], "loss": []}
        self._optimal_idx: int | None = None

    def suggestion(self, skip_begin: int = 10, skip_end: int = 1) -> float | None:
        """The rate at which the loss fell fastest from step to step, leaving out the first and last points."""
        losses = self.results["loss"]
        kept = [index for index in range(skip_begin, len(losses) - skip_end) if math.isfinite(losses[index])]
        if len(kept) < 2:
            self._optimal_idx = None
            rank_zero_warn(
                f"There is no rate to suggest: of the search's {len(losses)} losses, fewer than 2 are finite and not "
                f"among the first {skip_begin} or the last {skip_end}. Lower `min_lr`, take more steps, and see that "
                "`training_step` returns its loss."
            )
            return None
        (slopes,) = torch.gradient(torch.tensor([losses[index] for index in kept], dtype=torch.float64))
        self._optimal_idx = kept[int(slopes.argmin())]
        return self.results["lr"][self._optimal_idx]

    def plot(self, suggest: bool = False, show: bool = False, ax: Any = None) -> Any:
        """Draw the loss against the rate, and give the figure. `suggest` marks the suggestion."""
        try:
            from matplotlib import pyplot
        except ImportError as error:
            raise ModuleNotFoundError("`plot` needs Matplotlib: `pip install matplotlib`.") from error
        axes = pyplot.subplots()[1] if ax is None else ax
        axes.plot(self.results["lr"], self.results["loss"])
        axes.set(xlabel="Learning rate", ylabel="Loss", xscale="log" if self.mode == "exponential" else "linear")
        if suggest and (rate := self.suggestion()) is not None:
            axes.plot(rate, self.results["loss"][self._optimal_idx or 0], "o", color="red", markersize=10)
        if show:
            pyplot.show()
        return axes.figure


@dataclass
class RateSearch:
    """The settings of a rate search, and the search itself."""

    min_lr: float
    max_lr: float
    steps: int
    mode: str
    threshold: float | None
    update_attr: bool
    attr_name: str

    def __post_init__(self) -> None:
        self.mode = str(self.mode).lower()
        if self.mode not in ("exponential", "linear"):
            raise InvalidArgument(f'`mode` is "exponential" or "linear", but received {self.mode!r}.')
        low, high = self.min_lr, self.max_lr
        numbers = isinstance(low, int | float) and isinstance(high, int | float)
        if not (numbers and 0 <= low < high < math.inf and (low or self.mode == "linear")):
            raise InvalidArgument(f"The rates need 0 < `min_lr` < `max_lr`, but received {low!r} and {high!r}.")
        if not is_whole(self.steps) or self.steps < 1:
            raise InvalidArgument(f"A search takes a whole number of steps, 1 or more, but received {self.steps!r}.")
        if self.threshold is not None and not (isinstance(self.threshold, int | float) and self.threshold >= 1):
            raise InvalidArgument(f"`early_stop_threshold` is 1 or more, or None, but received {self.threshold!r}.")

    def rate(self, step: int) -> float:
        part, low, high = step / max(self.steps - 1, 1), self.min_lr, self.max_lr
        return low + part * (high - low) if self.mode == "linear" else float(low * (high / low) ** part)

    def attribute(self, module: LightningModule) -> str | None:
        """The name under which the found rate is to be set, if it is to be."""
        names = [self.attr_name] if self.attr_name else ["lr", "learning_rate"]
        found = next((name for name in names if lightning_hasattr(module, name)), None)
        if found is None and self.update_attr:
            raise AttributeError(
                f"{type(module).__name__} has no attribute or hyperparameter {' or '.join(map(repr, names))} to take "
                "the rate. Add it, name another with `attr_name`, or give `update_attr=False`."
            )
        return found if self.update_attr else None

    def run(self, trainer: Trainer) -> _LRFinder:
        if len(trainer.optimizers) != 1:
            raise MisconfigurationException(f"A rate search takes one optimizer, not {len(trainer.optimizers)}.")
        with progress_bar(trainer, "Finding the learning rate", self.steps) as bar:
            sweep = _Sweep(self, bar)
            with Trial(trainer, sweep) as trial:
                trial.load("train")
                try:
                    trial.train(self.steps)
                except (ValueError, RuntimeError) as error:
                    # Distributions and some losses refuse NaN, so that divergence shows as an error.
                    diverged = isinstance(error, NonFiniteGradientError) or has_nan(trial.run.module.parameters())
                    if not (sweep.step and diverged):
                        raise
        return sweep.finder


class _Sweep(Callback):
    """Sets each step's rate, records its loss over all ranks, and ends the trial when that diverges."""

    def __init__(self, search: RateSearch, bar: Any) -> None:
        self.search, self.bar = search, bar
        self.finder = _LRFinder(search.mode, search.min_lr, search.max_lr, search.steps)
        self.losses: list[tuple[float, float]] = []
        """The open window's losses, each with its weight."""
        self.step = 0
        self.total = self.weight = 0.0
        self.best = math.inf

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        rate = self.search.rate(self.step)
        for group in trainer.optimizers[0].param_groups:
            group["lr"] = torch.full_like(group["lr"], rate) if torch.is_tensor(group.get("lr")) else rate

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        run = trainer._run
        if outputs and outputs.get("loss") is not None:
            loss = float(torch.as_tensor(outputs["loss"]).detach()) * run.position.window
            self.losses.append((loss, run.step.own_counts[run.loss_weighting == "tokens"] if run.step.weighted else 1))
        if run.position.held:
            return
        losses = [pair for of_rank in run.runtime.gather_objects(self.losses) for pair in of_rank if pair[1]]
        if losses and self._diverges(sum(loss * weight for loss, weight in losses) / sum(pair[1] for pair in losses)):
            rank_zero_info(f"The loss diverged at a rate of {self.search.rate(self.step):.3g}, which ends the search.")
            vars(run.plan)["last_window"] = run.clock.windows
        self.losses, self.step = [], self.step + 1
        self.bar.update()

    def _diverges(self, loss: float) -> bool:
        results, threshold = self.finder.results, self.search.threshold
        if math.isfinite(loss):
            self.total, self.weight = _SMOOTHING * self.total + loss, _SMOOTHING * self.weight + 1
            loss = self.total / self.weight
            self.best = min(self.best, loss)
        results["lr"].append(self.search.rate(self.step))
        results["loss"].append(loss)
        # A multiple of a loss at or below zero says nothing, so there the measure is how far it has fallen.
        scale = self.best if self.best > 0 else max(-self.best, results["loss"][0] - self.best) or math.inf
        return threshold is not None and (not math.isfinite(loss) or loss - self.best > (threshold - 1) * scale)


def set_rate(module: LightningModule, name: str, rate: float) -> None:
    lightning_setattr(module, name, rate)
    rank_zero_info(f"`{name}` is now {rate:.3g}.")


def adopt_rate(run: Run, name: str, rate: float) -> None:
    """Make a fit go on at this rate: with new optimizers before training, and with the present ones rescaled later."""
    training, is_new = run.clock.batches and run.training_began, lightning_getattr(run.module, name) != rate
    rates = _starting_rates if training else _peak_rates
    before = rates(run)
    set_rate(run.module, name, rate)
    if not training:
        with isolated_random(run.runtime.device):
            configure_optimizers(run)
    if (after := rates(run)) == before and is_new:  # `configure_optimizers` does not read the attribute.
        before = _peak_rates(run)
        after = [rate] * len(before)
    elif not training:
        return
    # Each group moves as `configure_optimizers` moves it. Groups that were added later follow the first.
    factors = [new / old if old else 1.0 for old, new in zip(before, after, strict=True)]
    groups = run.optimizers[0].param_groups
    factors += factors[:1] * (len(groups) - len(factors))
    for group, factor in zip(groups, factors, strict=False):
        group.update({key: group[key] * factor for key in ("lr", "initial_lr", "max_lr", "min_lr") if key in group})
    schedulers = [config.scheduler for config in run.schedulers]
    for scheduler in schedulers:
        schedulers += getattr(scheduler, "_schedulers", [])
        for key in vars(scheduler).keys() & {"base_lrs", "max_lrs", "_last_lr"}:
            setattr(scheduler, key, [old * by for old, by in zip(getattr(scheduler, key), factors, strict=False)])


def _starting_rates(run: Run) -> list[float]:
    """The rate that `configure_optimizers` would now give each group."""
    with ExitStack() as undo:
        undo.enter_context(isolated_random(run.runtime.device))
        keep_objects(undo, run.module)
        undo.callback(vars(run).update, optimizers=run.optimizers, schedulers=run.schedulers)
        configure_optimizers(run)
        return _peak_rates(run)


def _peak_rates(run: Run) -> list[float]:
    """The rate that each group's schedule is built on."""
    groups = run.optimizers[0].param_groups
    return [float(group.get("max_lr", group.get("initial_lr", group["lr"]))) for group in groups]
