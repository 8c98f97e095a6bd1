"""One capture and one restore, for checkpoints, preemption and searches."""

from __future__ import annotations

import copy
import re
import time
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from truestep.checkpoint import interop
from truestep.checkpoint.progress import capture_log_positions, capture_progress, restore_counters, undo_wind_up
from truestep.checkpoint.weights import load_weights, plain_keys
from truestep.runtime.containers import map_tensors
from truestep.schedule.position import BY_USER
from truestep.utilities.exceptions import MisconfigurationException
from truestep.utilities.rank_zero import rank_zero_warn
from truestep.version import LIGHTNING_VERSION

if TYPE_CHECKING:
    from truestep.engine.run import Run

KEY = "truestep"
FORMAT_VERSION = 1


def capture(run: Run, weights_only: bool = False, *, logs: bool = True) -> dict[str, Any]:
    """The run as a checkpoint. Its tensors are the run's own, not copies."""
    module, datamodule = run.module, run.datamodule
    progress = dict(run.frozen or capture_progress(run))
    checkpoint: dict[str, Any] = {
        "epoch": run.clock.epoch,
        "global_step": run.clock.steps,
        "pytorch-lightning_version": LIGHTNING_VERSION,
        "state_dict": plain_keys(module.state_dict()),
        "loops": interop.loops_of(progress, module.automatic_optimization),
    }
    run.saved_at = max(time.time(), run.saved_at + 1e-3)  # A restart may land on a machine whose clock is behind.
    own: dict[str, Any] = {"version": FORMAT_VERSION, "saved_at": run.saved_at, "identity": identity(run)}
    if not weights_only:
        states = ((callback.state_key, callback.state_dict()) for callback in run.callbacks)
        checkpoint["callbacks"] = {key: state for key, state in states if state}
        checkpoint["optimizer_states"] = [optimizer.state_dict() for optimizer in run.optimizers]
        checkpoint["lr_schedulers"] = [config.scheduler.state_dict() for config in run.schedulers]
        if precision := run.runtime.precision.state_dict():
            checkpoint[type(run.runtime.precision).__qualname__] = precision
        own["logs"] = progress.pop("logs", None) or (capture_log_positions(run) if logs else [])
        own["ledger"] = run.ledger.state_dict()
        own["limits"] = [str(limit) for limit in run.plan.limits]
        own["world_size"], own["data_size"] = run.runtime.world_size, run.runtime.data_size
        if run.runtime.sharded:
            own["gradients"], progress["gradients"] = progress["gradients"], {}
        if run.runtime.world_size > 1:
            progress = map_tensors(progress, lambda tensor: tensor.cpu())
        own["ranks"] = run.runtime.collect({**progress, "stop_requests": sorted(run.stop_requests)})
    checkpoint.update(module._hyperparameter_entries())
    if datamodule is not None:
        checkpoint.update(datamodule._hyperparameter_entries())
        if state := datamodule.state_dict():
            checkpoint[type(datamodule).__qualname__] = state
    checkpoint[KEY] = own
    run.hooks.call("_on_save_weights" if weights_only else "on_save_checkpoint", checkpoint)
    run.hooks.call_module("on_save_checkpoint", checkpoint)
    return checkpoint


