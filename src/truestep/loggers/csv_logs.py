"""Logging to metrics.csv and hparams.yaml."""

import os
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from truestep.core.hparams_files import Hparams, as_mapping, save_hparams_to_yaml
from truestep.loggers import csv_table
from truestep.loggers.files import Workspace, absolute
from truestep.loggers.folder import FolderLogger
from truestep.loggers.logger import Position, rank_zero_experiment
from truestep.utilities.cloud_io import PathLike, get_filesystem
from truestep.utilities.exceptions import InvalidArgument
from truestep.utilities.rank_zero import rank_zero_only, rank_zero_warn


class ExperimentWriter:
    """Writes one version's folder. Rows wait in `metrics` until `save()`."""

    NAME_HPARAMS_FILE = "hparams.yaml"
    NAME_METRICS_FILE = "metrics.csv"

    def __init__(self, log_dir: str) -> None:
        self.log_dir = os.fspath(log_dir)
        self.metrics_file_path = os.path.join(self.log_dir, self.NAME_METRICS_FILE)
        self.metrics: list[dict[str, Any]] = []
        self.metrics_keys: list[str] = []
        self.hparams: dict[str, Any] = {}
        # Whether a metrics.csv in the folder is this run's. Until the first row, a resume may still claim it.
        self._continues = False
        self._folder = absolute(self.log_dir)
        self._path = f"{self._folder}/{self.NAME_METRICS_FILE}"
        self._open_files: tuple[csv_table.Table, Workspace] | None = None
        get_filesystem(self._folder).makedirs(self._folder, exist_ok=True)

    def log_hparams(self, params: Mapping[str, Any]) -> None:
        """Add to hparams.yaml."""
        self.hparams.update(params)
        save_hparams_to_yaml(f"{self._folder}/{self.NAME_HPARAMS_FILE}", self.hparams)

    def log_metrics(self, metrics_dict: Mapping[str, Any], step: int | None = None) -> None:
        """Record a row. Without a step, it gets its number among the rows that wait."""
        row = {str(key): value if type(value) is float else _value(key, value) for key, value in metrics_dict.items()}
        row["step"] = len(self.metrics) if step is None else _value("step", step)
        self.metrics.append(row)

    def save(self) -> None:
        """Write the rows that wait."""
        if self.metrics:
            table, workspace = self._open_files or self._open()
            table.append(self.metrics)
            self.metrics, self.metrics_keys = [], table.columns
            workspace.upload_if_due()

    def close(self) -> None:
        """Write the rows that wait, and close the file. The next row opens it again."""
        self.save()
        if self._open_files:
            table, workspace = self._open_files
            table.close()
            workspace.release()
            self._open_files = None

    def _open(self) -> tuple[csv_table.Table, Workspace]:
        self._claim_folder()
        workspace = Workspace(self._folder)
        self._open_files = csv_table.Table(workspace.fetch(self.NAME_METRICS_FILE)), workspace
        return self._open_files

    def _claim_folder(self) -> None:
        if not self._continues and (side := csv_table.set_aside(self._path)):
            rank_zero_warn(f"Experiment logs directory {self.log_dir} exists. Its earlier metrics are now in {side}.")
        self._continues = True

    def _position(self) -> Position:
        self.save()
        was_open = self._open_files is not None
        table, workspace = self._open_files or self._open()
        position = {"folder": self._folder, **table.position()}
        workspace.upload()
        if not was_open:
            self.close()
        return position

    def __getstate__(self) -> dict[str, Any]:
        # A copy that carried the waiting rows would write them a second time.
        self.save()
        if self._open_files:
            self._open_files[1].upload()
        return {**vars(self), "metrics": [], "_open_files": None}


def _value(key: str, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    if value.numel() != 1:
        raise InvalidArgument(f"A cell holds one value, but {key!r} is a tensor of shape {tuple(value.shape)}.")
    return value.item()


class CSVLogger(FolderLogger):
    """Logs to `save_dir/name/version_N/metrics.csv`, on a local disk or at any fsspec URL.

    Args:
        save_dir: The folder of all experiments.
        name: The experiment's folder. None or "" leaves this level out.
        version: A number for `version_N`, or a folder name. By default the next free number.
        prefix: Put before each metric's name, with a hyphen.
        flush_logs_every_n_steps: How often `log_metrics` saves by itself. The Trainer saves after every row.
    """

    _KIND = "csv"

    def __init__(
        self,
        save_dir: PathLike,
        name: str | None = "lightning_logs",
        version: int | str | None = None,
        prefix: str = "",
        flush_logs_every_n_steps: int = 100,
    ) -> None:
        super().__init__(save_dir, name, version, prefix)
        if not isinstance(flush_logs_every_n_steps, int) or flush_logs_every_n_steps < 1:
            raise InvalidArgument(
                f"`flush_logs_every_n_steps` must be an int of 1 or more, but received {flush_logs_every_n_steps!r}."
            )
        self._flush_logs_every_n_steps = flush_logs_every_n_steps
        self._experiment: ExperimentWriter | None = None
        self._resuming = False

    @property
    @rank_zero_experiment
    def experiment(self) -> ExperimentWriter:
        """The writer. Its first use creates the folder."""
        if self._experiment is None:
            self._experiment = ExperimentWriter(self.log_dir)
            self._experiment._continues = self._resuming
        return self._experiment

    @rank_zero_only
    def log_hyperparams(self, params: Hparams | None = None) -> None:
        self.experiment.log_hparams(as_mapping(params))

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        writer = self.experiment
        if step is None:
            step = len(writer.metrics)
        writer.log_metrics(self._prefixed(metrics), step)
        if (step + 1) % self._flush_logs_every_n_steps == 0:
            self.save()

    @rank_zero_only
    def save(self) -> None:
        self.experiment.save()

    @rank_zero_only
    def finalize(self, status: str) -> None:
        if self._experiment is not None:
            if status == "success":
                self._experiment._claim_folder()
            self.save()
            self._experiment.close()

    @rank_zero_only
    def position(self) -> Position | None:
        return None if self._experiment is None else {**self._identity(), **self._experiment._position()}

    def adopt(self, position: Position | None, checkpoint_path: str) -> None:
        before = self._experiment
        super().adopt(position, checkpoint_path)
        self._resuming = True
        if before is not None:
            self.experiment._continues = True
            self.experiment.hparams = before.hparams

    @rank_zero_only
    def rewind(self, position: Position | None) -> None:
        writer = self.experiment
        has_written = bool(writer.metrics_keys)
        writer._continues = True
        if position is None or position.get("kind") != self._KIND:
            return
        writer.close()
        # Every log begins with no rows, so only the version can tell whose an empty position is.
        may_be_ours = position["size"] or position["version"] == self._identity()["version"]
        if not (may_be_ours and csv_table.rewind(writer._path, position)) and not has_written:
            writer._continues = False
            writer._claim_folder()

    def _is_log_of(self, position: Position, folder: str, checkpoint_path: str) -> bool:
        folder, recorded = absolute(folder), position["folder"]
        if not get_filesystem(folder).isdir(folder):
            return False
        # Two runs with one seed write the same rows, so the place has to agree as well.
        moved = position["size"] and not os.path.isdir(recorded)
        beside = absolute(checkpoint_path).startswith(f"{absolute(self.save_dir) if position['size'] else folder}/")
        path = f"{folder}/{ExperimentWriter.NAME_METRICS_FILE}"
        return bool(folder == recorded or moved or beside) and csv_table.holds(path, position)

    def _leave_folder(self) -> None:
        if self._experiment is not None:
            self._experiment.close()
        self._experiment = None
