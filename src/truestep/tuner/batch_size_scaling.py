"""The search for the largest batch that fits in memory."""

from __future__ import annotations

import gc
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from truestep.data.combined import length_of
from truestep.engine.evaluate import evaluate, predict
from truestep.engine.loading import HookOf, load
from truestep.engine.optimizers import configure_optimizers
from truestep.engine.states import RunningStage
from truestep.runtime.randomness import isolated_random, restore_random
from truestep.runtime.runtime import Runtime
from truestep.schedule.cadence import is_whole
from truestep.tuner.trial import Trial, progress_bar
from truestep.utilities.exceptions import InvalidArgument, MisconfigurationException
from truestep.utilities.parsing import lightning_getattr, lightning_hasattr, lightning_setattr
from truestep.utilities.rank_zero import rank_zero_info

if TYPE_CHECKING:
    from truestep import Trainer
    from truestep.engine.run import Run

KINDS = {"fit": "train", "validate": "val", "test": "test", "predict": "predict"}
_OUT_OF_MEMORY = (
    "out of memory",
    "can't allocate memory",
    "not enough memory",
    "_ALLOC_FAILED",
    "CUDNN_STATUS_NOT_SUP",
)


@dataclass
class SizeSearch:
    """The settings of a size search, and the search itself."""

    mode: str
    steps_per_trial: int
    init_val: int
    max_trials: int
    batch_arg_name: str
    margin: float
    max_val: int

    def __post_init__(self) -> None:
        self.mode = str(self.mode).lower()
        if self.mode not in ("power", "binsearch"):
            raise InvalidArgument(f'`mode` is "power" or "binsearch", but received {self.mode!r}.')
        for name in ("steps_per_trial", "init_val", "max_trials", "max_val"):
            if not is_whole(value := getattr(self, name)) or value < 1:
                raise InvalidArgument(f"`{name}` is a whole number, 1 or more, but received {value!r}.")
        if not (isinstance(self.margin, int | float) and 0 <= self.margin < 1):
            raise InvalidArgument(f"`margin` is a fraction from 0 to below 1, but received {self.margin!r}.")

    def check(self, run: Run, fn: str) -> None:
        """Refuse a run whose batch size cannot be changed."""
        if not isinstance(run.sources[KINDS[fn]], HookOf):
            raise MisconfigurationException(
                f"A size search cannot resize a loader that is passed in. Make it in `{KINDS[fn]}_dataloader` of the "
                f"module or a datamodule, from `self.{self.batch_arg_name}`."
            )
        if not lightning_hasattr(run.module, self.batch_arg_name):
            raise MisconfigurationException(
                f"Neither the module nor its datamodule has an attribute or hyperparameter {self.batch_arg_name!r}. "
                "Add it, or name another with `batch_arg_name`."
            )
        if fn == "fit" and run.position.in_epoch and run.epoch_batches and not run.clock.data_ended:
            raise MisconfigurationException("The batch size changes between epochs: search in `on_train_epoch_start`.")

    def run(self, trainer: Trainer) -> int:
        """Double the size until it fails, and in "binsearch" halve the gap. Gives a size that ran."""
        module, name = trainer.lightning_module, self.batch_arg_name
        original, fits, fails, most = lightning_getattr(module, name), 0, math.inf, self.max_val
        size, loader_sizes = min(self.init_val, most), list[Any]()
        try:
            with progress_bar(trainer, "Finding the batch size", None) as bar:
                while size > fits and (len(loader_sizes) < self.max_trials or not fits):
                    bar.set_postfix(size=size)
                    fitted, rows = self._try(trainer, size, fits > 0, loader_sizes)
                    bar.update()
                    most = int(min(most, rows))
                    fits, fails = (min(size, most), fails) if fitted else (fits, min(size, most))
                    if fails == math.inf:
                        size = min(2 * fits, most)
                    elif self.mode == "binsearch" or not fits:
                        size = int(fits + fails) // 2
                    else:
                        break
            if not fits:
                raise torch.OutOfMemoryError(f"The run is out of memory even with `{name}` at 1.")
            if len(loader_sizes) > 2 and all(sizes == loader_sizes[0] and all(sizes) for sizes in loader_sizes):
                raise MisconfigurationException(
                    f"The loaders' batch size stayed at {loader_sizes[0]} whatever `{name}` was. Make them from it in "
                    "the `*_dataloader` hooks."
                )
            safer = max(1, int(fits * (1 - self.margin))) if self.mode == "binsearch" else fits
            return safer if safer < fits and self._try(trainer, safer, True, [])[0] else fits
        finally:
            lightning_setattr(module, name, original)

    def _try(self, trainer: Trainer, size: int, may_lack_data: bool, loader_sizes: list[Any]) -> tuple[bool, float]:
        """Whether this size ran on every rank, and the most rows that a batch of the data could hold."""
        real, fitted, rows = trainer._run, False, math.inf
        kind = KINDS[str(real.state.fn)]
        lightning_setattr(real.module, self.batch_arg_name, size)
        with Trial(trainer) as trial:
            run, loaded = trial.run, False
            run.runtime = _alone(real.runtime)
            try:
                loaders = trial.load(kind)
                if kind == "train":
                    run.plan.check_epoch_length(run.epoch_length, real.validates)
                    if real.validates:
                        trial.load("val")
                loaded = True
                loader_sizes.append([getattr(loader, "batch_size", None) for loader in loaders])
                rows = max((_rows(loader) for loader in loaders), default=math.inf) / real.runtime.world_size
                self._run_steps(trial, kind)
                fitted = True
            except Exception as error:
                # A size can also leave too few batches for `drop_last`, a fractional limit or the validation interval.
                lacks_data = (
                    may_lack_data and not loaded and isinstance(error, InvalidArgument | MisconfigurationException)
                )
                if not lacks_data and not _is_out_of_memory(error):
                    raise
            run.runtime, run.last_batch, run.metrics.batch = real.runtime, (None, None, 0), None
            if not fitted:
                gc.collect()
        if real.runtime.device.type != "cpu":
            torch.get_device_module(real.runtime.device).empty_cache()
        verdicts = real.runtime.gather_objects((fitted, rows if rows == math.inf else math.ceil(rows)))
        return all(fitted for fitted, _ in verdicts), min(rows for _, rows in verdicts)

    def _run_steps(self, trial: Trial, kind: str) -> None:
        run = trial.run
        if kind == "train":
            trial.train(self.steps_per_trial)
            kind = "val"
        if feed := run.feeds.get(kind):
            feed.lengths = [min(length, self.steps_per_trial) for length in feed.lengths]
            run.plan.reload_dataloaders_every_n_epochs = 0
            if kind == "predict":
                predict(run, keep=False)
            else:
                evaluate(run, RunningStage.TESTING if kind == "test" else RunningStage.VALIDATING)


