"""Questions about the processes of a run."""

import time
import uuid
from pathlib import Path
from typing import Any

from truestep.utilities.cloud_io import PathLike, is_local, local_path


def is_shared_filesystem(strategy: Any, path: PathLike | None = None, timeout: float = 3) -> bool:
    """Whether every rank sees the same folder at `path`, by default the working folder. Every rank must call it."""
    if strategy.world_size == 1 or not is_local(path or "."):
        return True
    place = Path(local_path(path or "."))
    if not strategy.reduce_boolean_decision(place.exists(), all=False):
        raise FileNotFoundError(f"{place} does not exist, so it cannot be told whether it is shared.")
    marker = (place.parent if place.is_file() else place) / strategy.broadcast(f".shared-{uuid.uuid4().hex}")
    if strategy.is_global_zero and marker.parent.exists():
        marker.touch()
    strategy.barrier()
    deadline = time.monotonic() + timeout
    while not marker.exists() and time.monotonic() < deadline:  # A network filesystem shows new files late.
        time.sleep(0.05)
    shared: bool = strategy.reduce_boolean_decision(marker.exists(), all=True)
    if strategy.is_global_zero:
        marker.unlink(missing_ok=True)
    return shared
