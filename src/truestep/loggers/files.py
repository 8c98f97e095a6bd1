"""Files of a log: naming side files, and writing locally what is stored remotely."""

import itertools
import os
import shutil
import tempfile
import time
import weakref
from pathlib import Path

from truestep.checkpoint.atomic import replacing
from truestep.utilities.cloud_io import get_filesystem, is_local, local_path

UPLOAD_SECONDS = 10.0


def absolute(path: str) -> str:
    """One spelling for a location, which does not depend on the working directory."""
    return os.path.realpath(local_path(path)) if is_local(path) else path.rstrip("/")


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
        start = time.monotonic()
        for path in Path(self.local).rglob("*"):
            if path.is_file() and self._uploaded.get(path) != (stamp := _stamp(path)):
                stored = f"{self.folder}/{path.relative_to(self.local).as_posix()}"
                with replacing(stored) as sink, path.open("rb") as file:
                    shutil.copyfileobj(file, sink)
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
