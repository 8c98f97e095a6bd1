"""A small language model on ragged rows, and checks that a run of it resumes exactly, on one rank or on several."""

import shutil
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau
from torch.utils.data import DataLoader

import truestep
from tests.kit import Rows, make_trainer
from tests.resume.kit import inexact_notices, weights
from truestep.callbacks import Callback, EMAWeightAveraging, GradientAccumulationScheduler, ModelCheckpoint

LENGTHS = (3, 0, 6, 1, 0, 0, 2, 5, 4, 1, 0, 6, 2, 0)


def ragged(lengths=LENGTHS):
    """Rows of six labels, of which so many count."""
    rows = (torch.arange(6) * 2 + torch.arange(len(lengths))[:, None]) % 5
    return rows.masked_fill(torch.arange(6) >= torch.tensor(lengths)[:, None], -100)


class Speller(truestep.LightningModule):
    def __init__(self, dropout=0.0, poisoned=()):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Embedding(6, 4), nn.Dropout(dropout), nn.Linear(4, 5))
        self.poisoned = poisoned

    def count_tokens(self, batch):
        return (batch >= 0).sum()

    def loss(self, batch):
        return cross_entropy(self.net(torch.arange(6).expand_as(batch)).flatten(0, 1), batch.flatten())

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, on_window=True, batch_size=self.count_tokens(batch), sync_dist=True)
        return loss * torch.nan if (self.global_step, self.global_rank) in self.poisoned else loss

    def validation_step(self, batch, batch_idx):
        self.log("score", self.loss(batch) + self.global_step % 3, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5, momentum=0.5)


def in_large_batches(windows):
    """The weights after one plain update on each of these sets of rows, and the losses."""
    model, losses = Speller(), []
    optimizer = model.configure_optimizers()
    for rows in windows:
        optimizer.zero_grad()
        (loss := model.loss(rows)).backward()
        optimizer.step()
        losses.append(loss.item())
    return weights(model), losses


class Scheduled(Speller):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [
            {"scheduler": ExponentialLR(optimizer, 0.9), "interval": "step"},
            {"scheduler": ExponentialLR(optimizer, 0.8), "interval": "validation", "frequency": 2},
            {
                "scheduler": ReduceLROnPlateau(optimizer, patience=0, factor=0.7),
                "interval": "validation",
                "monitor": "score",
            },
        ]


class SavesEverywhere(Callback):
    """After each batch, validation and epoch: a checkpoint, in a copy of the folder of the ranked ones."""

    def __init__(self):
        self.folders = []

    def save(self, trainer, *_):
        self.folders.append(folder := f"point{len(self.folders)}")
        if trainer.is_global_zero and Path("whole").exists():
            shutil.copytree("whole", folder)
        trainer.save_checkpoint(f"{folder}/here.ckpt")

    on_train_batch_end = on_validation_end = on_train_epoch_end = save


def everything(folder, *callbacks, start=make_trainer, ckpt=None, averaged=False, **options):
    """A run with all the options at once. Gives what must not depend on interruptions, and the log rows."""
    saver = ModelCheckpoint(folder, monitor="score", save_last=True, restore_best=True)
    final, rows, model = Callback(), Rows(), Scheduled(0.2, poisoned=[(2, 0)])
    final.on_train_end = lambda *_: setattr(final, "weights", weights(model))
    callbacks += (saver, final, GradientAccumulationScheduler({0: 2, "3 steps": 3}))
    callbacks += (EMAWeightAveraging(decay=0.5),) * averaged
    settings = {"loss_weighting": "tokens", "on_nonfinite": "skip", "validate_at_end": True, "log_every_n_steps": 1}
    trainer = start(
        *callbacks, logger=rows, **{"max_epochs": 2, "val_check_interval": "2 steps", **settings, **options}
    )
    train, val = DataLoader(ragged(), 2 // trainer.world_size, shuffle=True), DataLoader(ragged((6, 4)))
    with inexact_notices() as notices:
        trainer.fit(model, train, val, ckpt_path=ckpt)
    assert not notices
    outcome = {"final": final.weights, "rate": trainer.optimizers[0].param_groups[0]["lr"], "step": trainer.global_step}
    best = {
        "restored": weights(model),
        "file": Path(saver.best_model_path).name,
        "score": float(saver.best_model_score),
    }
    return outcome, best, rows.rows


def check_resume_from_every_point(**options):
    saves = SavesEverywhere()
    *expected, rows = everything("whole", saves, **options)
    assert len(saves.folders) > 10
    assert rows[-1][0] == expected[0]["step"] - 1 and "score" in rows[-1][1]
    for folder in saves.folders:
        *outcome, later_rows = everything(folder, ckpt=f"{folder}/here.ckpt", **options)
        assert outcome == expected, folder
        assert later_rows == rows[len(rows) - len(later_rows) :], folder


def check_longer_run_after_every_limit(**options):
    expected, _, rows = everything("long", **options)
    for limit in range(1, expected["step"]):
        everything(f"cut{limit}", max_steps=limit, **options)
        outcome, _, later_rows = everything(f"cut{limit}", ckpt=f"cut{limit}/last.ckpt", **options)
        assert outcome == expected, limit
        assert later_rows == rows[len(rows) - len(later_rows) :], limit
