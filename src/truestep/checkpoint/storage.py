"""Checkpoint files: saved whole or not at all, and loaded only if they are undamaged and harmless."""

import errno
import importlib
import io
import mmap
import os
import pickle
import re
import shutil
import tarfile
import tempfile
import types
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO, Any, cast

import torch
from torch.utils.serialization import config as torch_config

from truestep.checkpoint import atomic, trust
from truestep.checkpoint.allowed import Refused
from truestep.checkpoint.integrity import ZIP_MAGIC, verify_archive
from truestep.checkpoint.unpickler import PickleModule
from truestep.utilities.cloud_io import PathLike, is_local, local_path, locate
from truestep.utilities.exceptions import InvalidArgument

_LEGACY_MAGIC = pickle.encode_long(torch.serialization.MAGIC_NUMBER)

META = "meta.pt"
"""The file that makes a folder a sharded checkpoint."""
_SHARDS = re.compile(r"shards-[0-9a-f]{12}")


class DamagedCheckpointError(RuntimeError):
    """The file is cut off, corrupted, or no checkpoint at all."""


class UntrustedCheckpointError(pickle.UnpicklingError):
    """The file holds objects that only `weights_only=False` may load."""


def save(checkpoint: dict[str, Any], path: PathLike, storage_options: Mapping[str, Any] | None = None) -> None:
    """Write `checkpoint` to a path or URL. On return it is whole and synced; on failure the old file is untouched.

    `storage_options` are the options of a URL's fsspec filesystem.
    """
    if storage_options is not None and (is_local(path) or not isinstance(storage_options, Mapping)):
        raise InvalidArgument(
            f"`storage_options` must be a dict of fsspec options for a URL, received a {type(storage_options).__name__}"
            f" for {os.fspath(path)}. Options of another kind need a `CheckpointIO` of your own."
        )
    pickles: list[io.BytesIO] = []

    class Pickler(pickle.Pickler):
        def __init__(self, file: io.BytesIO, protocol: int) -> None:
            super().__init__(file, protocol)
            pickles.append(file)

    module = types.SimpleNamespace(__name__="pickle", Pickler=Pickler)
    with (
        _naming("save", path),
        making_way(path, for_folder=False),
        atomic.replacing(path, **(storage_options or {})) as sink,
        cast(Any, torch_config).patch({"save.compute_crc32": True}),
    ):
        torch.save(checkpoint, cast(IO[bytes], sink), pickle_module=module)
    trust.note_saved(checkpoint, pickles.pop().getvalue(), os.fspath(path))


