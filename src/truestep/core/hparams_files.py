"""Hyperparameters in files of their own: hparams.yaml, and a CSV file of keys and values."""

import ast
import contextlib
import csv
import importlib
import importlib.util
import io
import os
from argparse import Namespace
from collections.abc import Callable, Collection, Mapping
from typing import Any

from truestep.checkpoint.atomic import replacing
from truestep.core.csv_cells import as_text, from_text
from truestep.utilities.cloud_io import PathLike, get_filesystem
from truestep.utilities.exceptions import InvalidArgument

MAX_BYTES = 4 * 2**20

Hparams = Mapping[str, Any] | Namespace


def as_mapping(hparams: Hparams | None) -> Mapping[str, Any]:
    """Hyperparameters in any accepted form, by name."""
    if hparams is None:
        return {}
    if not isinstance(hparams, Mapping | Namespace):
        raise InvalidArgument(f"Expected hyperparameters in a dict or Namespace, received a {type(hparams).__name__}.")
    return vars(hparams) if isinstance(hparams, Namespace) else hparams


def save_hparams_to_yaml(config_yaml: PathLike, hparams: Hparams, use_omegaconf: bool = True) -> None:
    """Write hparams.yaml. With `use_omegaconf`, the interpolations of OmegaConf configs are resolved first."""
    from truestep.core import hparams_yaml

    _write(config_yaml, hparams_yaml.dump(as_mapping(hparams), resolve=use_omegaconf))


def load_hparams_from_yaml(config_yaml: PathLike, use_omegaconf: bool = True) -> Any:
    """Read hparams.yaml without running code: a dict, or with `use_omegaconf` a DictConfig if one can hold it."""
    from truestep.core import hparams_yaml

    hparams = _read(config_yaml, hparams_yaml.parse)
    if use_omegaconf and importlib.util.find_spec("omegaconf"):
        omegaconf = importlib.import_module("omegaconf")
        with contextlib.suppress(omegaconf.errors.OmegaConfBaseException):
            return omegaconf.OmegaConf.create(hparams)
    return hparams


def save_hparams_to_tags_csv(tags_csv: PathLike, hparams: Hparams) -> None:
    """Write one `key,value` row for each hyperparameter."""
    text = io.StringIO()
    rows = [("key", "value"), *as_mapping(hparams).items()]
    csv.writer(text).writerows([as_text(_tag_text(cell)) for cell in row] for row in rows)
    _write(tags_csv, text.getvalue())


def load_hparams_from_tags_csv(tags_csv: PathLike) -> dict[str, Any]:
    """Read `key,value` rows. A value that is a Python literal becomes that value; any other stays text."""
    return _read(tags_csv, _parse_tags)


def read_hparams_file(path: PathLike, saved: Mapping[str, Any], skip: Collection[str]) -> dict[str, Any]:
    """Read either kind of file, for a checkpoint whose own hyperparameters are `saved`.

    A file cannot hold an enum, a class or a module, only a description. Where it describes exactly what the
    checkpoint holds, the checkpoint's object is used.
    """
    from truestep.core import hparams_yaml

    extension = os.path.splitext(path)[1].lower()
    describe: Callable[[Any], Any]
    if extension == ".csv":
        hparams, describe = load_hparams_from_tags_csv(path), _tag_text
    elif extension in (".yaml", ".yml"):
        hparams, describe = _read(path, lambda content: hparams_yaml.parse(content, skip)), hparams_yaml.plain
    else:
        raise InvalidArgument(f"`hparams_file` must end in .csv, .yml or .yaml, but received {os.fspath(path)!r}.")
    for key, value in hparams.items():
        if key in saved and type(described := describe(saved[key])) is type(value) and described == value:
            hparams[key] = saved[key]
    return hparams


def _write(path: PathLike, text: str) -> None:
    with replacing(path) as sink:
        sink.write(text.encode())


def _read(path: PathLike, parse: Callable[[bytes], dict[str, Any]]) -> dict[str, Any]:
    path = os.fspath(path)
    with get_filesystem(path).open(path, "rb") as file:
        content = file.read(MAX_BYTES + 1)
    try:
        if len(content) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES // 2**20} MiB")
        return parse(content)
    except (ValueError, csv.Error) as error:
        raise InvalidArgument(f"Cannot read hyperparameters from {path}: {error}.") from error


def _tag_text(value: Any) -> str:
    return "" if value is None else str(value)


def _parse_tags(content: bytes) -> dict[str, Any]:
    try:
        reader = csv.reader(io.StringIO(content.decode("utf-8-sig"), newline=""), skipinitialspace=True, strict=True)
    except UnicodeDecodeError as error:
        raise ValueError(f"it is not UTF-8 text ({error}). Save it as CSV UTF-8") from error
    rows = (row for row in reader if any(cell.strip() for cell in row))
    header = next(rows, [])
    if [cell.strip().lower() for cell in header if cell.strip()] != ["key", "value"] or not header[0].strip():
        raise ValueError(f"expected the header `key,value`, with a comma, but found {','.join(header)[:80]!r}")
    hparams = {}
    for row in rows:
        key = from_text(row[0].strip())
        if len(row) < 2 or any(cell.strip() for cell in row[2:]):
            raise ValueError(f"line {reader.line_num} has {len(row)} cells, not 2. Put a value with commas in quotes")
        if key in hparams:
            raise ValueError(f"line {reader.line_num} sets {key!r} a second time")
        hparams[key] = _literal(from_text(row[1]))
    return hparams


def _literal(cell: str) -> Any:
    word = cell.strip().lower()
    if word in ("true", "false"):  # Spreadsheets save these in capitals.
        return word == "true"
    if word in ("inf", "-inf", "nan"):
        return float(word)
    try:
        return ast.literal_eval(cell)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return cell
