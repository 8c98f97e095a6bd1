"""A training program drawn at random, and the ways of interrupting it."""

import itertools
import os
import random
import signal
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, WeightedRandomSampler, default_collate
from torchdata.stateful_dataloader import StatefulDataLoader
from torchmetrics import MeanSquaredError

import truestep
from tests.loggers.logs import content
from tests.resume.kit import QUIET, Crash, Rows, SizedStateful, Stateful, Stream, loader, noise, row, shuffled
from truestep.callbacks import EarlyStopping, ModelCheckpoint, OnExceptionCheckpoint, Timer
from truestep.loggers import CSVLogger, TensorBoardLogger
from truestep.plugins.io import AsyncCheckpointIO
from truestep.plugins.precision import MixedPrecision
from truestep.utilities import CombinedLoader

WORKERS = {"num_workers": 2}
PERSISTENT = {"num_workers": 2, "persistent_workers": True}


class OwnNoise:
    def __init__(self):
        self.numpy, self.python = np.random.default_rng(1), random.Random(2)

    def __call__(self):
        return self.numpy.random() + self.python.random()


class Batches(Rows):
    def __getitem__(self, index):
        return default_collate([Rows.__getitem__(self, 4 * index + offset) for offset in range(4)])


def stream(count, augment=noise, **options):
    return DataLoader(Stream(count, augment), batch_size=4, **options)


def one_shot():
    return (default_collate([row(index, noise()), row(index + 1)]) for index in itertools.count())


