"""Replacing a file so that a reader finds the old content or the new, whatever happens to the writer."""

import errno
import io
import os
import re
import socket
import stat
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from truestep.utilities.cloud_io import PathLike, is_local, local_path, locate

PIECE = 1 << 20
_RELEASE_EVERY = 8 << 20
_UPLOAD_PART = 10 << 20  # An upload holds about three parts in memory. S3 takes 10,000, so 97 GiB in all.
_ABANDONED_AFTER = 3600  # seconds without a write
_HOST = f"{zlib.crc32(socket.gethostname().encode()):08x}"
_TEMPORARY = re.compile(r"\.truestep-(?P<host>[0-9a-f]{8})-[0-9a-f]{16}\.tmp")


class Sink:
    """Passes writes on in small pieces, and keeps the first error, which torch's zip writer hides behind its own."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._unreleased = 0
        self.error: BaseException | None = None

    def write(self, data: bytes | memoryview) -> int:
        view = memoryview(data)
        if self.error is not None:
            return len(view)  # torch still writes the archive's end, and aborts the process if that fails too.
        try:
            for start in range(0, len(view), PIECE):
                self._unreleased += self._file.write(view[start : start + PIECE])
                if self._unreleased >= _RELEASE_EVERY:
                    release_cache(self._file)
                    self._unreleased = 0
        except BaseException as error:
            self.error = error
        return len(view)

    def flush(self) -> None:
        """Nothing to do: the file is flushed when it is committed."""


def release_cache(file: Any) -> None:
    """Start writing a local file's cached pages to disk, without waiting, and free those that are there already.

    The final sync then has little left to do, and a large file does not push the dataset out of the cache.
    """
    if sys.platform == "linux" and isinstance(file, io.BufferedWriter | io.BufferedReader):
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def replacing(path: PathLike, **storage_options: Any) -> Iterator[Sink]:
    """What is written in the block becomes `path` if the block ends well, and vanishes otherwise."""
    opened = _replacing_local(local_path(path)) if is_local(path) else _replacing_remote(path, storage_options)
    with opened as file:
        sink = Sink(file)
        try:
            yield sink
        finally:
            if sink.error is not None:
                raise sink.error


def replace_with_link(source: str, target: str) -> None:
    """Make `target` a relative symbolic link to `source`, in one step."""
    folder = _prepare(target)
    real_source = os.path.join(os.path.realpath(os.path.dirname(source)), os.path.basename(source))
    temporary = os.path.join(folder, _temporary_name())
    try:
        os.symlink(os.path.relpath(real_source, os.path.realpath(folder)), temporary)
        os.replace(temporary, target)
    finally:
        with suppress(OSError):
            os.unlink(temporary)
    _sync_folder(folder)


def _temporary_name() -> str:
    return f".truestep-{_HOST}-{os.urandom(8).hex()}.tmp"


@contextmanager
def _replacing_local(target: str) -> Iterator[Any]:
    folder = _prepare(target)
    file = _claim_temporary(folder)
    try:
        with suppress(OSError):  # A file that its owner made private stays private.
            if stat.S_ISREG(mode := os.lstat(target).st_mode):
                os.chmod(file.name, stat.S_IMODE(mode))
        yield file
        file.flush()
        os.fsync(file.fileno())
        if sys.platform == "win32":
            file.close()  # Elsewhere the lock is held until the file has its final name.
        os.replace(file.name, target)
    finally:
        with suppress(OSError):
            file.close()
        with suppress(OSError):
            os.unlink(file.name)
    _sync_folder(folder)


def _prepare(target: str) -> str:
    """Check that `target` may be replaced, make its folder, clear that of leftovers, and return it."""
    if os.path.isdir(target) or target.endswith(os.sep):
        raise IsADirectoryError(errno.EISDIR, "Expected the name of a file, received a folder")
    if os.path.exists(target) and not (os.path.isfile(target) or os.path.islink(target)):
        raise OSError(errno.EINVAL, "Expected the name of a file, received a device, pipe or socket")
    folder = os.path.dirname(target)
    _make_folder(folder)
    with suppress(OSError):
        for name in os.listdir(folder):
            if found := _TEMPORARY.fullmatch(name):
                with suppress(OSError):
                    _remove_if_abandoned(os.path.join(folder, name), found["host"] == _HOST)
    return folder


def _make_folder(folder: str) -> None:
    parent = os.path.dirname(folder)
    if not os.path.exists(folder) and parent != folder:
        _make_folder(parent)
        os.makedirs(folder, exist_ok=True)
        _sync_folder(parent)


def _claim_temporary(folder: str) -> io.BufferedWriter:
    """Open a new file, under a lock that tells other savers that its writer is alive."""
    while True:
        file = open(os.path.join(folder, _temporary_name()), "xb")  # noqa: SIM115
        with suppress(OSError):  # Some cluster filesystems have no locks; leftovers there go by their age.
            _lock(file, wait=True)
        if os.path.exists(file.name):
            return file
        file.close()  # Another saver swept it away before it was locked.


def _remove_if_abandoned(path: str, from_this_host: bool) -> None:
    status = os.lstat(path)
    is_old = time.time() - status.st_mtime > _ABANDONED_AFTER
    if stat.S_ISREG(status.st_mode):
        with open(path, "r+b") as file:
            try:
                _lock(file, wait=False)
            except BlockingIOError:
                return
            except OSError:
                pass
            else:
                if from_this_host:  # Another host's lock may not be visible from here.
                    os.unlink(path)
                    return
    if is_old:
        os.unlink(path)


def _lock(file: Any, wait: bool) -> None:
    if sys.platform == "win32":
        raise OSError(errno.ENOSYS, "No file locks")
    import fcntl

    fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))


def _sync_folder(folder: str) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Windows, and some network and FUSE filesystems, cannot sync a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EACCES):
            raise


def _replacing_remote(path: PathLike, storage_options: dict[str, Any]) -> AbstractContextManager[Any]:
    filesystem, target = locate(path, **storage_options)
    if "https" in filesystem.protocol:
        raise OSError(errno.EROFS, "An http address can be read but not written")
    writer = _uploading if "s3" in filesystem.protocol else _writing_beside
    return writer(filesystem, target)


@contextmanager
def _uploading(filesystem: Any, target: str) -> Iterator[Any]:
    """S3 shows an object only when its upload is completed, so it is enough never to complete a failed one."""
    file = filesystem.open(target, "wb", block_size=_UPLOAD_PART)
    try:
        yield file
        file.close()
    except BaseException:
        file.closed = True  # Closing it, as the garbage collector would, publishes the part written so far.
        with suppress(Exception):
            file.discard()
        raise


@contextmanager
def _writing_beside(filesystem: Any, target: str) -> Iterator[Any]:
    from fsspec import AbstractFileSystem

    folder = filesystem._parent(target)
    filesystem.makedirs(folder, exist_ok=True)
    with suppress(Exception):  # Not every filesystem lists its files or knows their age.
        for path in filesystem.ls(folder, detail=False):
            is_temporary = _TEMPORARY.fullmatch(path.rpartition("/")[2])
            if is_temporary and time.time() - filesystem.modified(path).timestamp() > 24 * _ABANDONED_AFTER:
                filesystem.rm_file(path)
    temporary = f"{folder.rstrip('/')}/{_temporary_name()}"
    # fsspec's stock move is a copy and a removal too, but one that reads brackets in a name as a pattern.
    move = filesystem.cp_file if type(filesystem).mv is AbstractFileSystem.mv else filesystem.mv
    try:
        with filesystem.open(temporary, "wb") as file:
            yield file
        move(temporary, target)
    finally:
        with suppress(Exception):
            filesystem.rm_file(temporary)
