"""The time that the loop adds to a step, beside Lightning, and its memory over a long run, for docs/performance.md.

python benchmarks/overhead.py [--quick]
"""

import contextlib
import importlib
import io
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import networks
import page
import psutil
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset

BATCH_SIZE = 32
LIBRARIES = {"truestep": "truestep", "Lightning": "lightning.pytorch"}
LOGGED = (1, 5)
MOST_GROWTH = 8  # Bytes a step. Keeping so much as one pointer for each step would reach it.


class Terminal(io.TextIOWrapper):
    """A stream on which progress bars draw as they do on a terminal."""

    def isatty(self):
        return True


class OneByOne(Dataset):
    """The same rows, from a dataset that has to be asked for each."""

    def __init__(self, dataset):
        self.inputs, self.targets = dataset.tensors

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index], self.targets[index]


@contextlib.contextmanager
def program(package, logged, callbacks=(), **log_options):
    """A trainer with a CSV logger and a live progress bar, and a module that logs this many values."""
    library, names = importlib.import_module(package), [f"value{index}" for index in range(1, logged)]

    class Model(library.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = networks.mlp()

        def on_train_start(self):
            self.began = time.process_time()

        def training_step(self, batch, batch_idx):
            loss = networks.loss_of(self.network, batch)
            self.log("loss", loss, prog_bar=True, **log_options)
            for name in names:
                self.log(name, loss, **log_options)
            return loss

        def on_train_end(self):
            self.seconds = time.process_time() - self.began

        def predict_step(self, batch, batch_idx):
            return self.network(batch[0])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    with (
        tempfile.TemporaryDirectory() as folder,
        Terminal(open(os.devnull, "wb"), encoding="utf-8") as terminal,
        contextlib.redirect_stdout(terminal),
        contextlib.redirect_stderr(terminal),
    ):
        trainer = library.Trainer(
            accelerator="cpu",
            max_epochs=1,
            logger=library.loggers.CSVLogger(folder),
            callbacks=[library.callbacks.TQDMProgressBar(), *callbacks],
            enable_checkpointing=False,
            enable_model_summary=False,
        )
        yield trainer, Model()


def fit_seconds(package, logged, loader):
    with program(package, logged) as (trainer, model):
        trainer.fit(model, loader)
    return model.seconds


def plain_seconds(loader):
    network = networks.mlp()
    optimizer, began = torch.optim.Adam(network.parameters()), time.process_time()
    for batch in loader:
        loss = networks.loss_of(network, batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return time.process_time() - began


def overhead_rows(steps, rounds):
    stock = networks.labelled(steps * BATCH_SIZE, 32)
    for label, dataset in {"Any map-style dataset": OneByOne(stock), "`TensorDataset`": stock}.items():
        loader = DataLoader(dataset, BATCH_SIZE, shuffle=True)
        trials = {"plain": partial(plain_seconds, loader)}
        for logged in LOGGED:
            trials |= {(name, logged): partial(fit_seconds, home, logged, loader) for name, home in LIBRARIES.items()}
        micros = {name: seconds / steps * 1e6 for name, seconds in page.quickest(trials, rounds).items()}
        for logged in LOGGED:
            ours, theirs = (micros[name, logged] - micros["plain"] for name in LIBRARIES)
            times = f"{micros['plain']:.0f} µs", f"{ours:+,.0f} µs", f"{theirs:+,.0f} µs"
            yield label, logged, *times, f"{ours / theirs:.1%}", page.verdict(ours <= theirs / 10)


def memory_row(call, steps):
    """Resident memory after a tenth of the steps of one long pass, and after all."""
    page.silence()
    torch.set_num_threads(1)
    early, resident = steps // 10, []

    class Gauge(importlib.import_module("truestep").Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx, dataloader_idx=0):
            if batch_idx + 1 in (early, steps):
                resident.append(psutil.Process().memory_info().rss)

        on_predict_batch_end = on_train_batch_end

    repeated = (tensor.expand(steps * BATCH_SIZE, *tensor.shape[1:]) for tensor in networks.labelled(1, 32).tensors)
    loader = DataLoader(TensorDataset(*repeated), BATCH_SIZE)
    with program("truestep", max(LOGGED), [Gauge()], on_step=True, on_epoch=True) as (trainer, model):
        if call == "fit":
            trainer.fit(model, loader)
        else:
            trainer.predict(model, loader, return_predictions=False)
    growth = (resident[1] - resident[0]) / (steps - early)
    megabytes = (f"{size / 2**20:.1f} MB" for size in resident)
    return call, *megabytes, f"{growth:.1f} bytes", page.verdict(growth < MOST_GROWTH)


def main():
    quick = page.arguments(__doc__).quick
    page.silence()
    torch.set_num_threads(1)
    header = ("Data", "Logged values", "Plain step", *LIBRARIES, "Share of Lightning's", "A tenth at most")
    table = page.table(header, overhead_rows(*((300, 3) if quick else (1000, 7))))
    page.publish("overhead", f"{table}\n\n{page.machine('lightning')}", quick)

    steps = 10_000 if quick else 100_000
    # A process each, in which no freed memory can hide growth.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        rows = list(pool.map(memory_row, ("fit", "predict"), (steps, steps)))
    header = ("Call", f"After {steps // 10:,} steps", f"After {steps:,}", "Growth a step", f"Under {MOST_GROWTH} bytes")
    page.publish("memory", page.table(header, rows), quick)


if __name__ == "__main__":
    main()
