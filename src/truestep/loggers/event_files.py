"""Measuring TensorBoard's event files, and cutting them back to a measured state.

TensorBoard's own `purge_step` hides rows by step number, and only in some of its readers. Sizes are exact in all.
"""

import os
import shutil
import time
from collections.abc import Mapping

from truestep.checkpoint.atomic import replacing
from truestep.loggers.files import side_files
from truestep.utilities.cloud_io import get_filesystem, is_local

HPARAMS_FILE = "hparams.yaml"
_CHUNK = 2**20
_MARK = "tfevents"  # TensorBoard reads every file with this in its name.


def sizes(folder: str, inside: str = "") -> dict[str, int]:
    """The size of each event file of the log, by its path within `folder`."""
    fs, path = get_filesystem(folder), f"{folder}/{inside}"
    fs.invalidate_cache()
    listing = fs.ls(path, detail=True) if fs.isdir(path) else []
    entries = {os.path.basename(entry["name"].rstrip("/")): entry for entry in listing}
    if inside and HPARAMS_FILE in entries:  # Another logger's folder, which lies within this one.
        return {}
    found = {}
    for name, entry in entries.items():
        if entry["type"] == "directory":
            found.update(sizes(folder, f"{inside}{name}/"))
        elif _MARK in name:
            found[inside + name] = entry["size"]
    return found


def holds(present: Mapping[str, int], recorded: Mapping[str, int]) -> bool:
    """Whether the files are the recorded ones, grown or not. Their names hold a time, a host and a process id."""
    return bool(recorded) and all(present.get(name, -1) >= size for name, size in recorded.items())


def rewind(folder: str, recorded: Mapping[str, int]) -> None:
    """Move all that was written after `recorded` to side files. Another log is left as it is."""
    present, fs = sizes(folder), get_filesystem(folder)
    if recorded and not holds(present, recorded):
        return
    for name, size in present.items():
        if size == recorded.get(name):
            continue
        path = f"{folder}/{name}"
        side = side_files(f"{os.path.dirname(path)}/{os.path.basename(path).replace(_MARK, 'dropped')}")[1]
        if name not in recorded:
            fs.mv(path, side)
            continue
        with replacing(side) as draft, fs.open(path, "rb") as file:
            file.seek(recorded[name])
            shutil.copyfileobj(file, draft)
        if is_local(path):
            os.truncate(path, recorded[name])
        else:
            with replacing(path) as draft, fs.open(path, "rb") as file:
                for start in range(0, recorded[name], _CHUNK):
                    draft.write(file.read(min(_CHUNK, recorded[name] - start)))
    # Readers take the files in the order of their names, which begin with the second of their creation.
    now = time.time()
    if any(f"{_MARK}.{int(now)}." in name for name in recorded):
        time.sleep(1 - now % 1)
