"""The default way to store checkpoints."""

from typing import Any

from truestep.checkpoint import storage
from truestep.plugins.io.checkpoint_plugin import CheckpointIO
from truestep.utilities.cloud_io import PathLike


class TorchCheckpointIO(CheckpointIO):
    """One `torch.save` file for each checkpoint, at a local path or an fsspec URL."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any | None = None) -> None:
        """Write the file whole or not at all. `storage_options` go to a URL's fsspec filesystem."""
        storage.save(checkpoint, path, storage_options)

    def load_checkpoint(
        self, path: PathLike, map_location: Any | None = "cpu", weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Verify and read the file. No code in it runs unless `weights_only` is False."""
        return storage.load(path, map_location, weights_only)

    def remove_checkpoint(self, path: PathLike) -> None:
        storage.remove(path)

    def copy_checkpoint(self, checkpoint: dict[str, Any], source: PathLike, target: PathLike) -> None:
        """Copy the file, unless a subclass saves in its own way and so has to see every save."""
        if keeps(self, TorchCheckpointIO, "save_checkpoint"):
            storage.copy(source, target)
        else:
            super().copy_checkpoint(checkpoint, source, target)


def keeps(plugin: CheckpointIO, base: type[CheckpointIO], *methods: str) -> bool:
    """Whether `plugin` has these methods as `base` defines them."""
    return all(getattr(getattr(plugin, name), "__func__", None) is getattr(base, name) for name in methods)