LOADERS = {
    "plain": lambda n: loader(n),
    "shuffled": lambda n: shuffled(count=n),
    "workers": lambda n: shuffled(count=n, **WORKERS),
    "persistent": lambda n: shuffled(count=n, **PERSISTENT),
    "unbatched": lambda n: DataLoader(Batches(n // 4, noise), batch_size=None, shuffle=True),
    "unbatched workers": lambda n: DataLoader(Batches(n // 4, noise), batch_size=None, shuffle=True, **PERSISTENT),
    "own generators": lambda n: loader(n, OwnNoise(), shuffle=True, generator=torch.Generator().manual_seed(3)),
    "own generators in workers": lambda n: loader(n, OwnNoise(), generator=torch.Generator(), **PERSISTENT),
    "weighted": lambda n: loader(n, noise, sampler=WeightedRandomSampler(range(1, n + 1), n), drop_last=True),
    "stream": stream,
    "stream with own generators": lambda n: stream(n, OwnNoise()),
    "stream in workers": lambda n: stream(n, **WORKERS),
    "persistent stream": lambda n: stream(n, **PERSISTENT),
    "persistent stream that drops": lambda n: stream(n + 4, drop_last=True, **PERSISTENT),
    "stateful": lambda n: Stateful(n // 4),
    "sized stateful": lambda n: SizedStateful(n // 4),
    "torchdata": lambda n: StatefulDataLoader(Rows(n, noise), batch_size=4, shuffle=True),
}
BETWEEN_BATCHES = (
    "on_train_batch_start",
    "on_train_epoch_start",
    "on_train_epoch_end",
    "on_validation_start",
    "on_validation_batch_end",
    "on_validation_epoch_end",
    "on_validation_end",
)
ANYWHERE = (*BETWEEN_BATCHES, "on_train_batch_end", "on_before_backward", "on_before_optimizer_step")
HOOKS_OF = {
    "kill": ANYWHERE,
    "signal": ANYWHERE,
    "save_checkpoint": (*BETWEEN_BATCHES, "on_train_batch_end"),
    "OnExceptionCheckpoint": BETWEEN_BATCHES,
    "save_on_exception": BETWEEN_BATCHES,
    "time limit": ("on_before_backward",),
    "step limit": (None,),
}


def draw(seed):
    """A configuration, with the interruptions that it is to suffer one after another."""
    source = random.Random(seed)

    def pick(*choices):
        return source.choice(choices)

    kinds = list(LOADERS)
    c = SimpleNamespace(train=[kinds[seed % len(kinds)]], mode=pick(*[None] * 8, "min_size", "max_size_cycle"))
    c.mode = c.mode or pick(*[None] * 7, "max_size", "sequential", "one shot")
    c.train += [pick(*kinds)] if c.mode else []
    c.val = pick([], ["plain"], ["shuffled"], [pick(*kinds)], ["stream", pick(*kinds)])
    c.rows, c.manual, c.scaled = pick(20, 22, 26), pick(False, False, True), pick(False, False, True)
    c.scheduler = pick(None, "step", "epoch", *["plateau epoch", "plateau step"] * bool(c.val and not c.manual))
    c.draws, c.sets_up_epoch, c.background = pick(False, True), pick(False, True), pick(False, False, True)
    c.patience, c.top_k, c.every = pick(None, None, 2), pick(1, 2), pick(None, 1, 2, 3)
    c.trainer = {
        "accumulate_grad_batches": 1 if c.manual else pick(1, 2, 3),
        "limit_train_batches": 5 if c.mode == "one shot" else pick(None, None, 3, 4),
        "limit_val_batches": pick(None, None, 2),
        "reload_dataloaders_every_n_epochs": pick(0, 0, 1, 2),
        "num_sanity_val_steps": pick(0, 1),
        "log_every_n_steps": pick(1, 1, 2),
        **pick({}, {}, {"val_check_interval": 2}, {"check_val_every_n_epoch": 2}, {"val_check_interval": "3 steps"}),
    }
    c.cuts = []
    for how in source.choices(list(HOOKS_OF), k=pick(1, 2, 3)):
        hook = pick(*(hook for hook in HOOKS_OF[how] if c.val or "validation" not in str(hook)))
        c.cuts.append((how, hook, source.randint(1, 2 if "epoch" in str(hook) else 6)))
    c.events = seed % 3 == 1  # Continuing event files may wait for the next second.
    return c


class Model(truestep.LightningModule):
    def __init__(self, c):
        super().__init__()
        self.c, self.automatic_optimization, self.gain, self.datasets = c, not c.manual, 1.0, []
        self.body = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Dropout(0.3))
        self.head, self.train_error, self.val_error = nn.Linear(6, 1), MeanSquaredError(), MeanSquaredError()
        if c.draws:
            for hook in ("on_train_batch_start", "on_validation_start", "on_validation_end", "on_train_epoch_end"):
                setattr(self, hook, lambda *_: noise())

    def train_dataloader(self):
        if self.c.mode == "one shot":
            return one_shot()
        loaders = [LOADERS[kind](self.c.rows - 9 * index) for index, kind in enumerate(self.c.train)]
        # Combined with others, persistent workers may start after the hook, and keep an earlier epoch's setting.
        settable = [each for each in loaders if not (self.c.mode and getattr(each, "persistent_workers", False))]
        self.datasets = [each.dataset for each in settable if hasattr(each, "dataset")]
        return CombinedLoader(loaders, self.c.mode) if self.c.mode else loaders[0]

    def val_dataloader(self):
        return [LOADERS[kind](13) for kind in self.c.val]

    def on_train_epoch_start(self):
        if self.c.sets_up_epoch:
            self.gain = 1 + noise() / 10
            self.body[0].requires_grad_(self.current_epoch != 1)
            self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.9
            for dataset in self.datasets:
                dataset.shift = self.current_epoch + 1.0

    def predictions(self, batch):
        parts = [batch] if torch.is_tensor(batch[0]) else [part for part in batch if part is not None]
        x, y = (torch.cat([part[column] for part in parts]) for column in (1, 2))
        return self.head(self.body(x * self.gain)).float(), y

    def training_step(self, batch, batch_idx):
        output, y = self.predictions(batch)
        loss = (output - y).square().mean()
        self.train_error(output.detach(), y)
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=len(y))
        self.log("train_error", self.train_error, on_step=False, on_epoch=True)
        if not self.c.manual:
            return loss
        self.manual_backward(loss)
        for period, optimizer in enumerate(self.optimizers(), 1):
            if (batch_idx + 1) % period == 0 and not (period == 2 and self.body[0].weight.grad is None):
                optimizer.step()
                optimizer.zero_grad()
        if self.c.scheduler:
            self.lr_schedulers().step()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        output, y = self.predictions(batch)
        self.log("each", (output - y).abs().mean() + noise(), on_step=True, batch_size=len(y))
        self.val_error.update(output, y)

    def on_validation_epoch_end(self):
        self.log("score", self.val_error.compute() + noise() / 4)
        self.val_error.reset()

    def configure_optimizers(self):
        optimizers = [torch.optim.Adam((self.head if self.c.manual else self).parameters(), lr=0.05)]
        optimizers += [torch.optim.SGD(self.body.parameters(), lr=0.05, momentum=0.5)] if self.c.manual else []
        if self.c.scheduler is None:
            return optimizers
        if self.c.scheduler.startswith("plateau"):
            plateau = lr_scheduler.ReduceLROnPlateau(optimizers[0], factor=0.5, patience=0)
            return optimizers, [{"scheduler": plateau, "monitor": "score", "interval": self.c.scheduler.split()[1]}]
        decay = lr_scheduler.ExponentialLR(optimizers[0], 0.9)
        return optimizers, [decay if self.c.manual else {"scheduler": decay, "interval": self.c.scheduler}]


def interrupter(how, hook, count, root, timer):
    """A callback that ends the run in the given way, the `count`th time that the hook is called."""
    calls = itertools.count(1)

    def interrupt(trainer, *_):
        if trainer.sanity_checking or trainer._run.replaying or next(calls) != count:
            return
        if how == "signal":
            signal.raise_signal(signal.SIGTERM)
        elif how == "time limit":
            timer._duration = 0
        else:
            if how == "save_checkpoint":
                trainer.save_checkpoint(root / "latest" / "by_hand.ckpt")
            raise Crash

    callback = truestep.Callback()
    if hook:
        setattr(callback, hook, interrupt)
    return callback


def start(c, root, cut=(None, None, 0)):
    """Run the program once, from the last checkpoint if there is one."""
    how, _, count = cut
    restart = any(root.rglob("*.ckpt"))
    truestep.seed_everything(8 if restart else 7, verbose=False)  # Nothing may depend on seeding alike.
    monitor, timer = "score" if c.val else "loss_epoch", Timer("1 hour")
    best = ModelCheckpoint(root / "best", f"{{step}}-{{{monitor}:.3f}}", monitor, save_top_k=c.top_k)
    rescues = how == "save_on_exception"
    latest = ModelCheckpoint(root / "latest", every_n_train_steps=c.every, save_last=True, save_on_exception=rescues)
    callbacks = [interrupter(*cut, root, timer), timer, latest, best]
    callbacks += [EarlyStopping(monitor, patience=c.patience)] if c.patience else []
    callbacks += [OnExceptionCheckpoint(root / "latest")] if how == "OnExceptionCheckpoint" else []
    plugins = [AsyncCheckpointIO()] if c.background else []
    if c.scaled:
        plugins.append(MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**15, growth_interval=2)))
    loggers = [CSVLogger(root, "csv", 0), *([TensorBoardLogger(root, "events", 0)] if c.events else [])]
    limits = {"max_epochs": 3, "max_steps": 2 * count - 1 if how == "step limit" else -1}
    trainer = truestep.Trainer(**QUIET, **c.trainer, **limits, callbacks=callbacks, plugins=plugins, logger=loggers)
    model = Model(c)
    with suppress(Crash, SystemExit):
        trainer.fit(model, ckpt_path="last")
    return trainer


def outcome(c, root, cuts):
    """All that must be the same however the run was interrupted."""
    trainers = [start(c, root, cut) for cut in cuts]
    trainer = start(c, root)
    best, model = trainer.checkpoint_callbacks[1], trainer.lightning_module
    # A file that a run resumed from is never deleted.
    spared = {str(each.ckpt_path) for each in (*trainers, trainer)} - set(best.best_k_models)
    return {
        "counters": (trainer.global_step, trainer.current_epoch),
        "weights": {name: value.numpy().tobytes() for name, value in model.state_dict().items()},
        "rates": [group["lr"] for optimizer in trainer.optimizers for group in optimizer.param_groups],
        "random": noise(),
        "metrics": {name: float(value) for name, value in trainer.callback_metrics.items()},
        "csv": content(trainer.loggers[0]).decode().splitlines(),
        "events": c.events and content(trainer.loggers[1]),
        "ranking": {os.path.basename(path): float(score) for path, score in best.best_k_models.items()},
        "files": sorted(path.name for path in Path(best.dirpath).glob("*") if str(path) not in spared),
    }
