"""Filling in a checkpoint's file name."""

import re
import string
from collections.abc import Mapping
from pathlib import PureWindowsPath
from typing import Any

from torch import Tensor

from truestep.utilities.exceptions import InvalidArgument


def fields_of(template: str) -> list[str]:
    """The names in a template's braces. Refuses a template that is malformed, or that leads out of its folder."""
    try:
        parts = list(string.Formatter().parse(template))
    except ValueError as error:
        raise InvalidArgument(
            f"`filename={template!r}` is not a template such as '{{epoch}}-{{loss:.2f}}': {error}."
        ) from None
    path = PureWindowsPath("".join(text + ("" if name is None else "x") for text, name, _, _ in parts))
    if path.root or ".." in path.parts:
        raise InvalidArgument(f"`filename={template!r}` leads out of the checkpoints' folder. Give that in `dirpath`.")
    return [name for _, name, _, _ in parts if name is not None]


def fill_in(template: str, values: Mapping[str, Any], equals: str | None) -> str:
    """Replace each field with its value, or with 0 when there is none. With `equals`, the name goes before it."""
    pieces = []
    for text, name, spec, _ in string.Formatter().parse(template):
        pieces.append(text)
        if name is not None:
            value = values.get(name, 0)
            number = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
            pieces.append(("" if equals is None else name + equals) + format(number, spec or ""))
    # A slash in a metric's name makes a subfolder, but no name may lead upwards.
    segments = re.split(r"[/\\]", "".join(pieces))
    return "/".join("__" if segment == ".." else segment for segment in segments if segment)
