from typing import Any

import torch

from truestep.accelerators.accelerator import Accelerator, device_indices
from truestep.utilities.host_stats import host_stats


class MPSAccelerator(Accelerator):
    """The GPU of Apple silicon."""

    @staticmethod
    def name() -> str:
        return "mps"

    @staticmethod
    def is_available() -> bool:
        return torch.backends.mps.is_available()

    @staticmethod
    def auto_device_count() -> int:
        return 1

    @staticmethod
    def parse_devices(devices: Any) -> list[int]:
        return device_indices(devices, int(MPSAccelerator.is_available()), "MPS")

    @staticmethod
    def get_parallel_devices(devices: Any) -> list[torch.device]:
        return [torch.device("mps", index) for index in MPSAccelerator.parse_devices(devices)]

    def get_device_stats(self, device: torch.device | str) -> dict[str, Any]:
        return host_stats("M1")