def load(
    path_or_file: PathLike | IO[bytes],
    map_location: Any = "cpu",
    weights_only: bool | None = None,
    *,
    lazy: bool = False,
) -> dict[str, Any]:
    """Read a checkpoint from a path, a URL or an open binary file, after verifying its checksums.

    Unless `weights_only` is False no code from the file runs; None also trusts what this process saved.
    `lazy` is for looking at the small entries: tensors, other than scalars, are neither read nor verified.
    """
    if weights_only is not None and not isinstance(weights_only, bool):
        raise InvalidArgument(f"`weights_only` must be True, False or None, received {weights_only!r}.")
    if os.environ.get("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "").lower() in ("1", "y", "yes", "true"):
        weights_only = True
    if isinstance(path_or_file, str | os.PathLike):
        name = os.fspath(path_or_file)
    elif hasattr(path_or_file, "read") and not isinstance(path_or_file, io.TextIOBase):
        name = str(getattr(path_or_file, "name", None) or f"<{type(path_or_file).__name__}>")
    else:
        raise InvalidArgument(
            f"A checkpoint is a path, a URL or a file open in binary mode, received {path_or_file!r}."
        )
    if _is_unfinished(path_or_file):
        raise DamagedCheckpointError(f"{name} is damaged, or was never finished: it has no {META}.")
    if is_folder(path_or_file):
        return _load_folder(name, map_location, weights_only, lazy)
    with _naming("load", name), _opened(path_or_file) as file:
        checkpoint = _read(file, name, map_location, PickleModule(weights_only), lazy)
    if not isinstance(checkpoint, Mapping):
        raise DamagedCheckpointError(f"{name} is not a checkpoint: it holds a {type(checkpoint).__name__}, not a dict.")
    return cast(dict[str, Any], checkpoint)


def is_folder(path: Any) -> bool:
    """Whether this is a sharded checkpoint."""
    if not isinstance(path, str | os.PathLike) or os.fspath(path).startswith(("http://", "https://")):
        return False
    return exists(os.path.join(path, META))


def _is_unfinished(path: Any) -> bool:
    """Whether this is a local folder with nothing but shards, as a first save leaves it if it is killed."""
    local = isinstance(path, str | os.PathLike) and is_local(path) and os.path.isdir(local_path(path))
    names = os.listdir(local_path(path)) if local else []
    return bool(names) and all(_SHARDS.fullmatch(name) or name.startswith(".truestep-") for name in names)


def is_placeholder(value: Any) -> bool:
    """Whether this entry of a `meta.pt` stands for a sharded tensor."""
    return isinstance(value, dict) and value.keys() == {"shard", "shape", "dtype", "like"}


@contextmanager
def making_way(path: PathLike, for_folder: bool) -> Iterator[None]:
    """No rename puts a folder in a file's place or the reverse, so the old one stands aside until the new is whole."""
    target = local_path(path).rstrip(os.sep) if is_local(path) else ""
    is_plain_folder = os.path.isdir(target) and not os.path.islink(target)
    if for_folder:
        in_the_way = os.path.lexists(target) and not is_plain_folder
    else:
        in_the_way = is_plain_folder and (is_folder(target) or _is_unfinished(target))
    if not in_the_way:
        yield
        return
    stem, extension = os.path.splitext(target)
    aside = f"{stem}-replaced-{os.urandom(4).hex()}{extension}"  # If the process is killed, "last" finds it there.
    os.rename(target, aside)
    try:
        yield
    except BaseException:
        with suppress(OSError):
            remove(target)
            os.rename(aside, target)
        raise
    remove(aside)


def remove_shards(path: PathLike, keep: str = "", options: Mapping[str, Any] | None = None) -> None:
    """Delete a sharded checkpoint's subfolders, other than `keep`."""
    filesystem, inner_path = locate(path, **(options or {}))
    for entry in filesystem.ls(inner_path, detail=False):
        if _SHARDS.fullmatch(name := os.path.basename(entry.rstrip("/"))) and name != keep:
            filesystem.rm(entry, recursive=True)


def _load_folder(path: str, map_location: Any, weights_only: bool | None, lazy: bool) -> dict[str, Any]:
    """A sharded checkpoint with whole tensors in host memory, or if `lazy` with placeholders."""
    meta = load(os.path.join(path, META), map_location, weights_only, lazy=lazy)
    if lazy:
        return meta
    shards = importlib.import_module("truestep.checkpoint.shards")  # It builds on this module, and is slow to import.
    shards.verify(meta, path)
    return cast(dict[str, Any], shards.fill(meta, path))


def copy(source: PathLike, target: PathLike) -> None:
    """Make `target` an independent copy of `source`, as safely as `save` would."""
    with (
        _naming(f"copy {os.fspath(source)} to", target),
        _streamed(source) as file,
        making_way(target, for_folder=False),
        atomic.replacing(target) as sink,
    ):
        while sink.error is None and (chunk := file.read(4 * atomic.PIECE)):
            sink.write(chunk)
            atomic.release_cache(file)


def link(source: PathLike, target: PathLike) -> None:
    """Make `target` a relative symbolic link to `source`. Remote storage has no links, so it gets a copy."""
    if not (is_local(source) and is_local(target)):
        copy(source, target)
        return
    source, target = local_path(source), local_path(target)
    with _naming(f"link {source} as", target):
        real_source = os.path.realpath(source, strict=True)
        # A link must never take the place of the file that it would point at.
        if real_source != os.path.join(os.path.realpath(os.path.dirname(target)), os.path.basename(target)):
            with making_way(target, for_folder=False):
                atomic.replace_with_link(real_source, target)


def remove(path: PathLike) -> None:
    """Delete a checkpoint, or the link to one. It is no error if it has gone already."""
    with _naming("remove", path), suppress(FileNotFoundError):
        if (is_folder(path) or _is_unfinished(path)) and not os.path.islink(path):
            remove(os.path.join(path, META))  # From here on it is no checkpoint, however much of it is left.
            remove_shards(path)
            filesystem, inner_path = locate(path)
            with suppress(OSError):  # Whatever else was put there stays.
                filesystem.rmdir(inner_path)
        elif is_local(path):
            os.unlink(local_path(path))
        else:
            filesystem, inner_path = locate(path)
            filesystem.rm_file(inner_path)


def exists(path: PathLike) -> bool:
    """Whether the name is taken, if only by a link that leads nowhere."""
    if is_local(path):
        return os.path.lexists(local_path(path)) and not _is_unfinished(path)
    filesystem, inner_path = locate(path)
    return bool(filesystem.exists(inner_path))


@contextmanager
def _naming(action: str, path: PathLike) -> Iterator[None]:
    """Put the file's name into any error, keeping its type where that can be done."""
    failed = f"Could not {action} the checkpoint {os.fspath(path)}"
    try:
        yield
    except (DamagedCheckpointError, UntrustedCheckpointError):
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        if isinstance(error, OSError):
            kind = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
            raise (kind(error.errno, f"{failed}: {cause}") if error.errno else kind(f"{failed}: {cause}")) from error
        if type(error).__module__ in ("builtins", "_pickle") and not isinstance(error, UnicodeError):
            raise type(error)(f"{failed}: {error}") from error
        raise RuntimeError(f"{failed}: {cause}") from error


def _streamed(path: PathLike) -> IO[bytes]:
    if is_local(path):
        return open(local_path(path), "rb")
    filesystem, inner_path = locate(path)
    return cast(IO[bytes], filesystem.open(inner_path, "rb", block_size=4 * atomic.PIECE))


@contextmanager
def _opened(source: PathLike | IO[bytes]) -> Iterator[IO[bytes]]:
    """A seekable file that starts with the checkpoint, so that the bytes verified are the bytes loaded."""
    if not isinstance(source, str | os.PathLike):
        if getattr(source, "seekable", bool)() and source.tell() == 0:
            yield source
        else:
            with tempfile.TemporaryFile() as spool:
                shutil.copyfileobj(source, spool)
                spool.seek(0)
                yield spool
    elif is_local(source):
        with _streamed(source) as file:
            yield file
    else:
        with tempfile.TemporaryDirectory() as folder:
            download = os.path.join(folder, "download")
            filesystem, inner_path = locate(source)
            filesystem.get_file(inner_path, download)
            with open(download, "rb") as file:
                yield file


def _read(file: IO[bytes], name: str, map_location: Any, pickle_module: PickleModule, lazy: bool) -> Any:
    # torch.load is bypassed because, given an unpickler, it would also run TorchScript and unpack tar archives.
    start = file.read(32)
    file.seek(0)
    reader = None
    try:
        if start.startswith(ZIP_MAGIC):
            verify_archive(file, tensors=not lazy)
            file.seek(0)
            archive: Any = torch._C.PyTorchFileReader(file)
            if archive.has_record("constants.pkl"):
                raise ValueError("it is a TorchScript archive")
            reader = archive
            mapped = _mapped(file) if lazy and type(file) is io.BufferedReader else None
            return torch.serialization._load(
                reader, map_location, pickle_module, overall_storage=mapped, encoding="utf-8"
            )
        if _LEGACY_MAGIC not in start or tarfile.is_tarfile(file):
            raise ValueError(f"it starts with {start!r}, as no file from torch.save does" if start else "it is empty")
        file.seek(0)
        return torch.serialization._legacy_load(file, map_location, pickle_module, encoding="utf-8")
    except Refused as refusal:
        raise UntrustedCheckpointError(
            f"{name} was not loaded, because it holds objects that could run code: {refusal}. If you trust where the"
            " file came from, pass `weights_only=False`. An enum loads without that once its module is imported."
        ) from None
    except Exception as error:
        if not _is_damage(error, verified=reader is not None):
            raise
        cause = "its end is missing or unreadable" if "not a zip file" in str(error) else str(error) or repr(error)
        raise DamagedCheckpointError(f"{name} is damaged or is not a checkpoint: {cause}.") from error


def _is_damage(error: Exception, verified: bool) -> bool:
    """Whether the file is at fault, not the disk, the memory, a missing module or a missing device."""
    if verified:
        return isinstance(error, pickle.UnpicklingError | EOFError) or any(
            sign in str(error) for sign in ("PytorchStreamReader", "inline_container")
        )
    if isinstance(error, OSError):
        return error.errno in (None, errno.EINVAL)  # A damaged offset ends in a seek before the file's start.
    return not isinstance(error, ImportError | MemoryError) and "map_location" not in str(error)


def _mapped(file: IO[bytes]) -> torch.UntypedStorage:
    pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
