"""The training loop."""

from __future__ import annotations

from time import perf_counter
from typing import TYPE_CHECKING, Any

from truestep.checkpoint.progress import capture_pause, capture_progress, capture_switches
from truestep.engine.agreement import agree, agree_to_step
from truestep.engine.boundary import (
    AFTER_BATCH,
    AFTER_EPOCH,
    AFTER_WINDOW,
    AT_THE_END,
    BEFORE_EPOCH,
    settle,
    validates_before_epoch_end,
)
from truestep.engine.evaluate import sanity_check
from truestep.engine.loading import feed_for, reload_if_due
from truestep.engine.resume import carry_on
from truestep.engine.schedulers import step_schedulers
from truestep.engine.update import Step
from truestep.runtime.containers import batch_size
from truestep.runtime.randomness import capture_random, find_generators
from truestep.schedule.position import BY_TIME_LIMIT
from truestep.utilities.exceptions import MisconfigurationException
from truestep.utilities.rank_zero import rank_zero_info, rank_zero_warn

if TYPE_CHECKING:
    from truestep.engine.run import Run


def fit(run: Run, resumed: dict[str, Any] | None) -> None:
    """Train until a limit is reached or a stop is granted. `resumed` is the progress to carry on from."""
    position, train_batch = run.position, run.timed("run_training_batch", _train_batch)
    if not _begin(run, resumed):
        return
    agree(run)
    settle(run)
    while position.in_epoch or not run.finished():
        if not position.in_epoch:
            _open_epoch(run)
        while not run.epoch_ending():
            if not train_batch(run):
                _end_early(run, data_ended=True)
        if position.held:
            _end_early(run, data_ended=False)
        _close_epoch(run)
    if run.plan.validate_at_end and run.validation_due():  # The end was decided after the last epoch's saves.
        position.settling = True
        position.owed += AT_THE_END
        settle(run)
    run.signals.act()
    run.frozen = run.frozen or capture_progress(run)
    reasons = [f"a limit of {limit}" for limit in run.plan.limits if limit.reached(run.clock)]
    rank_zero_info(
        f"Training stopped at step {run.clock.steps}, by {' and '.join(reasons or run.stop_requests or run.stopping)}."
    )
    run.hooks.call("on_train_end")


def _train_batch(run: Run) -> bool:
    """Train on the next batch and settle its boundary. False if there is none, or a hook refuses it."""
    clock, position, step, feed = run.clock, run.position, run.step, run.feeds["train"]
    if run.signals.received:
        run.signals.act()
    batch_idx = clock.batches - position.epoch_start.batches
    taken = _take_batch(run, batch_idx)
    if taken is None:
        return False
    batch, samples, tokens = taken
    weight = step.weigh(samples, tokens) if step.weighted else 1

    # Among several ranks the end of a stream is acted on only once all have heard of it.
    left = 1 if feed.is_last and not step.among_ranks else run.epoch_length - batch_idx
    if not position.held:
        position.window = int(min(run.plan.accumulate_grad_batches, left))
        position.weight, position.divisor = 0, step.expected_weight(weight) if step.weighted else position.window
    closes = left <= 1 or position.held + 1 >= position.window
    run.in_step, run.runtime.opens_window, run.runtime.closes_window = True, not position.held, closes
    skipped = batch is None and not (step.among_ranks and step.automatic)
    position.weight += weight if position.held or not skipped else 0
    if skipped:
        rank_zero_warn("The training data gave None for a batch, which is skipped.")
        outputs: Any = None
        if closes and position.held:
            step.update_late()
    elif not step.automatic:
        outputs = step.manual(batch, batch_idx)
    elif closes and not step.steps_directly():
        outputs = step.update_through_closure(batch, batch_idx)
    else:
        outputs = step.forward_backward(batch, batch_idx)
        if closes:
            step.update()

    feed.trained()
    clock.batches += 1
    position.held += not skipped or position.held > 0
    if step.among_ranks and not step.asks_first:
        position.uncounted = (samples, tokens)
    else:
        clock.samples, clock.tokens = clock.samples + samples, clock.tokens + tokens
    if not step.among_ranks:
        clock.seconds = run.elapsed()
    if closes:
        _close_window(run, stepped=step.automatic and position.held > 0)
    if left <= 1:
        _end_data(run)
    run.in_step, run.last_batch = False, (outputs, batch, batch_idx)
    position.owed += AFTER_WINDOW if closes else AFTER_BATCH
    if run.hooks["on_train_batch_end"]:
        run.hooks.call_owed("on_train_batch_end", outputs, batch, batch_idx)
    settle(run)
    return True


