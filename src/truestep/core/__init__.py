"""The classes that users subclass."""

from truestep.core.datamodule import LightningDataModule
from truestep.core.module import LightningModule

__all__ = ["LightningDataModule", "LightningModule"]
