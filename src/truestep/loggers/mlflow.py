"""Logging to MLflow."""

import os
import re
import time
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from truestep.core.hparams_files import as_mapping
from truestep.loggers.hosted import HostedLogger
from truestep.loggers.logger import Position, rank_zero_experiment
from truestep.loggers.params import flatten
from truestep.utilities.rank_zero import rank_zero_only, rank_zero_warn

_STATUSES = {"success": "FINISHED", "finished": "FINISHED", "failed": "FAILED"}


class MLFlowLogger(HostedLogger):
    """Logs to an MLflow store or server. Needs `pip install mlflow`.

    Args:
        experiment_name: The experiment, which is created if need be.
        run_name: The run's display name.
        tracking_uri: The store. By default `MLFLOW_TRACKING_URI`, or else files in `save_dir`.
        tags: The run's tags.
        save_dir: The folder of the store when there is no URI.
        log_model: Upload the checkpoints that are kept at the end (True), or each as it is saved ("all").
        prefix: Put before each metric's name.
        artifact_location: Where a new experiment keeps its artifacts.
        run_id: The id of a run to continue.
        synchronous: Whether each call waits for the store. By default MLflow decides.
    """

    _PACKAGE, _ID_ARGUMENT, _SETTINGS_KEY = "mlflow", "run_id", "Checkpoint"

    def __init__(
        self,
        experiment_name: str = "lightning_logs",
        run_name: str | None = None,
        tracking_uri: str | None = None,
        tags: dict[str, Any] | None = None,
        save_dir: str | None = "./mlruns",
        log_model: Literal[True, False, "all"] = False,
        prefix: str = "",
        artifact_location: str | None = None,
        run_id: str | None = None,
        synchronous: bool | None = None,
    ) -> None:
        super().__init__(run_id, log_model, prefix)
        self._experiment_name, self._run_name, self.tags = experiment_name, run_name, tags
        self._tracking_uri = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI") or f"file:{save_dir or './mlruns'}"
        self._artifact_location, self._synchronous = artifact_location, synchronous
        self._mlflow_client = self._library().MlflowClient(self._tracking_uri)
        self._experiment_id: str | None = None
        self._only_named = self._running = False
        self._stored: set[tuple[str, int, str]] = set()

    @property
    @rank_zero_experiment
    def experiment(self) -> Any:
        """The `MlflowClient`, once this logger has its run."""
        client, self._only_named = self._mlflow_client, False
        if self._experiment is None:
            if self._run_id is None:
                from mlflow.tracking.context.registry import resolve_tags

                tags = {**(self.tags or {}), **({"mlflow.runName": self._run_name} if self._run_name else {})}
                self._run_id = client.create_run(self._find_experiment(), tags=resolve_tags(tags)).info.run_id
            self._experiment, self._experiment_id = client, client.get_run(self._run_id).info.experiment_id
        return client

    def _find_experiment(self) -> str:
        client, name = self._mlflow_client, self._experiment_name
        if client.get_experiment_by_name(name) is None:
            try:
                client.create_experiment(name, self._artifact_location)
            except self._library().exceptions.MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # Another run of a sweep may have been quicker.
                    raise
        return str(client.get_experiment_by_name(name).experiment_id)

    @property
    def run_id(self) -> str | None:
        """The run's id. Reading it starts the run."""
        _ = self.experiment
        return self._run_id

    @property
    def experiment_id(self) -> str | None:
        """The experiment's id. Reading it starts the run."""
        _ = self.experiment
        return self._experiment_id

    @property
    def name(self) -> str | None:
        """The experiment's id."""
        _ = self.version
        return self._experiment_id

    @property
    def version(self) -> str | None:
        """The run's id."""
        if self._experiment is None:
            is_new, _ = self._run_id is None, self.experiment
            self._only_named = is_new
        return self._run_id

    @property
    def save_dir(self) -> str | None:
        """The store's folder, if it is one of files."""
        to_path = self._library().utils.file_utils.local_file_uri_to_path
        return to_path(self._tracking_uri) if self._tracking_uri.startswith("file:") else None

    @rank_zero_only
    def log_hyperparams(self, params: dict[str, Any] | Namespace) -> None:
        from mlflow.entities import Param, RunTag
        from mlflow.utils.validation import MAX_PARAM_VAL_LENGTH

        given = {_key(key): str(value)[:MAX_PARAM_VAL_LENGTH] for key, value in flatten(as_mapping(params)).items()}
        stored = self.experiment.get_run(self.run_id).data.params
        if changed := [key for key in given if stored.get(key, given[key]) != given[key]]:
            rank_zero_warn(f"MLflow cannot change a run's {changed}, so the new values are in the tags `changed.*`.")
        new = [Param(key, value) for key, value in given.items() if key not in stored]
        self._log(params=new, tags=[RunTag(f"changed.{key}", given[key]) for key in changed])

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        from mlflow.entities import Metric

        rows, now, step = [], int(time.time() * 1000), step or 0
        for name, value in self._prefixed(metrics).items():
            if isinstance(value, str):
                rank_zero_warn(f"MLflow takes only numbers as metrics, so {name!r} is left out.")
            elif (key := _key(name), step, repr(float(value))) not in self._stored:
                rows.append(Metric(key, float(value), now, step))
        self._log(metrics=rows)

    def _log(self, **entries: list[Any]) -> None:
        if not self._running:
            self.experiment.update_run(self.run_id, status="RUNNING")
            self._running = True
        self.experiment.log_batch(self.run_id, synchronous=self._synchronous, **entries)

    @rank_zero_only
    def rewind(self, position: Position | None) -> None:
        """MLflow cannot delete a value. One that the resumed run measures again, the same, is not stored twice."""
        if position is not None and position.get("id") == self.run_id:
            client, run = self.experiment, self.run_id
            histories = (client.get_metric_history(run, key) for key in client.get_run(run).data.metrics)
            self._stored = {(row.key, row.step, repr(row.value)) for history in histories for row in history}

    @rank_zero_only
    def finalize(self, status: str = "success") -> None:
        if self._experiment is not None:
            super().finalize(status)
            self._mlflow_client.set_terminated(self._run_id, _STATUSES.get(status, status))
            self._running, self._stored = False, set()

    def _place(self) -> str:
        return f"{self._experiment_name}/{self._run_name or ''}"

    def _take_over(self, run_id: str) -> bool:
        try:
            if self._mlflow_client.get_run(run_id).info.lifecycle_stage != "active":
                return True
        except self._library().exceptions.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return True  # It is in another store, so a new run is right.
        # The search for the last checkpoint asks for this run's folder, and so starts a run that is not needed.
        if self._only_named and not (data := self._mlflow_client.get_run(self._run_id).data).params | data.metrics:
            self._mlflow_client.delete_run(self._run_id)
            self._experiment = None
        return super()._take_over(run_id)

    def _upload(self, path: str, metadata: dict[str, Any], aliases: list[str]) -> None:
        folder = Path(path).stem
        self.experiment.log_artifact(self.run_id, path, folder)
        self.experiment.log_dict(self.run_id, metadata, f"{folder}/metadata.yaml")
        self.experiment.log_text(self.run_id, str(aliases), f"{folder}/aliases.txt")

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_mlflow_client": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _mlflow_client=self._library().MlflowClient(state["_tracking_uri"]))


def _key(name: str) -> str:
    key = re.sub(r"[^\w/. -]", "", name)
    if key != name:
        rank_zero_warn(f"MLflow's names hold letters, digits, spaces and `_/.-`, so {name!r} is logged as {key!r}.")
    return key
