"""Lightning's `loops` entry, so that either library resumes the other's checkpoints."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from truestep.schedule.clock import Clock
from truestep.schedule.ledger import Ledger
from truestep.schedule.position import Position

OLD_SCALER_KEYS = ("MixedPrecisionPlugin", "NativeMixedPrecisionPlugin", "native_amp_scaling_state")

_SHORT = ("ready", "completed")
_FULL = (*_SHORT, "started", "processed")


def _tracker(total: float, current: float, counters: tuple[str, ...] = _FULL) -> dict[str, Any]:
    return {"total": dict.fromkeys(counters, total), "current": dict.fromkeys(counters, current)}


def loops_of(progress: dict[str, Any], automatic: bool) -> dict[str, Any]:
    """Our progress in Lightning's terms."""
    clock, position = progress["clock"], progress["position"]
    start = position["epoch_start"]
    in_epoch = position["in_epoch"] and clock["epochs"] == clock["epoch"]
    batches, steps = ((clock[unit] - start[unit]) * in_epoch for unit in ("batches", "steps"))
    epochs = _tracker(clock["epochs"], clock["epochs"])
    for counters in epochs.values():
        counters["ready"] = counters["started"] = clock["epochs"] + in_epoch
    cursors = progress["feeds"].get("train", {}).get("cursors", [])
    loader_states = [cursor["state"] for cursor in cursors if cursor.get("state") is not None]
    automatic_steps: tuple[float, float] = (clock["steps"], steps) if automatic else (0, 0)
    manual_steps: tuple[float, float] = (0, 0) if automatic else (clock["steps"], steps)

    def evaluation() -> dict[str, Any]:
        return {"state_dict": {}, "batch_progress": {**_tracker(0, 0), "is_last_batch": False}}

    return {
        "fit_loop": {
            "state_dict": {"combined_loader": loader_states} if loader_states else {},
            "epoch_loop.state_dict": {"_batches_that_stepped": clock["windows"]},
            "epoch_loop.batch_progress": {**_tracker(clock["batches"], batches), "is_last_batch": False},
            "epoch_loop.scheduler_progress": _tracker(0, 0, _SHORT),
            "epoch_loop.automatic_optimization.state_dict": {},
            "epoch_loop.automatic_optimization.optim_progress": {
                "optimizer": {
                    "step": _tracker(*automatic_steps, _SHORT),
                    "zero_grad": _tracker(*automatic_steps, (*_SHORT, "started")),
                }
            },
            "epoch_loop.manual_optimization.state_dict": {},
            "epoch_loop.manual_optimization.optim_step_progress": _tracker(*manual_steps, _SHORT),
            **{f"epoch_loop.val_loop.{key}": value for key, value in evaluation().items()},
            "epoch_progress": epochs,
        },
        "validate_loop": evaluation(),
        "test_loop": evaluation(),
        "predict_loop": {"state_dict": {}, "batch_progress": _tracker(0, 0)},
    }


def progress_of(checkpoint: dict[str, Any], automatic: bool) -> dict[str, Any]:
    """As much of our progress as a checkpoint of Lightning's tells."""
    loop = (checkpoint.get("loops") or {}).get("fit_loop", {})
    epoch, steps = checkpoint.get("epoch", 0) + 1, checkpoint.get("global_step", 0)
    epochs = loop.get("epoch_progress", _tracker(epoch, epoch))["current"]
    batches = loop.get("epoch_loop.batch_progress", _tracker(steps, 0))
    total, done = batches["total"]["processed"], batches["current"]["processed"]
    in_epoch = epochs["processed"] < epochs["started"]
    windows = steps if automatic else total
    clock = Clock(epochs["processed"], epochs["processed"], total, total, windows, steps, steps)
    position = Position(in_epoch=in_epoch, epoch_start=Clock(batches=total - done))
    if in_epoch:
        clock.epochs += bool(batches.get("is_last_batch"))
        # A save from the batch-end hook came before the boundary's validation; any later one came after it.
        position.settling = done > 0
        if batches["current"]["completed"] == done:
            position.validated_at = windows
        else:
            position.owed = ["validate", "step_plateaus", "validation_saves"]
    return {
        "clock": clock.state_dict(),
        "position": position.state_dict(),
        "seek": (done, loop.get("state_dict", {}).get("combined_loader")),
        "inexact": ["Lightning wrote the checkpoint, and it keeps no random state, data order or metric sums"],
    }


def ledger_of(clock: Clock, position: Position, schedulers: Sequence[Any]) -> Ledger:
    """A ledger for Lightning's checkpoint: all is served, except what Lightning does after it saves."""
    ledger = Ledger(clock)
    state, open_epoch = ledger.state_dict(), replace(clock, epochs=clock.epoch)
    for index, config in enumerate(schedulers):
        if config.reduce_on_plateau and config.interval == "epoch":
            state["marks"][f"scheduler {index}"] = open_epoch.state_dict()
    if "validate" in position.owed:
        before = {unit: getattr(clock, unit) - 1 for unit in ("batches", "padded_batches", "windows", "steps")}
        state["marks"]["validation"] = replace(open_epoch, **before).state_dict()
    ledger.load_state_dict(state)
    return ledger
