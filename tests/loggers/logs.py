"""Writing and reading logs in the loggers' tests."""

import os
import tempfile
from pathlib import Path

import fsspec
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from truestep.loggers import CSVLogger


def log(logger, rows):
    for step, row in rows:
        logger.log_metrics(row, step)
        logger.save()


def content(logger):
    """The bytes of metrics.csv, or what TensorBoard's reader finds in each folder."""
    fs, folder = fsspec.url_to_fs(logger.log_dir)
    if isinstance(logger, CSVLogger):
        return fs.cat_file(f"{folder}/metrics.csv")
    with tempfile.TemporaryDirectory() as local:
        fs.get(folder, f"{local}/log", recursive=True)
        found = {}
        for run, _, _ in os.walk(f"{local}/log"):
            reader = EventAccumulator(run).Reload()
            for tag in reader.Tags()["scalars"]:
                found[Path(run).name, tag] = [(event.step, event.value) for event in reader.Scalars(tag)]
        return found
