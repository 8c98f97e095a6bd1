"""The runs that a search works on, which stand in for the Trainer's own while it lasts."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from truestep.checkpoint import snapshot
from truestep.engine.fit import fit
from truestep.engine.hooks import Hook, Hooks
from truestep.engine.loading import HookOf, feed_for
from truestep.engine.run import Run
from truestep.engine.states import RunningStage, TrainerFn
from truestep.loggers.logger import DummyLogger
from truestep.profilers import PassThroughProfiler
from truestep.runtime.randomness import isolated_random
from truestep.schedule.clock import Clock
from truestep.schedule.plan import Plan
from truestep.tuner.undo import keep_loader, keep_objects, preparing
from truestep.utilities.exceptions import MisconfigurationException
from truestep.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from truestep import Trainer


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


class _NoFiles:
    """Takes the place of the CheckpointIO, for a module that saves from its own hooks."""

    in_background = False

    def __getattr__(self, name: str) -> Callable[..., None]:
        return _nothing


class _SearchPlan(Plan):
    """Shows the Trainer's limits to whoever asks, but ends only when the search says so."""

    last_window = 0

    def limit_reached(self, clock: Clock) -> bool:
        return clock.windows >= self.last_window

    def minimum_met(self, clock: Clock) -> bool:
        return False


class _SetUpHooks(Hooks):
    """The module's hooks, and `setup` and `teardown` of the callbacks that may shape what is trained."""

    def __missing__(self, entry: str) -> tuple[Hook, ...]:
        callbacks = {self.key_of(callback): callback for callback in self.run.callbacks}

        def wanted(hook: Hook) -> bool:
            if (callback := callbacks.get(hook.key)) is None:
                return True
            shapes = hook.users or any(hasattr(callback, name) for name in ("freeze_before_training", "scheduling"))
            return entry in ("setup", "teardown") and shapes and not (callback._saves or callback._monitors)

        self[entry] = found = tuple(filter(wanted, super().__missing__(entry)))
        return found


def _stand_in(undo: ExitStack, run: Run, plan: Plan, callbacks: list[Any]) -> Run:
    """Give the Trainer a run that writes nothing, until `undo` closes."""
    quiet: dict[str, Any] = {"io": _NoFiles(), "loggers": [DummyLogger()] if run.loggers else []}
    other = replace(run, plan=plan, callbacks=callbacks, profiler=PassThroughProfiler(), **quiet)
    undo.enter_context(isolated_random(run.runtime.device))
    for holder in (run.trainer, run.trainer.strategy):
        undo.callback(setattr, holder, "_run", run)
        holder._run = other
    return other


@contextmanager
def before_any_call(trainer: Trainer) -> Iterator[None]:
    """A run to attach a module and its data to, which leaves the Trainer as it was."""
    with ExitStack() as undo:
        run = _stand_in(undo, trainer._run, replace(trainer._run.plan), list(trainer.callbacks))
        run.plan.validate_at_end = False
        run.hooks = _SetUpHooks(run)
        yield


def search_prepared(trainer: Trainer, fn: TrainerFn, search: Callable[[Trainer], Any]) -> Any:
    """Set the attached module and data up as `fn` would, search, and undo the set-up.

    Undoing it is what makes a later call exact: `setup` and `configure_model` then draw the same numbers again, even
    those that do their work only once.
    """
    run = trainer._run
    if run.runtime.start_method is not None:  # New processes search, and what they change ends with them.
        return trainer._instead_of(fn, partial(search, trainer))
    with ExitStack() as undo, ExitStack() as setting_up:
        undo.enter_context(isolated_random(run.runtime.device))
        keep_objects(undo, run.datamodule, *run.callbacks)
        setting_up.enter_context(preparing(undo, run.module, [*run.module.parameters(), *run.module.buffers()]))

        def prepared() -> Any:
            setting_up.close()
            return search(trainer)

        return trainer._instead_of(fn, prepared)


