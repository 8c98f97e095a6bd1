"""Loggers: where logged values and hyperparameters are written."""

from truestep.loggers.csv_logs import CSVLogger
from truestep.loggers.logger import Logger
from truestep.loggers.tensorboard import TensorBoardLogger

__all__ = ["CSVLogger", "Logger", "TensorBoardLogger"]
