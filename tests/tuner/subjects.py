"""A model and data that use every source of chance and state, so that any trace of a search shows in the weights."""

import random

import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import truestep


class Data(truestep.LightningDataModule):
    def __init__(self, batch_size=4, once=False, **options):
        super().__init__()
        self.batch_size, self.once, self.options = batch_size, once, options
        self.rows, self.passes, self.order = None, 0, torch.Generator().manual_seed(1)

    def setup(self, stage):
        if self.rows is None or not self.once:
            x = torch.randn(32, 3)
            self.rows = TensorDataset(x, x.sum(1, keepdim=True))

    def train_dataloader(self):
        self.passes += 1
        return DataLoader(self.rows, self.batch_size, shuffle=True, generator=self.order, **self.options)

    val_dataloader = test_dataloader = predict_dataloader = train_dataloader

    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]


class Net(truestep.LightningModule):
    """Runs out of memory above `room` rows. With `late`, its layers are made in `configure_model`."""

    def __init__(self, lr=0.01, room=8, late=False):
        super().__init__()
        self.lr, self.room, self.net = lr, room, None
        self.error, self.noise = torchmetrics.MeanMetric(), torch.Generator().manual_seed(2)
        self.register_buffer("drift", torch.zeros(()), persistent=False)
        if not late:
            self.configure_model()

    def configure_model(self):
        if self.net is None:
            self.net = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))

    def forward(self, batch):
        if len(batch[0]) > self.room:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return self.net(batch[0])

    def training_step(self, batch, batch_idx):
        self.drift += 0.001 * (random.random() + torch.rand((), generator=self.noise))
        loss = (self(batch).float() + self.drift - batch[1]).square().mean()
        self.error(loss.detach())
        self.log("error", self.error, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("first", self(batch)[0, 0] + torch.rand(()))

    test_step = validation_step

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.lr)
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.lr, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": cycle, "interval": "step"}}


class Bowl(truestep.LightningModule):
    """One weight and the loss `(w - 1) ** 2`, on which gradient descent diverges above a rate of 1."""

    def __init__(self, lr=0.01, batch_size=2, rows=32, room=10**9):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(()))
        self.lr, self.batch_size, self.rows, self.room = lr, batch_size, rows, room
        self.rates, self.sizes = [], []

    def training_step(self, batch, batch_idx):
        self.sizes.append(len(batch))
        if len(batch) > self.room:
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
        return (self.w - 1) ** 2

    def on_before_optimizer_step(self, optimizer):
        self.rates.append(optimizer.param_groups[0]["lr"])

    def train_dataloader(self):
        return DataLoader(torch.ones(self.rows), self.batch_size)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


def seeded(make, *args, **kwargs):
    truestep.seed_everything(0, verbose=False)
    return make(*args, **kwargs)


def outcome(trainer):
    """All that a run ends on, as plain values."""
    weights = {name: value.tolist() for name, value in trainer.lightning_module.state_dict().items()}
    metrics = {name: value.item() for name, value in trainer.callback_metrics.items()}
    return weights, metrics, trainer.global_step, torch.get_rng_state().tolist(), random.getstate()
