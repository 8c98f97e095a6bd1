"""Reading what a run left in its log folder: metrics.csv or TensorBoard's files, and events.jsonl."""

import csv
import json
import math
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from itertools import compress, islice
from pathlib import Path
from typing import Any

from truestep.core.csv_cells import from_text

Curve = tuple[Sequence[float], Sequence[float]]
"""Steps, and the value at each."""

ACTIVITIES = ("data", "step", "validation", "saving")
_LOG_FILES = ("metrics.csv", "events.jsonl", "events.out.tfevents.*")
_NUMBER = re.compile(r"\s*[+-]?((\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?|inf|nan)\s*", re.IGNORECASE | re.ASCII)
_RATE = re.compile(r"(.*[/-])?lr-(?!.*-(momentum|weight_decay)$)")
_VALIDATION = re.compile(r"(.*[/_])?(val|valid|validation)([/_-]|$)(?!.*step(/dataloader_idx_\d+)?$)", re.IGNORECASE)


@dataclass
class RunLog:
    name: str
    curves: dict[str, Curve] = field(default_factory=dict)
    rates: dict[str, Curve] = field(default_factory=dict)
    marks: dict[str, list[float]] = field(default_factory=dict)
    """The steps of each "validation", "save" and "resume"."""
    seconds: Counter[str] = field(default_factory=Counter)
    status: str = "not recorded"
    notes: list[str] = field(default_factory=list)

    @property
    def last_step(self) -> float:
        """On-step validation values are left out, since they count batches of their own."""
        curves = (*(curve for name, curve in self.curves.items() if not _counts_itself(name)), *self.rates.values())
        return max([steps[-1] for steps, _ in curves] + [max(at, default=0) for at in self.marks.values()], default=0)


def find_runs(given: Path) -> list[Path]:
    """A CSV file itself, or the log folders in and under a folder, version_2 before version_10."""
    if not given.exists():
        raise FileNotFoundError(f"{given} does not exist.")
    if not given.is_dir():
        return [given]
    if not (folders := {path.parent for pattern in _LOG_FILES for path in given.rglob(pattern)}):
        raise ValueError(f"{given} holds no logs: neither it nor a folder under it has {', '.join(_LOG_FILES)}.")
    return sorted(folders, key=lambda folder: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(folder)))


def read_run(path: Path) -> RunLog:
    """Read a log folder or a CSV file. What had to be left out is said in `notes`."""
    run, table = RunLog(str(path)), path / "metrics.csv" if path.is_dir() else path
    try:
        curves = _read_table(table, run.notes) if table.exists() else _read_tensorboard(path, run.notes)
    except (UnicodeError, csv.Error) as error:
        raise ValueError(f"{table} is not a CSV file in UTF-8: {error}.") from None
    for name, (steps, values) in sorted(curves.items()):
        if list(steps) != sorted(steps):
            run.notes.append(f"The steps of {name!r} go back. All of its values are drawn, in the order of the steps.")
            steps, values = zip(*sorted(zip(steps, values, strict=True), key=lambda point: point[0]), strict=True)
        if steps and name != "epoch":
            (run.rates if _RATE.match(name) else run.curves)[name] = steps, values
    if path.is_dir() and (path / "events.jsonl").exists():
        _read_events(path / "events.jsonl", run)
    else:
        validated = [steps for name, (steps, _) in run.curves.items() if _VALIDATION.match(name)]
        run.marks["validation"] = sorted(set().union(*validated))
        run.notes.append("With no events.jsonl, validations are inferred from names such as val_loss.")
    return run


def _counts_itself(name: str) -> bool:
    return bool(re.match(r"(val|test).*_step(/dataloader_idx_\d+)?$", name))


