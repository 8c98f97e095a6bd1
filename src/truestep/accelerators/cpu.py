from typing import Any

import torch

from truestep.accelerators.accelerator import Accelerator
from truestep.utilities.exceptions import InvalidArgument
from truestep.utilities.host_stats import host_stats


class CPUAccelerator(Accelerator):
    """The CPU. `devices` is the number of processes."""

    @staticmethod
    def name() -> str:
        return "cpu"

    @staticmethod
    def is_available() -> bool:
        return True

    @staticmethod
    def auto_device_count() -> int:
        return 1

    @staticmethod
    def parse_devices(devices: Any) -> int:
        count = int(devices) if isinstance(devices, str) and devices.strip().isdigit() else devices
        if type(count) is not int or count < 1:
            raise InvalidArgument(f"On the CPU, `devices` is a number of processes from 1, but received {devices!r}.")
        return count

    @staticmethod
    def get_parallel_devices(devices: Any) -> list[torch.device]:
        return [torch.device("cpu")] * CPUAccelerator.parse_devices(devices)

    def get_device_stats(self, device: torch.device | str) -> dict[str, Any]:
        return host_stats("cpu")
