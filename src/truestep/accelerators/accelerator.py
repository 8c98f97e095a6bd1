"""The base class of accelerators, and reading `devices`."""

from abc import ABC, abstractmethod
from typing import Any

import torch

from truestep.utilities.exceptions import InvalidArgument


class Accelerator(ABC):
    """A kind of device."""

    @staticmethod
    @abstractmethod
    def is_available() -> bool: ...

    @staticmethod
    @abstractmethod
    def auto_device_count() -> int:
        """How many devices `devices="auto"` takes."""

    @staticmethod
    @abstractmethod
    def parse_devices(devices: Any) -> Any:
        """Check the Trainer's `devices`, and put it in the form that `get_parallel_devices` takes."""

    @staticmethod
    @abstractmethod
    def get_parallel_devices(devices: Any) -> list[torch.device]:
        """One device for each process on a node."""

    def setup_device(self, device: torch.device) -> None:
        """Called in each process before anything is put on its device."""

    def setup(self, trainer: Any) -> None:
        """Called before the module is moved."""

    def get_device_stats(self, device: torch.device | str) -> dict[str, Any]:
        raise NotImplementedError(f"{type(self).__name__} reports no statistics.")

    def teardown(self) -> None:
        """Called when a run ends."""


def device_indices(devices: Any, available: int, kind: str) -> list[int]:
    """The indices that `devices` means: a count, -1 for all, or a list, also written as "0,2"."""
    parsed = devices
    if isinstance(devices, str) and all(
        part.strip().removeprefix("-").isdigit() for part in devices.split(",") if part
    ):
        numbers = [int(part) for part in devices.split(",") if part]
        parsed = numbers[0] if numbers and "," not in devices else numbers
    if type(parsed) is int:
        parsed = list(range(available if parsed == -1 else parsed))
    if not isinstance(parsed, list | tuple | range) or not parsed or any(type(index) is not int for index in parsed):
        raise InvalidArgument(f'`devices` is "auto", a count, -1 or a list of indices, but received {devices!r}.')
    if len(set(parsed)) < len(parsed) or not set(parsed) <= set(range(available)):
        raise InvalidArgument(f"`devices={devices!r}` must name {kind} devices once each, of {list(range(available))}.")
    return list(parsed)
