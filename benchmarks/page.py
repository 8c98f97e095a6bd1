"""What the benchmarks share: the way of timing, and the tables of docs/performance.md."""

import argparse
import gc
import logging
import platform
import re
import warnings
from importlib.metadata import version
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"


def arguments(description, **flags):
    """The command line: `--quick`, and a flag for each keyword, with that help."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="a short trial that prints and leaves the docs alone")
    for flag, text in flags.items():
        parser.add_argument(f"--{flag}", action="store_true", help=text)
    return parser.parse_args()


def silence():
    logging.disable()
    warnings.simplefilter("ignore")


def quickest(trials, rounds):
    """The least seconds that each trial returns. They take turns, and each round begins one further on."""
    names, seconds = list(trials), {name: [] for name in trials}
    gc.collect()
    gc.freeze()  # Or one library pays for walking the objects that the others imported.
    for first in range(rounds):
        for offset in range(len(names)):
            name = names[(first + offset) % len(names)]
            gc.collect()
            seconds[name].append(trials[name]())
    gc.unfreeze()
    return {name: min(found) for name, found in seconds.items()}


def table(header, rows):
    lines = [f"| {' | '.join(map(str, cells))} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def verdict(met):
    return "met" if met else "**missed**"


def machine(*packages, device=None):
    """A sentence that names the hardware and the versions."""
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    processor = named[1] if named else platform.processor()
    versions = ", ".join(f"{package} {version(package)}" for package in ("torch", *packages))
    return (
        f"Measured on {f'{device} with ' if device else ''}{processor}; Python {platform.python_version()}, {versions}."
    )


def publish(section, text, quick=False, path=DOCS / "performance.md"):
    """Print the text and, unless it comes from a quick trial, put it between the section's markers."""
    print(f"\n{text}", flush=True)
    if quick:
        return
    begin, end = f"<!-- {section} -->", f"<!-- /{section} -->"
    before, _, rest = path.read_text(encoding="utf-8").partition(begin)
    _, found, after = rest.partition(end)
    if not found:
        raise SystemExit(f"{path} has no section between {begin} and {end}.")
    path.write_text(f"{before}{begin}\n{text.strip()}\n{end}{after}", encoding="utf-8")
