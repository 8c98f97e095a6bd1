"""What the loggers of tracking services have in common: a run with an id, and checkpoints as artifacts."""

import importlib
import os
import re
import tempfile
from abc import abstractmethod
from argparse import Namespace
from collections.abc import Mapping
from typing import Any, ClassVar

from truestep.core.hparams_files import as_mapping
from truestep.loggers.logger import Logger, Position
from truestep.utilities.cloud_io import is_local, locate
from truestep.utilities.exceptions import InvalidArgument
from truestep.utilities.rank_zero import rank_zero_only, rank_zero_warn

_SETTINGS = ("monitor", "mode", "save_last", "save_top_k", "save_weights_only", "_every_n_train_steps")


class HostedLogger(Logger):
    """A logger whose run is kept by a service's client, and starts at its first use."""

    LOGGER_JOIN_CHAR = "-"
    _PACKAGE: ClassVar[str]
    _ID_ARGUMENT: ClassVar[str]
    _SETTINGS_KEY = ""
    _VERSION_FOLDER = r"[\w-]+"

    def __init__(self, run_id: str | None, log_model: bool | str, prefix: str | None) -> None:
        super().__init__()
        self._library()
        if log_model not in (True, False, "all"):
            raise InvalidArgument(f'`log_model` is True, False or "all", but received {log_model!r}.')
        self._run_id, self._version_was_given = run_id, run_id is not None
        self._log_model, self._prefix = log_model, prefix or ""
        self._experiment: Any = None
        self._savers: dict[int, Any] = {}
        self._uploaded: dict[str, str] = {}

    @classmethod
    def _library(cls) -> Any:
        try:
            return importlib.import_module(cls._PACKAGE)
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(f"{cls.__name__} needs {cls._PACKAGE}: pip install {cls._PACKAGE}") from error

    @abstractmethod
    def _place(self) -> str:
        """The project and name that a run must have been started under for this logger to continue it."""

    @abstractmethod
    def _upload(self, path: str, metadata: dict[str, Any], aliases: list[str]) -> None:
        """Store a local checkpoint file with the run."""

    def position(self) -> Position | None:
        return {"kind": self._PACKAGE, "place": self._place(), "id": self._run_id} if self._run_id else None

    @rank_zero_only
    def adopt(self, position: Position | None, checkpoint_path: str) -> None:
        if self._version_was_given or position is None or position.get("id") == self._run_id:
            return
        # The id comes from a file, and becomes the name of a folder.
        is_ours = (position.get("kind"), position.get("place")) == (self._PACKAGE, self._place())
        is_ours = is_ours and re.fullmatch(self._VERSION_FOLDER, str(position["id"])) is not None
        if is_ours and not self._take_over(position["id"]):
            rank_zero_warn(
                f"{type(self).__name__} was used before `fit`, so it has a run of its own and cannot continue the "
                f"checkpoint's. To continue that one, give it `{self._ID_ARGUMENT}={position['id']!r}`."
            )

    def _take_over(self, run_id: str) -> bool:
        """Make this the run that will be used. False if it is too late."""
        if self._experiment is None:
            self._run_id = run_id
        return self._experiment is None

    @rank_zero_only
    def after_save_checkpoint(self, checkpoint_callback: Any) -> None:
        if self._log_model == "all" or (self._log_model and checkpoint_callback.save_top_k == -1):
            self._scan_and_log_checkpoints(checkpoint_callback)
        elif self._log_model:
            self._savers[id(checkpoint_callback)] = checkpoint_callback

    @rank_zero_only
    def finalize(self, status: str) -> None:
        savers, self._savers = self._savers, {}
        for saver in savers.values():
            self._scan_and_log_checkpoints(saver)

    def _scan_and_log_checkpoints(self, checkpoint_callback: Any) -> None:
        """Upload the callback's files that are new or have changed, oldest first."""
        saver, best = checkpoint_callback, checkpoint_callback.best_model_path
        scores = {saver.last_model_path: saver.current_score, best: saver.best_model_score, **saver.best_k_models}
        found = [(path, *locate(path)) for path in scores if path]
        found = [(path, fs, name) for path, fs, name in found if fs.exists(name)]
        for path, fs, name in sorted(found, key=lambda file: file[1].modified(file[2])):
            if self._uploaded.get(path) == (stamp := f"{fs.modified(name)} {fs.size(name)}"):
                continue
            metadata = {
                "score": None if scores[path] is None else float(scores[path]),
                "original_filename": os.path.basename(name),
                self._SETTINGS_KEY or type(saver).__name__: {key: getattr(saver, key) for key in _SETTINGS},
            }
            with tempfile.TemporaryDirectory() as folder:
                local = name if is_local(path) else os.path.join(folder, os.path.basename(name))
                if local != name:
                    fs.get_file(name, local)
                self._upload(local, metadata, ["latest", "best"] if path == best else ["latest"])
            self._uploaded[path] = stamp

    def _prefixed(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        prefix = self._prefix and self._prefix + self.LOGGER_JOIN_CHAR
        return {f"{prefix}{key}": value for key, value in metrics.items()}

    def __getstate__(self) -> dict[str, Any]:
        """A copy connects again, to the same run."""
        return {**vars(self), "_experiment": None, "_savers": {}}


def as_data(params: Mapping[str, Any] | Namespace) -> dict[str, Any]:
    """Hyperparameters as nested plain data, with a class or function by its name."""
    from truestep.core.hparams_yaml import plain

    return {
        str(key): value.__name__ if callable(value) and hasattr(value, "__name__") else plain(value)
        for key, value in as_mapping(params).items()
    }
