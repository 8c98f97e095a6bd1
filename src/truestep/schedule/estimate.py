"""How many windows a plan will close, worked out without running it."""

import math

from truestep.schedule.plan import Plan


def estimate_steps(
    plan: Plan, available: float, batch_size: int | None = None, rows: float = math.inf, ranks: int = 1
) -> float:
    """The windows in a run from its start, or infinity when no limit that can be foreseen ends it.

    An epoch offers each rank `available` batches of `batch_size`, out of `rows`. Tokens and time cannot be foreseen,
    so with such a limit the answer is the most that the others allow.
    """
    batch_size, rows = batch_size and batch_size * ranks, rows if rows == math.inf else math.ceil(rows / ranks) * ranks
    foreseeable = {"epochs", "steps", "batches", *(["samples"] if batch_size else [])}
    left: dict[str, float] = {}
    for limit in plan.limits:
        if limit.unit in foreseeable:
            left[limit.unit] = min(limit.size, left.get(limit.unit, math.inf))
    budget = plan.pass_limits["train"].budget
    if budget and budget.unit == "samples" and batch_size:
        available = min(available, math.ceil(budget.size / batch_size))
    if not available or 0 in left.values():
        return 0
    if not left:
        return math.inf

    epoch = steps = 0
    while True:
        window = plan.accumulation_schedule(epoch) if plan.accumulation_schedule else plan.accumulate_grad_batches
        batches = plan.epoch_length(available, window)
        if batches == math.inf:
            return left.get("steps", math.inf)
        windows = math.ceil(batches / window)
        per_epoch = {"epochs": 1, "steps": windows, "batches": batches}
        per_window = {"steps": 1, "batches": window}
        if batch_size:
            per_epoch["samples"], per_window["samples"] = min(batches * batch_size, rows), window * batch_size
        whole_epochs = min(math.ceil(size / per_epoch[unit]) - 1 for unit, size in left.items())
        if not whole_epochs:
            ends = [math.ceil(size / per_window[unit]) for unit, size in left.items() if unit != "epochs"]
            return steps + min(windows, *ends, math.inf)
        if plan.accumulation_schedule:
            whole_epochs = 1
        epoch, steps = epoch + whole_epochs, steps + whole_epochs * windows
        left = {unit: size - whole_epochs * per_epoch[unit] for unit, size in left.items()}
