"""Callbacks."""

from truestep.callbacks.batch_size_finder import BatchSizeFinder
from truestep.callbacks.checkpoint import Checkpoint
from truestep.callbacks.device_stats_monitor import DeviceStatsMonitor
from truestep.callbacks.early_stopping import EarlyStopping
from truestep.callbacks.finetuning import BackboneFinetuning, BaseFinetuning
from truestep.callbacks.gradient_accumulation_scheduler import GradientAccumulationScheduler
from truestep.callbacks.lambda_function import LambdaCallback
from truestep.callbacks.lr_finder import LearningRateFinder
from truestep.callbacks.lr_monitor import LearningRateMonitor
from truestep.callbacks.model_checkpoint import ModelCheckpoint
from truestep.callbacks.model_summary import ModelSummary
from truestep.callbacks.on_exception_checkpoint import OnExceptionCheckpoint
from truestep.callbacks.prediction_writer import BasePredictionWriter
from truestep.callbacks.progress import ProgressBar, RichProgressBar, TQDMProgressBar
from truestep.callbacks.pruning import ModelPruning
from truestep.callbacks.rich_model_summary import RichModelSummary
from truestep.callbacks.spike import SpikeDetection
from truestep.callbacks.stochastic_weight_avg import StochasticWeightAveraging
from truestep.callbacks.throughput_monitor import ThroughputMonitor
from truestep.callbacks.timer import Timer
from truestep.callbacks.weight_averaging import EMAWeightAveraging, WeightAveraging
from truestep.core.callback import Callback

__all__ = [
    "BackboneFinetuning",
    "BaseFinetuning",
    "BasePredictionWriter",
    "BatchSizeFinder",
    "Callback",
    "Checkpoint",
    "DeviceStatsMonitor",
    "EMAWeightAveraging",
    "EarlyStopping",
    "GradientAccumulationScheduler",
    "LambdaCallback",
    "LearningRateFinder",
    "LearningRateMonitor",
    "ModelCheckpoint",
    "ModelPruning",
    "ModelSummary",
    "OnExceptionCheckpoint",
    "ProgressBar",
    "RichModelSummary",
    "RichProgressBar",
    "SpikeDetection",
    "StochasticWeightAveraging",
    "TQDMProgressBar",
    "ThroughputMonitor",
    "Timer",
    "WeightAveraging",
]
