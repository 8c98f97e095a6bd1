"""`LightningOptimizer`, under the path that Lightning has for it."""

from truestep.engine.optimizer_wrapper import LightningOptimizer

__all__ = ["LightningOptimizer"]
