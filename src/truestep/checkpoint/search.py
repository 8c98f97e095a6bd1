"""Finding checkpoints, and putting them in the order in which they were saved."""

import os
import re
from typing import Any, NamedTuple

from truestep.checkpoint import snapshot, storage
from truestep.utilities.cloud_io import is_local, locate


class Candidate(NamedTuple):
    saved_at: float
    path: str
    identity: dict[str, Any] | None = None


def files_in(folder: str, extension: str, deep: bool = False) -> dict[str, float]:
    """Each checkpoint in a folder, or if `deep` below it too, with the time when it was last written."""
    filesystem, inner = locate(folder)
    if not filesystem.isdir(inner):
        return {}
    names = {name.removesuffix(f"/{storage.META}"): name for name in filesystem.find(inner, None if deep else 2)}
    relative = {os.path.relpath(key, inner): name for key, name in names.items() if key.endswith(extension)}
    paths = {os.path.join(folder, key): name for key, name in relative.items() if deep or os.sep not in key}
    return {path: filesystem.modified(name).timestamp() for path, name in paths.items() if filesystem.exists(name)}


def newest_first(files: dict[str, float], weights_only: bool | None = None) -> list[Candidate]:
    """The files by when they were saved. Of two that hold one snapshot, `last` comes first."""
    candidates = [_peek(path, written, weights_only) for path, written in files.items()]
    return sorted(candidates, key=_recency, reverse=True)


def _recency(candidate: Candidate) -> tuple[float, bool, list[int]]:
    # Object stores give times in whole seconds, and there the numbers in the names settle a tie.
    name = os.path.basename(candidate.path)
    return candidate.saved_at, name.startswith("last"), [int(number) for number in re.findall(r"\d+", name)]


def _peek(path: str, written: float, weights_only: bool | None) -> Candidate:
    """Copying a folder changes its files' times, so the time inside is used where it is cheap to get."""
    try:
        own = storage.load(path, weights_only=weights_only, lazy=True).get(snapshot.KEY, {}) if is_local(path) else {}
    except Exception:  # If this file's turn comes, loading it reports what is wrong.
        own = {}
    return Candidate(own.get("saved_at", written), path, own.get("identity"))
