"""The Trainer's states, under the path that Lightning has for them."""

from truestep.engine.states import RunningStage, TrainerFn, TrainerState, TrainerStatus

__all__ = ["RunningStage", "TrainerFn", "TrainerState", "TrainerStatus"]
