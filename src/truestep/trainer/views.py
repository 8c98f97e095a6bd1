"""What a program can read from, and set on, the Trainer. Each is a view of the run."""

from __future__ import annotations

import math
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast, overload

from torch.optim import Optimizer

from truestep.callbacks import Callback, Checkpoint, EarlyStopping, ProgressBar
from truestep.engine.loading import feed_for
from truestep.engine.optimizers import LRSchedulerConfig
from truestep.engine.states import RunningStage, TrainerState, TrainerStatus
from truestep.loggers import Logger
from truestep.schedule.estimate import estimate_steps
from truestep.schedule.plan import Interval
from truestep.schedule.position import BY_USER
from truestep.utilities.exceptions import MisconfigurationException
from truestep.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from truestep import LightningModule
    from truestep.accelerators import Accelerator
    from truestep.engine.run import Run
    from truestep.plugins import Precision
    from truestep.strategies import Strategy

T = TypeVar("T")


class View(Generic[T]):
    """An attribute that lives at `path` from the run. A path that ends in a dot goes on with the attribute's name."""

    def __init__(self, path: str = "", settable: bool = False) -> None:
        self.path, self.settable = f"_run.{path}", settable

    def __set_name__(self, owner: type, name: str) -> None:
        self.name, path = name, self.path + name * self.path.endswith(".")
        holder, _, self.attribute = path.rpartition(".")
        self.read, self.holder = attrgetter(path), attrgetter(holder)

    @overload
    def __get__(self, instance: None, owner: type) -> View[T]: ...
    @overload
    def __get__(self, instance: object, owner: type) -> T: ...
    def __get__(self, instance: object, owner: type) -> Any:
        return self if instance is None else self.read(instance)

    def __set__(self, instance: object, value: T) -> None:
        if not self.settable:
            raise AttributeError(f"`trainer.{self.name}` cannot be set.")
        setattr(self.holder(instance), self.attribute, value)


def _in_stage(stage: RunningStage) -> property:
    def set_stage(trainer: TrainerViews, on: bool) -> None:
        if on or trainer.state.stage is stage:
            trainer.state.stage = stage if on else None

    return property(lambda trainer: trainer.state.stage is stage, set_stage)


def _loaders(kind: str) -> property:
    return property(lambda trainer: feed.loaders.iterables if (feed := trainer._run.feeds.get(kind)) else None)


def _batch_counts(kind: str) -> property:
    def counts(trainer: TrainerViews) -> list[float]:
        feed = trainer._run.feeds.get(kind)
        return [] if feed is None else list(feed.lengths) if feed.separate else [feed.length]

    return property(counts)


class FitLoop:
    """`trainer.fit_loop`, through which Lightning programs change the limits and load the data early."""

    __slots__ = ("_run",)
    max_epochs = View[int | str | None]("plan.", settable=True)
    min_epochs = View[int | str | None]("plan.", settable=True)
    max_steps = View[int | str]("plan.", settable=True)
    min_steps = View[int | str | None]("plan.", settable=True)

    def __init__(self, run: Run) -> None:
        self._run = run

    @property
    def epoch_loop(self) -> FitLoop:
        return self

    def setup_data(self) -> None:
        feed_for(self._run, "train")