def _read_table(path: Path, notes: list[str]) -> dict[str, Curve]:
    with open(path, encoding="utf-8-sig", newline="") as file:
        rows = _whole_rows(file, path, notes)
        names = [from_text(cell.strip()) for cell in next(rows, [])]
        names = names if "step" in names else ["step" if name.lower() == "step" else name for name in names]
        if "step" not in names or len(set(names)) < len(names):
            raise ValueError(
                f'{path} should start with distinct column names, "step" among them, but '
                + (f"starts with {str(names)[:200]}." if names else "is empty.")
            )
        curves = {name: (array("d"), array("d")) for name in names if name != "step"}
        texts: dict[str, str] = {}
        while chunk := list(islice(rows, 500)):  # Whole columns at a time keep the work out of Python's loop.
            columns = dict(zip(names, zip(*chunk, strict=True), strict=True))
            try:
                steps = list(map(float, columns["step"]))
                math.floor(sum(steps))
            except (ValueError, OverflowError) as error:
                raise ValueError(f'{path} has a row whose "step" is not a number: {error}.') from None
            for name, (at, values) in curves.items():
                cells: Sequence[str] = columns[name]
                try:
                    numbers = list(map(float, filter(None, cells)))
                except ValueError:
                    cells = [cell if _NUMBER.fullmatch(cell) else "" for cell in cells]
                    step, text = next((s, a) for s, a, b in zip(steps, columns[name], cells, strict=True) if a != b)
                    texts.setdefault(name, f"{text[:60]!r} at step {step:.0f}")
                    numbers = list(map(float, filter(None, cells)))
                values.extend(numbers)
                at.extend(compress(steps, cells))
    notes += [f"Cells of {name!r} that are not numbers are left out, first {first}." for name, first in texts.items()]
    return dict(curves)


def _whole_rows(file: Any, path: Path, notes: list[str]) -> Iterator[list[str]]:
    """The header and the rows. A spreadsheet that writes semicolons writes decimal commas."""
    delimiter = max(",;\t", key=file.readline().count)
    file.seek(0)
    reader, width = csv.reader(file, delimiter=delimiter, strict=True, skipinitialspace=True), 0
    for row in filter(any, reader):
        if len(row) == (width := width or len(row)):
            yield [cell.replace(",", ".") for cell in row] if delimiter == ";" and reader.line_num > 1 else row
        elif (line := reader.line_num) and len(row) < width and not any(map(any, reader)):
            notes.append(f"Line {line}, the last, is cut off and left out.")
        else:
            raise ValueError(f"{path} has {len(row)} cells in line {line}, and {width} in its header.")


def _read_tensorboard(folder: Path, notes: list[str]) -> dict[str, Curve]:
    if not any(folder.glob(_LOG_FILES[2])):
        notes.append("There is no metrics.csv, and so no curve of a logged value.")
        return {}
    if find_spec("tensorboard") is None:
        raise ValueError(f"{folder} holds TensorBoard's files. To read them: pip install tensorboard")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    found = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    points = {tag: found.Scalars(tag) for tag in found.Tags()["scalars"] if tag != "hp_metric"}
    return {tag: ([point.step for point in each], [point.value for point in each]) for tag, each in points.items()}


def _read_events(path: Path, run: RunLog) -> None:
    kept: list[dict[str, Any]] = []
    spent: list[dict[str, float]] = [{}]
    # A line that a kill cut off may have the next process's first event right behind it.
    for piece in filter(bytes.strip, re.split(rb'\n|(?=\{"event")', path.read_bytes().removeprefix(b"\xef\xbb\xbf"))):
        try:
            event = json.loads(piece)
        except (ValueError, RecursionError):
            run.notes.append(f"A cut-off or damaged line of events.jsonl is left out: {piece[:60]!r}.")
            continue
        try:
            kind, reached = event["event"], int(event["global_step"])
            if kind == "start":
                kept = [earlier for earlier in kept if earlier["reached"] <= reached]
                kind, run.status = "resume" if event["resumed"] else kind, "running, or killed"
                spent.append({})
            elif "seconds" in event:
                spent[-1] = {name: float(event["seconds"][name]) for name in ACTIVITIES}
            if kind == "end":  # No update used the rates that were set after the last one.
                run.status = str(event["status"])
                kept = [earlier for earlier in kept if not earlier["rates"] or earlier["reached"] < reached]
            rates = [float(rate) for rate in event.get("rates", ())]
            kept.append({"kind": kind, "step": int(event["step"]), "reached": reached, "rates": rates})
        except (LookupError, TypeError, ValueError, OverflowError) as error:
            raise ValueError(
                f"{path} has a line that is not an event of truestep's ({error!r}): {piece[:200]!r}"
            ) from None
    for process in spent:
        run.seconds.update(process)
    for kind in ("validation", "save", "resume"):
        run.marks[kind] = sorted({event["step"] for event in kept if event["kind"] == kind})
    groups: dict[int, dict[float, float]] = defaultdict(dict)
    for event in sorted(kept, key=lambda event: event["step"]):
        for index, rate in enumerate(event["rates"]):
            groups[index][event["step"]] = rate
    run.rates = {f"group {index}": (list(at), list(at.values())) for index, at in groups.items()} or run.rates
