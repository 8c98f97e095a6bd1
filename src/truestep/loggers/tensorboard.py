"""Logging to TensorBoard's event files."""

import importlib.util
import json
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from truestep.core.hparams_files import Hparams, as_mapping, save_hparams_to_yaml
from truestep.loggers import event_files
from truestep.loggers.files import Workspace, absolute
from truestep.loggers.folder import FolderLogger
from truestep.loggers.logger import Position, rank_zero_experiment
from truestep.loggers.params import flatten, primitive
from truestep.utilities.cloud_io import PathLike, get_filesystem
from truestep.utilities.exceptions import InvalidArgument
from truestep.utilities.rank_zero import rank_zero_only, rank_zero_warn

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter


class TensorBoardLogger(FolderLogger):
    """Logs to event files in `save_dir/name/version_N/sub_dir`, on a local disk or at any fsspec URL.

    Args:
        save_dir: The folder of all experiments.
        name: The experiment's folder. None or "" leaves this level out.
        version: A number for `version_N`, or a folder name. By default the next free number.
        log_graph: Record the model's graph, traced on its `example_input_array`.
        default_hp_metric: Log `hp_metric` as -1 with hyperparameters that come with no metric, so that they are shown.
        prefix: Put before each metric's name, with a hyphen.
        sub_dir: A folder within the version's.
        kwargs: Passed to `SummaryWriter`.
    """

    NAME_HPARAMS_FILE = event_files.HPARAMS_FILE
    _KIND = "tensorboard"

    def __init__(
        self,
        save_dir: PathLike,
        name: str | None = "lightning_logs",
        version: int | str | None = None,
        log_graph: bool = False,
        default_hp_metric: bool = True,
        prefix: str = "",
        sub_dir: PathLike | None = None,
        **kwargs: Any,
    ) -> None:
        if importlib.util.find_spec("tensorboard") is None:
            raise ModuleNotFoundError("TensorBoardLogger needs TensorBoard: run `pip install tensorboard`.")
        super().__init__(save_dir, name, version, prefix)
        self._log_graph = log_graph
        self._default_hp_metric = default_hp_metric
        self._sub_dir = None if sub_dir is None else os.fspath(sub_dir)
        self._kwargs = kwargs
        self.hparams: dict[str, Any] = {}
        self._experiment: SummaryWriter | None = None
        self._workspace: Workspace | None = None
        self._hparams_saved = False

    @property
    def sub_dir(self) -> str | None:
        """The folder within the version's, if any."""
        return self._sub_dir

    @property
    @rank_zero_experiment
    def experiment(self) -> "SummaryWriter":
        """The `SummaryWriter`. Its first use creates the folder."""
        if self._experiment is None:
            from torch.utils.tensorboard import SummaryWriter

            self._workspace = Workspace(self.log_dir)
            self._experiment = SummaryWriter(log_dir=self._workspace.local, **self._kwargs)
        return self._experiment

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        writer = self.experiment
        for name, value in self._prefixed(metrics).items():
            try:
                if isinstance(value, Mapping):
                    # The writer makes a folder name of these.
                    group = {_no_parent(key): item for key, item in value.items()}
                    writer.add_scalars(_no_parent(name), group, step)
                else:
                    writer.add_scalar(name, value.item() if isinstance(value, Tensor) else value, step)
            except (AssertionError, NotImplementedError, RuntimeError, TypeError, ValueError) as error:
                raise InvalidArgument(
                    f"TensorBoard takes a number, a one-element tensor or a dict of those, but {name!r} is {value!r}."
                ) from error

    @rank_zero_only
    def log_hyperparams(self, params: Hparams, metrics: Any = None, step: int | None = None) -> None:
        """Record hyperparameters, and the `metrics` that TensorBoard shows beside them."""
        from torch.utils.tensorboard.summary import hparams

        params = as_mapping(params)
        self.hparams.update(params)
        if metrics is None:
            metrics = {"hp_metric": -1} if self._default_hp_metric else {}
        elif not isinstance(metrics, dict):
            metrics = {"hp_metric": metrics}
        if metrics:
            self.log_metrics(metrics, step)
            for summary in hparams({key: primitive(value) for key, value in flatten(params).items()}, metrics):
                self.experiment._get_file_writer().add_summary(summary, step)

    @rank_zero_only
    def log_graph(self, model: nn.Module, input_array: Tensor | None = None) -> None:
        if not self._log_graph:
            return
        example = getattr(model, "example_input_array", None) if input_array is None else input_array
        if not isinstance(example, Tensor | tuple):
            rank_zero_warn(
                "Could not log computational graph to TensorBoard: `model.example_input_array` or `input_array` must "
                f"be a tensor or a tuple of the arguments of forward(), but it is {type(example).__name__}."
            )
            return
        self.experiment.add_graph(model, _as_batch(model, example))

    @rank_zero_only
    def save(self) -> None:
        self.experiment.flush()
        if not self._hparams_saved:
            path = os.path.join(self.log_dir, self.NAME_HPARAMS_FILE)
            if not get_filesystem(path).exists(path):
                save_hparams_to_yaml(path, self.hparams)
            self._hparams_saved = True
        if self._workspace is not None:
            self._workspace.upload_if_due()

    @rank_zero_only
    def finalize(self, status: str) -> None:
        try:
            if status == "success":
                self.save()
        finally:
            self._close()

    @rank_zero_only
    def position(self) -> Position | None:
        if self._experiment is None or self._workspace is None:
            return None
        self._experiment.flush()
        self._workspace.upload()
        sizes = event_files.sizes(self._workspace.folder)
        if not self._workspace.is_remote:
            for name in sizes:
                with open(f"{self._workspace.folder}/{name}", "ab") as file:
                    os.fsync(file.fileno())
        return {**self._identity(), "files": json.dumps(sizes, sort_keys=True)}

    @rank_zero_only
    def rewind(self, position: Position | None) -> None:
        if position is not None and position.get("kind") == self._KIND:
            self._close()
            if recorded := json.loads(position["files"]):
                event_files.rewind(absolute(self.log_dir), recorded)

    @rank_zero_only
    def _start_over(self) -> None:
        if self._version_was_given and self._experiment is None:
            event_files.rewind(absolute(self.log_dir), {})

    def _is_log_of(self, position: Position, folder: str, checkpoint_path: str) -> bool:
        return event_files.holds(event_files.sizes(absolute(folder)), json.loads(position["files"]))

    def _close(self) -> None:
        # The writer stays, because users keep hold of it. It starts a new file when it is next used.
        if self._experiment is not None:
            self._experiment.close()
        if self._workspace is not None:
            self._workspace.release()

    def _leave_folder(self) -> None:
        self._close()
        self._experiment, self._workspace, self._hparams_saved = None, None, False

    def _folder_of(self, version: int | str) -> str:
        folder = super()._folder_of(version)
        return self._expand(folder if self.sub_dir is None else os.path.join(folder, self.sub_dir))

    def _expand(self, path: str) -> str:
        return os.path.expanduser(os.path.expandvars(path))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_experiment": None, "_workspace": None}


def _no_parent(name: str) -> str:
    return str(name).replace("..", "__")


def _as_batch(model: Any, example: Any) -> Any:
    """The example after the module's own batch transfer hooks."""
    if not hasattr(model, "transfer_batch_to_device"):
        return example
    example = model.on_before_batch_transfer(example, 0)
    return model.on_after_batch_transfer(model.transfer_batch_to_device(example, model.device, 0), 0)
