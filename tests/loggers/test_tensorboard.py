import re
import sys
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch.loggers import TensorBoardLogger as LightningTensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from truestep import LightningModule
from truestep.loggers import TensorBoardLogger
from truestep.utilities.exceptions import InvalidArgument


def everything(folder):
    found = {}
    for file in sorted(path for path in Path(folder).rglob("*") if path.is_file()):
        name = re.sub(r"tfevents.*", "", str(file.relative_to(folder)))
        if file.suffix == ".yaml":
            found[name] = set(yaml.load(file.read_text(), yaml.BaseLoader))
            continue
        found[name] = [
            (
                event.step,
                value.tag,
                value.simple_value,
                HParamsPluginData.FromString(value.metadata.plugin_data.content),
            )
            for event in LegacyEventFileLoader(str(file)).Load()
            for value in event.summary.value
        ]
    return found


@pytest.mark.parametrize("kwargs", [{}, {"prefix": "p", "sub_dir": "s"}, {"default_hp_metric": False, "max_queue": 1}])
def test_files_and_events_are_lightnings(kwargs):
    for logger in (TensorBoardLogger("ours", **kwargs), LightningTensorBoardLogger("theirs", **kwargs)):
        nested = {"a": {"x": 2, "y": Namespace(k=True)}, "dicts": [{"a": 1}], "empty": []}
        logger.log_hyperparams({**nested, "list": [1], "none": None, "np": np.float32(1), "path": Path("a")})
        logger.log_metrics({"a": torch.tensor(0.5), "group": {"x": 1, "y": 2}}, 3)
        logger.save()
        logger.log_hyperparams(Namespace(late=1), {"m": 2}, step=4)
        logger.log_hyperparams({}, 0.25)
        logger.finalize("success")
    assert everything("ours") == everything("theirs")


def test_a_metric_name_cannot_leave_the_folder():
    for cls, folder in ((TensorBoardLogger, "ours"), (LightningTensorBoardLogger, "theirs")):
        logger = cls(folder, name=None)
        logger.log_metrics({"group": {"x/../../out": 1.0}}, 0)
        logger.finalize("success")
    assert Path("theirs/out").exists()
    assert [path.name for path in Path("ours").iterdir()] == ["version_0"]


@pytest.mark.parametrize("wanted", [True, False])
def test_log_graph(wanted):
    class Unattached(LightningModule):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch.T

        def forward(self, x):
            return torch.ones(1, 2) @ x

    model, logger = Unattached(), TensorBoardLogger("logs", log_graph=wanted)
    model.example_input_array = torch.ones(1, 2)
    logger.log_graph(model)
    logger.finalize("success")
    assert EventAccumulator(logger.log_dir).Reload().Tags()["graph"] == wanted


def test_bad_input(monkeypatch):
    logger = TensorBoardLogger("logs", log_graph=True)
    with pytest.warns(UserWarning, match="example_input_array"):
        logger.log_graph(torch.nn.Linear(2, 1))
    for value in ("text", torch.ones(2), None):
        with pytest.raises(InvalidArgument, match="'a' is"):
            logger.log_metrics({"a": value})
    logger.finalize("failed")
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(ModuleNotFoundError, match="pip install tensorboard"):
        TensorBoardLogger("logs")
