"""From `ckpt_path` to a loaded checkpoint."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING, Any

from truestep.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from truestep.checkpoint import search, snapshot
from truestep.checkpoint.storage import DamagedCheckpointError
from truestep.checkpoint.transfer import read_checkpoint
from truestep.engine.resume import log_positions
from truestep.loggers import TensorBoardLogger
from truestep.runtime.cluster import SLURMEnvironment
from truestep.utilities.cloud_io import is_local, locate
from truestep.utilities.exceptions import InvalidArgument, MisconfigurationException
from truestep.utilities.rank_zero import rank_zero_info, rank_zero_warn

if TYPE_CHECKING:
    from truestep import Trainer

Checkpoint = dict[str, Any]


class NoUsableCheckpointError(MisconfigurationException, RuntimeError):
    """`ckpt_path="last"` found files, but each is damaged or of another experiment."""


def open_checkpoint(trainer: Trainer, ckpt_path: Any, weights_only: bool | None) -> Checkpoint | None:
    """Load what `ckpt_path` names, and set `trainer.ckpt_path` to its file. None starts afresh."""
    run, fitting = trainer._run, trainer.state.fn == "fit"
    keyword = ckpt_path if isinstance(ckpt_path, str) and ckpt_path in ("best", "last", "hpc") else None
    if keyword == "hpc" or (fitting and not run.clock.batches and _was_rescued(trainer, ckpt_path, weights_only)):
        keyword = "last"
    checkpoint, run.weights_only = None, weights_only
    if keyword == "last":
        ckpt_path, checkpoint = _last(trainer, weights_only)
    elif ckpt_path is not None:
        ckpt_path = _best(trainer) if keyword else ckpt_path
        checkpoint = read_checkpoint(run, ckpt_path, weights_only)
    run.ckpt_path, run.resumed_newest = ckpt_path, keyword == "last" and checkpoint is not None
    if checkpoint is not None:
        snapshot.check_format(checkpoint, str(ckpt_path), for_training=fitting)
        rank_zero_info(f"{'Resuming from' if fitting else 'Loading the weights in'} {ckpt_path}")
        if fitting and isinstance(ckpt_path, str | os.PathLike):
            _continue_logs(trainer, checkpoint, os.fspath(ckpt_path), is_newest=keyword == "last")
    return checkpoint


def _continue_logs(trainer: Trainer, checkpoint: Checkpoint, path: str, is_newest: bool) -> None:
    """Have the loggers take over the checkpoint's logs, unless its run went on to save more: then this is a branch."""
    run, own = trainer._run, checkpoint.get(snapshot.KEY, {})
    if run.loggers and not is_newest and "saved_at" in own and is_local(path):
        beside = search.files_in(os.path.dirname(os.path.abspath(path)), os.path.splitext(path)[1])
        beside.pop(os.path.abspath(path), None)
        later = search.newest_first({other: time for other, time in beside.items() if time > own["saved_at"]})
        if any(other.identity == own["identity"] and other.saved_at > own["saved_at"] for other in later):
            return
    for logger, position in zip(run.loggers, log_positions(run, own.get("logs")), strict=True):
        logger.adopt(position, path)


def _best(trainer: Trainer) -> str:
    saver = next((callback for callback in trainer.callbacks if isinstance(callback, ModelCheckpoint)), None)
    if saver is None or not saver.best_model_path:
        cause = "this Trainer has no ModelCheckpoint" if saver is None else "its ModelCheckpoint has saved nothing"
        cause = "`fast_dev_run` saves nothing" if trainer.fast_dev_run else cause
        raise InvalidArgument(f'`ckpt_path="best"` is wanted, but {cause}. Give a path, or pass the model as it is.')
    return saver.best_model_path


def requeue_path(trainer: Trainer) -> str:
    """Where a SLURM job saves before it goes back in the queue. It keeps its number there."""
    return os.path.join(trainer.default_root_dir, f"hpc_ckpt_{SLURMEnvironment.job_id()}.ckpt")


def _rescue_paths(trainer: Trainer, of_callbacks: bool = True) -> list[str]:
    rescuers = [callback for callback in trainer.callbacks if isinstance(callback, OnExceptionCheckpoint)]
    requeued = [requeue_path(trainer)] if isinstance(trainer._run.runtime.cluster, SLURMEnvironment) else []
    return requeued + [rescuer.ckpt_path for rescuer in rescuers if of_callbacks]


