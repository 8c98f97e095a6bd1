"""A small regression that depends on the order of its data and on the random stream."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.kit import Rows, make_trainer
from truestep import LightningModule
from truestep.callbacks import ModelCheckpoint


def rows(count=24):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(1))
    return TensorDataset(inputs, inputs.sum(1, keepdim=True))


def loader(count=24, **options):
    return DataLoader(rows(count), 4, **options)


class Net(LightningModule):
    def __init__(self, optimizer=torch.optim.Adam, dropout=0.25, **options):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 1))
        self.optimizer, self.options = optimizer, options

    def forward(self, inputs):
        return self.body(inputs)

    def loss(self, batch):
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        return self.optimizer(self.parameters(), **{"lr": 0.01, **self.options})


def fit(model, *callbacks, data=None, ckpt_path=None, **options):
    """Three shuffled epochs of six batches, with validation and a row for every step. Gives the trainer."""
    defaults = {"max_epochs": 3, "logger": Rows(), "log_every_n_steps": 1}
    trainer = make_trainer(*callbacks, **{**defaults, **options})
    trainer.fit(model, data or loader(shuffle=True), loader(12), ckpt_path=ckpt_path)
    return trainer


def every_step():
    return ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1, enable_version_counter=False)


def outcome(trainer):
    """The weights and the log rows, in a form that `assert_close` takes."""
    return dict(trainer.lightning_module.state_dict()), trainer.logger.rows


def assert_same_bits(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
