"""The classes that users subclass."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from truestep.core.datamodule import LightningDataModule
    from truestep.core.module import LightningModule

__all__ = ["LightningDataModule", "LightningModule"]


def __getattr__(name: str) -> Any:
    # On first use, so that what only reads log files does not wait for torch.
    if name in __all__:
        return getattr(import_module("truestep"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
