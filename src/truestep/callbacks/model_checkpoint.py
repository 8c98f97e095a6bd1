"""Saving the best, the periodic and the latest checkpoints."""

from __future__ import annotations

import os
from collections.abc import Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from truestep.callbacks.checkpoint import Checkpoint
from truestep.callbacks.checkpoint_names import fields_of, fill_in
from truestep.callbacks.checkpoint_ranking import Ranking, inside, resolved
from truestep.checkpoint import search, trust
from truestep.checkpoint.transfer import fit_to_shards, read_checkpoint
from truestep.checkpoint.weights import load_weights
from truestep.engine import monitors
from truestep.engine.hooks import overrides
from truestep.runtime.containers import map_tensors
from truestep.schedule.cadence import Cadence, is_nth_epoch, parse_cadence
from truestep.utilities.cloud_io import PathLike
from truestep.utilities.exceptions import InvalidArgument
from truestep.utilities.rank_zero import rank_zero_info, rank_zero_warn

if TYPE_CHECKING:
    from truestep import LightningModule, Trainer


class ModelCheckpoint(Ranking, Checkpoint):
    """Keeps the `save_top_k` best checkpoints by `monitor`, or without one the newest, and perhaps `last.ckpt`.

    A save is due after every validation, or by one of `every_n_train_steps`, `train_time_interval` and
    `every_n_epochs`, which also take strings such as "1B tokens". A checkpoint is ranked only by a value measured on
    its own weights: a due save that has none waits for the next one. With `restore_best`, `fit` returns with
    the best file's weights in the model.
    """

    CHECKPOINT_JOIN_CHAR = "-"
    CHECKPOINT_EQUALS_CHAR = "="
    CHECKPOINT_NAME_LAST = "last"
    CHECKPOINT_NAME_INTERRUPTED = "interrupted"
    FILE_EXTENSION = ".ckpt"
    STARTING_VERSION = 1

    def __init__(
        self,
        dirpath: PathLike | None = None,
        filename: str | None = None,
        monitor: str | None = None,
        verbose: bool = False,
        save_last: bool | Literal["link"] | None = None,
        save_top_k: int = 1,
        save_on_exception: bool = False,
        save_weights_only: bool = False,
        mode: str = "min",
        auto_insert_metric_name: bool = True,
        every_n_train_steps: int | str | None = None,
        train_time_interval: timedelta | str | None = None,
        every_n_epochs: int | str | None = None,
        save_on_train_epoch_end: bool | None = None,
        enable_version_counter: bool = True,
        *,
        strict: bool = True,
        restore_best: bool = False,
    ) -> None:
        Ranking.__init__(self, dirpath, monitor, mode, save_top_k)
        if save_last not in (None, False, True, "link"):
            raise InvalidArgument(f'`save_last` is True, False or "link", but received {save_last!r}.')
        if restore_best and (monitor is None or not save_top_k):
            raise InvalidArgument("`restore_best=True` needs a `monitor`, and a `save_top_k` that keeps the best file.")
        fields_of(filename or "")
        self.filename, self.verbose, self.strict, self.restore_best = filename, verbose, strict, restore_best
        self.save_last, self.save_on_exception = save_last, save_on_exception
        self.save_weights_only, self.auto_insert_metric_name = save_weights_only, auto_insert_metric_name
        self._save_on_train_epoch_end, self._enable_version_counter = save_on_train_epoch_end, enable_version_counter
        self._read_triggers(every_n_train_steps, train_time_interval, every_n_epochs)

    def _read_triggers(self, steps: Any, time: Any, epochs: Any) -> None:
        given = {"every_n_train_steps": (steps, "steps"), "train_time_interval": (time, None)}
        given["every_n_epochs"] = (epochs, "epochs")
        cadences = {
            name: parse_cadence(value, name, unit, zero=True)
            for name, (value, unit) in given.items()
            if value is not None and value != 0
        }
        if len(cadences) > 1:
            raise InvalidArgument(f"Give one of {list(cadences)}. For several triggers, use several ModelCheckpoints.")
        self._untriggered = steps is None and time is None and epochs is None
        self._every_n_train_steps, self._train_time_interval = steps or 0, time
        cadence = next(iter(cadences.values()), Cadence(int(self._untriggered), "epochs"))
        self._every_n_epochs = int(cadence.size) if cadence.unit == "epochs" else 0
        self._cadence = cadence if cadence.unit != "epochs" and (cadence.size or time is not None) else None

    @property
    def every_n_epochs(self) -> int:
        return self._every_n_epochs

    @property
    def state_key(self) -> str:
        return self._generate_state_key(
            monitor=self.monitor,
            mode=self.mode,
            every_n_train_steps=self._every_n_train_steps,
            every_n_epochs=self._every_n_epochs,
            train_time_interval=self._train_time_interval,
        )

    def folder_for(self, trainer: Trainer) -> str:
        """Where the files go: `dirpath`, or else beside the first logger's files."""
        if self.dirpath is not None:
            return self.dirpath
        folder = trainer.default_root_dir
        if logger := trainer.logger:
            version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
            folder = os.path.join(logger.save_dir or folder, str(logger.name), version)
        return resolved(os.path.join(folder, "checkpoints"))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        run = trainer._run
        self.dirpath, self._io = run.runtime.broadcast(self.folder_for(trainer)), run.io
        if stage == "fit":
            self._resumed_from = resolved(run.ckpt_path) if isinstance(run.ckpt_path, str | os.PathLike) else None
            if self.restore_best and sum(getattr(other, "restore_best", False) for other in run.callbacks) > 1:
                raise InvalidArgument("`fit` returns one set of weights. Give `restore_best=True` to one callback.")
            if self._cadence:
                run.require_unit(self._cadence.unit, "ModelCheckpoint", at_update=False)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Finish the save that the run resumes from, in case it was killed after writing the first file."""
        last = self.format_checkpoint_name({}, self.CHECKPOINT_NAME_LAST)
        if self.save_last and not self._last_model_path and self._resumed_from == resolved(last):
            self._last_model_path = last  # Another interval is another `state_key`, but the file is still this run's.
        first, had_twin, stale = self._notes(trainer).get("unfinished") or (None, False, [])
        if trainer._run.resumed_newest and first is not None:
            if had_twin and first == self._resumed_from:
                self._write(trainer, None, latest=True)
            for old in filter(self._may_delete, stale):
                if self.file_exists(old, trainer):
                    self._remove_checkpoint(trainer, old)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        run = trainer._run
        if self._cadence is None or run.position.held:
            return
        if run.ledger.take(self._job(run), self._cadence):
            self._note(trainer, ranked_owed=True, latest_owed=True)
        if self._notes(trainer).get("ranked_owed"):
            ranks = self.monitor is not None and self.save_top_k != 0
            names_values = ranks or set(fields_of(self.filename or "")) - {"epoch", "step"}
            if not ((names_values and run.validation_due()) or (ranks and run.epoch_ending())):
                self._save_owed(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            closing = self._ranks_final_weights(trainer)
            if closing or (self._in_due_epoch(trainer) and not self._should_save_on_train_epoch_end(trainer)):
                self._note(trainer, ranked_owed=True, latest_owed=True, due_in=trainer.current_epoch)
            self._save_owed(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # An epoch named by `every_n_epochs` has its save even if no validation fell in it.
        missed = not self._untriggered and self._notes(trainer).get("due_in") != trainer.current_epoch
        # The last validation may have run before it was seen to be the last.
        closing = self._ranks_final_weights(trainer)
        if closing or (self._in_due_epoch(trainer) and (missed or self._should_save_on_train_epoch_end(trainer))):
            self._note(trainer, ranked_owed=True, latest_owed=True)
        self._save_owed(trainer, of_epoch=self._cadence is None)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.save_last and (not self._last_model_path or trainer._run.weights_replaced):
            self._write(trainer, None, latest=True)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Not in `on_train_end`, where another callback may yet save the final state.
        if self.restore_best and not trainer.fast_dev_run:
            self._restore_best(trainer)

    def _restore_best(self, trainer: Trainer) -> None:
        run, path = trainer._run, self.best_model_path
        if not path:
            rank_zero_warn(f"No checkpoint was ranked by {self.monitor!r}, so the model keeps its final weights.")
            return
        run.runtime.barrier()
        # This run wrote the file, or resumed from a checkpoint that named it and was given the same trust.
        trust.own_digests.update(run.runtime.broadcast(trust.own_digests))
        checkpoint = read_checkpoint(run, path, run.weights_only)
        if run.runtime.sharded:
            resumed_from, run.ckpt_path = run.ckpt_path, path
            checkpoint, run.ckpt_path = fit_to_shards(run, checkpoint), resumed_from
        run.hooks.call_module("on_load_checkpoint", checkpoint)
        load_weights(run.module, checkpoint["state_dict"], run.module.strict_loading, path)
        rank_zero_info(f"The model now has the best weights, from {path}")

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self.save_on_exception and trainer._run.worth_rescuing:
            self._write(trainer, self._free_path(trainer, self._values(trainer)), latest=bool(self.save_last))
            trainer._run.rescued = True

    def save_interrupted(self, trainer: Trainer) -> None:
        """Save a run that a signal is ending, when no other callback has."""
        if self.save_last and not self.save_weights_only:
            self._write(trainer, None, latest=True)
        elif self._healthy(trainer):
            trainer.save_checkpoint(self.format_checkpoint_name({}, self.CHECKPOINT_NAME_INTERRUPTED))

    def _ranks_final_weights(self, trainer: Trainer) -> bool:
        return self.monitor is not None and trainer.validate_at_end and trainer._run.finished()

    def _in_due_epoch(self, trainer: Trainer) -> bool:
        return self._every_n_epochs > 0 and is_nth_epoch(trainer.current_epoch, self._every_n_epochs)

    def _should_save_on_train_epoch_end(self, trainer: Trainer) -> bool:
        run = trainer._run
        if not run.validates:
            return True
        if self._save_on_train_epoch_end is not None:
            return self._save_on_train_epoch_end
        return run.plan.validates_once_an_epoch or (self.monitor is None and not self._untriggered)

    def _job(self, run: Any) -> str:
        return str(run.hooks.key_of(self))

    def _notes(self, trainer: Trainer) -> Mapping[str, Any]:
        notes: Mapping[str, Any] = trainer._run.ledger.notes.get(self._job(trainer._run), {})
        return notes

    def _note(self, trainer: Trainer, **changes: Any) -> None:
        trainer._run.ledger.notes[self._job(trainer._run)] = {**self._notes(trainer), **changes}

    def _save_owed(self, trainer: Trainer, of_epoch: bool = False) -> None:
        """Write what is owed and can be written at this boundary."""
        run, notes = trainer._run, self._notes(trainer)
        if not notes.get("ranked_owed") or trainer.fast_dev_run:
            return
        if notes.get("saved_at", 0) == run.clock.windows:
            self._note(trainer, ranked_owed=False, latest_owed=False)
            return
        before = self.state_dict()
        try:
            # The epoch's means may have replaced the values of the step or validation that made the save due.
            earlier = {} if of_epoch else run.ledger.notes.get(monitors.BEFORE_EPOCH_END, {})
            values = {name: torch.tensor(number, dtype=dtype) for name, (number, dtype) in earlier.items()}
            path, evicted = self._rank(trainer, values)
            self._write(trainer, path, bool(self.save_last and (path or notes["latest_owed"])), evicted)
        except BaseException:
            self._put_back(before)
            run.ledger.notes[self._job(run)] = notes
            raise

    def _rank(self, trainer: Trainer, earlier: Mapping[str, Tensor]) -> tuple[str | None, str | None]:
        """Enter the present weights in the ranking. Gives their file, if they earn one, and the file that it evicts."""
        run = trainer._run
        self._note(trainer, latest_owed=False)
        reading = monitors.read(run, self.monitor) if self.monitor is not None and self.save_top_k else None
        if reading and self.monitor is not None and self.monitor in earlier:
            reading = reading._replace(value=earlier[self.monitor])
        if self.monitor is not None and self.save_top_k and (not reading or reading.boundary != run.clock.windows):
            # Without validation data, a module that could validate may only be missing its validation's names.
            excused = not run.validates and overrides(run.module, "validation_step")
            monitors.require(run, self.monitor, "ModelCheckpoint", self.strict and not excused)
            return None, None
        self._note(trainer, ranked_owed=False, saved_at=run.clock.windows)
        if not self.save_top_k or (reading and not self.check_monitor_top_k(trainer, reading.value)):
            return None, None
        if not self._healthy(trainer):
            return None, None
        if reading is None:
            previous = self._best_model_path
            self._best_model_path = self._free_path(trainer, self._values(trainer, earlier), previous)
            return self._best_model_path, previous if self.save_top_k == 1 else None
        evicted, score = self._next_evicted, reading.value.cpu()
        path = self._free_path(trainer, self._values(trainer, earlier), evicted)
        self._enter(path, score)
        if self.verbose:
            rank_zero_info(f"Step {run.clock.steps}: {self.monitor!r} is {score:.5f}, in the top {self.save_top_k}.")
        return path, evicted

    def _healthy(self, trainer: Trainer) -> bool:
        """False when the parameters have gone NaN, and an earlier checkpoint's had not."""
        notes, boundary = self._notes(trainer), trainer._run.clock.windows
        if notes.get("healthy_at") == boundary and not trainer._run.in_step:
            return True
        if not trainer._run.has_nan():
            self._note(trainer, healthy_at=boundary)
        elif "healthy_at" in notes or trainer._run.ckpt_path is not None or self._may_overwrite(trainer):
            rank_zero_warn("The parameters have gone NaN, so no checkpoint is saved and the earlier ones are kept.")
            return False
        return True

    def _may_overwrite(self, trainer: Trainer) -> bool:
        if self._enable_version_counter:
            return False
        return trainer._run.runtime.broadcast(bool(search.files_in(self.dirpath or "", self.FILE_EXTENSION, deep=True)))

    def _write(self, trainer: Trainer, path: str | None, latest: bool, evicted: str | None = None) -> None:
        """Save to `path` and to the latest file, serialising once, and only then delete what they replace."""
        if not (path or latest) or trainer.fast_dev_run or not self._healthy(trainer):
            return
        stale, last = [evicted], None
        if latest:
            stale.append(self._last_model_path)
            last = self._free_path(trainer, self._values(trainer), self._last_model_path, self.CHECKPOINT_NAME_LAST)
            self._last_model_path = last
        first = path or last
        assert first is not None
        if self.verbose:
            rank_zero_info(f"Saving the checkpoint {first}")
        run = trainer._run
        stale = [old for old in stale if old and old not in (path, last) and self._may_delete(old)]
        self._note(trainer, unfinished=(first, bool(path and last), stale))
        run.twin = (last, self.save_last == "link") if last and last != first else None
        try:
            self._save_checkpoint(trainer, first)
            if run.twin:  # A subclass saved in its own way.
                self._save_checkpoint(trainer, run.twin[0])
        finally:
            run.twin = None
        self._note(trainer, unfinished=None)
        for old in filter(None, stale):
            self._remove_checkpoint(trainer, old)
        if trainer.is_global_zero:
            for logger in trainer.loggers:
                logger.after_save_checkpoint(self)

    def _save_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        trainer._run.save_may_lag = type(self)._save_checkpoint is ModelCheckpoint._save_checkpoint
        try:
            trainer.save_checkpoint(filepath, self.save_weights_only)
        finally:
            trainer._run.save_may_lag = False

    def _remove_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        trainer.strategy.remove_checkpoint(filepath)

    def _may_delete(self, path: str) -> bool:
        return inside(path, self.dirpath) and path != self._resumed_from

    def _values(self, trainer: Trainer, earlier: Mapping[str, Tensor] | None = None) -> dict[str, Any]:
        run = trainer._run
        run.metrics.refresh()
        values = {"epoch": run.clock.epoch, "step": run.clock.steps, **run.metrics.callback_metrics, **(earlier or {})}
        values = map_tensors(values, lambda tensor: tensor.detach().cpu())
        return run.runtime.broadcast({**values, "epoch": int(values["epoch"]), "step": int(values["step"])})

    def _free_path(
        self, trainer: Trainer, values: Mapping[str, Any], replaces: str | None = None, filename: str | None = None
    ) -> str:
        path, version = self.format_checkpoint_name(values, filename), self.STARTING_VERSION
        while self._enable_version_counter and path != replaces and self.file_exists(path, trainer):
            path, version = self.format_checkpoint_name(values, filename, ver=version), version + 1
        return path

    def format_checkpoint_name(
        self, metrics: Mapping[str, Any], filename: str | None = None, ver: int | None = None, prefix: str | None = None
    ) -> str:
        """The path for these values."""
        join = self.CHECKPOINT_JOIN_CHAR
        template = filename or self.filename or f"{{epoch}}{join}{{step}}"
        name = fill_in(template, metrics, self.CHECKPOINT_EQUALS_CHAR if self.auto_insert_metric_name else None)
        name = join.join([*([prefix] if prefix else []), name, *([] if ver is None else [f"v{ver}"])])
        return os.path.join(self.dirpath or "", name + self.FILE_EXTENSION)

    def file_exists(self, filepath: PathLike, trainer: Trainer) -> bool:
        return trainer._run.runtime.broadcast(trainer._run.io.exists(filepath))