def _was_rescued(trainer: Trainer, ckpt_path: Any, weights_only: bool | None) -> bool:
    """Whether this experiment saved as it was ended. A requeued job carries on whatever path it first started from."""
    run, rescued = trainer._run, False
    if trainer.is_global_zero:
        paths = _rescue_paths(trainer, of_callbacks=ckpt_path is None)
        found = search.newest_first({path: 0.0 for path in paths if run.io.exists(path)}, weights_only)
        rescued = any(candidate.identity in (None, snapshot.identity(run)) for candidate in found)
    return run.runtime.broadcast(rescued)


def _last(trainer: Trainer, weights_only: bool | None) -> tuple[str | None, Checkpoint | None]:
    """The newest whole checkpoint in this run's folders, or in those of the same experiment's earlier starts."""
    run, fitting = trainer._run, trainer.state.fn == "fit"
    own, earlier = run.runtime.broadcast(_files(trainer) if trainer.is_global_zero else ({}, {}))
    if not own and not earlier:
        if not fitting:
            raise FileNotFoundError('`ckpt_path="last"` found no checkpoint to evaluate. Give a path.')
        rank_zero_info('`ckpt_path="last"` found no checkpoint, so this is a first start.')
        for logger in run.loggers if trainer.checkpoint_callbacks else ():
            if isinstance(logger, TensorBoardLogger):  # A start that died before its first save left rows there.
                logger._start_over()
        return None, None
    wanted, names = snapshot.identity(run), [name for name, _ in run.module.named_parameters()]
    unusable: list[str] = []
    strangers: list[str] = []
    diverged = None
    ordered = search.newest_first(own | earlier, weights_only) if trainer.is_global_zero else []
    for _, path, identity in run.runtime.broadcast(ordered):
        checkpoint: Checkpoint = {}
        if path in own or identity in (None, wanted):
            try:
                checkpoint = read_checkpoint(run, path, weights_only)
            except DamagedCheckpointError as error:
                unusable.append(str(error))
                continue
            identity = checkpoint.get(snapshot.KEY, {}).get("identity")
        weights = checkpoint.get("state_dict", {})
        if path not in own and identity != wanted:
            strangers.append(f"{path} is of another experiment: {_difference(identity, wanted)}.")
        elif fitting and "optimizer_states" not in checkpoint:
            unusable.append(f"{path} holds only weights.")
        elif snapshot.has_nan(weights[name] for name in names if name in weights):
            unusable.append(f"{path} has NaN parameters.")
            diverged = diverged or path
        else:
            if unusable:
                rank_zero_warn(f"The newest checkpoint that can be used is {path}. {' '.join(unusable[:5])}")
            return path, checkpoint
    if diverged:
        return diverged, read_checkpoint(run, diverged, weights_only)
    raise NoUsableCheckpointError(
        f'`ckpt_path="last"` found checkpoints, but none to use. {" ".join([*unusable, *strangers][:5])} '
        "Give the path of the one that you want, or `ckpt_path=None` to start afresh."
    )


def _files(trainer: Trainer) -> tuple[dict[str, float], dict[str, float]]:
    """The checkpoints in this run's own folders, and those in the folders of the logger's other versions."""
    own: dict[str, float] = {}
    earlier: dict[str, float] = {}
    for folder, name in map(os.path.split, _rescue_paths(trainer)):
        own |= {p: t for p, t in search.files_in(folder or ".", name).items() if os.path.basename(p) == name}
    for callback in trainer.callbacks:
        if isinstance(callback, ModelCheckpoint):
            folder, deep = callback.folder_for(trainer), "/" in (callback.filename or "")
            own |= search.files_in(folder, callback.FILE_EXTENSION, deep)
            if callback.dirpath is None and trainer.logger and not trainer.logger._version_was_given:
                for other in _other_versions(folder, trainer.logger._VERSION_FOLDER):
                    earlier |= search.files_in(other, callback.FILE_EXTENSION, deep)
    return own, earlier


def _other_versions(folder: str, pattern: str) -> list[str]:
    """The `checkpoints` folders of all versions beside this one's."""
    root = os.path.dirname(os.path.dirname(folder))
    filesystem, inner = locate(root)
    entries = filesystem.ls(inner, detail=False) if filesystem.isdir(inner) else []
    names = (os.path.basename(entry.rstrip("/")) for entry in entries)
    return [os.path.join(root, name, "checkpoints") for name in names if re.fullmatch(pattern, name)]


def _difference(saved: dict[str, Any] | None, wanted: dict[str, Any]) -> str:
    if saved is None:
        return "it does not say which model it is of"
    if saved["model"] != wanted["model"]:
        return f"its model is {saved['model']}, not {wanted['model']}"
    old, new = saved["hparams"], wanted["hparams"]
    return f"the hyperparameters {sorted(key for key in {*old, *new} if old.get(key) != new.get(key))} differ"
