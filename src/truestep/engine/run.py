"""Everything that the loops work on. One run lasts as long as its Trainer, over any number of calls."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from torch.optim import Optimizer

from truestep.checkpoint.progress import capture_log_positions
from truestep.checkpoint.snapshot import has_nan
from truestep.data.feed import Feed
from truestep.engine.hooks import Hooks, overrides
from truestep.engine.journal import Journal
from truestep.engine.states import TrainerState
from truestep.metrics.store import MetricStore
from truestep.metrics.sync import StepValues
from truestep.profilers import PassThroughProfiler, Profiler
from truestep.runtime.runtime import Runtime
from truestep.runtime.signals import Signals
from truestep.schedule.clock import Clock
from truestep.schedule.ledger import Ledger
from truestep.schedule.plan import Plan
from truestep.schedule.position import Position
from truestep.utilities.exceptions import MisconfigurationException

if TYPE_CHECKING:
    from truestep.engine.optimizers import LRSchedulerConfig
    from truestep.engine.update import Step
    from truestep.loggers import Logger
    from truestep.plugins.io import CheckpointIO

T = TypeVar("T")


@dataclass(eq=False, repr=False)
class Run:
    """The loops' state. `trainer` is only ever handed on to hooks."""

    trainer: Any
    plan: Plan
    runtime: Runtime
    io: CheckpointIO
    callbacks: list[Any] = field(default_factory=list)
    loggers: list[Logger] = field(default_factory=list)
    gradient_clip_val: float | None = None
    gradient_clip_algorithm: str | None = None
    inference_mode: bool = True
    overfit: bool = False
    loss_weighting: str = "batches"
    on_nonfinite: str | None = None
    max_speed: bool = False
    shard_data: bool = True
    sync_batchnorm: bool = False
    profiler: Profiler = field(default_factory=PassThroughProfiler)

    def __post_init__(self) -> None:
        self.state = TrainerState()
        self.module: Any = None
        self.datamodule: Any = None
        self.optimizers: list[Optimizer] = []
        self.schedulers: list[LRSchedulerConfig] = []

        self.clock = Clock()
        self.ledger = Ledger(self.clock)
        self.position = Position()
        several = self.runtime.world_size > 1
        self.metrics = MetricStore(among_ranks=several)
        self.step_values = StepValues(self.metrics, self.runtime)
        self.signals = Signals()
        self.stop_requests: set[str] = set()
        """Who has asked the run to stop, on this rank."""
        self.stopping: set[str] = set() if several else self.stop_requests
        """The requests that count: among several ranks, those that they last agreed on."""

        self.sources: dict[str, Any] = {}
        """For "train", "val", "test" and "predict": the loaders, or the object whose hook makes them."""
        self.feeds: dict[str, Feed] = {}
        self.loaded_at: dict[str, dict[str, Any]] = {}
        """The clock and the random state from which each feed's loaders were made."""
        self.counted_units: set[str] = set()
        """The units that some cadence relies on."""
        self.monitors_found: set[str] = set()
        self.can_validate = False
        """Whether fitting has validation data, and a step for it."""

        self.predictions: list[Any] = []
        self.predicted_indices: list[list[Any]] = []
        """For each loader, the sampler's indices of each batch in `predictions`."""

        self.ckpt_path: Any = None
        self.weights_only: bool | None = None
        self.resumed_newest = False
        """Whether that checkpoint was found as the newest, and not chosen."""
        self.saved_at = 0.0
        self.frozen: dict[str, Any] | None = None
        """Progress as it was before work that a resumed run does again or leaves out. Snapshots hold it instead."""
        self.paused = False
        """Whether a limit or a stop request cut the epoch short, and it is being wound up."""
        self.replaying = False
        """Whether hooks are running again for a resume, and so may write no rows."""
        self.last_check: Callable[[Any], None] | None = None
        """Given the Trainer just before the first step, to refuse a run that is certain to fail."""
        self.training_began = False
        self.in_step = False
        self.rescued = False
        """Whether a callback has saved the run that an exception is ending."""
        self.weights_replaced = False
        """Whether a callback has put other weights in at the end, so that the latest checkpoint is out of date."""
        self.save_may_lag = False
        """Whether the present save is a stock callback's, after which no user code expects to find the file."""
        self.twin: tuple[str, bool] | None = None
        """A second path for the next checkpoint, and whether it is to be a link."""
        self.switches_at_start: dict[str, bool] = {}
        self.switched: dict[str, bool] = {}
        """The modes and `requires_grad` flags that changed during training."""
        self._start_transient()

    def _start_transient(self) -> None:
        self.hooks = Hooks(self)
        self.wrappers: list[Any] = []
        """The optimizers as the module last got them. A new object on each call would recompile its step."""
        self.journal = Journal(self)
        self.step: Step
        self.prepare_batch: Callable[[Any, int], Any]
        self.last_batch: tuple[Any, Any, int] = (None, None, 0)
        """The outputs, batch and index that the savers' batch-end hook is given."""
        self._time_origin = 0.0

    def __getstate__(self) -> dict[str, Any]:
        transient = ("hooks", "wrappers", "journal", "step", "prepare_batch", "last_batch")
        return {name: value for name, value in vars(self).items() if name not in transient}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_transient()

    def timed(self, action: str, function: Callable[..., T]) -> Callable[..., T]:
        """The function as it is, or under the profiler if there is one."""
        if type(self.profiler) is PassThroughProfiler:
            return function

        def profiled(*args: Any, **kwargs: Any) -> T:
            with self.profiler.profile(action):
                return function(*args, **kwargs)

        return profiled

    def bind_step(self, name: str) -> Callable[..., Any]:
        action = f"[Strategy]{type(self.trainer.strategy).__name__}.{name}"
        return self.timed(action, self.runtime.bind_step(self.module, name))

    def start_time(self) -> None:
        self._time_origin = time.monotonic() - self.clock.seconds

    def elapsed(self) -> float:
        return time.monotonic() - self._time_origin

    @property
    def validates(self) -> bool:
        return self.can_validate and not self.plan.pass_limits["val"].off

    @property
    def epoch_length(self) -> float:
        return self.plan.epoch_length(self.feeds["train"].length)

    @property
    def epoch_batches(self) -> int:
        return self.clock.batches - self.position.epoch_start.batches

    def guard_fetches(self) -> None:
        """A user's batch-start hook may save between a fetch and its step, so the feed must be able to go back."""
        self.feeds["train"].guarded = bool(self.hooks.of_users("on_train_batch_start"))

    def stop_granted(self) -> bool:
        return bool(self.stopping) and self.plan.minimum_met(self.clock)

    def finished(self) -> bool:
        return self.plan.limit_reached(self.clock) or self.stop_granted()

    def epoch_ending(self) -> bool:
        """Whether the epoch takes no more batches. A limit waits for the open window; a stop request closes it."""
        clock = self.clock
        if clock.epochs > clock.epoch or (self.stopping and self.stop_granted()):
            return True
        return not self.position.held and self.plan.limit_reached(clock)

    def validation_due(self, *, for_stop: bool = True) -> bool:
        """Whether a validation is still to come at this boundary: by the plan, or because the run is ending."""
        plan, clock, position = self.plan, self.clock, self.position
        if not self.validates or position.held or position.validated_at == clock.windows:
            return False
        if plan.validation_due(self.ledger.mark("validation"), clock, position.epoch_start, self.epoch_length):
            return True
        if for_stop and plan.validate_at_end and self.finished():
            return True
        return for_stop and self.stop_granted() and self.epoch_batches > 0 and plan.validates_in(clock.epoch)

    @property
    def worth_rescuing(self) -> bool:
        """Whether there is training to save. A run that failed while starting must not replace an earlier rescue."""
        has_all_weights = not (self.runtime.sharded and self.runtime.alone)
        return self.state.fn == "fit" and self.training_began and has_all_weights and not self.signals.forced

    def has_nan(self) -> bool:
        return any(self.runtime.gather_objects(has_nan(self.module.parameters())))

    def require_unit(self, unit: str, user: str, at_update: bool = True) -> None:
        """Refuse, before training, a cadence in a unit that will not be counted.

        `at_update` says that it is read right after the update, before the ranks' usual exchange.
        """
        if unit == "tokens" and not overrides(self.module, "count_tokens"):
            raise MisconfigurationException(
                f"{user} counts tokens, but {type(self.module).__name__} has no `count_tokens(self, batch)` method. "
                "Add one that returns the number of tokens in a batch, or use another unit."
            )
        self.counted_units.add(unit)
        if at_update and unit in ("samples", "tokens"):
            self.counted_units.add("early")

    @property
    def logger_step(self) -> int:
        """The step of a row written now. All rows of a boundary have the number of the window that it closed."""
        return self.clock.windows - (self.position.settling and self.clock.windows > 0)

    def write_row(self, row: dict[str, float], step: int | None = None) -> None:
        """Send a row to the loggers. Without a step, it gets the present step and epoch, unless it names a step."""
        if not row or not self.loggers or self.replaying:
            return
        if self.frozen is not None and self.training_began and "logs" not in self.frozen:
            self.frozen["logs"] = capture_log_positions(self)
        if "step" in row:
            row = dict(row)
            step = int(row.pop("step"))
        elif step is None:
            row, step = {**row, "epoch": row.get("epoch", self.clock.epoch)}, self.logger_step
        for logger in self.loggers:
            logger.log_metrics(row, step)
            logger.save()
