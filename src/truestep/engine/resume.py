"""Carrying on from a snapshot: the data, and the order in which hooks and state come back."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from truestep.checkpoint import snapshot
from truestep.checkpoint.progress import restore_counters, restore_module_progress, restore_randomness
from truestep.engine.loading import feed_for, load
from truestep.runtime.randomness import find_generators, restore_random
from truestep.schedule.clock import Clock
from truestep.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from truestep.engine.run import Run


def carry_on(run: Run, progress: dict[str, Any]) -> None:
    """Call `on_train_start`, and leave the run as it was when the snapshot was taken."""
    reasons: list[str] = progress.pop("inexact")
    run.frozen = progress if progress.get("feeds") else None
    _rewind_logs(run, progress)
    for kind, moment in progress.get("loaded_at", {}).items():
        # Loaders are made as they first were: a hook may split or pick its data at random, or by epoch.
        if (kind == "train" or run.validates) and (kind not in run.feeds or moment["clock"]["batches"]):
            with _clock_at(run, Clock().load_state_dict(moment["clock"])):
                restore_random(moment["random"])
                load(run, kind)
            run.loaded_at[kind] = moment
    feed = feed_for(run, "train")
    run.plan.check_epoch_length(run.epoch_length, run.validates)
    run.guard_fetches()
    feed.set_epoch(run.clock.epoch)

    # Workers copy the dataset when they start, which for these was before the hooks could change it.
    if early := not run.clock.batches:
        reasons += _restore_feed(run, "train", progress)
    elif "train" in progress.get("feeds", {}):
        feed.head_start(progress["feeds"]["train"], first_epoch=not run.clock.epoch)
    restore_randomness(run, progress)
    if progress.get("feeds") and run.position.start_random:
        restore_random(run.position.start_random)
    run.start_time()
    run.hooks.call("on_train_start")
    restore_module_progress(run, progress)
    _replay_epoch_start(run)
    if not early:
        reasons += _restore_feed(run, "train", progress)
    reasons += _restore_feed(run, "val", progress)
    reasons += restore_counters(run, progress)
    reasons += run.runtime.load_state_dict(progress.get("runtime", {}), mid_window=run.position.held > 0)
    restore_module_progress(run, progress)
    restore_randomness(run, progress)
    _rewind_logs(run, progress)
    run.frozen = None
    run.start_time()

    if progress.get("inside_step"):
        reasons.append("the checkpoint was taken inside a step")
    if run.position.owed[:1] == ["batch_end_hooks"]:
        missed = [hook.key for hook in run.hooks.of_users("on_train_batch_end") if hook.key not in run.position.called]
        reasons += [f"`on_train_batch_end` of {key.partition('#')[0]} had not run for the last batch" for key in missed]
    if reasons := list(dict.fromkeys(reason for found in run.runtime.gather_objects(reasons) for reason in found)):
        rank_zero_warn(f"The run resumes at the right position, but is not exact: {'; '.join(reasons)}.")


def _restore_feed(run: Run, kind: str, progress: dict[str, Any]) -> list[str]:
    if kind in progress.get("feeds", {}) and kind in run.feeds:
        return run.feeds[kind].load_state_dict(progress["feeds"][kind])
    if kind == "train" and run.position.in_epoch and not run.clock.data_ended:
        run.feeds[kind].seek(*progress.get("seek", (run.epoch_batches,)))
    return []


def _rewind_logs(run: Run, progress: dict[str, Any]) -> None:
    for logger, position in zip(run.loggers, log_positions(run, progress.get("logs")), strict=True):
        logger.rewind(position)


def log_positions(run: Run, saved: list[Any] | None) -> list[Any]:
    """The saved position of each of the run's loggers, or None."""
    return [*(saved or []), *[None] * len(run.loggers)][: len(run.loggers)]


def _replay_epoch_start(run: Run) -> None:
    """Run the user's epoch-start hooks again for what they set outside the checkpoint, and undo what they do inside.

    A hook that picks the epoch's data or freezes a layer must run for the rest of the epoch to be right. One that
    halves the learning rate must not take effect twice.
    """
    position = run.position
    hooks = run.hooks.of_users("on_train_epoch_start")
    if position.owed[:1] == ["epoch_start_hooks"]:
        hooks = [hook for hook in hooks if hook.key in position.called]
    # After the last batch, validation and the epoch-end hooks may still need what they set.
    wound_up = "next_epoch" in position.owed and "epoch_end_hooks" not in position.owed
    if not hooks or not position.in_epoch or wound_up or position.epoch_random is None:
        return
    before = snapshot.detached(snapshot.capture(run, logs=False))
    run.replaying, run.metrics.hook = True, "on_train_epoch_start"
    stop_requests = set(run.stop_requests)
    with _clock_at(run, position.epoch_start):
        restore_random(position.epoch_random, find_generators(run.feeds["train"].loaders.flattened))
        for hook in hooks:
            hook.call()
    run.replaying, run.metrics.hook = False, None
    run.stop_requests.clear()
    run.stop_requests.update(stop_requests)
    snapshot.restore_module(run, before, "the checkpoint")
    snapshot.restore_callbacks(run, before)
    snapshot.restore_optimizers(run, before, "the checkpoint")


@contextmanager
def _clock_at(run: Run, then: Clock) -> Iterator[None]:
    now = run.clock.state_dict()
    run.clock.load_state_dict(then.state_dict())
    try:
        yield
    finally:
        run.clock.load_state_dict(now)
