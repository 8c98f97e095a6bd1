"""The loop of validation, testing and prediction."""

from __future__ import annotations

import inspect
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from truestep.data.feed import Feed
from truestep.engine.hooks import SAVERS, overrides
from truestep.engine.loading import feed_for, positional_capacity, reload_if_due
from truestep.engine.states import RunningStage, TrainerFn
from truestep.metrics.sync import EvaluationRows, sync_epoch
from truestep.runtime.containers import move_data_to_device
from truestep.runtime.randomness import isolated_random
from truestep.schedule.clock import Clock
from truestep.utilities.exceptions import MisconfigurationException

if TYPE_CHECKING:
    from truestep.engine.run import Run


def sanity_check(run: Run) -> None:
    """Run a few validation batches, and leave no trace in the random state or the metrics."""
    if not run.validates or not run.plan.sanity_batches:
        return
    with isolated_random(run.runtime.device), in_stage(run, RunningStage.SANITY_CHECKING):
        run.hooks.call("on_sanity_check_start")
        evaluate(run, RunningStage.SANITY_CHECKING)
        run.hooks.call("on_sanity_check_end")
    run.metrics.clear()


def evaluate(run: Run, stage: RunningStage, measured: Callable[[], None] | None = None) -> list[dict[str, float]]:
    """Validate or test, and give each loader's results. `measured` takes over the end hook once they are logged."""
    metrics, word, sanity = run.metrics, _word(stage), stage is RunningStage.SANITY_CHECKING
    feed = _open_feed(run, stage)
    if feed is None:
        return []
    counts, rows = run.position.evaluated_batches, EvaluationRows(metrics, run.runtime, run.write_row)
    with evaluation_mode(run, stage):
        metrics.begin_evaluation()
        run.hooks.call(f"on_{word}_start")
        run.hooks.call(f"on_{word}_epoch_start")
        for _, loader in _steps(run, feed, stage):
            if not sanity and run.loggers:
                step = counts.get(loader, 0)
                counts[loader] = step + 1
                rows.add(loader, step)
        rows.flush()
        metrics.close_pass()
        sync_epoch(metrics, run.runtime, run.module)
        run.hooks.call(f"on_{word}_epoch_end")
        sync_epoch(metrics, run.runtime, run.module)
        results = [metrics.epoch_row(loader) for loader in range(len(feed.lengths) if feed.separate else 1)]
        if not sanity:
            run.write_row(metrics.epoch_row())
        metrics.end_pass()
        if measured:
            measured()
        else:
            run.hooks.call(f"on_{word}_end")
            if word == "validation":
                run.hooks.call(f"{SAVERS}on_validation_end")
    return results


def predict(run: Run, keep: bool) -> list[Any] | None:
    """Give the predictions: a list of batches, or one such list for each of several loaders."""
    feed = _open_feed(run, RunningStage.PREDICTING)
    if feed is None:
        return None
    loaders = range(len(feed.lengths) if feed.separate else 1)
    collect = keep or any(callback._collects_predictions for callback in run.callbacks)
    predictions: list[list[Any]] = [[] for _ in loaders]
    run.predictions = predictions[0] if len(loaders) == 1 else predictions
    run.predicted_indices = [[] for _ in loaders]
    with evaluation_mode(run, RunningStage.PREDICTING):
        run.hooks.call("on_predict_start")
        run.hooks.call("on_predict_epoch_start")
        for output, loader in _steps(run, feed, RunningStage.PREDICTING):
            if collect:
                predictions[loader].append(move_data_to_device(output, _CPU))
                run.predicted_indices[loader].append(feed.indices)
        run.hooks.call("on_predict_epoch_end")
        result, run.predictions, run.predicted_indices = run.predictions, [], []
        run.hooks.call("on_predict_end")
    return result if keep else None


@contextmanager
def evaluation_mode(run: Run, stage: RunningStage) -> Iterator[None]:
    """No gradients, and the module in eval mode. Afterwards every submodule has its own mode back."""
    word = _word(stage)
    # Tensors made in inference mode cannot take part in later training, so a fit never uses it.
    # A sharded model keeps the tensors that it gathers into, for that later training too.
    inference = run.inference_mode and run.state.fn is not TrainerFn.FITTING and not run.runtime.sharded
    modes = [(module, module.training) for module in run.module.modules()]
    with in_stage(run, stage), torch.inference_mode() if inference else torch.no_grad():
        run.hooks.call_module(f"on_{word}_model_eval")
        try:
            yield
        except BaseException:
            _set_modes(modes)
            raise
        if overrides(run.module, f"on_{word}_model_train"):
            run.hooks.call_module(f"on_{word}_model_train")
        else:
            _set_modes(modes)