def detached(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A copy in host memory that nothing the run does can change."""
    copies: dict[int, Any] = {}

    def keep_copy(tensor: torch.Tensor) -> None:
        copies[id(tensor)] = (
            tensor.detach().clone() if hasattr(tensor, "to_local") else tensor.detach().to("cpu", copy=True)
        )

    map_tensors(checkpoint, keep_copy)
    return copy.deepcopy(checkpoint, copies)


def check_format(checkpoint: dict[str, Any], source: str, *, for_training: bool) -> None:
    """Refuse a checkpoint that this release cannot read, or that lacks what the run needs."""
    version = checkpoint.get(KEY, {}).get("version", FORMAT_VERSION)
    if version > FORMAT_VERSION:
        raise RuntimeError(
            f"{source} has checkpoint format {version}, and this truestep reads up to format {FORMAT_VERSION}. "
            "Upgrade truestep to load it."
        )
    if "state_dict" not in checkpoint:
        raise RuntimeError(
            f'{source} is no checkpoint of a Trainer: it has no "state_dict". For bare weights, use '
            "`model.load_state_dict(torch.load(path))`."
        )
    if for_training and "optimizer_states" not in checkpoint:
        raise KeyError(
            f"{source} holds only weights, so training cannot resume from it. To start a new run from those weights, "
            "use `load_from_checkpoint`; to resume, save with `save_weights_only=False`."
        )


def restore_module(run: Run, checkpoint: dict[str, Any], source: str) -> None:
    """Put back the weights, and the datamodule's state."""
    run.hooks.call_module("on_load_checkpoint", checkpoint)
    load_weights(run.module, checkpoint["state_dict"], run.module.strict_loading, source)
    if run.datamodule is not None and (key := type(run.datamodule).__qualname__) in checkpoint:
        run.datamodule.load_state_dict(checkpoint[key])


def restore_callbacks(run: Run, checkpoint: dict[str, Any]) -> None:
    states = checkpoint.get("callbacks") or {}
    if absent := sorted(map(str, states.keys() - {callback.state_key for callback in run.callbacks})):
        rank_zero_warn(f"The checkpoint holds the state of callbacks that this Trainer does not have: {absent}.")
    run.hooks.call("on_load_checkpoint", checkpoint)
    for callback in run.callbacks:
        if state := states.get(callback.state_key):
            callback.load_state_dict(state)


def restore_optimizers(run: Run, checkpoint: dict[str, Any], source: str) -> None:
    """Put back the optimizers, the schedulers and the loss scaler."""
    for kind, owners in (("optimizer_states", run.optimizers), ("lr_schedulers", run.schedulers)):
        if len(checkpoint[kind]) != len(owners):
            raise MisconfigurationException(
                f"{source} holds {len(checkpoint[kind])} {kind}, but `configure_optimizers` made {len(owners)}. "
                "To train its weights in another way, start a new run with `load_from_checkpoint`."
            )
    for optimizer, state in zip(run.optimizers, checkpoint["optimizer_states"], strict=True):
        try:
            settings = optimizer.defaults.keys() - {"differentiable"} if isinstance(optimizer, Optimizer) else set()
            optimizer.load_state_dict(state)
            if missing := settings - optimizer.param_groups[0].keys():
                raise ValueError(f"it has no {sorted(missing)}")
        except (ValueError, KeyError) as error:
            kind = type(optimizer).__name__
            raise ValueError(f"The optimizer's state in {source} does not fit this {kind}: {error!r}") from error
        if run.runtime.sharded:
            _shard_state(optimizer)
    for config, state in zip(run.schedulers, checkpoint["lr_schedulers"], strict=True):
        config.scheduler.load_state_dict(state)
    precision = run.runtime.precision
    for key in (type(precision).__qualname__, *interop.OLD_SCALER_KEYS):
        if key in checkpoint:
            precision.load_state_dict(checkpoint[key])


def _shard_state(optimizer: torch.optim.Optimizer) -> None:
    from truestep.runtime.materialise import like

    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            if isinstance(value, torch.Tensor) and value.ndim and value.shape == parameter.shape:
                state[key] = like(value, parameter)


def restore_training(run: Run, checkpoint: dict[str, Any], source: str) -> dict[str, Any]:
    """Put back all that needs no data. Gives this rank's progress, with the reasons why it is not exact."""
    restore_optimizers(run, checkpoint, source)
    own = checkpoint.get(KEY, {})
    if "ranks" in own:
        progress = _progress_for(run, own)
        run.ledger.load_state_dict(own["ledger"])
        run.saved_at = own["saved_at"]
        undo_wind_up(run, progress)
        run.stop_requests |= _standing_requests(run, own)
    else:
        progress = interop.progress_of(checkpoint, run.module.automatic_optimization)
    reached = progress["clock"]["epoch"]
    for limit in run.plan.limits:
        if limit.unit == "epochs" and reached > limit.size:
            raise MisconfigurationException(
                f"{source} is from epoch {reached}, past the limit of {limit}. `max_epochs` counts from the run's "
                "first start, so raise it; or start a new run with `load_from_checkpoint`."
            )
    restore_counters(run, progress)
    if "ranks" not in own:
        run.ledger = interop.ledger_of(run.clock, run.position, run.schedulers)
    return progress


def _progress_for(run: Run, own: dict[str, Any]) -> dict[str, Any]:
    """This rank's progress; or, where the file lacks it, as much as another rank's tells."""
    runtime, ranks = run.runtime, own["ranks"]
    shared = {"logs": own["logs"], **({"gradients": own["gradients"]} if "gradients" in own else {})}
    if len(ranks) == own["world_size"] == runtime.world_size and own["data_size"] == runtime.data_size:
        return {**ranks[runtime.rank], **shared, "inexact": []}
    progress = {**ranks[runtime.rank % len(ranks)], "runtime": {}, "feeds": {}}
    position = dict(progress["position"])
    done = progress["clock"]["batches"] - position["epoch_start"]["batches"]
    # The same rows of the epoch, as batches of the present ranks. Rounding down repeats a few and skips none.
    start = progress["clock"]["batches"] - done * own["data_size"] // runtime.data_size
    progress["position"] = {**position, "epoch_start": {**position["epoch_start"], "batches": start}}
    names = {name for rank in ranks for name in rank["gradients"]}
    progress["gradients"] = {name: sum(r["gradients"].get(name, 0) for r in ranks) / len(ranks) for name in names}
    alone = len(ranks) < own["world_size"]
    reason = "one rank saved it alone" if alone else f"it was saved by {own['world_size']} ranks in another layout"
    return {**progress, **shared, "inexact": [reason]}


def _standing_requests(run: Run, own: dict[str, Any]) -> set[str]:
    """A callback's stop request stands while the callback is there; the user's, until the limits are changed."""
    askers = {callback.state_key for callback in run.callbacks}
    if own["limits"] == [str(limit) for limit in run.plan.limits]:
        askers.add(BY_USER)
    return askers.intersection(request for rank in own["ranks"] for request in rank["stop_requests"])


def identity(run: Run) -> dict[str, Any]:
    """What tells one experiment from another: the model's class, and the hyperparameters as text."""
    owners = [("", run.module)] + ([] if run.datamodule is None else [("data.", run.datamodule)])
    values = {f"{prefix}{key}": value for prefix, owner in owners for key, value in owner.hparams_initial.items()}
    # `fully_shard` gives a module a subclass of torch's making.
    kind = next(kind for kind in type(run.module).__mro__ if not kind.__module__.startswith("torch.distributed"))
    return {
        "model": kind.__qualname__,
        "hparams": {key: _text(value) for key, value in values.items()},
    }


def has_nan(tensors: Any) -> bool:
    """Whether any of these parameters has gone NaN."""
    with torch.no_grad():
        local = (
            tensor.to_local() if hasattr(tensor, "to_local") else tensor
            for tensor in tensors
            if torch.is_tensor(tensor)
        )
        floats = [tensor for tensor in local if tensor.is_floating_point() and not tensor.is_meta]
        # A sum is NaN whenever an element is, and needs no memory.
        return any(bool(tensor.sum().isnan()) and bool(tensor.isnan().any()) for tensor in floats)


def _text(value: Any) -> str:
    """A description that is the same in every process: no addresses, and sets in order."""
    if isinstance(value, set | frozenset):
        return repr(sorted(map(_text, value)))
    if isinstance(value, dict):
        return repr({str(key): _text(item) for key, item in value.items()})
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))
