"""Searches for a learning rate and a batch size."""

from truestep.tuner.tuning import Tuner

__all__ = ["Tuner"]
