"""The part of a snapshot that Lightning's keys lack: where the run stands, and what each rank holds there."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

from torch.nn import Module

from truestep.metrics.objects import capture_metric_states, restore_metric_states
from truestep.runtime.randomness import (
    capture_device_random,
    capture_random,
    module_generators,
    restore_device_random,
    restore_random,
)

if TYPE_CHECKING:
    from truestep.engine.run import Run


def capture_progress(run: Run) -> dict[str, Any]:
    """This rank's progress. It shares no mutable state with the run, except for pending gradients."""
    module = run.module
    if run.state.stage != "validate":  # Validation switches every submodule for the time being.
        switches = capture_switches(module).items()
        run.switched = {name: on for name, on in switches if run.switches_at_start.get(name, on) != on}
    feeds = {kind: run.feeds[kind].state_dict() for kind in ("val", "train") if kind in run.feeds}
    return {
        "clock": run.clock.state_dict(),
        "position": run.position.state_dict(),
        "loaded_at": {kind: run.loaded_at[kind] for kind in feeds},
        "feeds": feeds,
        "random": feeds["train"]["random"] if "train" in feeds else capture_random(),
        "module_random": capture_random(own) if (own := module_generators(module)) else None,
        "device_random": capture_device_random(run.runtime.device),
        "metrics": run.metrics.state_dict(),
        "metric_states": capture_metric_states(module),
        "gradients": _pending_gradients(run),
        "runtime": run.runtime.state_dict(mid_window=run.position.held > 0),
        "switched": run.switched,
        "inside_step": run.in_step,
    }


def capture_pause(run: Run) -> dict[str, Any]:
    """The progress in a cut epoch, with what the user's epoch-end hooks may change although the epoch is not over."""
    progress = capture_progress(run)
    owners = {hook.key for name in ("on_train_epoch_end", "on_validation_end") for hook in run.hooks.of_users(name)}
    if owners:
        callbacks = [callback for callback in run.callbacks if run.hooks.key_of(callback) in owners]
        groups = [[{**group, "params": None} for group in optimizer.param_groups] for optimizer in run.optimizers]
        schedulers = [config.scheduler.state_dict() for config in run.schedulers]
        states = {callback.state_key: callback.state_dict() for callback in callbacks}
        progress["before_wind_up"] = copy.deepcopy((groups, schedulers, states))
    return progress


def undo_wind_up(run: Run, progress: dict[str, Any]) -> None:
    groups, schedulers, states = progress.get("before_wind_up", ([], [], {}))
    for optimizer, saved_groups in zip(run.optimizers, groups, strict=False):
        for group, saved in zip(optimizer.param_groups, saved_groups, strict=False):
            group.update(saved, params=group["params"])
    for config, state in zip(run.schedulers, schedulers, strict=False):
        config.scheduler.load_state_dict(state)
    for callback in run.callbacks:
        if state := states.get(callback.state_key):
            callback.load_state_dict(state)


def restore_counters(run: Run, progress: dict[str, Any]) -> list[str]:
    """Put back the clock, the position and the metrics. Gives the reasons why they may not be exact."""
    run.clock.load_state_dict(progress["clock"])
    run.position.load_state_dict(progress["position"])
    run.metrics.boundary = run.clock.windows
    if "metrics" not in progress:
        return []
    restore_metric_states(run.module, progress["metric_states"])
    return run.metrics.load_state_dict(progress["metrics"], run.module)


def restore_module_progress(run: Run, progress: dict[str, Any]) -> None:
    """Put back pending gradients, and the modes and `requires_grad` flags that training had changed."""
    set_switches(run.module, progress.get("switched", {}))
    gradients = progress.get("gradients", {})
    for name, parameter in run.module.named_parameters():
        parameter.grad = gradients[name].to(parameter.device, parameter.dtype, copy=True) if name in gradients else None


def restore_randomness(run: Run, progress: dict[str, Any]) -> None:
    if progress.get("module_random"):
        restore_random(progress["module_random"], module_generators(run.module))
    for kind, state in progress.get("feeds", {}).items():
        if kind in run.feeds:
            run.feeds[kind].load_random(state)
    if "random" in progress:
        restore_random(progress["random"])
        restore_device_random(progress["device_random"], run.runtime.device)


def capture_log_positions(run: Run) -> list[Any]:
    return [logger.position() for logger in run.loggers]


def capture_switches(module: Module) -> dict[str, bool]:
    """Each submodule's mode and each parameter's `requires_grad`."""
    modes = {f"{name}.training": child.training for name, child in module.named_modules()}
    return modes | {f"{name}.requires_grad": value.requires_grad for name, value in module.named_parameters()}


def set_switches(module: Module, switches: dict[str, bool]) -> None:
    owners: dict[str, Any] = {**dict(module.named_modules()), **dict(module.named_parameters())}
    for key, on in switches.items():
        name, _, switch = key.rpartition(".")
        if name in owners:
            setattr(owners[name], switch, on)


def _pending_gradients(run: Run) -> dict[str, Any]:
    module = run.module
    # Code that clears gradients itself may carry them from any batch to the next.
    clears_itself = not module.automatic_optimization or not hasattr(module.optimizer_zero_grad, "is_default_hook")
    if not run.position.held and not clears_itself:
        return {}
    return {name: value.grad.detach() for name, value in module.named_parameters() if value.grad is not None}