def _rows(loader: Any) -> float:
    return length_of(loader.dataset) if hasattr(loader, "dataset") else math.inf


def _is_out_of_memory(error: Exception) -> bool:
    named = isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY)
    return named or isinstance(error, torch.OutOfMemoryError | MemoryError)


def _alone(runtime: Runtime) -> Runtime:
    """This rank with no exchange of gradients or decisions, so that one that runs out of memory holds up no other."""
    if runtime.world_size == 1:
        return runtime
    alone = Runtime(runtime.device, runtime.precision)
    for name in ("rank", "local_rank", "node_rank", "world_size", "all_gather"):
        setattr(alone, name, getattr(runtime, name))
    return alone


def set_size(module: Any, name: str, size: int) -> None:
    lightning_setattr(module, name, size)
    rank_zero_info(f"`{name}` is now {size}.")


def adopt_size(run: Run, name: str, size: int) -> None:
    """Make a running call go on at this size, with the loaders that it would have had from the start."""
    set_size(run.module, name, size)
    with isolated_random(run.runtime.device):
        for kind, feed in list(run.feeds.items()):
            if not isinstance(run.sources[kind], HookOf):
                continue
            if was_open := feed.is_open:  # Opening drew from the loaders' own generators.
                for cursor in reversed(feed.cursors):
                    mark = cursor.mark()
                    if before := mark["started"] or mark.get("order", [None])[0]:
                        restore_random(before, cursor.generators)
            restore_random(run.loaded_at[kind]["random"])
            load(run, kind)
            vars(feed).update(vars(run.feeds[kind]))  # An evaluation loop already holds the feed.
            run.feeds[kind] = feed
            feed.set_epoch(run.clock.epoch)
            if was_open:
                feed.open()
        if run.state.fn == "fit" and not (run.clock.batches and run.training_began):
            configure_optimizers(run)  # A scheduler's length may depend on the size.
