"""Option objects that choose how a run is spread over devices."""

from truestep.strategies.ddp import DDPStrategy
from truestep.strategies.fsdp import FSDPStrategy
from truestep.strategies.model_parallel import ModelParallelStrategy
from truestep.strategies.parallel import ParallelStrategy
from truestep.strategies.single_device import SingleDeviceStrategy
from truestep.strategies.strategy import Strategy
from truestep.utilities.registry import StrategyRegistry

__all__ = [
    "DDPStrategy",
    "FSDPStrategy",
    "ModelParallelStrategy",
    "ParallelStrategy",
    "SingleDeviceStrategy",
    "Strategy",
    "StrategyRegistry",
]

for _name, _method in {"ddp": "popen", "ddp_spawn": "spawn", "ddp_fork": "fork", "ddp_notebook": "fork"}.items():
    StrategyRegistry.register(_name, DDPStrategy, start_method=_method)
    for _find in (True, False):
        _variant = f"{_name}_find_unused_parameters_{str(_find).lower()}"
        StrategyRegistry.register(_variant, DDPStrategy, start_method=_method, find_unused_parameters=_find)
StrategyRegistry.register("fsdp", FSDPStrategy)
StrategyRegistry.register("fsdp_cpu_offload", FSDPStrategy, cpu_offload=True)
