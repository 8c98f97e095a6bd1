"""Logging to Weights & Biases."""

import os
from argparse import Namespace
from collections.abc import Mapping
from typing import Any, Literal

from torch import nn

from truestep.loggers.hosted import HostedLogger, as_data
from truestep.loggers.logger import rank_zero_experiment
from truestep.utilities.cloud_io import PathLike
from truestep.utilities.exceptions import InvalidArgument
from truestep.utilities.rank_zero import rank_zero_only, rank_zero_warn

_STEP = "trainer/global_step"


class WandbLogger(HostedLogger):
    """Logs to Weights & Biases. Needs `pip install wandb`.

    Args:
        name: The run's display name.
        save_dir: Where the client's files, and by default the checkpoints, are kept.
        version: The id of a run to start or continue.
        offline: Whether to keep the run on disk, for `wandb sync` to send later.
        dir: The same as `save_dir`.
        id: The same as `version`.
        anonymous: Whether to allow logging without an account.
        project: The project. By default `WANDB_PROJECT`, or else "lightning_logs".
        log_model: Upload the checkpoints that are kept at the end (True), or each as it is saved ("all").
        experiment: A run that has been started already.
        prefix: Put before each metric's name.
        checkpoint_name: The name of the checkpoints' artifact.
        add_file_policy: "immutable" uploads a checkpoint from where it is, without a copy.
        kwargs: For `wandb.init`.
    """

    _PACKAGE, _ID_ARGUMENT = "wandb", "id"

    def __init__(
        self,
        name: str | None = None,
        save_dir: PathLike = ".",
        version: str | None = None,
        offline: bool = False,
        dir: PathLike | None = None,
        id: str | None = None,
        anonymous: bool | None = None,
        project: str | None = None,
        log_model: Literal["all"] | bool = False,
        experiment: Any = None,
        prefix: str = "",
        checkpoint_name: str | None = None,
        add_file_policy: Literal["mutable", "immutable"] = "mutable",
        **kwargs: Any,
    ) -> None:
        run_id = experiment.id if experiment is not None else version or id or os.environ.get("WANDB_RUN_ID")
        super().__init__(run_id, log_model, prefix)
        if offline and log_model:
            raise InvalidArgument("`log_model` uploads checkpoints, which `offline=True` rules out. Give one of them.")
        self._experiment, self._offline, self._name = experiment, offline, name
        self._checkpoint_name, self.add_file_policy = checkpoint_name, add_file_policy
        self._save_dir = os.fspath(dir or save_dir or ".")
        self._project = project or os.environ.get("WANDB_PROJECT", "lightning_logs")
        folder = os.path.abspath(self._save_dir)  # The client's service process has a working directory of its own.
        self._wandb_init: dict[str, Any] = {"name": name, "project": self._project, "dir": folder, "resume": "allow"}
        self._wandb_init |= {"anonymous": "allow"} if anonymous else {}
        self._wandb_init |= ({"mode": "offline"} if offline else {}) | kwargs
        if kwargs.keys() & {"resume_from", "fork_from"}:  # These choose the run themselves, and exclude `resume`.
            self._wandb_init["resume"], self._version_was_given = kwargs.get("resume"), True
        self._attach_id: str | None = None

    @property
    @rank_zero_experiment
    def experiment(self) -> Any:
        """The `wandb.Run`."""
        if self._experiment is None:
            wandb = self._library()
            if wandb.run is not None and wandb.run.id != self._run_id:
                rank_zero_warn("A wandb run is in progress, so WandbLogger uses it. Call `wandb.finish()` to end it.")
            if wandb.run is None and self._attach_id is not None:
                self._experiment = wandb._attach(self._attach_id)
            else:
                self._experiment = wandb.run or wandb.init(**{"id": self._run_id, **self._wandb_init})
            self._run_id = self._experiment.id
            if not self._wandb_init.get("sync_tensorboard"):
                self._experiment.define_metric(_STEP)
                self._experiment.define_metric("*", step_metric=_STEP, step_sync=True)
        return self._experiment

    @property
    def name(self) -> str:
        """The project's name."""
        return self._project

    @property
    def version(self) -> str | None:
        """The run's id, once it is known."""
        return self._run_id

    @property
    def save_dir(self) -> str:
        return self._save_dir

    @rank_zero_only
    def log_hyperparams(self, params: dict[str, Any] | Namespace) -> None:
        self.experiment.config.update(as_data(params), allow_val_change=True)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        has_step = step is not None and not self._wandb_init.get("sync_tensorboard")
        self.experiment.log(self._prefixed(metrics) | ({_STEP: step} if has_step else {}))

    def watch(
        self, model: nn.Module, log: str | None = "gradients", log_freq: int = 100, log_graph: bool = True
    ) -> None:
        """Log histograms of the model's "gradients", "parameters" or "all"."""
        self.experiment.watch(model, log=log, log_freq=log_freq, log_graph=log_graph)

    @rank_zero_only
    def log_table(
        self,
        key: str,
        columns: list[str] | None = None,
        data: list[list[Any]] | None = None,
        dataframe: Any = None,
        step: int | None = None,
    ) -> None:
        """Log a table, given as `columns` and `data` or as a `dataframe`."""
        self.log_metrics({key: self._library().Table(columns=columns, data=data, dataframe=dataframe)}, step)

    log_text = log_table

    def log_image(self, key: str, images: list[Any], step: int | None = None, **kwargs: Any) -> None:
        """Log images. Each keyword is a list with a value for each, such as `caption`."""
        self._log_media("Image", key, images, step, kwargs)

    def log_audio(self, key: str, audios: list[Any], step: int | None = None, **kwargs: Any) -> None:
        """As `log_image`, for sounds."""
        self._log_media("Audio", key, audios, step, kwargs)

    def log_video(self, key: str, videos: list[Any], step: int | None = None, **kwargs: Any) -> None:
        """As `log_image`, for videos."""
        self._log_media("Video", key, videos, step, kwargs)

    @rank_zero_only
    def _log_media(self, kind: str, key: str, items: list[Any], step: int | None, options: dict[str, Any]) -> None:
        if not isinstance(items, list):
            raise InvalidArgument(f"Expected a list of {kind.lower()} items, but received a {type(items).__name__}.")
        for name, values in options.items():
            if len(values) != len(items):
                raise InvalidArgument(f"`{name}` needs a value for each of {len(items)} items, but has {len(values)}.")
        make = getattr(self._library(), kind)
        media = [make(item, **{name: values[i] for name, values in options.items()}) for i, item in enumerate(items)]
        self.log_metrics({key: media}, step)

    @staticmethod
    @rank_zero_only
    def download_artifact(
        artifact: str, save_dir: PathLike | None = None, artifact_type: str | None = None, use_artifact: bool = True
    ) -> str:
        """Download an artifact and give its folder. `use_artifact` records it as an input of the run in progress."""
        wandb = WandbLogger._library()
        fetch = wandb.run.use_artifact if wandb.run is not None and use_artifact else wandb.Api().artifact
        return str(fetch(artifact, type=artifact_type).download(root=save_dir and os.fspath(save_dir)))

    def use_artifact(self, artifact: str, artifact_type: str | None = None) -> Any:
        """Record an artifact as an input of this run, and give it."""
        return self.experiment.use_artifact(artifact, type=artifact_type)

    def _place(self) -> str:
        return f"{self._wandb_init.get('entity') or ''}/{self._project}/{self._name or ''}"

    def _take_over(self, run_id: str) -> bool:
        if (running := self._library().run) is not None:
            return bool(running.id == run_id)
        return self._attach_id is None and super()._take_over(run_id)

    def _upload(self, path: str, metadata: dict[str, Any], aliases: list[str]) -> None:
        name = self._checkpoint_name or f"model-{self.experiment.id}"
        artifact = self._library().Artifact(name, type="model", metadata=metadata)
        artifact.add_file(path, name="model.ckpt", policy=self.add_file_policy)
        self.experiment.log_artifact(artifact, aliases=aliases)

    def __getstate__(self) -> dict[str, Any]:
        """The run is started here, so that it outlives a spawned process, which attaches to it."""
        attach_id = getattr(self.experiment, "_attach_id", None)
        return {**super().__getstate__(), "_attach_id": attach_id if isinstance(attach_id, str) else None}
