"""Steady training speed on one CUDA device, beside Lightning and plain loops, for docs/performance.md.

python benchmarks/gpu.py [--quick]

`--quick` runs tiny models, on the CPU if there is no CUDA device. It shows that the programs work, and no more.
"""

import importlib
import tempfile
import time
from functools import partial
from typing import Any, NamedTuple

import networks
import page
import torch
from torch.utils.data import DataLoader

OURS, LIGHTNING, EAGER, COMPILED = 'truestep `"max"`, compiled', "Lightning", "Plain loop", "Plain loop, compiled"
LOG_EVERY = 50


class Work(NamedTuple):
    network: Any
    data: Any
    """Makes a dataset of a number of rows."""
    batch_size: int
    steps: int
    mixed: bool
    targets: dict[str, float]
    """The least multiple of each other contender's speed."""


LAUNCH_BOUND = {LIGHTNING: 3.0, EAGER: 2.0}
FULL = {
    "MLP": Work(networks.mlp, lambda rows: networks.labelled(rows, 32), 32, 3000, False, LAUNCH_BOUND),
    "ResNet-18": Work(networks.resnet18, lambda rows: networks.labelled(rows, 3, 32, 32), 64, 500, True, LAUNCH_BOUND),
    "GPT-2 size": Work(
        networks.Transformer, lambda rows: networks.text(rows, 50304, 1024), 8, 100, True, {COMPILED: 1}
    ),
}
TINY = {
    "MLP": FULL["MLP"]._replace(steps=3),
    "ResNet-18": FULL["ResNet-18"]._replace(network=partial(networks.resnet18, 2), batch_size=2, steps=3),
    "GPT-2 size": FULL["GPT-2 size"]._replace(
        network=partial(networks.Transformer, 64, 8, 16, 2, 1), data=lambda rows: networks.text(rows, 64, 8), steps=3
    ),
}


class Stopwatch:
    """Wall time of the steps after the warm-up, which takes in compiling and recording."""

    def __init__(self, device, warm_up, steps):
        self.device, self.marks, self.readings = device, (warm_up, warm_up + steps), []

    def before_step(self, index):
        if index in self.marks:
            if self.device == "cuda":
                torch.cuda.synchronize()
            self.readings.append(time.perf_counter())


def plain(work, loader, watch, compile=None):
    network, logged = work.network().to(watch.device), []
    optimizer = torch.optim.AdamW(network.parameters(), lr=1e-4)
    loss_of = networks.loss_of if compile is None else torch.compile(networks.loss_of, **compile)
    for index, batch in enumerate(loader):
        watch.before_step(index)
        with torch.autocast(watch.device, torch.bfloat16, enabled=work.mixed):
            loss = loss_of(network, [tensor.to(watch.device, non_blocking=True) for tensor in batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if (index + 1) % LOG_EVERY == 0:
            logged.append(loss.item())


def framework(package, work, loader, watch, **options):
    library = importlib.import_module(package)

    class Model(library.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = work.network()

        def on_train_batch_start(self, batch, batch_idx):
            watch.before_step(batch_idx)

        def training_step(self, batch, batch_idx):
            loss = networks.loss_of(self.network, batch)
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=1e-4)

    with tempfile.TemporaryDirectory() as folder:
        quiet = dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        options |= {"precision": "bf16-mixed" if work.mixed else "32-true", "logger": library.loggers.CSVLogger(folder)}
        library.Trainer(accelerator=watch.device, devices=1, max_epochs=1, **quiet, **options).fit(Model(), loader)


def measure(work, device, quick):
    """Seconds a step, for each contender."""
    options = {"backend": "eager"} if device == "cpu" else {}
    contenders = {
        OURS: partial(framework, "truestep", speed="max", compile=options or True),
        "truestep": partial(framework, "truestep"),
        LIGHTNING: partial(framework, "lightning.pytorch"),
        EAGER: plain,
        COMPILED: partial(plain, compile=options),
    }
    warm_up, rounds = (3, 1) if quick else (20, 3)
    loader = DataLoader(work.data((warm_up + work.steps + 1) * work.batch_size), work.batch_size, shuffle=True)

    def trial(contender):
        torch.compiler.reset()
        torch.manual_seed(0)
        contender(work, loader, watch := Stopwatch(device, warm_up, work.steps))
        began, ended = watch.readings
        return (ended - began) / work.steps

    return page.quickest({name: partial(trial, contender) for name, contender in contenders.items()}, rounds)


def main():
    quick, device = page.arguments(__doc__).quick, "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not quick:
        raise SystemExit(f"torch {torch.__version__} finds no CUDA device. `--quick` tries the programs on the CPU.")
    page.silence()
    torch.set_num_threads(1)
    rows = []
    for model, work in (TINY if quick else FULL).items():
        seconds = measure(work, device, quick)
        ratios = {other: seconds[other] / seconds[OURS] for other in work.targets}
        found = "; ".join(f"{other}: {ratio:.2f}x of {work.targets[other]:g}x" for other, ratio in ratios.items())
        met = all(ratio >= work.targets[other] for other, ratio in ratios.items())
        verdict = "too small to judge" if quick else page.verdict(met)
        rows.append([model, *(f"{step * 1e3:.3f} ms" for step in seconds.values()), found, verdict])
    table = page.table(("Model", *seconds, "Speed against", ""), rows)
    name = torch.cuda.get_device_name() if device == "cuda" else None
    page.publish("gpu", f"{table}\n\n{page.machine('lightning', device=name)}", quick)


if __name__ == "__main__":
    main()
