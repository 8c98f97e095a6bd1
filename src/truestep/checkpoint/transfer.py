"""Getting a snapshot into storage, and a sharded one out of it."""

from __future__ import annotations

import inspect
import os
from functools import partial
from typing import TYPE_CHECKING, Any

from truestep.checkpoint import snapshot, storage
from truestep.checkpoint.weights import plain_keys
from truestep.runtime.job import JOB

if TYPE_CHECKING:
    from truestep.engine.run import Run


def write_checkpoint(run: Run, path: Any, weights_only: bool, storage_options: Any = None) -> None:
    """Every rank captures, and the first one writes. A twin that a callback asked for is made from the same file."""
    runtime, (twin, link) = run.runtime, run.twin or (None, False)
    checkpoint, run.twin = snapshot.capture(run, weights_only), None
    if runtime.sharded:
        from truestep.checkpoint import shards

        if not runtime.saves_shards:
            checkpoint = shards.gathered(checkpoint, keep=runtime.rank == 0)
    if runtime.saves_shards:
        meta, tensors = shards.split(checkpoint, copy=run.io.in_background)
        meta = snapshot.detached(meta) if run.io.in_background else meta
        for target in (path, *([twin] if twin else [])):
            run.io.submit(
                partial(shards.save, meta, tensors, os.fspath(target), JOB.saving_group(), storage_options), target
            )
    elif runtime.rank == 0:
        run.io.save_checkpoint(checkpoint, path, storage_options=storage_options)
        if twin is not None:
            run.io.link_checkpoint(path, twin) if link else run.io.copy_checkpoint(checkpoint, path, twin)
    runtime.barrier()


def read_checkpoint(run: Run, path: Any, weights_only: bool | None) -> dict[str, Any]:
    """Load a checkpoint. For a sharded model, a folder's tensors are verified but left for `fit_to_shards`."""
    runtime = run.runtime
    if runtime.sharded and storage.is_folder(path):
        from truestep.checkpoint import shards

        meta = storage.load(os.path.join(path, storage.META), weights_only=weights_only)
        damage = None
        try:
            shards.verify(meta, os.fspath(path), runtime.rank, runtime.world_size)
        except storage.DamagedCheckpointError as error:
            damage = error
        for damage in filter(None, runtime.gather_objects(damage)):  # noqa: B020
            raise damage
        return meta
    load = run.io.load_checkpoint
    return load(path, weights_only=weights_only) if "weights_only" in inspect.signature(load).parameters else load(path)


def fit_to_shards(run: Run, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The checkpoint with its tensors spread as the sharded module's now are."""
    from truestep.checkpoint import shards

    weights = plain_keys(run.module.state_dict())
    if "shards" in checkpoint:
        checkpoint = shards.fill(checkpoint, os.fspath(run.ckpt_path), weights, JOB.control)
    shards.spread(checkpoint, weights)
    return checkpoint
