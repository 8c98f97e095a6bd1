from typing import Any

import torch

from truestep.accelerators.accelerator import Accelerator, device_indices


class CUDAAccelerator(Accelerator):
    """NVIDIA and AMD GPUs."""

    @staticmethod
    def name() -> str:
        return "cuda"

    @staticmethod
    def is_available() -> bool:
        # Counting does not initialise CUDA, which would rule out forking later.
        return torch.cuda.device_count() > 0

    @staticmethod
    def auto_device_count() -> int:
        return torch.cuda.device_count()

    @staticmethod
    def parse_devices(devices: Any) -> list[int]:
        return device_indices(devices, torch.cuda.device_count(), "CUDA")

    @staticmethod
    def get_parallel_devices(devices: Any) -> list[torch.device]:
        return [torch.device("cuda", index) for index in CUDAAccelerator.parse_devices(devices)]

    def setup_device(self, device: torch.device) -> None:
        torch.cuda.set_device(device)

    def get_device_stats(self, device: torch.device | str) -> dict[str, Any]:
        return torch.cuda.memory_stats(device)

    def teardown(self) -> None:
        torch.cuda.empty_cache()
