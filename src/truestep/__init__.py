"""A PyTorch training framework that runs programs written for Lightning."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from truestep.version import __version__

if TYPE_CHECKING:
    from truestep import accelerators, callbacks, loggers, plugins, profilers, strategies, utilities
    from truestep.core.callback import Callback
    from truestep.core.datamodule import LightningDataModule
    from truestep.core.module import LightningModule
    from truestep.runtime.seed import seed_everything
    from truestep.trainer.trainer import Trainer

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

_HOMES = {
    "Callback": "core.callback",
    "LightningDataModule": "core.datamodule",
    "LightningModule": "core.module",
    "Trainer": "trainer.trainer",
    "seed_everything": "runtime.seed",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that the `truestep` command starts without waiting for torch."""
    if name in _HOMES:
        globals()[name] = getattr(import_module(f"truestep.{_HOMES[name]}"), name)
    elif name.startswith("_") or not find_spec(f"truestep.{name}"):
        raise AttributeError(f"module 'truestep' has no attribute {name!r}")
    return globals().get(name) or import_module(f"truestep.{name}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