def _take_batch(run: Run, batch_idx: int) -> tuple[Any, int, int] | None:
    """The next batch on its device, with its samples and tokens, unless the data or a hook ends the epoch."""
    position, hooks, metrics, step = run.position, run.hooks, run.metrics, run.step
    budget = run.plan.pass_limits["train"].budget
    if position.out_of_data or (budget and budget.reached(run.clock, position.epoch_start)):
        return None
    began = perf_counter()
    item, batch, counts = step.fetch(run.feeds["train"]), None, None
    run.journal.data_seconds += perf_counter() - began
    if item is None and not batch_idx:
        raise MisconfigurationException(
            f"The training data gave no batch in epoch {run.clock.epoch}. It is empty, or it is a generator or "
            "iterator that is used up: give something that can be iterated again, or stop with `max_epochs`."
        )
    if item is not None:
        metrics.batch = batch = run.prepare_batch(item[0], item[2])
        position.settling, metrics.boundary, counts = False, run.clock.windows + 1, (0, 0)
    if batch is not None:
        counted = "samples" in run.counted_units
        samples = int(step.count_samples(batch)) if step.count_samples else batch_size(batch, any_iterable=counted)
        metrics.batch_size = samples
        if samples is None and counted:
            raise MisconfigurationException(
                "Samples are being counted, but the batch has no tensor. Give the module `count_samples(self, batch)`."
            )
        counts = (samples or 0, int(step.count_tokens(batch)) if step.count_tokens else 0)
        hooks.follow_callbacks()
        if hooks["on_train_batch_start"] and hooks.call("on_train_batch_start", batch, batch_idx) == -1:
            counts = None
    step.own_counts = counts or (0, 0)
    if step.asks_first:
        counts = agree_to_step(run, counts, ran_dry=item is None)
    return counts and (batch, *counts)


def _close_window(run: Run, stepped: bool) -> None:
    """Advance the clock past a window whose update has been made, and step the step schedulers."""
    clock, position = run.clock, run.position
    clock.windows += 1
    clock.padded_batches += max(run.plan.accumulate_grad_batches, position.held)
    clock.steps += stepped
    position.held, position.settling, run.metrics.boundary = 0, True, clock.windows
    if run.step.applied and (stepped or not run.step.automatic):
        clock.updates += 1
        if run.schedulers:
            step_schedulers(run, "step", plateau=False)
    if run.hooks["on_window_end"]:
        run.hooks.call("on_window_end")


def _end_data(run: Run) -> None:
    run.clock.epochs += 1
    run.position.out_of_data = False
    run.feeds["train"].close()
    step_schedulers(run, "epoch", plateau=False)


def _end_early(run: Run, data_ended: bool) -> None:
    """Act on an end that was seen only after the last batch: the data ran dry, a hook refused, or a stop came."""
    window_open, run.in_step = run.position.held > 0, True
    if window_open:
        run.step.update_late()
        _close_window(run, stepped=True)
    if data_ended:
        _end_data(run)
    run.in_step = False
    if window_open:
        run.position.owed += AFTER_WINDOW[1:]
        settle(run)


def _open_epoch(run: Run) -> None:
    position = run.position
    if reload_if_due(run, "train"):
        _open_new_feed(run)
    feed = run.feeds["train"]
    feed.set_epoch(run.clock.epoch)
    position.in_epoch, position.epoch_start = True, run.clock.copy()
    run.hooks.clear()
    replayed = run.hooks.of_users("on_train_epoch_start")
    position.epoch_random = capture_random(find_generators(feed.loaders.flattened)) if replayed else None
    position.owed += BEFORE_EPOCH
    settle(run)


def _close_epoch(run: Run) -> None:
    run.position.settling, run.metrics.boundary = True, run.clock.windows
    only_for_a_limit = run.stopping <= {BY_TIME_LIMIT} and not run.validation_due(for_stop=False)
    if not run.clock.data_ended or (only_for_a_limit and validates_before_epoch_end(run)):
        # A longer run carries on from here, as if the winding up had not happened.
        run.frozen, run.paused = capture_pause(run), True
    run.position.owed += AFTER_EPOCH
    settle(run)


def _open_new_feed(run: Run) -> None:
    """Open the pass that Lightning opens on getting a loader. After the first epoch it only draws random numbers."""
    feed = feed_for(run, "train")
    run.plan.check_epoch_length(run.epoch_length, run.validates)
    run.guard_fetches()
    if not run.clock.epoch or feed.repeatable:
        feed.set_epoch(run.clock.epoch)
        feed.open()


def _begin(run: Run, resumed: dict[str, Any] | None) -> bool:
    """Everything up to and including `on_train_start`. False if there is nothing to train."""
    if run.plan.pass_limits["train"].off:
        if resumed is None:
            sanity_check(run)
        return False
    run.step = Step(run)
    run.switches_at_start = capture_switches(run.module)
    if resumed is not None:
        carry_on(run, resumed)
    else:
        sanity_check(run)
        _open_new_feed(run)
        run.start_time()
        agree(run)
        if run.finished():
            return False
        if run.validates and run.plan.validates_in(run.clock.epoch):
            feed_for(run, "val")
        run.start_time()
        run.position.start_random = capture_random() if run.hooks.of_users("on_train_start") else None
        run.hooks.call("on_train_start")
    if run.last_check:
        run.last_check(run.trainer)
    run.step, run.training_began = Step(run), True
    return True
