"""The cost of resuming a shuffled map-style loader late in an epoch, beside Lightning. Prints a Markdown table.

python benchmarks/resume.py [--batch 100000] [--repeats 3]
"""

import argparse
import importlib
import logging
import statistics
import tempfile
import time
import warnings

import torch
from torch.utils.data import DataLoader, Dataset

LIBRARIES = {"truestep": "truestep", "Lightning": "lightning.pytorch"}
BATCH_SIZE = 8
EARLY = 10


class Counted(Dataset):
    """Counts the samples that are loaded."""

    def __init__(self, rows):
        self.rows, self.loaded = rows, 0

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        self.loaded += 1
        return index


def fit(package, rows, steps, at_batch, ckpt_path=None):
    """Train up to `steps`, and call `at_batch(trainer, batch, dataset)` before each batch."""
    library, dataset = importlib.import_module(package), Counted(rows)

    class Model(library.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def on_train_batch_start(self, batch, batch_idx):
            at_batch(self.trainer, batch, dataset)

        def training_step(self, batch, batch_idx):
            return self.weight * 0

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    library.seed_everything(0)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = library.Trainer(accelerator="cpu", max_steps=steps, **quiet)
    trainer.fit(Model(), DataLoader(dataset, BATCH_SIZE, shuffle=True), ckpt_path=ckpt_path)


def measure(package, late, repeats, folder):
    """For the early and the late batch: seconds until the first step, samples loaded by then, and if it is right."""
    rows, expected, seen = (late + 10) * BATCH_SIZE, {}, []

    def save(trainer, batch, dataset):
        if trainer.global_step in (EARLY, late):
            expected[trainer.global_step] = batch.tolist()
            trainer.save_checkpoint(f"{folder}/{trainer.global_step}.ckpt")

    def note(trainer, batch, dataset):
        seen.append((time.perf_counter(), dataset.loaded, batch.tolist()))

    fit(package, rows, late + 1, save)
    for step in (EARLY, late):
        seconds = []
        for _ in range(repeats):
            seen.clear()
            began = time.perf_counter()
            fit(package, rows, step + 1, note, f"{folder}/{step}.ckpt")
            seconds.append(seen[0][0] - began)
        yield step, statistics.median(seconds), seen[0][1], seen[0][2] == expected[step]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    print("| Library | Resumed at batch | Seconds to the first step | Samples loaded | Goes on with the right batch |")
    print("|---|--:|--:|--:|---|")
    for name, package in LIBRARIES.items():
        with tempfile.TemporaryDirectory() as folder:
            for step, seconds, loaded, right in measure(package, arguments.batch, arguments.repeats, folder):
                print(f"| {name} | {step:,} | {seconds:.3f} | {loaded} | {'yes' if right else 'no'} |", flush=True)


if __name__ == "__main__":
    main()
