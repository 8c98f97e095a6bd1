"""Modules and data for the command line to build, written once for either library."""

import enum
import importlib
import pathlib
import sys
import types

import torch

QUIET = ["--trainer.enable_progress_bar=false", "--trainer.enable_model_summary=false", "--trainer.accelerator=cpu"]


class Size(enum.Enum):
    small = 1
    large = 2


class Shift(torch.nn.Module):
    def __init__(self, by: float = 1.0):
        super().__init__()
        self.by = by

    def forward(self, x):
        return x + self.by


def parts_for(package):
    """The classes, in a module of their own so that class paths find them."""
    name = f"cli_parts_{package.partition('.')[0]}"
    if name in sys.modules:
        return sys.modules[name]
    library, cli = importlib.import_module(package), importlib.import_module(f"{package}.cli")

    class Net(library.LightningModule):
        def __init__(
            self,
            width: int = 2,
            inputs: int = 3,
            act: torch.nn.Module | None = None,
            optimizer: cli.OptimizerCallable = torch.optim.SGD,
            shape: tuple[int, int] = (1, 2),
            size: Size = Size.small,
            where: pathlib.Path | None = None,
            label: str = "plain",
        ):
            super().__init__()
            self.save_hyperparameters()
            self.layer, self.act = torch.nn.Linear(inputs, width), act or torch.nn.Identity()
            self.optimizer, self.given = optimizer, (shape, size, where)

        def training_step(self, batch, index):
            loss = self.act(self.layer(batch)).square().mean()
            self.log("loss", loss)
            return loss

        validation_step = test_step = predict_step = lambda self, batch, index: self.layer(batch).sum()

        def configure_optimizers(self):
            return self.optimizer(self.parameters())

    class Wider(Net):
        def __init__(self, extra: int = 1, **kwargs):
            super().__init__(**kwargs)

    class Data(library.LightningDataModule):
        def __init__(self, batch_size: int = 2, features: int = 3):
            super().__init__()
            self.save_hyperparameters()
            self.rows, self.columns = torch.randn(8, features), features

        def train_dataloader(self):
            return torch.utils.data.DataLoader(self.rows, self.hparams.batch_size, shuffle=True)

        def test_dataloader(self):
            return torch.utils.data.DataLoader(self.rows, 4)

        val_dataloader = predict_dataloader = test_dataloader

    module = sys.modules[name] = types.ModuleType(name)
    module.cli, module.library = cli, library
    for cls in (Net, Wider, Data):
        cls.__module__, cls.__qualname__ = name, cls.__name__
        setattr(module, cls.__name__, cls)
    return module
