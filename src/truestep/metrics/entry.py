"""One logged name: its latest value, and its running reduction over the epoch."""

from typing import Any

import torch
from torch import Tensor

from truestep.metrics.settings import Settings
from truestep.utilities.exceptions import InvalidArgument

_MOST_UNREAD = 4096
_STATE = (
    "value",
    "total",
    "weight",
    "boundary",
    "serial",
    "step_shown",
    "epoch_shown",
    "synced",
    "step_synced",
    "metric_path",
)


class Entry:
    """Sums are Python numbers: doubles, or integers of any size. Values on a device wait there until they are read."""

    def __init__(self, settings: Settings, dtype: torch.dtype) -> None:
        self.settings, self.dtype = settings, dtype
        self.arguments: tuple[Any, ...] | None = None
        """The arguments as they were given, to recognise the same call at a glance."""
        self.on_epoch, self.weighted = settings.on_epoch, settings.on_epoch and settings.reduction == "mean"
        self.value: Any = None
        self.total: Any = None
        self.weight: Any = 0
        self.metric: Any = None
        self.metric_path: str | None = None
        self.boundary = self.serial = self.step_shown = self.epoch_shown = 0
        self.synced = self.step_synced = 0
        """The serials at which the epoch's and the step's value were last reduced over the ranks."""
        self.joint: Tensor | None = None
        """The epoch's value over all ranks."""
        self.step_weight: Any = None
        self.window: Entry | None = None
        """The reduction over the open accumulation window, for `on_window`."""
        self._unread: list[tuple[Tensor, Any]] = []
        base, mark, loader = settings.name.partition("/dataloader_idx_")
        forked = settings.on_step and settings.on_epoch
        self.step_name = f"{base}_step{mark}{loader}" if forked else settings.name
        self.epoch_name = f"{base}_epoch{mark}{loader}" if forked else settings.name

    @property
    def is_shared(self) -> bool:
        return self.settings.sync or self.metric is not None

    def add(self, value: Any, weight: Any) -> None:
        if (isinstance(value, Tensor) or isinstance(weight, Tensor)) and not self.settings.keep_graph:
            self.add_later(torch.as_tensor(value), weight)
            return
        if isinstance(value, Tensor) and not value.is_mps:
            value = value.double()
        self.merge(value * weight if self.weighted else value, weight)

    def add_to_window(self, value: Any, weight: Any, boundary: int) -> None:
        """Make the step's value that of its window so far."""
        if self.window is None or self.window.boundary != boundary:
            self.window = Entry(self.settings._replace(on_epoch=True, on_window=False), self.dtype)
            self.window.boundary = boundary
        value = value.float() if isinstance(value, Tensor) and value.itemsize < 4 else value
        if isinstance(weight, Tensor):
            self.window.merge(torch.where(weight == 0, 0, value * weight), weight)
        elif weight:  # The mean over nothing is often NaN.
            self.window.merge(value * weight, weight)
        self.show_window()

    def show_window(self) -> None:
        window = self.window
        assert window is not None
        self.value, self.step_weight = window.total, window.weight
        if window.weighted and window.total is not None:
            self.value = window.total / window.weight

    def add_later(self, value: Tensor, weight: Any) -> None:
        self._unread.append((value, weight.detach().clone() if isinstance(weight, Tensor) else weight))
        if len(self._unread) >= _MOST_UNREAD:
            self.catch_up()

    def catch_up(self) -> None:
        """Read what waits on the device, in one transfer."""
        if self._unread:
            values, weights = zip(*self._unread, strict=True)
            self._unread = []
            for value, weight in zip(_numbers(values), _numbers(weights), strict=True):
                self.add(value, weight)

    def merge(self, total: Any, weight: Any) -> None:
        """Take in a part of the epoch: one batch, or another rank's share."""
        reduction, self.weight = self.settings.reduction, self.weight + weight
        if self.total is None:
            self.total = total
        elif reduction in ("mean", "sum"):
            self.total = self.total + total
        elif total != total or (total > self.total if reduction == "max" else total < self.total):
            self.total = total

    def step_value(self) -> Tensor | None:
        wide = torch.promote_types(self.dtype, torch.float32)
        return None if self.value is None else as_tensor(self.value, wide, isinstance(self.value, int))

    def epoch_value(self) -> Tensor | None:
        if self.metric is not None:
            value = self.metric.compute()
            if not isinstance(value, Tensor) or value.numel() != 1:
                raise InvalidArgument(
                    f"The metric logged as {self.settings.name!r} must compute a single number, but gave {value!r}."
                )
            return value.squeeze() if self.settings.keep_graph else value.detach().clone().squeeze()
        self.catch_up()
        if self.total is None:
            return None
        result = self.total if not self.weighted else self.total / self.weight if self.weight else float("nan")
        return as_tensor(result, torch.promote_types(self.dtype, torch.float32), exact_if_whole=True)

    def state_dict(self) -> dict[str, Any]:
        self.catch_up()
        state = {name: getattr(self, name) for name in _STATE}
        state.update(joint=self.joint, window=self.window and self.window.state_dict(), step_weight=self.step_weight)
        numbers = {name: value.item() for name, value in state.items() if isinstance(value, Tensor)}
        return {**state, **numbers, "settings": tuple(self.settings), "dtype": self.dtype}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "Entry":
        entry = cls(Settings(*state["settings"]), state["dtype"])
        vars(entry).update({name: state[name] for name in _STATE})
        entry.window, entry.step_weight = state["window"] and cls.from_state_dict(state["window"]), state["step_weight"]
        if state["joint"] is not None:
            entry.joint = as_tensor(state["joint"], torch.promote_types(entry.dtype, torch.float32), True)
        return entry


def as_tensor(value: Any, dtype: torch.dtype, exact_if_whole: bool) -> Tensor:
    """The value in `dtype`, or in a wider type if it is a whole number that `dtype` would round."""
    if isinstance(value, Tensor):
        return value.to(dtype) if value.is_floating_point() else as_tensor(value.item(), dtype, True)
    tensor = torch.tensor(float(value), dtype=dtype)
    if exact_if_whole and tensor.item() != value and float(value).is_integer():
        fits = isinstance(value, int) and value.bit_length() < 64
        return torch.tensor(value, dtype=torch.int64) if fits else torch.tensor(float(value), dtype=torch.float64)
    return tensor


def _numbers(values: tuple[Any, ...]) -> list[Any]:
    tensors = [value.reshape(()) for value in values if isinstance(value, Tensor)]
    alike = len({(tensor.dtype, tensor.device) for tensor in tensors}) == 1
    read = iter(torch.stack(tensors).tolist() if alike else [tensor.item() for tensor in tensors])
    return [next(read) if isinstance(value, Tensor) else value for value in values]
