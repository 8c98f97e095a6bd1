"""Precision and checkpoint plugins."""

from truestep.plugins.io import AsyncCheckpointIO, CheckpointIO, TorchCheckpointIO
from truestep.plugins.precision import DoublePrecision, HalfPrecision, MixedPrecision, Precision

__all__ = [
    "AsyncCheckpointIO",
    "CheckpointIO",
    "DoublePrecision",
    "HalfPrecision",
    "MixedPrecision",
    "Precision",
    "TorchCheckpointIO",
]
