"""Checks on the text of a config, before jsonargparse reads it."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from truestep.core.hparams_yaml import _Loader

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 20_000


class RefusedConfig(BaseException):
    """Not an Exception, which jsonargparse would take as a reason to try the text as another type."""


class _Counter(_Loader):
    def _check_limits(self) -> None:
        if self.deepest > MAX_DEPTH:
            raise ValueError(f"it nests deeper than {MAX_DEPTH} levels")
        if self.values > MAX_VALUES:
            raise ValueError(f"it holds more than {MAX_VALUES:,} values, counting each use of an alias")


def checked(load: Callable[..., Any]) -> Callable[..., Any]:
    """The loader, refusing text that is too large or deep or that sets a key twice."""

    def check_and_load(text: str, **options: Any) -> Any:
        try:
            if len(text) > MAX_BYTES:
                raise ValueError(f"it is larger than {MAX_BYTES // 2**20} MiB")
            with suppress(yaml.YAMLError):  # It may be another format; if not, the loader says what is wrong.
                _Counter(text.expandtabs(1).encode(errors="replace")).get_single_node()
        except ValueError as error:
            raise RefusedConfig(str(error), text) from None
        return load(text.removeprefix("\ufeff"), **options)

    return check_and_load


def text_of(path: str) -> str:
    """The start of a config file, as far as it can be read."""
    with suppress(OSError), Path(path).open(encoding="utf-8", errors="replace") as file:
        return file.read(MAX_BYTES + 1)
    return ""


def invisible_faults(path: str) -> str:
    """Sentences on the characters in the file that look like spaces, and that YAML does not take for them."""
    text, faults = text_of(path), {r"^ *\t": "is indented with a tab", r"(^ *|[:-])\xa0": "has a no-break space"}
    found = ((re.search(pattern, text, re.MULTILINE), fault) for pattern, fault in faults.items())
    return "".join(f" Line {text.count(chr(10), 0, at.start()) + 1} {fault}." for at, fault in found if at)


def files_that_set(message: str, files: Iterable[str]) -> list[str]:
    """The files that hold the last key that an error message quotes, or failing that, an earlier one."""
    texts = {path: text_of(path) for path in files}
    for key in reversed(re.findall(r"""["'`](?:[\w+]+\.)*(\w+)\+?["'`=]""", message)):
        if found := [path for path, text in texts.items() if re.search(rf"""\b{key}\+?["']?\s*:""", text)]:
            return found
    return []