def _steps(run: Run, feed: Feed, stage: RunningStage) -> Iterator[tuple[Any, int]]:
    """Run the step and its hooks on each batch, and give its output and its loader's index."""
    word, metrics, hooks = _word(stage), run.metrics, run.hooks
    name, start_hook, end_hook = f"{word}_step", f"on_{word}_batch_start", f"on_{word}_batch_end"
    several = feed.separate and len(feed.lengths) > 1
    step, takes = run.bind_step(name), _step_arguments(run, word, several)
    take = run.timed(
        f"[_{'Prediction' if word == 'predict' else 'Evaluation'}Loop].{stage.dataloader_prefix}_next", feed.take
    )
    budget = run.plan.pass_limits[stage.dataloader_prefix].budget
    spent, began, seen, shards_done = Clock(), 0.0, False, 0
    run.runtime.begin_evaluation(run.module, feed.equal_shards and not budget)
    # The user's hooks may have swapped weights or be counting, which a checkpoint from in here would keep.
    opening = (f"on_{word}_start", f"on_{word}_epoch_start", start_hook)
    must_finish = run.training_began and any(hooks.of_users(hook) for hook in opening)
    while item := take():
        if run.signals.received and not must_finish:
            run.signals.act()
        batch, batch_idx, loader = item
        while shards_done < loader:
            run.runtime.await_other_shards()
            shards_done += 1
        metrics.batch = batch = run.prepare_batch(batch, loader)
        metrics.batch_size, metrics.loader, seen = None, loader if several else None, True
        where: tuple[int, ...] = (batch_idx, loader) if several else (batch_idx,)
        if hooks[start_hook]:
            hooks.call(start_hook, batch, *where)
        if budget and not batch_idx:
            spent, began = Clock(), time.monotonic()
        metrics.hook = name
        output = step(batch, *where[takes])
        metrics.hook = None
        if metrics.from_graphs:
            metrics.log_from_graphs(run.module)
        if hooks[end_hook]:
            hooks.call(end_hook, output, batch, *where)
        yield output, loader
        if budget:
            spent.seconds = time.monotonic() - began
            spent.samples += int(run.module.count_samples(batch) or 0)
            spent.tokens += int(run.module.count_tokens(batch)) if budget.unit == "tokens" else 0
            if budget.reached(spent):
                feed.skip_loader()
    feed.close()
    metrics.loader = metrics.batch = None
    for _ in range(shards_done, len(feed.lengths) if feed.separate else 1):
        run.runtime.await_other_shards()
    run.runtime.end_evaluation()
    if not run.runtime.any_rows(seen):
        raise MisconfigurationException(
            f"The {stage.dataloader_prefix} data gave no batch. It is empty, or it is a generator or iterator that is "
            "used up: give something that can be iterated again."
        )


def _step_arguments(run: Run, word: str, several: bool) -> slice:
    """Which of the batch's index and the loader's the step takes. Refuses signatures that cannot work."""
    step = getattr(run.module, f"{word}_step")
    parameters = inspect.signature(step).parameters
    skips_batch_idx = list(parameters)[1:2] == ["dataloader_idx"]
    if several and not skips_batch_idx and positional_capacity(step) < 3:
        raise RuntimeError(f"With several loaders, write `def {word}_step(self, batch, batch_idx, dataloader_idx=0)`.")
    if not several and getattr(parameters.get("dataloader_idx"), "default", 0) is inspect.Parameter.empty:
        raise RuntimeError(f"`{word}_step` needs `dataloader_idx`, but there is one loader. Write `dataloader_idx=0`.")
    return slice(1, 2) if skips_batch_idx else slice(0, int(min(positional_capacity(step) - 1, 2)))


def _open_feed(run: Run, stage: RunningStage) -> Feed | None:
    kind = stage.dataloader_prefix
    if run.plan.pass_limits[kind].off:
        return None
    with in_stage(run, stage):
        if run.state.fn is TrainerFn.FITTING:
            reload_if_due(run, kind)
        feed = feed_for(run, kind)
    if stage is RunningStage.SANITY_CHECKING and not run.plan.validates_in(run.clock.epoch):
        run.loaded_at[kind]["provisional"] = True
    if not feed.lengths:
        return None
    feed.set_epoch(run.clock.epoch)
    feed.open(run.plan.sanity_batches if stage is RunningStage.SANITY_CHECKING else math.inf)
    return feed


@contextmanager
def in_stage(run: Run, stage: RunningStage) -> Iterator[None]:
    outer, run.state.stage = run.state.stage, stage
    yield
    run.state.stage = outer  # After an exception the stage stays, for `on_exception` to see.


def _set_modes(modes: list[tuple[torch.nn.Module, bool]]) -> None:
    for module, training in modes:
        module.training = training


def _word(stage: RunningStage) -> str:
    return "validation" if stage.dataloader_prefix == "val" else stage.dataloader_prefix


_CPU = torch.device("cpu")
