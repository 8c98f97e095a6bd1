"""Measuring how fast a run goes, and how much of the device it uses."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from truestep.utilities.exceptions import InvalidArgument
from truestep.utilities.rank_zero import rank_zero_warn

# Peak dense teraFLOP/s in 16 bits, TF32 and 32 bits. The first entry whose words are all in a device's name applies.
_PEAKS = {
    "h100 pcie": (756, 378, 51.2),
    "h100 hbm3": (989.4, 494.7, 66.9),
    "a100": (312, 156, 19.5),
    "l40s": (362, 183, 91.6),
    "l4": (121, 60, 30.3),
    "t4": (65, 8.1, 8.1),
}


class Throughput:
    """Turns running totals into rates over the last `window_size` updates. Totals are those of one device."""

    def __init__(
        self, available_flops: float | None = None, world_size: int = 1, window_size: int = 100, separator: str = "/"
    ) -> None:
        if window_size < 2 or world_size < 1:
            raise InvalidArgument(
                f"Expected `window_size` from 2 and `world_size` from 1: {window_size=}, {world_size=}."
            )
        self.available_flops, self.world_size, self.separator = available_flops, world_size, separator
        self._updates: deque[dict[str, float]] = deque(maxlen=window_size)

    def update(
        self, *, time: float, batches: int, samples: int, lengths: int | None = None, flops: int | None = None
    ) -> None:
        """Add a reading. All are totals so far, except `flops`, which are those since the last reading."""
        totals = {"time": time, "batches": batches, "samples": samples} | (
            {} if lengths is None else {"lengths": lengths}
        )
        if samples < batches or totals.get("lengths", samples) < samples:
            raise InvalidArgument(f"Expected batches <= samples <= lengths, but received {totals}.")
        last = self._updates[-1] if self._updates else {}
        if last and (last.keys() - {"flops"} != totals.keys() or any(totals[name] <= last[name] for name in totals)):
            raise InvalidArgument(f"Expected the same totals, each greater than in {last}, but received {totals}.")
        self._updates.append(totals if flops is None else {**totals, "flops": flops})

    def compute(self) -> dict[str, float]:
        """The latest totals and, once the window is full, the rates."""
        if not self._updates:
            raise IndexError("There is nothing to compute before the first `update`.")
        first, *later = self._updates
        metrics = {name: total for name, total in self._updates[-1].items() if name != "flops"}
        if len(self._updates) != self._updates.maxlen:
            return metrics
        gains = {name.replace("lengths", "items"): total - first[name] for name, total in metrics.items()}
        seconds, device = gains.pop("time"), f"device{self.separator}"
        if all("flops" in update for update in later):
            gains["flops"] = sum(update["flops"] for update in later)
        for name, gain in gains.items():
            metrics[f"{device}{name}_per_sec"] = gain / seconds
            if self.world_size > 1:
                metrics[f"{name}_per_sec"] = gain / seconds * self.world_size
        if "flops" in gains and self.available_flops:
            metrics[f"{device}mfu"] = gains["flops"] / seconds / self.available_flops
        return metrics

    def reset(self) -> None:
        """Forget all readings."""
        self._updates.clear()


def measure_flops(
    model: torch.nn.Module, forward_fn: Callable[[], Any], loss_fn: Callable[[Any], torch.Tensor] | None = None
) -> int:
    """The FLOPs of `forward_fn`, and with `loss_fn` of the backward pass too. The gradients stay as they are."""
    from torch.utils.flop_counter import FlopCounterMode

    gradients = {parameter: parameter.grad for parameter in model.parameters()}
    model.zero_grad()
    try:
        with FlopCounterMode(display=False) as counter:
            output = forward_fn()
            if loss_fn is not None:
                loss_fn(output).backward()
    finally:
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
    return int(counter.get_total_flops())


def get_available_flops(device: torch.device, dtype: torch.dtype | str) -> int | None:
    """The device's peak FLOP/s in this type, or None where it is not known."""
    if device.type != "cuda":
        return None
    name = torch.cuda.get_device_name(device)
    words = set(name.lower().replace("-", " ").split())
    single = 2 if torch.get_float32_matmul_precision() == "highest" else 1
    column = {torch.float16: 0, torch.bfloat16: 0, "tfloat32": 1, torch.float32: single}.get(dtype)
    for chip, peaks in _PEAKS.items():
        if column is not None and words.issuperset(chip.split()):
            return int(peaks[column] * 1e12)
    rank_zero_warn(f"The peak FLOP/s of {name} in {dtype} is not known. For the MFU, give `available_flops`.")
    return None