class Trial:
    """Some batches on a run of their own. Afterwards everything is as it was, however the trial ended."""

    def __init__(self, trainer: Trainer, *callbacks: Any) -> None:
        self.real, self.callbacks = trainer._run, list(callbacks)

    def __enter__(self) -> Trial:
        real, module = self.real, self.real.module
        self.plan = plan = _SearchPlan(**{field.name: getattr(real.plan, field.name) for field in fields(Plan)})
        plan.num_sanity_val_steps = plan.log_every_n_steps = 0
        if plan.pass_limits["train"].off:
            plan.limit_train_batches = 1.0
        if plan.accumulation_schedule:
            plan.accumulate_grad_batches = plan.accumulation_schedule(real.clock.epoch)
        elif windows := plan.accumulation_steps:
            plan.accumulate_grad_batches = windows[max(step for step in windows if step <= real.clock.steps)]
        with ExitStack() as undo:
            undo.enter_context(torch.inference_mode(False))
            self.run = run = _stand_in(undo, real, plan, self.callbacks)
            for name in ("module", "datamodule", "optimizers", "signals", "prepare_batch", "counted_units"):
                setattr(run, name, getattr(real, name))
            run.sources, run.state = dict(real.sources), replace(real.state)
            run.schedulers = [replace(config, interval="never") for config in real.schedulers]
            run.clock.load_state_dict({**real.clock.state_dict(), "epochs": real.clock.epoch})
            with preparing(undo, module, module.buffers()):
                undo.callback(self._restore, snapshot.detached(snapshot.capture(run, logs=False)))
                schedulers = [config.scheduler for config in run.schedulers]
                keep_objects(undo, run.datamodule, run.runtime, run.runtime.precision.scaler, *schedulers)
                for scheduler in schedulers:  # In manual optimization the module steps them.
                    scheduler.step = _nothing
                if real.metrics.hook == "on_fit_start":  # A finder comes before the module in that hook.
                    run.hooks.call_module("on_fit_start")
            self.undo = undo.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self.undo.close()

    def _restore(self, saved: dict[str, Any]) -> None:
        for optimizer in self.run.optimizers:
            optimizer.state.clear()  # Or the device would have to hold both states for a moment.
        snapshot.restore_module(self.run, saved, "the search's snapshot")
        snapshot.restore_optimizers(self.run, saved, "the search's snapshot")

    def load(self, kind: str) -> list[Any]:
        """Make this kind of data ready, and give its loaders."""
        feed = feed_for(self.run, kind)
        for loader in feed.loaders.flattened:
            given = not isinstance(self.run.sources[kind], HookOf)
            if given and isinstance(loader, Iterator) and not hasattr(loader, "state_dict"):
                raise MisconfigurationException(
                    f"A search would use up the {kind} data, {loader!r}. Give something that can be iterated again."
                )
            keep_loader(self.undo, loader)
        self.undo.callback(lambda: self.run.feeds[kind].shut_down())
        return list(feed.loaders.flattened)

    def train(self, steps: int) -> None:
        """Make this many updates, without validating."""

        def not_the_end_notice(record: logging.LogRecord) -> bool:
            return not record.getMessage().startswith("Training stopped")

        log = logging.getLogger("truestep")
        log.addFilter(not_the_end_notice)
        self.undo.callback(log.removeFilter, not_the_end_notice)
        self.plan.last_window, self.run.state.stage = self.run.clock.windows + steps, RunningStage.TRAINING
        with torch.enable_grad():
            fit(self.run, None)


def progress_bar(trainer: Trainer, title: str, total: int | None) -> Any:
    """A search's bar, shown where the Trainer's own would be."""
    from tqdm.auto import tqdm

    bar = trainer.progress_bar_callback
    shown = bar is not None and getattr(bar, "is_enabled", True) and trainer.is_global_zero
    return tqdm(desc=title, total=total, disable=not shown)


def refuse_sharding(trainer: Trainer) -> None:
    if trainer._run.runtime.sharded:
        raise MisconfigurationException(
            "A search cannot run on a sharded model: sharding cannot be undone, and a rank that runs out of memory "
            'would leave the others waiting. Search with `strategy="ddp"` or on one device, and set what it finds.'
        )


def is_skipped(trainer: Trainer) -> bool:
    """Whether to leave a search out: a resumed run has its outcome already, and `fast_dev_run` wants none."""
    run = trainer._run
    refuse_sharding(trainer)
    if trainer.fast_dev_run:
        rank_zero_warn("`fast_dev_run` is on, so there is no search.")
    resuming = run.state.fn is TrainerFn.FITTING and run.ckpt_path is not None and not run.training_began
    return bool(trainer.fast_dev_run) or resuming
