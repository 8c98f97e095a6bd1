"""Loggers: where logged values and hyperparameters are written."""

from truestep.loggers.comet import CometLogger
from truestep.loggers.csv_logs import CSVLogger
from truestep.loggers.logger import Logger
from truestep.loggers.mlflow import MLFlowLogger
from truestep.loggers.tensorboard import TensorBoardLogger
from truestep.loggers.wandb import WandbLogger

__all__ = ["CSVLogger", "CometLogger", "Logger", "MLFlowLogger", "TensorBoardLogger", "WandbLogger"]
