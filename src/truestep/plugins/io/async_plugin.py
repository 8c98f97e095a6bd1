"""Saving checkpoints while training goes on."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from truestep.checkpoint.background import Staging, Worker
from truestep.plugins.io.checkpoint_plugin import CheckpointIO
from truestep.plugins.io.torch_plugin import TorchCheckpointIO, keeps
from truestep.utilities.cloud_io import PathLike, is_local, local_path
from truestep.utilities.exceptions import InvalidArgument

_MOST_COPIES = 2  # Two callbacks may save at one boundary without the second waiting for the disk.


class _Change(NamedTuple):
    path: str
    exists_after: bool
    staging: Staging | None


class AsyncCheckpointIO(CheckpointIO):
    """Copies each checkpoint, and has `checkpoint_io` (by default a `TorchCheckpointIO`) store it on a thread.

    Saves, copies, links and removals happen in order. After a failure those queued behind it are dropped, so no
    older file is deleted, and the next call raises it.
    """

    in_background = True

    def __init__(self, checkpoint_io: CheckpointIO | None = None) -> None:
        if checkpoint_io is not None and not isinstance(checkpoint_io, CheckpointIO):
            raise InvalidArgument(f"`checkpoint_io` must be a CheckpointIO or None, received {checkpoint_io!r}.")
        self.checkpoint_io = TorchCheckpointIO() if checkpoint_io is None else checkpoint_io
        self._worker = Worker()
        self._stagings: list[Staging] = []

    def save_checkpoint(self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any | None = None) -> None:
        """Return as soon as `checkpoint` is copied. With two saves under way, first wait for the older."""
        staging = self._free_staging()
        options = {} if storage_options is None else {"storage_options": storage_options}
        save = partial(self.checkpoint_io.save_checkpoint, staging.copy(checkpoint), self._fixed(path), **options)
        self._queue(save, path, staging=staging)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Wait for the queue, then load through the wrapped plugin."""
        self.wait()
        return self.checkpoint_io.load_checkpoint(*args, **kwargs)

    def remove_checkpoint(self, path: PathLike) -> None:
        self._queue(partial(self.checkpoint_io.remove_checkpoint, self._fixed(path)), path, exists_after=False)

    def copy_checkpoint(self, checkpoint: dict[str, Any], source: PathLike, target: PathLike) -> None:
        if not keeps(self, AsyncCheckpointIO, "save_checkpoint"):
            super().copy_checkpoint(checkpoint, source, target)
            return
        copies_the_file = keeps(self.checkpoint_io, TorchCheckpointIO, "save_checkpoint", "copy_checkpoint")
        staging = None if copies_the_file else self._free_staging()
        staged = {} if staging is None else staging.copy(checkpoint)
        copy = partial(self.checkpoint_io.copy_checkpoint, staged, self._fixed(source), self._fixed(target))
        self._queue(copy, target, staging=staging)

    def link_checkpoint(self, source: PathLike, target: PathLike) -> None:
        self._queue(partial(self.checkpoint_io.link_checkpoint, self._fixed(source), self._fixed(target)), target)

    def submit(self, save: Callable[[], None], path: PathLike) -> None:
        self._worker.wait(lambda pending: len(pending) < _MOST_COPIES)
        self._queue(save, path)

    def exists(self, path: PathLike) -> bool:
        changes = [change for change in self._worker.pending() if change.path == _identity(path)]
        return bool(changes[-1].exists_after) if changes else self.checkpoint_io.exists(path)

    def wait(self) -> None:
        self._worker.wait()
        self.checkpoint_io.wait()

    def check(self) -> None:
        self._worker.check()

    def teardown(self) -> None:
        """Finish the queue and give back the buffers. The plugin can be used again afterwards."""
        try:
            self.wait()
        finally:
            self._stagings = []
            self.checkpoint_io.teardown()

    def __getstate__(self) -> dict[str, Any]:
        # The queue and the buffers stay with the original.
        return {name: value for name, value in vars(self).items() if name not in ("_worker", "_stagings")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _worker=Worker(), _stagings=[])

    def _queue(
        self, job: Callable[[], None], path: PathLike, exists_after: bool = True, staging: Staging | None = None
    ) -> None:
        self._worker.submit(_Change(_identity(path), exists_after, staging), job)

    def _free_staging(self) -> Staging:
        self._worker.wait(lambda pending: sum(change.staging is not None for change in pending) < _MOST_COPIES)
        busy = [change.staging for change in self._worker.pending()]
        if all(staging in busy for staging in self._stagings):
            self._stagings.append(Staging())
        return next(staging for staging in self._stagings if staging not in busy)

    def _fixed(self, path: PathLike) -> PathLike:
        """The working folder may change before the job runs. A custom plugin's path may not be a file's at all."""
        return local_path(path) if type(self.checkpoint_io) is TorchCheckpointIO and is_local(path) else path


def _identity(path: PathLike) -> str:
    return os.path.normpath(local_path(path)) if is_local(path) else os.fspath(path)
