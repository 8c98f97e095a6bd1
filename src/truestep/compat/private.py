"""The private names of Lightning's that libraries reach for, as views of truestep's own state."""

import functools
import inspect
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from truestep.callbacks import Callback, EarlyStopping, ModelCheckpoint, RichProgressBar, TQDMProgressBar
from truestep.checkpoint import storage
from truestep.engine.loading import has_source
from truestep.strategies import SingleDeviceStrategy, Strategy
from truestep.trainer import Trainer
from truestep.trainer.hardware import choose_hardware
from truestep.trainer.removed import NEVER_CALLED
from truestep.trainer.views import FitLoop
from truestep.utilities.exceptions import InvalidArgument, MisconfigurationException
from truestep.utilities.rank_zero import log, rank_prefixed_message

LightningDeprecationWarning = DeprecationWarning


def _load(path_or_url: Any, map_location: Any = None, weights_only: bool | None = None) -> Any:
    return storage.load(path_or_url, map_location, weights_only)


def _atomic_save(checkpoint: dict[str, Any], filepath: Any) -> None:
    storage.save(checkpoint, filepath)


def find_usable_cuda_devices(num_devices: int = -1) -> list[int]:
    """The first GPUs, or all, that another process does not hold in exclusive mode."""
    usable: list[int] = []
    for index in range(torch.cuda.device_count()):
        with suppress(RuntimeError):
            if len(usable) != num_devices:
                torch.empty(1, device=f"cuda:{index}")
                usable.append(index)
    if len(usable) < abs(num_devices):
        raise InvalidArgument(f"`num_devices={num_devices}` asks for more GPUs than are usable: {usable}.")
    return usable


class _AcceleratorConnector:
    """What a Trainer with these arguments would run on."""

    def __init__(
        self,
        devices: Any = "auto",
        num_nodes: int = 1,
        accelerator: Any = "auto",
        strategy: Any = "auto",
        plugins: Any = None,
        precision: Any = None,
    ) -> None:
        hardware = choose_hardware(accelerator, strategy, devices, num_nodes, precision, plugins)
        vars(self).update(_choice(hardware.strategy, hardware.devices))


def _choice(strategy: Strategy, devices: list[torch.device]) -> dict[str, Any]:
    return {
        "strategy": strategy,
        "accelerator": strategy.accelerator,
        "is_distributed": not isinstance(strategy, SingleDeviceStrategy),
        "_accelerator_flag": devices[0].type,
        "_devices_flag": len(devices) if devices[0].type == "cpu" else [device.index for device in devices],
    }


class _View(SimpleNamespace):
    """Values read from the run, where an assignment would be lost."""

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"`{name}` is private to Lightning, and truestep only lets it be read.")


class _Trainer:
    @property
    def _accelerator_connector(self: Any) -> _View:
        return _View(**_choice(self.strategy, self._devices))

    @property
    def predict_loop(self: Any) -> _View:
        return _View(epoch_batch_indices=self._run.predicted_indices, predictions=self._run.predictions)


class _FitLoop:
    @property
    def val_loop(self: Any) -> _View:
        return _View(_data_source=_View(is_defined=lambda: has_source(self._run, "val")))

    @property
    def _batches_that_stepped(self: Any) -> Any:
        return self._run.logger_step


class _Strategy:
    def load_checkpoint(self: Any, checkpoint_path: Any, weights_only: bool | None = None) -> Any:
        return self._run.io.load_checkpoint(checkpoint_path, weights_only=weights_only)


# An attribute that only truestep's class of that name has.
_OWN_ATTRIBUTE: dict[Any, str] = {
    EarlyStopping: "_span",
    ModelCheckpoint: "_cadence",
    TQDMProgressBar: "_stride",
    RichProgressBar: "_stride",
}


class _Callback:
    def __getstate__(self) -> dict[str, Any]:
        """Leave out what each run sets anew, and no allow-list of Lightning's paths knows."""
        return {name: value for name, value in vars(self).items() if name not in ("log", "log_dict")}

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        """Libraries save callbacks with their models. One that Lightning pickled is built again from its settings."""
        kind = next((kind for kind, own in _OWN_ATTRIBUTE.items() if isinstance(self, kind) and own not in state), None)
        if kind is None:
            vars(self).update(state)
            return
        saved = {name.lstrip("_"): value for name, value in state.items()}
        if saved.get("every_n_epochs") == 1:  # How Lightning keeps a ModelCheckpoint that was given no trigger.
            del saved["every_n_epochs"], saved["every_n_train_steps"]
        kind.__init__(self, **{name: saved[name] for name in inspect.signature(kind).parameters if name in saved})
        for name, value in state.items():
            with suppress(AttributeError):  # Here a property works it out.
                setattr(self, name, value)


