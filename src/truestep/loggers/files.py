"""Files of a log: replacing one in a single step, and writing locally what is stored remotely."""

import contextlib
import itertools
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from truestep.core.hparams_files import Hparams, save_hparams_to_yaml
from truestep.utilities.cloud_io import get_filesystem, is_local

UPLOAD_SECONDS = 10.0


def absolute(path: str) -> str:
    """One spelling for a location, which does not depend on the working directory."""
    fs = get_filesystem(path)
    return str(fs._strip_protocol(path)) if is_local(path) else path.rstrip("/")


def sync(path: str) -> None:
    """Make a local file durable."""
    with open(path, "ab") as file:
        os.fsync(file.fileno())


@contextlib.contextmanager
def replacing(path: str, durable: bool = True) -> Iterator[BinaryIO]:
    """A local file that takes the place of `path` when the block succeeds. Until then `path` is untouched."""
    with contextlib.ExitStack() as cleanup:
        local = is_local(path)
        folder = os.path.dirname(absolute(path)) if local else cleanup.enter_context(tempfile.TemporaryDirectory())
        # The name is fixed, so that kills leave one draft at most, and is one that no reader of logs matches.
        draft = Path(folder, ".draft")
        cleanup.callback(draft.unlink, missing_ok=True)
        with draft.open("wb") as file:
            yield file
        if not local:
            get_filesystem(path).put_file(str(draft), path)
            return
        if durable:
            sync(str(draft))
        draft.replace(absolute(path))


def write_hparams(path: str, hparams: Hparams) -> None:
    """Write hparams.yaml so that a kill never leaves half of it."""
    with replacing(path, durable=False) as draft:
        save_hparams_to_yaml(draft.name, hparams)


def side_files(stem: str) -> tuple[list[str], str]:
    """The files named `stem-N` that exist, oldest first, and the next free name."""
    fs = get_filesystem(stem)
    taken = list(itertools.takewhile(fs.exists, (f"{stem}-{number}" for number in itertools.count(1))))
    return taken, f"{stem}-{len(taken) + 1}"


class Workspace:
    """The local folder in which a log is written.

    For a local log that is the log's own folder. An object store cannot append, so there it is a temporary folder
    whose changed files are uploaded now and then.
    """

    def __init__(self, folder: str) -> None:
        self.folder = self.local = absolute(folder)
        self.is_remote = not is_local(folder)
        self._uploaded: dict[Path, tuple[int, int]] = {}
        self._next_upload = 0.0
        if self.is_remote:
            self.local = tempfile.mkdtemp(prefix="truestep-log-")
            weakref.finalize(self, shutil.rmtree, self.local, ignore_errors=True)

    def fetch(self, name: str) -> str:
        """The local path of a file of the log, holding what is stored so far."""
        os.makedirs(self.local, exist_ok=True)
        path, stored = Path(self.local, name), f"{self.folder}/{name}"
        if self.is_remote and not path.exists() and (fs := get_filesystem(stored)).exists(stored):
            fs.get_file(stored, str(path))
            self._uploaded[path] = _stamp(path)
        return str(path)

    def upload_if_due(self) -> None:
        """Upload, unless the last upload was a short while ago."""
        if self.is_remote and time.monotonic() >= self._next_upload:
            self.upload()

    def upload(self) -> None:
        """Bring the store up to date."""
        if not self.is_remote:
            return
        start, fs = time.monotonic(), get_filesystem(self.folder)
        for path in Path(self.local).rglob("*"):
            if path.is_file() and self._uploaded.get(path) != (stamp := _stamp(path)):
                stored = f"{self.folder}/{path.relative_to(self.local).as_posix()}"
                fs.makedirs(os.path.dirname(stored), exist_ok=True)
                fs.put_file(str(path), stored)
                self._uploaded[path] = stamp
                # However large the log grows, uploads take no more than a twentieth of the time.
                self._next_upload = start + max(UPLOAD_SECONDS, 20 * (time.monotonic() - start))

    def release(self) -> None:
        """Upload, and drop the local copies. The workspace may be used again."""
        self.upload()
        if self.is_remote:
            shutil.rmtree(self.local, ignore_errors=True)
            self._uploaded.clear()
            self._next_upload = 0.0


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
