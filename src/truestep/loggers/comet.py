"""Logging to Comet."""

import os
from argparse import Namespace
from collections.abc import Mapping
from typing import Any, Literal

from torch import Tensor, nn

from truestep.loggers.hosted import HostedLogger, as_data
from truestep.loggers.logger import rank_zero_experiment
from truestep.utilities.exceptions import InvalidArgument
from truestep.utilities.rank_zero import rank_zero_only

_OLD_NAMES = {"experiment_name": "name", "save_dir": "offline_directory"}


class CometLogger(HostedLogger):
    """Logs to Comet. Needs `pip install comet_ml`.

    Args:
        api_key: The account's key. By default the one that Comet is configured with.
        workspace: The workspace.
        project: The project.
        experiment_key: The key of an experiment to start or continue.
        mode: Whether that experiment must exist ("get"), must not ("create"), or may.
        online: False keeps the experiment in an archive, for `comet upload` to send later.
        prefix: Put before each metric's name.
        log_model: Upload the checkpoints that are kept at the end (True), or each as it is saved ("all").
        kwargs: For `comet_ml.ExperimentConfig`, such as `name`, `tags` and `offline_directory`.
    """

    _PACKAGE, _ID_ARGUMENT = "comet_ml", "experiment_key"

    def __init__(
        self,
        *,
        api_key: str | None = None,
        workspace: str | None = None,
        project: str | None = None,
        experiment_key: str | None = None,
        mode: Literal["get_or_create", "get", "create"] | None = None,
        online: bool | None = None,
        prefix: str | None = None,
        log_model: Literal["all"] | bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(experiment_key or os.environ.get("COMET_EXPERIMENT_KEY"), log_model, prefix)
        if mode not in (None, "get_or_create", "get", "create"):
            raise InvalidArgument(f'`mode` is "get_or_create", "get" or "create", but received {mode!r}.')
        old_project, offline = kwargs.pop("project_name", None), kwargs.pop("offline", None)
        self._api_key, self._workspace, self._mode = api_key, workspace, mode
        self._project_name = project or old_project or self._library().get_config("comet.project_name")
        self._online = not offline if online is None and offline is not None else online
        self._comet_config = self._library().ExperimentConfig(**{_OLD_NAMES.get(k, k): v for k, v in kwargs.items()})

    @property
    @rank_zero_experiment
    def experiment(self) -> Any:
        """The `CometExperiment`. One that has been ended is continued."""
        if self._experiment is None or self._experiment.ended:
            self._experiment = self._library().start(
                api_key=self._api_key,
                workspace=self._workspace,
                project=self._project_name,
                experiment_key=self._run_id,
                mode=self._mode,
                online=self._online,
                experiment_config=self._comet_config,
            )
            self._run_id, self._mode = self._experiment.get_key(), "get_or_create"
        return self._experiment

    @property
    def name(self) -> str | None:
        """The project's name."""
        return self._project_name

    @property
    def version(self) -> str | None:
        """The experiment's key, once it is known."""
        return self._run_id

    @property
    def save_dir(self) -> str | None:
        """The folder for offline experiments."""
        return self._comet_config.offline_directory  # type: ignore[no-any-return]

    @rank_zero_only
    def log_hyperparams(self, params: dict[str, Any] | Namespace) -> None:
        self.experiment.log_parameters(as_data(params))

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        values = {key: value.detach().cpu() if isinstance(value, Tensor) else value for key, value in metrics.items()}
        epoch = values.pop("epoch", None)
        self.experiment.log_metrics(values, prefix=self._prefix or None, step=step, epoch=epoch)

    @rank_zero_only
    def log_graph(self, model: nn.Module, input_array: Tensor | None = None) -> None:
        self.experiment.set_model_graph(model)

    @rank_zero_only
    def finalize(self, status: str) -> None:
        """Send what is pending. The experiment stays open until the process ends, or `experiment.end()`."""
        super().finalize(status)
        if self._experiment is not None and not self._experiment.ended:
            self._experiment.flush()

    def _place(self) -> str:
        return f"{self._workspace or ''}/{self._project_name or ''}/{self._comet_config.name or ''}"

    def _take_over(self, run_id: str) -> bool:
        return self._mode == "create" or super()._take_over(run_id)

    def _upload(self, path: str, metadata: dict[str, Any], aliases: list[str]) -> None:
        with open(path, "rb") as file:  # Comet copies an open file, but reads a path later, when it may be gone.
            details = {**metadata, "aliases": aliases}
            self.experiment.log_model("model", file, os.path.basename(path), overwrite=True, metadata=details)
