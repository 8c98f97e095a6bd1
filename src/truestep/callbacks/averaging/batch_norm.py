"""Measuring batch-norm statistics for weights that were never trained with."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from torch.nn.modules.batchnorm import _BatchNorm

from truestep.engine.loading import positional_capacity
from truestep.engine.nonfinite import guarding_statistics
from truestep.metrics.objects import capture_metric_states, restore_metric_states
from truestep.runtime.randomness import isolated_random
from truestep.runtime.runtime import Runtime
from truestep.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from truestep.engine.run import Run

ENDLESS_BATCHES = 1000
"""The most that is read of a stream that has never been seen to end."""


def measure_batch_norm(run: Run) -> None:
    """Give each layer that is not frozen its mean statistics over one pass of the training data, on all ranks."""
    layers: list[Any] = [
        layer
        for layer in run.module.modules()
        if isinstance(layer, _BatchNorm) and layer.training and layer.track_running_stats
    ]
    if not layers:
        return
    before = [_statistics(layer) for layer in layers]
    with ExitStack() as stack:
        for layer in layers:
            layer.reset_running_stats()
            stack.enter_context(_replaced(layer, "momentum", None))
        _forward_pass(run)
    ranks = run.runtime.gather_objects([_statistics(layer) for layer in layers])
    for layer, old, *found in zip(layers, before, *ranks, strict=True):
        batches = sum(int(count) for count, _, _ in found)
        pooled = (sum(each[index].double() * (int(each[0]) / batches) for each in found) for index in (1, 2))
        count, mean, variance = (batches, *pooled) if batches else old
        layer.num_batches_tracked.fill_(count)
        layer.running_mean.copy_(mean)
        layer.running_var.copy_(variance)


def _statistics(layer: Any) -> list[Any]:
    return [kept.to("cpu", copy=True) for kept in (layer.num_batches_tracked, layer.running_mean, layer.running_var)]


def _forward_pass(run: Run) -> None:
    """Run `training_step` on an epoch's batches. Gradients stay enabled, as a step may differentiate its own output."""
    module, feed, clock = run.module, run.feeds["train"], run.clock
    ended = clock.epochs - run.paused
    most = min(run.epoch_length, clock.batches // max(ended, 1) if run.plan.pass_limits["train"].budget else math.inf)
    most = min(most, clock.batches, ENDLESS_BATCHES if most == math.inf and not ended else math.inf)
    # Not as in training, where the ranks would await a backward pass.
    step = getattr(type(run.runtime), "bind_forward", Runtime.bind_step)(run.runtime, module, "training_step")
    step = guarding_statistics(run, step)
    takes_index, done = positional_capacity(module.training_step) > 1, 0
    with _without_training(run):
        feed.set_epoch(clock.epoch)
        feed.open()
        while True:
            item = feed.take() if done < most else None
            # Sharded and synced layers wait for every rank, so the shortest data ends the pass.
            if not all(run.runtime.gather_objects(item is not None)) or item is None:
                break
            run.signals.act()
            if (batch := run.prepare_batch(item[0], item[2])) is not None:
                step(*(batch, done)[: 1 + takes_index])
            feed.trained()
            done += 1
        feed.close()
    if not done:
        rank_zero_warn("The training data is used up, so batch norm keeps the statistics of the trained weights.")


@contextmanager
def _without_training(run: Run) -> Iterator[None]:
    """Whatever the step logs, draws at random or optimizes by hand has no effect."""
    steppers = [*run.optimizers, *(config.scheduler for config in run.schedulers)]
    muted = [(run.metrics, "log"), (run.step, "backward"), *((stepper, "step") for stepper in steppers)]
    with ExitStack() as stack:
        stack.enter_context(isolated_random(run.runtime.device))
        stack.callback(restore_metric_states, run.module, capture_metric_states(run.module))
        stack.enter_context(_replaced(run, "replaying", True))
        stack.enter_context(_replaced(run.step, "step_optimizer", lambda optimizer, closure, **_: closure()))
        for owner, name in muted:
            stack.enter_context(_replaced(owner, name, lambda *args, **kwargs: None))
        yield


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    own = {key: old for key, old in vars(owner).items() if key == name}
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update(own)
