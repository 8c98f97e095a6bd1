"""Option objects that choose how a run is spread over devices."""

from truestep.strategies.single_device import SingleDeviceStrategy
from truestep.strategies.strategy import Strategy

__all__ = ["SingleDeviceStrategy", "Strategy"]
