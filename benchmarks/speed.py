"""Time truestep beside Lightning, Ignite, Accelerate and a plain loop on one thread, for docs/performance.md.

python benchmarks/speed.py [--quick]
"""

import compileall
import contextlib
import io
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import networks
import page
import torch
from contenders import Accelerate, Framework, Ignite, Plain
from matplotlib.figure import Figure
from torch.utils.data import DataLoader

BATCH_SIZE = 32
OURS, MAX, LIGHTNING, PLAIN = "truestep", 'truestep `"max"`', "Lightning", "Plain loop"
CONTENDERS = {
    OURS: Framework("truestep"),
    MAX: Framework("truestep", speed="max"),
    LIGHTNING: Framework("lightning.pytorch"),
    "Ignite": Ignite(),
    "Accelerate": Accelerate(),
    PLAIN: Plain(),
}
MODELS = {  # The network, its data for a number of rows, and the batches of the usual size.
    "MLP": (networks.mlp, lambda rows: networks.labelled(rows, 32), 300),
    "Convnet": (networks.convnet, lambda rows: networks.labelled(rows, 3, 16, 16), 60),
    "Transformer": (partial(networks.Transformer, 64, 16, 32, 2, 2), lambda rows: networks.text(rows, 64, 16), 60),
}
TASKS = ("fit", "validate", "predict", "resume", "lr_find", "scale_batch_size")
ROUNDS = {1: 7, 10: 3}  # By size.
IMPORTS = {
    OURS: "from truestep import Trainer",
    LIGHTNING: "from lightning.pytorch import Trainer",
    "Ignite": "from ignite.engine import Engine",
    "Accelerate": "from accelerate import Accelerator",
}


def measure(task, make_network, dataset, rounds):
    """CPU seconds of the whole call, for each contender that has it."""
    loader = DataLoader(dataset, BATCH_SIZE, shuffle=task not in ("validate", "predict"))
    steps = (len(loader) // 2,) if task in ("resume", "lr_find") else ()
    trained = {}

    def trial(name, method, folder):
        torch.manual_seed(0)
        trained[name] = network = make_network()
        with contextlib.redirect_stderr(io.StringIO()):  # The rate finders draw bars.
            began = time.process_time()
            getattr(CONTENDERS[name], method)(network, loader, folder, *steps)
            return time.process_time() - began

    with contextlib.ExitStack() as stack:
        trials = {}
        for name, contender in CONTENDERS.items():
            if hasattr(contender, task):
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                trials[name] = partial(trial, name, task, folder)
                if task == "resume":
                    trial(name, "interrupt", folder)
        seconds = page.quickest(trials, rounds)
    if task == "fit":
        for other in (PLAIN, LIGHTNING):
            torch.testing.assert_close(trained[OURS].state_dict(), trained[other].state_dict(), rtol=0, atol=0)
    return seconds


def import_seconds(statement):
    program = f"import time, torch; began = time.process_time(); {statement}; print(time.process_time() - began)"
    return float(subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout)


def cells(seconds):
    def cell(name):
        ratio = f" ({seconds[name] / seconds[PLAIN]:.2f})" if PLAIN in seconds else ""
        return f"{seconds[name] * 1e3:,.0f}{ratio}"

    return [cell(name) if name in seconds else "" for name in CONTENDERS]


def targets(results, imports, sizes):
    """A row for each target, with the speed ratio found at each size."""
    wanted = [
        ("MLP", "fit", OURS, PLAIN, 1.0),
        ("MLP", "fit", OURS, LIGHTNING, 2.5),
        ("MLP", "validate", OURS, LIGHTNING, 3.0),
        ("MLP", "predict", OURS, LIGHTNING, 3.0),
        ("Convnet", "fit", OURS, PLAIN, 1 / 1.03),
        ("Transformer", "fit", OURS, PLAIN, 1 / 1.03),
        ("MLP", "fit", MAX, PLAIN, 1.5),
    ]
    for model, task, name, other, least in wanted:
        ratios = [results[model, task, size][other] / results[model, task, size][name] for size in sizes]
        found = ", ".join(f"{ratio:.2f}x" for ratio in ratios)
        yield f"{model}, {task}", name, other, f"{least:.2f}x", found, page.verdict(min(ratios) >= least)
    ratio = imports[LIGHTNING] / imports[OURS]
    yield "Import", OURS, LIGHTNING, "10.00x", f"{ratio:.2f}x", page.verdict(ratio >= 10)


def chart(results, size, path):
    figure = Figure(figsize=(10, 5.5), layout="constrained")
    colours = ["#1764ab", "#0b3566"] + ["#a0a6ad"] * (len(CONTENDERS) - 2)
    names = [name.replace("`", "") for name in CONTENDERS]
    for task, row in zip(TASKS, figure.subplots(3, len(MODELS), sharex=True, sharey=True), strict=False):
        for model, axes in zip(MODELS, row, strict=True):
            seconds = results[model, task, size]
            bars = axes.barh(names, [seconds[PLAIN] / seconds[name] for name in CONTENDERS], color=colours)
            axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
            axes.axvline(1, color="#d0d4d8", linewidth=1, zorder=0)
            axes.set_title(f"{model}, {task}", fontsize=10)
            axes.margins(x=0.15)
            axes.yaxis.set_inverted(True)
            axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Speed as a multiple of the plain loop's; longer is faster", fontsize=10)
    figure.savefig(path, dpi=110)


def main():
    quick = page.arguments(__doc__).quick
    page.silence()
    torch.set_num_threads(1)
    sizes = {1: 2} if quick else ROUNDS
    results, rows = {}, []
    for model, (make_network, make_data, batches) in MODELS.items():
        for task in TASKS:
            for size, rounds in sizes.items():
                torch.manual_seed(0)
                dataset = make_data(batches * size * BATCH_SIZE)
                results[model, task, size] = seconds = measure(task, make_network, dataset, rounds)
                rows.append([model, task, f"{batches * size:,}", *cells(seconds)])
                print(*rows[-1], sep="  ", file=sys.stderr)
    compileall.compile_dir(Path(CONTENDERS[OURS].library.__file__).parent, quiet=1)  # As pip did for the others.
    imports = page.quickest({name: partial(import_seconds, line) for name, line in IMPORTS.items()}, 1 if quick else 2)
    rows.append(["", "import, beyond torch", "", *cells(imports)])
    header = ("Work", "Speed of", "Against", "At least", "Found, by size", "")
    page.publish("targets", page.table(header, targets(results, imports, sizes)), quick)
    table = page.table(("Model", "Call", "Batches", *CONTENDERS), rows)
    page.publish("speed", f"{table}\n\n{page.machine('lightning', 'pytorch-ignite', 'accelerate')}", quick)
    if not quick:
        chart(results, max(sizes), page.DOCS / "images" / "speed.png")


if __name__ == "__main__":
    main()
