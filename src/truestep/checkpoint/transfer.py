"""Getting a snapshot into storage, and a sharded one out of it."""

from __future__ import annotations

import inspect
import os
from functools import partial
from typing import TYPE_CHECKING, Any

from truestep.checkpoint import snapshot, storage
from truestep.checkpoint.weights import plain_keys
from truestep.runtime.job import JOB
from truestep.utilities.cloud_io import is_local, local_path

if TYPE_CHECKING:
    from truestep.engine.run import Run


def write_checkpoint(run: Run, path: Any, weights_only: bool, storage_options: Any = None) -> None:
    """Every rank captures, and the first one writes. A twin that a callback asked for is made from the same file."""
    runtime, (twin, link) = run.runtime, run.twin or (None, False)
    run.twin, sharded = None, runtime.sharded and runtime.mesh is not None
    if sharded:
        _prepare_shards(run)
    checkpoint = snapshot.capture(run, weights_only)
    if sharded and runtime.saves_shards:
        _write_folders(run, checkpoint, [path, *([twin] if twin else [])], link, storage_options)
    elif sharded:
        from truestep.checkpoint import shards

        checkpoint = shards.gathered(checkpoint, keep=runtime.rank == 0)
    if runtime.rank == 0 and not (sharded and runtime.saves_shards):
        run.io.save_checkpoint(checkpoint, path, storage_options=storage_options)
        if twin is not None:
            run.io.link_checkpoint(path, twin) if link else run.io.copy_checkpoint(checkpoint, path, twin)
    runtime.barrier()


def _prepare_shards(run: Run) -> None:
    if run.runtime.alone and run.runtime.world_size > 1:
        raise RuntimeError("A sharded model is saved by all ranks together, which cannot be after one has failed.")
    run.module.state_dict()  # This puts the shards, which hold any pending gradients, in place of gathered weights.


def _write_folders(run: Run, checkpoint: dict[str, Any], paths: list[Any], link: bool, options: Any) -> None:
    from truestep.checkpoint import shards

    meta, tensors = shards.split(checkpoint, copy=run.io.in_background)
    meta = snapshot.detached(meta) if run.io.in_background else meta
    targets = [local_path(path) if is_local(path) else os.fspath(path) for path in paths]
    linked = targets.pop() if link and all(map(is_local, targets)) else ""
    for target in targets:
        run.io.submit(partial(shards.save, meta, tensors, target, JOB.saving_group(), options, linked), target)
    if linked:
        run.io.submit(lambda: None, linked)  # So that the name counts as taken meanwhile.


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
    own = checkpoint.get(snapshot.KEY, {})
    if "ranks" in own and "gradients" not in own:  # Unsharded ranks each saved their own part of an open window.
        parts = [rank["gradients"] for rank in own["ranks"]]
        names = sorted({name for part in parts for name in part})
        own["gradients"] = {name: sum(part.get(name, 0) for part in parts) / len(parts) for name in names}
    shards.spread(checkpoint, weights | dict(run.module.named_parameters()))
    return checkpoint
