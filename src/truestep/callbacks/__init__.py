"""Callbacks."""

from truestep.callbacks.checkpoint import Checkpoint
from truestep.callbacks.early_stopping import EarlyStopping
from truestep.callbacks.gradient_accumulation_scheduler import GradientAccumulationScheduler
from truestep.callbacks.lr_monitor import LearningRateMonitor
from truestep.callbacks.model_checkpoint import ModelCheckpoint
from truestep.callbacks.model_summary import ModelSummary
from truestep.callbacks.on_exception_checkpoint import OnExceptionCheckpoint
from truestep.callbacks.progress import ProgressBar, RichProgressBar, TQDMProgressBar
from truestep.callbacks.rich_model_summary import RichModelSummary
from truestep.callbacks.stochastic_weight_avg import StochasticWeightAveraging
from truestep.callbacks.timer import Timer
from truestep.callbacks.weight_averaging import EMAWeightAveraging, WeightAveraging
from truestep.core.callback import Callback

__all__ = [
    "Callback",
    "Checkpoint",
    "EMAWeightAveraging",
    "EarlyStopping",
    "GradientAccumulationScheduler",
    "LearningRateMonitor",
    "ModelCheckpoint",
    "ModelSummary",
    "OnExceptionCheckpoint",
    "ProgressBar",
    "RichModelSummary",
    "RichProgressBar",
    "StochasticWeightAveraging",
    "TQDMProgressBar",
    "Timer",
    "WeightAveraging",
]
