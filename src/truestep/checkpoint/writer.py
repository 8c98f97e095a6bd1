"""Getting a snapshot into storage."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from truestep.checkpoint import snapshot

if TYPE_CHECKING:
    from truestep.engine.run import Run


def write_checkpoint(run: Run, path: Any, weights_only: bool, storage_options: Any = None) -> None:
    """Every rank captures, and the first one writes. A twin that a callback asked for is made from the same file."""
    checkpoint, twin = snapshot.capture(run, weights_only), run.twin
    if run.runtime.rank == 0:
        run.io.save_checkpoint(checkpoint, path, storage_options=storage_options)
        if twin is not None:
            target, link = twin
            run.io.link_checkpoint(path, target) if link else run.io.copy_checkpoint(checkpoint, path, target)
    run.twin = None
    run.runtime.barrier()
