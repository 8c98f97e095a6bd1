"""Tiny models and data whose every number can be worked out by hand.

`Tally`, `Rows` and `make_trainer` are truestep's. `kit_for("lightning.pytorch")` gives the same three for Lightning.
"""

import functools
import importlib
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset


def numbers(values, batch_size=1, **options):
    """A loader over these numbers."""
    return DataLoader(torch.tensor(list(values), dtype=torch.float32), batch_size, **options)


def ones(batches, batch_size=1):
    return numbers([1] * batches * batch_size, batch_size)


class _Ones(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return (torch.tensor(1.0) for _ in range(self.count))


class _Overstated(_Ones):
    def __len__(self):
        return self.count + 3


def stream(batches, overstated=False):
    """A loader of ones with no length, or with one that is three batches too long."""
    return DataLoader((_Overstated if overstated else _Ones)(batches))


def halving(**config):
    """For `Tally(schedule=)`: each scheduler step halves the rate."""
    return lambda optimizer: {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.5), **config}


def plateau(patience=0, **config):
    """For `Tally(schedule=)`: the rate halves when "score" stops falling."""
    return lambda optimizer: {
        "scheduler": lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=patience, threshold=0),
        "monitor": "score",
        **config,
    }


def weight_in(path):
    return torch.load(path, weights_only=False)["state_dict"]["w"].item()


def weights_in(folder):
    """The weight in each checkpoint under a folder, in rising order."""
    return sorted(weight_in(path) for path in Path(folder).rglob("*.ckpt"))


def names_in(folder):
    return sorted(path.name for path in Path(folder).rglob("*.ckpt"))


@functools.cache
def kit_for(library):
    lib = importlib.import_module(library)

    class Tally(lib.LightningModule):
        """One weight `w`, which an update raises by the rate (1 at first) times the mean of its batches.

        On `ones`, the weight is the number of updates. Validation logs `score(w)`, by default `-w`, as "score".
        """

        def __init__(self, score=None, schedule=None):
            super().__init__()
            self.w = torch.nn.Parameter(torch.zeros(()))
            self.score, self.schedule = score, schedule
            self.seen, self.rates, self.validated = [], [], []

        def forward(self, batch):
            return self.w * batch

        def training_step(self, batch, batch_idx):
            self.seen.append(batch.tolist())
            return -self(batch).mean()

        def on_before_optimizer_step(self, optimizer):
            self.rates.append(optimizer.param_groups[0]["lr"])

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            self.log("score", float(self.score(self.w.item())) if self.score else -self.w.item())

        test_step = validation_step

        def on_validation_start(self):
            if not self.trainer.sanity_checking:
                self.validated.append(self.global_step)

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=1.0)
            return {"optimizer": optimizer, "lr_scheduler": self.schedule(optimizer)} if self.schedule else optimizer

    class Rows(lib.loggers.Logger):
        """A logger that keeps `(step, row)` pairs."""

        name, version = "rows", 0

        def __init__(self):
            super().__init__()
            self.rows = []

        def log_metrics(self, metrics, step=None):
            self.rows.append((step, {name: float(value) for name, value in metrics.items()}))

        def log_hyperparams(self, params, *args, **kwargs):
            pass

        def of(self, name):
            return [(step, row[name]) for step, row in self.rows if name in row]

    def make_trainer(*callbacks, **options):
        """A quiet Trainer with no logger, sanity check or checkpoints unless they are given."""
        quiet = {
            "accelerator": "cpu",
            "logger": False,
            "enable_progress_bar": False,
            "enable_model_summary": False,
            "num_sanity_val_steps": 0,
            "enable_checkpointing": any(isinstance(callback, lib.callbacks.Checkpoint) for callback in callbacks),
        }
        return lib.Trainer(**{**quiet, "callbacks": list(callbacks), **options})

    Tally.__qualname__, Rows.__qualname__ = "Tally", "Rows"  # So that pickle finds truestep's.
    return SimpleNamespace(lib=lib, callbacks=lib.callbacks, Tally=Tally, Rows=Rows, make_trainer=make_trainer)


_ours = kit_for("truestep")
Tally, Rows, make_trainer = _ours.Tally, _ours.Rows, _ours.make_trainer
