"""Kill a training process with SIGKILL at random moments, and require the result of an undisturbed run. POSIX only.

python benchmarks/soak.py [--kills 200] [--seed 0] [--background]

Every start is a new process that runs the same `train` with `ckpt_path="last"` and builds everything afresh. It is
forked from this one, which has only done the imports, so that the kills fall in training and saving.
"""

import argparse
import contextlib
import importlib
import logging
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import truestep
from truestep.callbacks import ModelCheckpoint
from truestep.loggers import CSVLogger
from truestep.plugins.io import AsyncCheckpointIO


class Augmented(Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        x = torch.sin(torch.arange(1.0, 9.0) * (index + 1))
        return x + 0.1 * (torch.randn(8) + random.random()), x.sum(0, keepdim=True)


class Model(truestep.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 1))

    def training_step(self, batch, batch_idx):
        loss = nn.functional.mse_loss(self.body(batch[0]), batch[1])
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", nn.functional.mse_loss(self.body(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)]


def train(folder, epochs, background):
    """The command. It leaves its results in result.pt."""
    os.setsid()
    os.environ["TMPDIR"] = tempfile.tempdir = str(folder.parent)  # Killed workers leave their sockets behind.
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore")
    warnings.filterwarnings("error", ".*(not exact|can be used is)")
    truestep.seed_everything(0)
    model, best = Model(), ModelCheckpoint(filename="best-{step}", monitor="val_loss", save_top_k=2)
    trainer = truestep.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        accumulate_grad_batches=2,
        val_check_interval=0.5,
        log_every_n_steps=1,
        logger=CSVLogger(folder),
        callbacks=[ModelCheckpoint(every_n_train_steps=2, save_last=True), best],
        plugins=[AsyncCheckpointIO()] if background else [],
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    data = DataLoader(Augmented(), batch_size=8, shuffle=True, num_workers=2, persistent_workers=True)
    trainer.fit(model, data, DataLoader(Augmented(), batch_size=50), ckpt_path="last")
    result = {
        "weights": {name: tensor.tolist() for name, tensor in model.state_dict().items()},
        "CSV": Path(trainer.logger.log_dir, "metrics.csv").read_text(),
        "best files": {Path(path).name: float(score) for path, score in best.best_k_models.items()},
    }
    torch.save(result, folder / "result.pt")


def start(folder, epochs, background, lifetime=None):
    """Run the command, and kill it with its workers after `lifetime` seconds. Gives whether it was still running."""
    process = multiprocessing.get_context("fork").Process(target=train, args=(folder, epochs, background))
    process.start()
    process.join(lifetime)
    if process.is_alive():
        process.kill()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()
    if process.exitcode not in (0, -signal.SIGKILL):
        raise SystemExit(f"A start failed with exit code {process.exitcode}.")
    return process.exitcode != 0


def soak(kills, seed=0, background=False, epochs=12):
    """Gives the number of runs that it took to place the kills, and the parts of their results that differ."""
    importlib.import_module("torch._dynamo")  # Every optimizer imports it, which takes a second.
    moments, runs, different = random.Random(seed), 0, set()
    with tempfile.TemporaryDirectory() as temporary:
        whole, began = Path(temporary, "whole"), time.monotonic()
        start(whole, epochs, background)
        duration, expected = time.monotonic() - began, torch.load(whole / "result.pt")
        while kills:
            runs += 1
            folder = Path(temporary, str(runs))
            while start(folder, epochs, background, moments.uniform(0, duration / 3) if kills else None):
                kills -= 1
            different |= {part for part, value in torch.load(folder / "result.pt").items() if value != expected[part]}
    return runs, sorted(different)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="of the moments of the kills")
    parser.add_argument("--epochs", type=int, default=12, help="of each run; runs follow until the kills are placed")
    parser.add_argument("--background", action="store_true", help="save with AsyncCheckpointIO")
    arguments = parser.parse_args()
    runs, different = soak(**vars(arguments))
    verdict = f"DIFFERENT: {', '.join(different)}" if different else "identical weights, CSV and best files"
    print(f"{arguments.kills} kills in {runs} runs: {verdict}")
    sys.exit(bool(different))


if __name__ == "__main__":
    main()
