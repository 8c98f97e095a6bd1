"""The table of results that `validate` and `test` print."""

import re
import shutil
import sys
import textwrap
from itertools import zip_longest
from typing import IO

GAP = "   "


def encodable(text: str, stream: IO[str]) -> str:
    """`text`, with what the stream's encoding lacks written as escapes."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _row_name(name: str, found: dict[str, float]) -> str:
    """The column says which loader it is, so the name need not, unless that would hide another metric."""
    short = re.sub(r"/dataloader_idx_\d+$", "", name)
    return encodable(name if short in found else short, sys.stdout)


def print_results(results: list[dict[str, float]], stage: str) -> None:
    """Print a row for each metric and a column for each loader. Columns that do not fit go into further tables."""
    loaders = [{_row_name(name, found): str(value) for name, value in found.items()} for found in results]
    names = sorted({name for loader in loaders for name in loader})
    if not names:
        return
    labels = [f"{stage.capitalize()} metric", *names]
    columns = [[f"DataLoader {i}", *(loader.get(name, "") for name in names)] for i, loader in enumerate(loaders)]
    value_width = max(len(cell) for column in columns for cell in column)
    screen = shutil.get_terminal_size((120, 24)).columns
    # Names wrap to make room. Numbers never do, so that they can be read and copied whole.
    label_width = min(max(map(len, labels)), max(screen - value_width - len(GAP), 10))
    at_once = max((screen - label_width) // (value_width + len(GAP)), 1)

    lines = []
    for first in range(0, len(columns), at_once):
        shown = columns[first : first + at_once]
        rule = "-" * (label_width + len(shown) * (value_width + len(GAP)))
        lines.append(rule)
        for row, (label, *cells) in enumerate(zip(labels, *shown, strict=True)):
            values = "".join(GAP + cell.rjust(value_width) for cell in cells)
            for left, right in zip_longest(textwrap.wrap(label, label_width), [values], fillvalue=""):
                lines.append((left.ljust(label_width) + right).rstrip())
            if row in (0, len(names)):
                lines.append(rule)
    print("\n".join(lines))
