import torch

from truestep.accelerators import Accelerator
from truestep.plugins import CheckpointIO, Precision
from truestep.runtime.runtime import Runtime
from truestep.strategies.strategy import Strategy
from truestep.utilities.exceptions import InvalidArgument


class SingleDeviceStrategy(Strategy):
    """One process on one device."""

    strategy_name = "single_device"

    def __init__(
        self,
        device: torch.device | str | int = "cpu",
        accelerator: Accelerator | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
    ) -> None:
        super().__init__(accelerator, checkpoint_io, precision_plugin)
        self._device = torch.device(device)

    @property
    def root_device(self) -> torch.device:
        return self._device

    def _make_runtime(self, devices: list[torch.device], num_nodes: int, precision: Precision) -> Runtime:
        if len(devices) > 1 or num_nodes > 1:
            raise InvalidArgument(
                f'SingleDeviceStrategy cannot use {len(devices)} devices on {num_nodes} nodes. Use `strategy="ddp"`.'
            )
        return Runtime(self._device, precision)
