"""How checkpoints reach storage."""

from truestep.plugins.io.async_plugin import AsyncCheckpointIO
from truestep.plugins.io.checkpoint_plugin import CheckpointIO
from truestep.plugins.io.torch_plugin import TorchCheckpointIO

__all__ = ["AsyncCheckpointIO", "CheckpointIO", "TorchCheckpointIO"]
