"""A small network with batch norm and dropout, and what the averaging tests do with it."""

import functools
import importlib

import torch
from torch import nn
from torch.utils.data import DataLoader


def rows(count=12, shuffle=True):
    return DataLoader(torch.randn(count, 3, generator=torch.Generator().manual_seed(1)), 4, shuffle=shuffle)


def one_cycle(optimizer, steps=40, **config):
    peaks = [group["lr"] for group in optimizer.param_groups]
    return {"scheduler": torch.optim.lr_scheduler.OneCycleLR(optimizer, peaks, steps), "interval": "step", **config}


@functools.cache
def net_class(library):
    class Net(importlib.import_module(library).LightningModule):
        def __init__(self, schedule=None, dropout=0.3, optimizer=torch.optim.SGD):
            super().__init__()
            torch.manual_seed(0)
            self.layers = nn.Sequential(nn.Linear(3, 4), nn.Dropout(dropout), nn.BatchNorm1d(4), nn.Linear(4, 1))
            self.schedule, self.optimizer_class, self.rates, self.scores = schedule, optimizer, [], {}

        def forward(self, batch):
            return (self.layers(batch) - batch[:, :1]).square().mean()

        def training_step(self, batch, batch_idx):
            loss = self(batch)
            self.log("loss", loss)
            return loss

        def validation_step(self, batch, batch_idx):
            self.scores[self.global_step] = self(batch).item()
            self.log("score", self(batch))

        def on_before_optimizer_step(self, optimizer):
            self.rates.append([group["lr"] for group in optimizer.param_groups])

        def configure_optimizers(self):
            groups = [{"params": self.layers[:3].parameters()}, {"params": self.layers[3].parameters(), "lr": 0.02}]
            optimizer = self.optimizer_class(groups, lr=0.1, momentum=0.5)
            return {"optimizer": optimizer, **({"lr_scheduler": self.schedule(optimizer)} if self.schedule else {})}

    return Net


Net = net_class("truestep")


def assert_same(module, other, skip=()):
    states = [each if isinstance(each, dict) else each.state_dict() for each in (module, other)]
    kept = [{key: value for key, value in state.items() if not key.endswith(skip)} for state in states]
    torch.testing.assert_close(*kept, rtol=0, atol=0)
