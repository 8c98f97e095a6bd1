"""`truestep report DIR...`: runs on one HTML page that needs no other file and has no script."""

import argparse
import math
import sys
from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files
from pathlib import Path

from truestep.checkpoint.atomic import replacing
from truestep.commands.charts import DASHES, Line, chart
from truestep.commands.run_logs import ACTIVITIES, RunLog, find_runs, read_run

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8c6d31", "#7b52ab")
_KEY = (
    "Under each chart, ◇ is a validation and ■ a save. A dashed upright line is a resume, and ✕ a value that is not "
    "finite. A long curve shows local means, in a band from the least value to the greatest."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", metavar="DIR", nargs="+", type=Path, help="a log folder, a folder of them, or a CSV log"
    )
    parser.add_argument("-o", "--output", default="report.html", help="the page to write (default: %(default)s)")


def main(args: argparse.Namespace) -> None:
    if not args.output.lower().endswith((".html", ".htm")):
        raise ValueError(f"The output's name should end in .html, but is {args.output}.")
    paths = {path.resolve(): path for given in args.runs for path in find_runs(given)}
    runs = [read_run(path) for path in paths.values()]
    with replacing(args.output) as file:
        file.write(page(runs).encode(errors="replace"))
    for run in runs:
        sys.stderr.writelines(f"{run.name}: {note}\n" for note in run.notes)
    print(f"Wrote {args.output}.")


def page(runs: Sequence[RunLog]) -> str:
    """The whole page. All that comes from a log is escaped."""
    style = files("truestep.commands").joinpath("report.css").read_text()
    overview, notes = [], []
    for index, run in enumerate(runs):
        colour = _COLOURS[index] if index < len(_COLOURS) else f"hsl({index * 137 % 360} 60% 45%)"
        style += f".run{index}{{color:{colour}}}body:has(#run{index}:not(:checked)) g.run{index}{{display:none}}"
        switch = f'<input type="checkbox" id="run{index}" checked> {escape(run.name)}'
        counts = [
            f"{len(run.marks[kind]):,}" if kind in run.marks else "?" for kind in ("validation", "save", "resume")
        ]
        overview.append([f'<label class="run{index}">{switch}</label>', escape(run.status), f"{run.last_step:,.0f}"])
        overview[-1] += counts
        notes += [f"<li>{escape(run.name)}: {escape(note)}</li>" for note in run.notes]
    header = ["Run", "Status", "Last step", "Validations", "Saves", "Resumes"]
    names = {name for run in runs for name in run.curves}
    losses = sorted(name for name in names if "loss" in name.lower())
    figures = [_figure(name, runs) for name in (*losses, None, *sorted(names.difference(losses)))]
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"<title>Training report</title><style>{style}</style><h1>Training report</h1>"
        f"{_table(header, overview)}<ul>{''.join(notes)}</ul>"
        f"<h2>Where the time went</h2>{_times(runs)}<h2>Curves</h2><p>{_KEY}</p><main>{''.join(figures)}</main></html>"
    )


def _figure(name: str | None, runs: Sequence[RunLog]) -> str:
    """One logged value of every run that has it, or without a name their learning rates."""
    lines, rows = [], []
    for index, run in enumerate(runs):
        curves = run.rates if name is None else {"": run.curves[name]} if name in run.curves else {}
        for dash, (group, (steps, values)) in enumerate(curves.items()):
            lines.append(Line(index, steps, values, dash, run.last_step if name is None else None))
            finite = list(filter(math.isfinite, values)) or [math.nan]
            sample = (
                f'<svg viewBox="0 0 24 8"><path class="line" stroke-dasharray="{DASHES[dash % 4]}" d="M0 4h24"/></svg>'
            )
            label = escape(f"{run.name}: {group}" if group else run.name)
            rows.append([f'<span class="run{index}">{sample} {label}</span>', f"{len(values):,}"])
            rows[-1] += [f"{value:.5g}" for value in (values[-1], min(finite), max(finite))]
    if not lines:
        return ""
    last_step = max(runs[line.run].last_step for line in lines)
    drawing = chart(lines, {line.run: runs[line.run].marks for line in lines}, last_step)
    table = _table(["", "Values", "Last", "Least", "Greatest"], rows)
    return (
        f"<figure><figcaption>{'Learning rate' if name is None else escape(name)}</figcaption>{drawing}{table}</figure>"
    )


def _times(runs: Sequence[RunLog]) -> str:
    rows = []
    for index, run in enumerate(runs):
        if (total := sum(run.seconds.values())) > 0:
            shares = {name: run.seconds[name] / total for name in ACTIVITIES}
            bar = "".join(f'<i class="{name}" style="width:{share:.1%}"></i>' for name, share in shares.items())
            cells = [f"{run.seconds[name]:,.2f} s ({share:.0%})" for name, share in shares.items()]
            rows.append(
                [f'<span class="run{index}">{escape(run.name)}</span>', *cells, f'<div class="bar">{bar}</div>']
            )
    header = ["Run", *(f'<i class="{name}"></i> {name.capitalize()}' for name in ACTIVITIES), ""]
    return _table(header, rows) if rows else "<p>None of these runs recorded its times.</p>"


def _table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    body = "".join(f"<tr><td>{'<td>'.join(row)}" for row in rows)
    return f"<table><tr><th>{'<th>'.join(header)}{body}</table>"
