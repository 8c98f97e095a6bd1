"""What the loggers that write a numbered folder for each run have in common."""

import os
import re
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from truestep.loggers.logger import Logger, Position
from truestep.utilities.cloud_io import PathLike, get_filesystem
from truestep.utilities.exceptions import InvalidArgument


class FolderLogger(Logger):
    """A logger whose run lives in `save_dir/name/version_N`."""

    LOGGER_JOIN_CHAR = "-"
    _KIND: ClassVar[str]

    def __init__(self, save_dir: PathLike, name: str | None, version: int | str | None, prefix: str) -> None:
        super().__init__()
        if not isinstance(save_dir, str | os.PathLike):
            raise InvalidArgument(f"`save_dir` must be a path or a URL, but received {save_dir!r}.")
        self._save_dir = os.fspath(save_dir)
        self._name = os.fspath(name or "")
        self._version = version
        self._version_was_given = version is not None
        self._prefix = prefix

    @property
    def name(self) -> str:
        return self._name

    @property
    def version(self) -> int | str:
        """The version that was given, or else the next free number."""
        if self._version is None:
            self._version = self._get_next_version()
        return self._version

    @property
    def save_dir(self) -> str:
        return self._save_dir

    @property
    def root_dir(self) -> str:
        return os.path.join(self.save_dir, self.name)

    @property
    def log_dir(self) -> str:
        return self._folder_of(self.version)

    def adopt(self, position: Position | None, checkpoint_path: str) -> None:
        if self._version_was_given or position is None:
            return
        if (position.get("kind"), position.get("name")) != (self._KIND, self.name):
            return
        version = position["version"]
        # The position comes from a file, and must not lead out of root_dir.
        if version == self._version or version in (".", "..") or not re.fullmatch(r"[^/\\:]+", str(version)):
            return
        if self._is_log_of(position, self._folder_of(version), os.fspath(checkpoint_path)):
            self._leave_folder()
            self._version = version

    @abstractmethod
    def _is_log_of(self, position: Position, folder: str, checkpoint_path: str) -> bool:
        """Whether `folder` holds the log that `position` was taken from."""

    @abstractmethod
    def _leave_folder(self) -> None:
        """Close whatever was opened under the present version."""

    def _identity(self) -> Position:
        version = self.version
        return {"kind": self._KIND, "name": self.name, "version": version if type(version) is int else str(version)}

    def _folder_of(self, version: int | str) -> str:
        return os.path.join(self.root_dir, version if isinstance(version, str) else f"version_{version}")

    def _get_next_version(self) -> int:
        root = os.path.dirname(self._expand(os.path.join(self.root_dir, "version_0"))) or "."
        fs = get_filesystem(root)
        fs.invalidate_cache()
        entries = [entry.rstrip("/") for entry in fs.ls(root, detail=False)] if fs.isdir(root) else []
        found = ((re.fullmatch(r"version_([0-9]+)(_.*)?", os.path.basename(entry)), entry) for entry in entries)
        return max((int(match[1]) for match, entry in found if match and fs.isdir(entry)), default=-1) + 1

    def _expand(self, path: str) -> str:
        return path

    def _prefixed(self, metrics: Mapping[str, Any]) -> Mapping[str, Any]:
        if not self._prefix:
            return metrics
        return {f"{self._prefix}{self.LOGGER_JOIN_CHAR}{key}": value for key, value in metrics.items()}
