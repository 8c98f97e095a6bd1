"""A PyTorch training framework that runs programs written for Lightning."""

from truestep import accelerators, callbacks, loggers, plugins, profilers, strategies, utilities
from truestep.core.callback import Callback
from truestep.core.datamodule import LightningDataModule
from truestep.core.module import LightningModule
from truestep.runtime.seed import seed_everything
from truestep.trainer.trainer import Trainer
from truestep.version import __version__

__all__ = [
    "Callback",
    "LightningDataModule",
    "LightningModule",
    "Trainer",
    "__version__",
    "accelerators",
    "callbacks",
    "loggers",
    "plugins",
    "profilers",
    "seed_everything",
    "strategies",
    "utilities",
]
