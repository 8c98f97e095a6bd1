"""Refusing a call that is already known not to work."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING

from truestep.engine.hooks import overrides
from truestep.engine.loading import has_source
from truestep.trainer.removed import refuse_private_overrides, refuse_removed_hooks
from truestep.utilities.exceptions import MisconfigurationException

if TYPE_CHECKING:
    from truestep.engine.run import Run


def check_call(run: Run) -> None:
    """Refuse what is already known not to work."""
    module, stage = run.module, run.state.stage
    assert stage is not None
    kind, name = stage.dataloader_prefix, type(module).__name__
    for owner in (module, *run.callbacks):
        refuse_removed_hooks(owner)
    for owner in (run.datamodule, run.profiler, run.io, run.runtime.precision, run.trainer.strategy, *run.loggers):
        refuse_private_overrides(owner)
    for step in {"train": ("training", "validation"), "val": ("validation",)}.get(kind, (kind,)):
        if "dataloader_iter" in inspect.signature(getattr(module, f"{step}_step")).parameters:
            raise MisconfigurationException(
                f"`{name}.{step}_step` takes `dataloader_iter`, which is not supported. Take `(batch, batch_idx)`, "
                "and let the loader group the batches that one step needs."
            )
    needed = {"train": ("training_step", "configure_optimizers"), "val": ("validation_step",), "test": ("test_step",)}
    for method in needed.get(kind, ()):
        if not overrides(module, method):
            raise MisconfigurationException(f"`trainer.{run.state.fn}` needs a `{method}` method, and {name} has none.")
    if kind == "predict" and not overrides(module, "predict_step") and module.forward.__name__.startswith("_forward"):
        raise MisconfigurationException(f"`trainer.predict` needs `predict_step` or `forward`, and {name} has neither.")
    # `setup` may yet attach the hook, so an absent one is certain only where there is no `setup`.
    may_appear = any(overrides(owner, "setup") for owner in (module, run.datamodule))
    if not has_source(run, kind) and not may_appear and not run.plan.pass_limits[kind].off:
        raise MisconfigurationException(
            f"`trainer.{run.state.fn}` has no data. Pass a loader or a datamodule, or write `{kind}_dataloader`."
        )
    run.counted_units = set()
    budgets = [run.plan.pass_limits[k].budget for k in (("train", "val") if kind == "train" else (kind,))]
    for unit in {budget.unit for budget in budgets if budget} | (run.plan.units if kind == "train" else set()):
        run.require_unit(unit, "An interval or a limit of the Trainer", at_update=False)
    if kind == "train" and run.loss_weighting != "batches":
        run.require_unit(run.loss_weighting, "`loss_weighting`")
    if kind == "train" and not module.automatic_optimization:
        for option, is_set in (
            ("gradient_clip_val", run.gradient_clip_val),
            ("loss_weighting", run.loss_weighting != "batches"),
            ("accumulate_grad_batches", run.plan.accumulate_grad_batches != 1),
        ):
            if is_set:
                raise MisconfigurationException(
                    f"`Trainer({option}=...)` has no effect in manual optimization. Remove it, and do it in "
                    "`training_step`, or use automatic optimization."
                )
