"""A small model, its data, and one start of a training script."""

import random
import warnings
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate, get_worker_info

import truestep
from truestep.callbacks import Callback, ModelCheckpoint

QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


class Crash(Exception):
    """Stands for the death of the job."""


def noise():
    """A draw from each of the three global generators."""
    return float(torch.rand(())) + random.random() + np.random.rand()


def row(index, offset=0.0):
    return index, torch.sin(torch.arange(1.0, 5.0) * (index + 1)) + 0.1 * offset, torch.tensor([index % 3 - 1.0])


class Rows(Dataset):
    def __init__(self, count=24, augment=float):
        self.count, self.augment, self.shift = count, augment, 0.0

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return row(index, self.augment() + self.shift)


class Stream(IterableDataset):
    def __init__(self, count=24, augment=float):
        self.count, self.augment, self.shift = count, augment, 0.0

    def __iter__(self):
        info = get_worker_info()
        for index in range(info.id, self.count, info.num_workers) if info else range(self.count):
            yield row(index, self.augment() + self.shift)


class Stateful:
    """A loader of unknown length that keeps its own position."""

    def __init__(self, batches=6):
        self.batches, self.done = batches, 0

    def __iter__(self):
        while self.done < self.batches:
            self.done += 1
            yield default_collate([row(index) for index in range(4 * self.done - 4, 4 * self.done)])
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class SizedStateful(Stateful):
    def __len__(self):
        return self.batches


def loader(count=24, augment=float, **options):
    return DataLoader(Rows(count, augment), batch_size=4, **options)


def shuffled(**options):
    return loader(augment=noise, shuffle=True, **options)


class Steps:
    """The model, for either library. It notes what it was fed, and logs the mean row number."""

    def __init__(self, dropout=0.0, width=8):
        super().__init__()
        self.save_hyperparameters({"dropout": dropout, "width": width})
        self.body = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, 1))
        self.fed, self.rates, self.validations, self.epoch_ends = [], [], [], []

    def training_step(self, batch, batch_idx):
        ids, x, y = batch
        self.fed.append(ids.tolist())
        self.rates.append(self.trainer.optimizers[0].param_groups[0]["lr"])
        self.log("train_id", ids.float().mean(), on_step=False, on_epoch=True, batch_size=len(ids))
        return (self.body(x) - y).square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("val_id", batch[0].float().mean(), batch_size=len(batch[0]))

    def on_validation_end(self):
        self.validations.append((self.global_step, float(self.trainer.callback_metrics["val_id"])))

    def on_train_epoch_end(self):
        self.epoch_ends.append(self.current_epoch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.125, momentum=0.5)


class Net(Steps, truestep.LightningModule):
    pass


def at(hook, step, action, library=truestep):
    """A callback that calls `action(trainer)` in a hook, once `step` optimizer steps are done."""
    callback = library.Callback()
    setattr(callback, hook, lambda trainer, *_, **__: action(trainer) if trainer.global_step == step else None)
    return callback


def die(trainer):
    raise Crash


def job(*hooks, make=Net, data=loader, val=None, ckpt=None, crash=None, library=truestep, **options):
    """One start of a script: seed, build everything, fit, and perhaps die after step `crash`. Gives the Trainer."""
    library.seed_everything(7, verbose=False)
    saves = any(isinstance(hook, library.callbacks.Checkpoint) for hook in hooks)
    if crash is not None:
        hooks += (at("on_train_batch_start", crash, die, library),)
    settings = {**QUIET, "logger": False, "num_sanity_val_steps": 0, "enable_checkpointing": saves, "max_epochs": 3}
    trainer = library.Trainer(callbacks=list(hooks), **{**settings, **options})
    arguments = (make(), data(), val and val())
    if crash is None:
        trainer.fit(*arguments, ckpt_path=ckpt)
    else:
        with pytest.raises(Crash):
            trainer.fit(*arguments, ckpt_path=ckpt)
    return trainer


def every_step(folder="ck", library=truestep):
    saver = library.callbacks.ModelCheckpoint
    return saver(folder, "{step}", auto_insert_metric_name=False, every_n_train_steps=1, save_top_k=-1)


def keeps_last(folder="ck", **options):
    return ModelCheckpoint(folder, save_last=True, **options)


def split_at(step, **options):
    """The models of a run that dies after `step`, and of the run that resumes it."""
    first = job(every_step(), crash=step, **options)
    return first.lightning_module, job(every_step(), ckpt=f"ck/{step}.ckpt", **options).lightning_module


def weights(holder):
    module = getattr(holder, "lightning_module", holder)
    return torch.cat([parameter.detach().flatten() for parameter in module.parameters()]).tolist()


def read(path):
    return torch.load(path, weights_only=True)


@contextmanager
def inexact_notices():
    """A list that afterwards holds each warning that a resume is not exact."""
    notices = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield notices
    notices += [str(warning.message) for warning in caught if "not exact" in str(warning.message)]


class Counter(Callback):
    """Counts the epochs that ended, in its own state."""

    ended = 0

    def on_train_epoch_end(self, trainer, module):
        self.ended += 1

    def state_dict(self):
        return {"ended": self.ended}

    def load_state_dict(self, state):
        self.ended = state["ended"]
