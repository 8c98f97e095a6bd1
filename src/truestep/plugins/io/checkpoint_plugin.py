"""The interface between the Trainer and wherever checkpoints are kept."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from truestep.checkpoint import storage
from truestep.utilities.cloud_io import PathLike


class CheckpointIO(ABC):
    """Subclass this, with the three abstract methods, and pass an instance as `Trainer(plugins=...)`."""

    in_background = False

    @abstractmethod
    def save_checkpoint(self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any | None = None) -> None:
        """Store `checkpoint` under `path`."""

    @abstractmethod
    def load_checkpoint(
        self, path: PathLike, map_location: Any | None = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Return the checkpoint stored under `path`."""

    @abstractmethod
    def remove_checkpoint(self, path: PathLike) -> None:
        """Delete the checkpoint stored under `path`."""

    def copy_checkpoint(self, checkpoint: dict[str, Any], source: PathLike, target: PathLike) -> None:
        """Store under `target` too the `checkpoint` that was just saved to `source`."""
        self.save_checkpoint(checkpoint, target)

    def link_checkpoint(self, source: PathLike, target: PathLike) -> None:
        """Make `target` another name for `source`: a link if that is a file, and otherwise a copy."""
        if storage.exists(source):
            storage.link(source, target)
        else:
            self.save_checkpoint(self.load_checkpoint(source), target)

    def submit(self, save: Callable[[], None], path: PathLike) -> None:
        """Run a save of sharded tensors to `path`, in its turn."""
        save()

    def exists(self, path: PathLike) -> bool:
        """Whether `path` is taken, or will be when the work already asked for is done."""
        return storage.exists(path)

    def wait(self) -> None:
        """Block until everything asked for is stored, and raise the failure of a background save."""

    def check(self) -> None:
        """Raise the failure of a background save, without blocking."""

    def teardown(self) -> None:
        """Called when a run ends."""