class TrainerViews:
    _run: Run
    strategy: Strategy

    max_epochs = View[Any]("plan.", settable=True)
    min_epochs = View[Any]("plan.", settable=True)
    max_steps = View[Any]("plan.", settable=True)
    min_steps = View[Any]("plan.", settable=True)
    limit_train_batches = View[Interval]("plan.", settable=True)
    limit_val_batches = View[Interval]("plan.", settable=True)
    limit_test_batches = View[Interval]("plan.", settable=True)
    limit_predict_batches = View[Interval]("plan.", settable=True)
    val_check_interval = View[Interval]("plan.", settable=True)
    check_val_every_n_epoch = View[Any]("plan.", settable=True)
    num_sanity_val_steps = View[Any]("plan.", settable=True)
    log_every_n_steps = View[Any]("plan.", settable=True)
    accumulate_grad_batches = View[int]("plan.", settable=True)
    reload_dataloaders_every_n_epochs = View[Any]("plan.", settable=True)
    gradient_clip_val = View[float | None](settable=True)
    gradient_clip_algorithm = View[str | None](settable=True)
    callbacks = View[list[Callback]](settable=True)
    profiler = View[Any](settable=True)
    datamodule = View[Any](settable=True)
    optimizers = View[list[Optimizer]](settable=True)
    lr_scheduler_configs = View[list[LRSchedulerConfig]]("schedulers")
    state = View[TrainerState](settable=True)
    validate_at_end = View[bool]("plan.", settable=True)
    logger_step = View[int]()
    lightning_module: View[LightningModule] = View("module")
    model = View[Any]("module")
    global_rank = View[int]("runtime.rank")
    local_rank = View[int]("runtime.")
    node_rank = View[int]("runtime.")
    world_size = View[int]("runtime.")
    precision_plugin: View[Precision] = View("runtime.precision")
    precision = View[str]("runtime.precision.")
    scaler = View[Any]("runtime.precision.")

    training = _in_stage(RunningStage.TRAINING)
    sanity_checking = _in_stage(RunningStage.SANITY_CHECKING)
    validating = _in_stage(RunningStage.VALIDATING)
    testing = _in_stage(RunningStage.TESTING)
    predicting = _in_stage(RunningStage.PREDICTING)

    train_dataloader = _loaders("train")
    val_dataloaders = _loaders("val")
    test_dataloaders = _loaders("test")
    predict_dataloaders = _loaders("predict")
    num_val_batches = _batch_counts("val")
    num_test_batches = _batch_counts("test")
    num_predict_batches = _batch_counts("predict")

    # These two are plain properties, so that a compiled step can read them.
    @property
    def global_step(self) -> int:
        return self._run.clock.steps

    @property
    def current_epoch(self) -> int:
        return self._run.clock.epoch

    @property
    def fit_loop(self) -> FitLoop:
        return FitLoop(self._run)

    @property
    def accelerator(self) -> Accelerator:
        return cast("Accelerator", self.strategy.accelerator)

    @property
    def is_global_zero(self) -> bool:
        return self._run.runtime.rank == 0

    @property
    def evaluating(self) -> bool:
        return self.state.stage is not None and self.state.stage.evaluating

    @property
    def interrupted(self) -> bool:
        return self.state.status is TrainerStatus.INTERRUPTED

    @property
    def received_sigterm(self) -> bool:
        return self._run.signals.received == 15

    @property
    def should_stop(self) -> bool:
        """Set it to stop at the next batch boundary, once `min_epochs` and `min_steps` are met."""
        return bool(self._run.stop_requests or self._run.stopping)

    @should_stop.setter
    def should_stop(self, stop: bool) -> None:
        requests = self._run.stop_requests
        if not stop:
            requests.clear()
        elif not requests:  # `should_stop = should_stop or ...` must not turn another's request into the user's.
            requests.add(BY_USER)

    @property
    def enable_validation(self) -> bool:
        return self._run.validates

    @property
    def is_last_batch(self) -> bool:
        run = self._run
        return run.clock.data_ended or (
            "train" in run.feeds
            and run.position.in_epoch
            and (run.feeds["train"].is_last or run.epoch_batches + run.in_step >= run.epoch_length)
        )

    @property
    def num_training_batches(self) -> float:
        """The batches of an epoch, or infinity when that is not known."""
        return self._run.epoch_length if "train" in self._run.feeds else math.inf

    @property
    def val_check_batch(self) -> float | None:
        """The batches between two validations, or None when they are counted in another unit."""
        interval, length = self.val_check_interval, self.num_training_batches
        if isinstance(interval, float) and interval <= 1:
            return length if length == math.inf else max(1, int(length * interval))
        return interval if isinstance(interval, int | float) else None

    @val_check_batch.setter
    def val_check_batch(self, batches: float) -> None:
        self.val_check_interval = 1.0 if batches == math.inf else int(batches)

    @property
    def num_sanity_val_batches(self) -> list[float]:
        return [min(count, self._run.plan.sanity_batches) for count in self.num_val_batches]

    @property
    def estimated_stepping_batches(self) -> float:
        """The optimizer steps of the whole run, from the plan that the loop follows. No batch is fetched."""
        run = self._run
        if "train" not in run.sources:
            raise MisconfigurationException("`estimated_stepping_batches` is known once `fit` has been given its data.")
        if not run.plan.limits:
            return math.inf
        feed = feed_for(run, "train")
        (batch_size, rows), ranks = feed.batch_geometry(), run.runtime.data_size
        steps = estimate_steps(run.plan, feed.length, batch_size, rows * ranks, ranks=ranks)
        if steps == math.inf:
            rank_zero_warn(
                "`estimated_stepping_batches` is -1: this data and these limits do not tell. Give `max_steps`."
            )
            return -1
        return int(steps)

    @property
    def callback_metrics(self) -> dict[str, Any]:
        """The latest value of each name, as callbacks monitor it."""
        return self._run.metrics.watch().callback_metrics

    @property
    def logged_metrics(self) -> dict[str, Any]:
        return self._run.metrics.watch().logged_metrics

    @property
    def progress_bar_metrics(self) -> dict[str, float]:
        """Between two log rows, a value that is on a device stays as it was at the last one."""
        run = self._run
        mid_epoch = run.position.in_epoch and not run.epoch_ending() and self.state.stage is RunningStage.TRAINING
        return dict(run.metrics.bar_numbers(wait=not mid_epoch))

    @property
    def loggers(self) -> list[Logger]:
        return self._run.loggers

    @loggers.setter
    def loggers(self, loggers: list[Logger] | None) -> None:
        self._run.loggers = list(loggers or [])

    @property
    def logger(self) -> Logger | None:
        return self._run.loggers[0] if self._run.loggers else None

    @logger.setter
    def logger(self, logger: Logger | None) -> None:
        self.loggers = [logger] if logger else []

    @property
    def will_log(self) -> bool:
        """In a batch-start hook: whether this batch belongs to a step that is written to the loggers."""
        run, cadence = self._run, self._run.plan.log_cadence
        if cadence is None:
            return False
        last, windows = run.ledger.mark("log").windows, run.clock.windows
        # Other units cannot be foreseen, so there it is the step that follows each row.
        return bool(run.stopping) or (
            cadence.passed(last, windows + 1) if cadence.unit == "windows" else last == windows
        )

    def log_row(self, metrics: dict[str, float]) -> None:
        """Write a row to every logger, at the present step."""
        self._run.write_row(metrics, self._run.logger_step)

    @property
    def checkpoint_callbacks(self) -> list[Checkpoint]:
        return [callback for callback in self.callbacks if isinstance(callback, Checkpoint)]

    @property
    def checkpoint_callback(self) -> Checkpoint | None:
        return next(iter(self.checkpoint_callbacks), None)

    @property
    def early_stopping_callbacks(self) -> list[EarlyStopping]:
        return [callback for callback in self.callbacks if isinstance(callback, EarlyStopping)]

    @property
    def early_stopping_callback(self) -> EarlyStopping | None:
        return next(iter(self.early_stopping_callbacks), None)

    @property
    def progress_bar_callback(self) -> ProgressBar | None:
        return next((callback for callback in self.callbacks if isinstance(callback, ProgressBar)), None)
