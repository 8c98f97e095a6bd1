"""The table of the files that a ModelCheckpoint keeps: their scores, its state, and folders that have moved."""

from __future__ import annotations

import math
import os
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from truestep.checkpoint import storage
from truestep.schedule.cadence import is_whole
from truestep.utilities.cloud_io import PathLike, is_local, local_path, locate
from truestep.utilities.exceptions import InvalidArgument

if TYPE_CHECKING:
    from truestep import Trainer
    from truestep.plugins.io import CheckpointIO

_STATE = ("best_model_score", "current_score", "best_k_models", "kth_best_model_path", "kth_value")


class Ranking:
    """The `save_top_k` best files in `dirpath`, and the latest. It decides nothing about when to save."""

    def __init__(self, dirpath: PathLike | None, monitor: str | None, mode: str, save_top_k: int) -> None:
        if mode not in ("min", "max"):
            raise InvalidArgument(f'`mode` is "min" or "max", but received {mode!r}.')
        if not is_whole(save_top_k) or save_top_k < -1:
            raise InvalidArgument(f"`save_top_k` is a count, or -1 to keep all, but received {save_top_k!r}.")
        if monitor is None and save_top_k > 1:
            raise InvalidArgument(f"`save_top_k={save_top_k}` needs a `monitor` to rank by. To keep all, give -1.")
        self.dirpath = None if dirpath is None else resolved(dirpath)
        self.monitor, self.mode, self.save_top_k = monitor, mode, save_top_k
        self.best_k_models: dict[str, Tensor] = {}
        self.best_model_score: Tensor | None = None
        self.current_score: Tensor | None = None
        self.kth_best_model_path, self.kth_value = "", torch.tensor(self._worst)
        self._best_model_path = self._last_model_path = ""
        self._resumed_from: str | None = None
        self._io: CheckpointIO | None = None

    @property
    def best_model_path(self) -> str:
        """The best file, or without a monitor the newest. Reading it waits for a background save."""
        return self._once_stored(self._best_model_path)

    @best_model_path.setter
    def best_model_path(self, path: str) -> None:
        self._best_model_path = path

    @property
    def last_model_path(self) -> str:
        return self._once_stored(self._last_model_path)

    @last_model_path.setter
    def last_model_path(self, path: str) -> None:
        self._last_model_path = path

    def _once_stored(self, path: str) -> str:
        if self._io is not None:
            self._io.wait()
        return path

    @property
    def _worst(self) -> float:
        return math.inf if self.mode == "min" else -math.inf

    @property
    def _next_evicted(self) -> str | None:
        return self.kth_best_model_path if len(self.best_k_models) >= self.save_top_k > 0 else None

    def _enter(self, path: str, score: Tensor) -> None:
        """Add a file, in the place of the worst one if the table is full."""
        self.current_score = torch.tensor(self._worst) if score.isnan() else score
        kept = {known: value for known, value in self.best_k_models.items() if known != self._next_evicted}
        self._set_ranking({**kept, path: self.current_score})

    def _set_ranking(self, scores: dict[str, Tensor]) -> None:
        best, worst = (min, max) if self.mode == "min" else (max, min)
        self.best_k_models = scores
        self._best_model_path = best(scores, key=lambda path: scores[path].item())
        self.best_model_score = scores[self._best_model_path]
        if self.save_top_k == -1 or len(scores) >= self.save_top_k:
            self.kth_best_model_path = worst(scores, key=lambda path: scores[path].item())
            self.kth_value = scores[self.kth_best_model_path]

    def check_monitor_top_k(self, trainer: Trainer, current: Tensor | None = None) -> bool:
        """Whether this score earns a place."""
        if current is None:
            return False
        if self.save_top_k == -1 or len(self.best_k_models) < self.save_top_k:
            return True
        score, kth = float(current), float(self.kth_value)
        return trainer._run.runtime.broadcast(score < kth if self.mode == "min" else score > kth)

    def to_yaml(self, filepath: PathLike | None = None) -> None:
        """Write each kept file's score, by default to `best_k_models.yaml` in `dirpath`."""
        import yaml

        filesystem, path = locate(filepath or os.path.join(self.dirpath or "", "best_k_models.yaml"))
        filesystem.write_text(path, yaml.dump({name: score.item() for name, score in self.best_k_models.items()}))

    def state_dict(self) -> dict[str, Any]:
        paths = {"best_model_path": self._best_model_path, "last_model_path": self._last_model_path}
        return {"monitor": self.monitor, "dirpath": self.dirpath, **paths, **{k: getattr(self, k) for k in _STATE}}

    def _put_back(self, state: dict[str, Any]) -> None:
        for name in (*_STATE, "best_model_path", "last_model_path"):
            setattr(self, name, state[name])

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keep the entries whose files are in the present `dirpath`, wherever the folder was before."""
        old_folder, exists = state_dict.get("dirpath") or "", self._io.exists if self._io else storage.exists
        folder = self.dirpath or old_folder

        def moved(path: str) -> str:
            return os.path.join(folder, path[len(old_folder) :].lstrip("/\\")) if inside(path, old_folder) else path

        best, self.current_score = state_dict.get("best_model_path") or "", state_dict.get("current_score")
        self._best_model_path = moved(best) if best and exists(moved(best)) else best if best and exists(best) else ""
        self.best_k_models, self.best_model_score = {}, None
        self.kth_best_model_path, self.kth_value = "", torch.tensor(self._worst)
        scores = {moved(path): score for path, score in (state_dict.get("best_k_models") or {}).items()}
        if found := {path: score for path, score in scores.items() if inside(path, folder) and exists(path)}:
            self._set_ranking(found)
        # A file of that name in another folder belongs to another run.
        if folder == old_folder or inside(self._resumed_from or "", folder):
            self._last_model_path = moved(state_dict.get("last_model_path") or "")


def resolved(path: PathLike) -> str:
    return os.path.realpath(local_path(path)) if is_local(path) else os.fspath(path).rstrip("/")


def inside(path: str, folder: str | None) -> bool:
    if not path or not folder:
        return False
    return os.path.normpath(path).startswith(os.path.join(os.path.normpath(folder), ""))
