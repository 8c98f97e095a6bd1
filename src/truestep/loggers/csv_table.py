"""metrics.csv: appending rows, adding columns, and going back to an earlier state.

Cells are carried as the bytes that stand in the file, so a rewrite changes none of them.
"""

import io
import itertools
import os
import re
import weakref
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO

from truestep.checkpoint.atomic import Sink, replacing
from truestep.core.csv_cells import as_text, from_text
from truestep.loggers.files import side_files
from truestep.loggers.logger import Position
from truestep.utilities.cloud_io import get_filesystem

_END = b"\r\n"
_CELL = re.compile(rb'((?:"[^"]*"|[^,"])*),')
_NEEDS_QUOTES = re.compile(r'[,"\r\n]')


def _cell(value: Any) -> str:
    if type(value) is float or type(value) is int:
        return repr(value)
    text = "" if value is None else as_text(str(value))
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def _line(values: Iterable[Any]) -> bytes:
    return ",".join(map(_cell, values)).encode(errors="backslashreplace") + _END


def _cells(record: bytes) -> list[bytes]:
    record = record.rstrip(_END)
    return _CELL.findall(record + b",") if b'"' in record else record.split(b",")


def _names(header: bytes) -> list[str]:
    cells = [cell.decode("utf-8-sig", errors="replace") for cell in _cells(header)] if header else []
    return [from_text(cell[1:-1].replace('""', '"') if cell.startswith('"') else cell) for cell in cells]


class _Reader:
    """The whole records of a file. What a kill left of a last one ends up in `torn`."""

    def __init__(self, file: BinaryIO) -> None:
        self.torn = b""
        self.records = self._split(file)
        self.header = next(self.records, b"")
        self.columns = _names(self.header)

    def _split(self, file: BinaryIO) -> Iterator[bytes]:
        lines, quotes = [], 0
        for line in file:
            lines.append(line)
            quotes += line.count(b'"')
            if quotes % 2 == 0 and line.endswith(b"\n"):
                yield b"".join(lines)
                lines.clear()
        self.torn = b"".join(lines)

    def lines(self, columns: Sequence[str]) -> Iterator[bytes]:
        """The file as it would be with these columns, header first."""
        yield _line(columns)
        places = {name: place for place, name in enumerate(self.columns)}
        picks = [places.get(name, -1) for name in columns]
        padding = [b""] * (len(self.columns) + 1)
        for record in self.records:
            cells = _cells(record) + padding
            yield b",".join([cells[pick] for pick in picks]) + _END

    def lines_up_to(self, position: Position) -> Iterator[bytes]:
        """The file as it was at `position`, if it is that file. Later records stay in `records`."""
        lines, size = self.lines(_names(position["header"].encode())), 0
        while size < position["size"] and (line := next(lines, b"")):
            size += len(line)
            yield line


class Table:
    """A local metrics.csv, kept open for appending."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.columns: list[str] = []
        self._known: set[str] = set()
        self._size = self._checksum = 0
        self._descriptor: int | None = None
        self._rewrite(())

    def append(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """Hand the rows to the operating system: all of them, or on an error none."""
        try:
            if not (self._is_current() and all(map(self._known.issuperset, rows))):
                self._rewrite([name for row in rows for name in row])
            assert self._descriptor is not None
            data = b"".join([_line(map(row.get, self.columns)) for row in rows])
            written = 0
            while written < len(data):
                written += os.write(self._descriptor, data[written:])
        except OSError as error:
            if self._descriptor is not None:
                os.ftruncate(self._descriptor, self._size)
            raise OSError(error.errno, error.strerror, self.path) from error
        self._size += len(data)
        self._checksum = zlib.crc32(data, self._checksum)

    def position(self) -> Position:
        """Make the file durable, and describe it."""
        if not self._is_current():
            self._rewrite(())
        if self._descriptor is not None:
            os.fsync(self._descriptor)
        return {"header": _line(self.columns).decode(), "size": self._size, "checksum": self._checksum}

    def close(self) -> None:
        if self._descriptor is not None:
            self._close_descriptor()
            self._descriptor = None

    def _is_current(self) -> bool:
        """False once something else, such as a copy of the logger, has changed or replaced the file."""
        if self._descriptor is None:
            return False
        status = os.fstat(self._descriptor)
        return status.st_nlink > 0 and status.st_size == self._size

    def _rewrite(self, new_names: Iterable[str]) -> None:
        """Open the file as it is on disk, with these columns added and without a torn last row."""
        self.close()
        self.columns, self._known, self._size, self._checksum = [], set(), 0, 0
        exists = os.path.exists(self.path)
        if not (exists or new_names):
            return
        with replacing(self.path) as draft, open(self.path if exists else os.devnull, "rb") as old:
            reader = _Reader(old)
            self.columns = sorted({*reader.columns, *new_names})
            self._size, self._checksum = _measure(reader.lines(self.columns) if self.columns else (), draft)
            _keep_dropped(self.path, reader)
        self._known = set(self.columns)
        self._descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0))
        self._close_descriptor = weakref.finalize(self, os.close, self._descriptor)


def _measure(lines: Iterable[bytes], copy: Sink | None = None) -> tuple[int, int]:
    size = checksum = 0
    for line in lines:
        size, checksum = size + len(line), zlib.crc32(line, checksum)
        if copy is not None:
            copy.write(line)
    return size, checksum


def _keep_dropped(path: str, reader: _Reader) -> None:
    """Write what is left in the reader to a side file."""
    first = next(reader.records, b"")
    if first or reader.torn:
        with replacing(side_files(f"{path}.dropped")[1]) as side:
            for record in itertools.chain([reader.header, first], reader.records):
                side.write(record)
            side.write(reader.torn)


def _open(path: str) -> BinaryIO:
    # A remote file's own readline() copies a whole block for each line.
    return io.BufferedReader(get_filesystem(path).open(path, "rb"))


def holds(path: str, position: Position) -> bool:
    """Whether the file begins with the rows that there were at `position`."""
    if not get_filesystem(path).exists(path):
        return not position["size"]
    with _open(path) as file:
        return _measure(_Reader(file).lines_up_to(position)) == (position["size"], position["checksum"])


def set_aside(path: str) -> str | None:
    """Move the whole file out of the way, if there is one, and return its new name."""
    fs = get_filesystem(path)
    if not fs.exists(path):
        return None
    side = side_files(f"{path}.old")[1]
    fs.mv(path, side)
    return side


def rewind(path: str, position: Position) -> bool:
    """Make the file what it was at `position`. False, with nothing changed, if this is another log."""
    # A run that was not a resume, such as a validation just before it, may have set the log aside.
    source = next((file for file in (path, *side_files(f"{path}.old")[0][::-1]) if holds(file, position)), None)
    if source is None:
        return False
    if source != path or not position["size"]:
        set_aside(path)
    if position["size"]:
        with replacing(path) as draft, _open(source) as file:
            reader = _Reader(file)
            _measure(reader.lines_up_to(position), draft)
            if source == path:
                _keep_dropped(path, reader)
    return True
