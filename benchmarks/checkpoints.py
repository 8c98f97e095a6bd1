"""Time and memory of saving a large checkpoint, beside Lightning. Prints a Markdown table. Linux only.

python benchmarks/checkpoints.py [--megabytes 512] [--repeats 5] [--folder DIR]
"""

import argparse
import ctypes
import importlib
import logging
import multiprocessing
import os
import re
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import torch

LIBRARIES = {"truestep": "truestep", "Lightning": "lightning.pytorch"}
BLOCK_MEGABYTES = 4


def memory(field):
    """A figure of this process's status, in MB."""
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(package, megabytes, repeats, parent):
    """All the figures of one library, by row."""
    library = importlib.import_module(package)
    callbacks = importlib.import_module(f"{package}.callbacks")
    plugins = importlib.import_module(f"{package}.plugins.io")
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)

    class Model(library.LightningModule):
        """A large state and a tiny step, so that the time between two epochs is the time spent saving."""

        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)
            for index in range(megabytes // BLOCK_MEGABYTES):
                self.register_buffer(f"block{index}", torch.rand(BLOCK_MEGABYTES << 18))

        def training_step(self, batch, batch_idx):
            self.log("score", -float(self.current_epoch), batch_size=1)
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    class Stalls(callbacks.Callback):
        """Times the gaps between epochs. Untimed, it then lets the disk catch up, as a real epoch would."""

        def __init__(self, folder):
            self.folder, self.seconds = folder, []

        def on_train_batch_end(self, *_):
            self.ended = time.perf_counter()

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch:
                self.seconds.append(time.perf_counter() - self.ended)
                deadline = time.monotonic() + 300
                while not (self.folder / f"epoch={trainer.current_epoch - 1}.ckpt").exists():
                    if time.monotonic() > deadline:
                        raise TimeoutError("The background save did not finish.")
                    time.sleep(0.05)
                os.sync()
                time.sleep(0.2)

    model = Model()

    def fit(epochs, **options):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = library.Trainer(max_epochs=epochs, accelerator="cpu", **quiet, **options)
        trainer.fit(model, torch.utils.data.DataLoader(torch.ones(1, 1)))
        return trainer

    def stalls(save_last, **options):
        with tempfile.TemporaryDirectory(dir=parent) as folder:
            saver = callbacks.ModelCheckpoint(folder, "{epoch}", monitor="score", save_last=save_last)
            timer = Stalls(Path(folder))
            fit(repeats + 2, callbacks=[saver, timer], **options)
        return timer.seconds

    trainer, seconds, extra = fit(1, enable_checkpointing=False), [], []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory(dir=parent) as folder:
            os.sync()
            ctypes.CDLL(None).malloc_trim(0)  # Memory freed earlier would otherwise hide what a save takes.
            Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
            before, start = memory("VmRSS"), time.perf_counter()
            trainer.save_checkpoint(Path(folder, "model.ckpt"))
            seconds.append(time.perf_counter() - start)
            extra.append(memory("VmHWM") - before)

    serialised, save = [], torch.save

    def counted_save(*args, **kwargs):
        serialised.append(True)
        save(*args, **kwargs)

    with mock.patch("torch.save", counted_save):
        both = stalls(save_last=True)
    background = stalls(save_last=False, plugins=[plugins.AsyncCheckpointIO()])
    return {
        "Save, s": f"{statistics.median(seconds):.3f}",
        "Save, most extra memory": f"{max(extra):.0f} MB ({max(extra) / megabytes:.0%})",
        "Best and last at one boundary, s": f"{statistics.median(both[1:]):.3f}",
        "Best and last, times serialised": f"{len(serialised) / (repeats + 2):g}",
        "Stall of the first background save, s": f"{background[0]:.3f}",
        "Stall of later background saves, s": f"{statistics.median(background[1:]):.3f}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=512, help="size of the state")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--folder", default=".", help="a folder on the disk to measure")
    args = parser.parse_args()
    if args.megabytes <= 0 or args.megabytes % BLOCK_MEGABYTES or args.repeats <= 0:
        parser.error(f"--megabytes must be a positive multiple of {BLOCK_MEGABYTES}, and --repeats positive")
    columns = {}
    for name, package in LIBRARIES.items():
        # A process each, so that neither library finds memory that the other has freed.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            columns[name] = pool.submit(measure, package, args.megabytes, args.repeats, args.folder).result()
    print(f"| {args.megabytes} MB of state, median of {args.repeats} | {' | '.join(columns)} |")
    print("|---" * (len(columns) + 1) + "|")
    for row in next(iter(columns.values())):
        print(f"| {row} | {' | '.join(column[row] for column in columns.values())} |")


if __name__ == "__main__":
    main()