class _EarlyStopping:
    @staticmethod
    def _log_info(trainer: Trainer, message: str, log_rank_zero_only: bool) -> None:
        if trainer.is_global_zero or not log_rank_zero_only:
            message = rank_prefixed_message(message, trainer.global_rank if trainer.world_size > 1 else None)
            log.info(message, extra={"speaker": "early_stopping"})


class _TQDMProgressBar:
    def _should_update(self: Any, current: int, total: int) -> bool:
        return self.is_enabled and (current % self.refresh_rate == 0 or current == total)


_rank, _write = ModelCheckpoint._rank, ModelCheckpoint._write
_save_owed, _on_validation_end = ModelCheckpoint._save_owed, ModelCheckpoint.on_validation_end


def _overridden(callback: ModelCheckpoint, name: str) -> bool:
    return getattr(type(callback), name) is not getattr(_ModelCheckpoint, name)


class _ModelCheckpoint:
    """Calls a subclass's `_should_skip_saving_checkpoint`, and its `_update_best_and_save` around a ranked save."""

    _last_global_step_saved = 0
    _pending = None

    def _monitor_candidates(self: Any, trainer: Trainer) -> dict[str, Tensor]:
        return {name: torch.as_tensor(value) for name, value in self._values(trainer).items()}

    def _should_skip_saving_checkpoint(self: Any, trainer: Trainer) -> bool:
        fitting = trainer.state.fn == "fit" and not trainer.sanity_checking
        return bool(trainer.fast_dev_run or not fitting or self._last_global_step_saved == trainer.global_step)

    def on_validation_end(self: Any, trainer: Trainer, pl_module: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            _on_validation_end(self, trainer, pl_module)
        elif _overridden(self, "_should_skip_saving_checkpoint") and self._in_due_epoch(trainer):
            due = self._save_on_train_epoch_end is False or not self._should_save_on_train_epoch_end(trainer)
            self._note(trainer, ranked_owed=due, latest_owed=due)
            self._save_owed(trainer)

    def _save_owed(self: Any, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if _overridden(self, "_should_skip_saving_checkpoint") and self._notes(trainer).get("ranked_owed"):
            skip = self._should_skip_saving_checkpoint(trainer)
            self._note(trainer, **{"ranked_owed": False, "latest_owed": False} if skip else {"saved_at": -1})
        _save_owed(self, trainer, *args, **kwargs)

    def _rank(self: Any, trainer: Trainer, *args: Any, **kwargs: Any) -> tuple[str | None, str | None]:
        before = self.state_dict()
        path, evicted = _rank(self, trainer, *args, **kwargs)
        if path and self.monitor is not None and _overridden(self, "_update_best_and_save"):
            self._unranked = before  # The override sees the ranking as it was, until it calls `super()`.
        return path, evicted

    def _write(self: Any, trainer: Trainer, path: str | None, latest: bool, evicted: str | None = None) -> None:
        if (before := vars(self).pop("_unranked", None)) is not None:
            self._pending = self.state_dict(), path, evicted
            score = self.current_score
            self._put_back(before)
            self._update_best_and_save(score, trainer, self._monitor_candidates(trainer))
            self._pending = path = evicted = None
        _write(self, trainer, path, latest, evicted)
        if path:
            self._last_global_step_saved = trainer.global_step

    def _update_best_and_save(self: Any, current: Any, trainer: Trainer, monitor_candidates: dict[str, Tensor]) -> None:
        if not self._pending or current != self._pending[0]["current_score"]:
            raise MisconfigurationException(
                "`_update_best_and_save` can be called only by its own override, with the score that it was given."
            )
        ranked, path, evicted = self._pending
        self._put_back(ranked)
        self._write(trainer, path, False, evicted)
        trainer._run.io.wait()


@functools.cache
def attach() -> None:
    """Give each of truestep's classes what its namesake here defines."""
    for kind in (Trainer, FitLoop, Strategy, Callback, EarlyStopping, TQDMProgressBar, ModelCheckpoint):
        for name, value in vars(globals()[f"_{kind.__name__}"]).items():
            if name.endswith("state__") or not name.startswith("__"):
                setattr(kind, name, value)
    NEVER_CALLED["ModelCheckpoint"] -= {"_should_skip_saving_checkpoint", "_update_best_and_save"}
