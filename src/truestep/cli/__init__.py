"""A command line and YAML configs for a module, its data and its Trainer. Needs jsonargparse."""

from truestep.cli.instantiation import instantiate_class, instantiate_module
from truestep.cli.lightning_cli import ArgsType, LightningCLI
from truestep.cli.optimizers import (
    LRSchedulerCallable,
    LRSchedulerType,
    LRSchedulerTypeTuple,
    LRSchedulerTypeUnion,
    OptimizerCallable,
    ReduceLROnPlateau,
)
from truestep.cli.parser import LightningArgumentParser
from truestep.cli.save_config import SaveConfigCallback

__all__ = [
    "ArgsType",
    "LRSchedulerCallable",
    "LRSchedulerType",
    "LRSchedulerTypeTuple",
    "LRSchedulerTypeUnion",
    "LightningArgumentParser",
    "LightningCLI",
    "OptimizerCallable",
    "ReduceLROnPlateau",
    "SaveConfigCallback",
    "instantiate_class",
    "instantiate_module",
]
