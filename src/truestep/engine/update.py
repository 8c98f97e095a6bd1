"""Forward, backward and the optimizer's step."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from truestep.data.feed import Feed
from truestep.engine.hooks import overrides
from truestep.engine.loading import positional_capacity
from truestep.engine.nonfinite import gradients_are_finite, guarding_statistics, undone_on_error
from truestep.engine.optimizer_wrapper import LightningOptimizer
from truestep.runtime.speedups import align_gradients, step_unwrapped
from truestep.utilities.exceptions import MisconfigurationException
from truestep.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from truestep.engine.run import Run

Closure = Callable[[], Any]


class Step:
    """The module's training step and its update, with the overrides that apply looked up once."""

    def __init__(self, run: Run) -> None:
        module = run.module
        self.run, self.scaler = run, run.runtime.precision.scaler
        self.automatic: bool = module.automatic_optimization
        self.count_samples = module.count_samples if overrides(module, "count_samples") else None
        self.count_tokens = module.count_tokens if overrides(module, "count_tokens") else None
        self.weighted = run.loss_weighting != "batches"
        self.own_counts, self._share = (0, 0), 1
        """This rank's samples and tokens in the present batch, and whichever of them weighs its loss."""
        self._replays_graphs = bool(run.runtime.compiler and run.runtime.compiler.replays_graphs)
        self.among_ranks = run.runtime.world_size > 1
        feed = run.feeds.get("train")
        may_run_dry = feed is not None and feed.length < math.inf and not feed.keeps_its_length
        self.asks_first = self.among_ranks and (
            may_run_dry or overrides(module, "on_train_batch_start") or "early" in run.counted_units
        )
        """Whether the ranks need an exchange before each step too."""
        self.applied = True
        """Whether the last update went through, and was not dropped by the loss scaler or for `on_nonfinite`."""
        self._call = guarding_statistics(run, run.bind_step("training_step"))
        self.fetch = run.timed("[_TrainingEpochLoop].train_dataloader_next", Feed.take)
        self.backward = run.timed(f"[Strategy]{type(run.trainer.strategy).__name__}.backward", self._backward)
        self.step_optimizer = run.timed(
            f"[LightningModule]{type(module).__name__}.optimizer_step", self._step_optimizer
        )
        self._takes_index = positional_capacity(module.training_step) > 1
        self._own = {name: overrides(module, name) for name in ("backward", "optimizer_step", "optimizer_zero_grad")}
        self._own_clipping = overrides(module, "configure_gradient_clipping")
        sizes = [run.plan.accumulate_grad_batches, *(run.plan.accumulation_steps or {}).values()]
        if max(sizes) > 1 and any(isinstance(optimizer, LBFGS) for optimizer in run.optimizers):
            raise MisconfigurationException(
                "LBFGS evaluates the loss several times a step, which an accumulation window cannot repeat. "
                "Set `accumulate_grad_batches=1`, and use a larger batch."
            )

    def weigh(self, samples: int, tokens: int) -> float:
        """What a batch with these counts over all ranks adds to its window's weight."""
        by_tokens = self.run.loss_weighting == "tokens"
        self._share = self.own_counts[by_tokens]
        return (tokens if by_tokens else samples) / self.run.runtime.data_size

    def expected_weight(self, first: float) -> float:
        """A guess at the weight of a window that opens with this one. It keeps 16-bit gradients in their range."""
        run = self.run
        if run.position.window == 1:
            return first or 1
        so_far = run.clock.tokens if run.loss_weighting == "tokens" else run.clock.samples
        return run.position.window * max(first, so_far / (run.clock.batches or 1) / run.runtime.data_size, 1)

    def steps_directly(self) -> bool:
        """Whether the optimizer is known to need no closure."""
        kind = type(self.run.optimizers[0])
        return kind.__module__.startswith("torch.optim.") and kind is not LBFGS and not self._own["optimizer_step"]

    def _forward(self, batch: Any, batch_idx: int) -> Any:
        metrics = self.run.metrics
        metrics.hook = "training_step"
        returned = self._call(batch, batch_idx) if self._takes_index else self._call(batch)
        if metrics.from_graphs:
            metrics.log_from_graphs(self.run.module)
        return returned

    def manual(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        self.applied = True
        returned = self._forward(batch, batch_idx)
        if returned is None or isinstance(returned, Mapping):
            return dict(returned or {})
        return {"loss": _loss_in(returned).detach()}

    def forward_backward(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        """Add one batch's share to the window's gradient. Gives the step's outputs."""
        run = self.run
        position, hooks = run.position, run.hooks
        if self._share or run.runtime.sharded:
            returned = self._forward(batch, batch_idx)
        else:  # The mean over no tokens is NaN, so such a batch is left out; among ranks it still joins the average.
            returned = self._forward(None, batch_idx) if self.among_ranks else None
        loss = returned if returned is None or isinstance(returned, Tensor) else _loss_in(returned)
        weighted = loss * (self._share / position.divisor) if self.weighted and loss is not None else None
        if loss is not None and position.window > 1:
            loss = loss / position.window
        if not position.held:
            optimizer, position.has_gradient = run.optimizers[0], False
            if hooks["on_before_zero_grad"]:
                hooks.call("on_before_zero_grad", optimizer)
            if self._own["optimizer_zero_grad"]:
                hooks.call_module("optimizer_zero_grad", run.clock.epoch, batch_idx, optimizer)
            else:
                _zero_grad(optimizer)
        if loss is None:
            if self._share:
                rank_zero_warn("`training_step` returned None, so the batch adds nothing to the gradient.")
            position.has_gradient |= run.runtime.backward_without_loss()
            return {}
        self.backward(loss if weighted is None else weighted)
        if self._replays_graphs and not position.held and position.window > 1:
            for parameter in run.module.parameters():  # The next replay overwrites the graph's own memory.
                parameter.grad = None if parameter.grad is None else parameter.grad.clone()
        position.has_gradient = True
        return {"loss": loss.detach()} if isinstance(returned, Tensor) else {**returned, "loss": loss.detach()}

    def _backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        hooks = self.run.hooks
        if self.scaler:
            loss = self.scaler.scale(loss)
        if hooks["on_before_backward"]:
            hooks.call("on_before_backward", loss)
        if self._own["backward"]:
            hooks.call_module("backward", loss, *args, **kwargs)
        else:
            loss.backward(*args, **kwargs)
        if hooks["on_after_backward"]:
            hooks.call("on_after_backward")

    def update_through_closure(self, batch: Any, batch_idx: int, *, has_batch: bool = True) -> dict[str, Any]:
        """Let the optimizer, or the module's `optimizer_step`, run the window's last batch."""
        run = self.run
        outputs: list[dict[str, Any]] = []

        @torch.enable_grad()
        def closure() -> Tensor | None:
            outputs[:] = [self.forward_backward(batch, batch_idx) if has_batch else run.last_batch[0] or {}]
            self.rescale()
            return outputs[0].get("loss")

        optimizer = LightningOptimizer(run.optimizers[0], run)
        run.hooks.call_module("optimizer_step", run.clock.epoch, batch_idx, optimizer, closure)
        if not outputs:
            raise MisconfigurationException(
                "The closure was never called, so the batch did not run. Pass it on, as in "
                "`optimizer.step(closure=optimizer_closure)`, or call it yourself."
            )
        return outputs[0]

    def update(self) -> None:
        """Step the optimizer on the window's gradient."""
        self.rescale()
        self.step_optimizer(self.run.optimizers[0])

    def update_late(self) -> None:
        """Step on a window whose end was seen only after its last batch."""
        self.run.position.has_gradient |= self.run.runtime.sync_gradients()
        if self.steps_directly():
            self.update()
        else:
            self.update_through_closure(None, self.run.epoch_batches - 1, has_batch=False)

    def rescale(self) -> None:
        """Make the gradient the mean over what the window really holds."""
        position = self.run.position
        if position.weight and position.weight != position.divisor:
            for gradient in self._gradients(self.run.optimizers[0]):
                gradient.mul_(position.divisor / position.weight)
            position.divisor = position.weight
        elif not position.weight and self.weighted:  # Ranks have averaged zeros, on which momentum would still move.
            _zero_grad(self.run.optimizers[0])
            position.has_gradient = False

    def _gradients(self, optimizer: Optimizer) -> list[Tensor]:
        return [p.grad for p in self.run.runtime.precision.main_params(optimizer) if p.grad is not None]

    def _step_optimizer(self, optimizer: Optimizer, closure: Closure | None = None, **kwargs: Any) -> Any:
        """One optimizer step, with unscaling, hooks and clipping between the closure and the update."""
        self.applied = True
        if self.scaler and self.scaler.is_enabled():
            return self._step_scaled(self.scaler, optimizer, closure, kwargs)

        def closure_then_hooks() -> Any:
            result = closure() if closure else None
            if self.run.on_nonfinite and not gradients_are_finite(self.run, optimizer):
                raise _Skipped
            self._before_step(optimizer)
            return result

        try:
            if closure is not None and self.run.on_nonfinite and isinstance(optimizer, LBFGS):
                with undone_on_error(optimizer):
                    return optimizer.step(closure=closure_then_hooks, **kwargs)
            if closure is not None:
                return optimizer.step(closure=closure_then_hooks, **kwargs)
            closure_then_hooks()
            return optimizer.step(**kwargs) if kwargs else step_unwrapped(optimizer)
        except _Skipped:
            self.applied = False
            return None

    def _step_scaled(
        self, scaler: torch.amp.GradScaler, optimizer: Optimizer, closure: Closure | None, kwargs: dict[str, Any]
    ) -> Any:
        result = closure() if closure else None
        has_gradient = self.run.position.has_gradient or not self.automatic
        if has_gradient:
            scaler.unscale_(optimizer)
            # The scaler drops such an update itself, and an overflow is its own doing until it no longer scales up.
            if self.run.on_nonfinite and scaler.get_scale() <= 1:
                gradients_are_finite(self.run, optimizer)
        self._before_step(optimizer)
        if has_gradient:
            scale = scaler.get_scale()
            scaler.step(optimizer, **kwargs)
            scaler.update()
            self.applied = scaler.get_scale() >= scale
        return result

    def _before_step(self, optimizer: Optimizer) -> None:
        run = self.run
        if run.hooks["on_before_optimizer_step"]:
            run.hooks.call("on_before_optimizer_step", optimizer)
        if self.automatic and (run.gradient_clip_val or self._own_clipping):
            outer, run.metrics.hook = run.metrics.hook, "configure_gradient_clipping"
            run.module.configure_gradient_clipping(
                optimizer, gradient_clip_val=run.gradient_clip_val, gradient_clip_algorithm=run.gradient_clip_algorithm
            )
            run.metrics.hook = outer
        align_gradients(optimizer)


class _Skipped(Exception):
    """Leaves an optimizer's `step` from inside its closure, before it changes anything."""


def _zero_grad(optimizer: Optimizer) -> None:
    if getattr(optimizer.zero_grad, "__func__", None) is not Optimizer.zero_grad:
        optimizer.zero_grad()
        return
    # The same as torch's method, without its wrappers, which cost more than the work on a small model.
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


def _loss_in(returned: Any) -> Tensor:
    loss = returned.get("loss") if isinstance(returned, Mapping) else returned
    if not isinstance(loss, Tensor):
        found = f"a dict with the keys {list(returned)}" if isinstance(returned, Mapping) else type(returned).__name__
        raise MisconfigurationException(
            f'`training_step` returns the loss tensor, a dict with it under "loss", or None, but it returned {found}.'
        )
    return loss
