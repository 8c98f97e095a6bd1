"""The facade: arguments in, a plan and a runtime out."""

from truestep.trainer.trainer import Trainer

__all__ = ["Trainer"]
