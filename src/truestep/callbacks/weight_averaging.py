"""Keeping an average of the weights during training."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn, get_swa_avg_fn

from truestep.callbacks.averaging.average import Average, Blend, one_by_one
from truestep.checkpoint.weights import load_weights
from truestep.core.callback import Callback
from truestep.schedule.cadence import Cadence, is_nth_epoch, is_whole, parse_cadence
from truestep.schedule.clock import Clock
from truestep.utilities.exceptions import InvalidArgument, MisconfigurationException

if TYPE_CHECKING:
    from truestep import LightningModule, Trainer
    from truestep.engine.run import Run

_STEP, _EPOCH = Cadence(1, "steps"), Cadence(1, "epochs")


class WeightAveraging(Callback):
    """Average the weights. Validation measures the average, checkpoints hold it, and `fit` ends with it in the module.

    Args:
        device: Where the average is kept. None keeps it beside the weights.
        use_buffers: Average floating-point buffers too. Otherwise they are those of the latest sample.
        kwargs: `avg_fn` or `multi_avg_fn`, as for torch's `AveragedModel`. With neither, all samples count alike.
    """

    _validates_average = True

    def __init__(self, device: torch.device | str | int | None = None, use_buffers: bool = True, **kwargs: Any) -> None:
        given = {name: function for name, function in kwargs.items() if function is not None}
        if len(given) > 1 or given.keys() - {"avg_fn", "multi_avg_fn"} or not all(map(callable, given.values())):
            raise InvalidArgument(f"Averaging takes one function, `avg_fn` or `multi_avg_fn`, but received {given}.")
        self._functions, self._average = given, Average(device, use_buffers)
        self._cadences: list[Cadence] = []
        self._resumed, self._latest_step = False, 0
        self._before, self._now = Clock(), Clock()
        """The clock at the previous update, and at the one that `should_update` is asked about."""

    @property
    def n_averaged(self) -> Tensor:
        """How many samples the average holds."""
        return torch.tensor(self._average.count)

    def should_update(self, step_idx: int | None = None, epoch_idx: int | None = None) -> bool:
        """Whether to take a sample. It is asked after each update with `step_idx`, and each epoch with `epoch_idx`."""
        return step_idx is not None

    def _blend(self) -> Blend:
        functions = self._functions
        return functions.get("multi_avg_fn") or partial(one_by_one, functions.get("avg_fn") or get_swa_avg_fn())

    def _due(self, every: Cadence, epoch_idx: int | None) -> bool:
        if epoch_idx is None:
            return every.unit != "epochs" and every.due(self._before, self._now)
        return every.unit == "epochs" and is_nth_epoch(epoch_idx, int(every.size))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        run = trainer._run
        if len(names := [type(other).__name__ for other in run.callbacks if isinstance(other, WeightAveraging)]) > 1:
            raise MisconfigurationException(f"A fit can end with one average, but has {names}. Keep one of them.")
        for cadence in self._cadences:
            run.require_unit(cadence.unit, type(self).__name__)
        self._average.restore(0, {})
        self._resumed, self._latest_step = False, 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._resumed:
            trainer._run.ledger.serve("averaging steps")
            trainer._run.ledger.serve("averaging epochs")

    def on_window_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run = trainer._run
        before = run.ledger.mark("averaging steps")
        if run.step.applied and run.ledger.take("averaging steps", _STEP):
            self._before, self._now = before, run.clock
            if self.should_update(step_idx=run.clock.steps - 1):
                self._average.update(pl_module, self._blend())
                self._latest_step = run.clock.steps

    def _sample_epoch(self, run: Run) -> None:
        """Ask about an epoch whose data has ended, once. One that was cut short has not ended."""
        then = run.frozen["clock"] if run.frozen and run.paused else None
        if (then is None or then["epochs"] > then["epoch"]) and run.ledger.take("averaging epochs", _EPOCH):
            self._now = run.clock
            if self.should_update(epoch_idx=run.clock.epochs - 1):
                self._average.update(run.module, self._blend())

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._validates_average and trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._sample_epoch(trainer._run)
            self._average.put_in(pl_module, trainer._run.runtime)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit":
            self._average.take_out(pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run = trainer._run
        # Where data ends unannounced after a validation, the average stays as measured until the saves are done.
        if not (self._validates_average and run.position.validated_at == run.clock.windows):
            self._sample_epoch(run)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._sample_epoch(trainer._run)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._sample_epoch(trainer._run)
        if self._average.count:
            self._finish(trainer._run)
            trainer._run.weights_replaced = True

    def _finish(self, run: Run) -> None:
        self._average.put_in(run.module, run.runtime)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if trainer.state.fn == "fit" and not trainer._run.weights_replaced:
            self._average.take_out(pl_module)

    def state_dict(self) -> dict[str, Any]:
        return {"latest_update_step": self._latest_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._resumed, self._latest_step = True, state_dict["latest_update_step"]

    def _on_save_weights(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._validates_average and (trainer.state.fn == "fit" or not self._average.displaced):
            checkpoint["state_dict"] = self._average.state(pl_module, checkpoint["state_dict"])

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["current_model_state"] = self._average.state(pl_module, checkpoint["state_dict"], trained=True)
        checkpoint["averaging_state"] = {"n_averaged": self.n_averaged}
        self._on_save_weights(trainer, pl_module, checkpoint)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._validates_average and "averaging_state" in checkpoint:
            self._average.restore(int(checkpoint["averaging_state"]["n_averaged"]), checkpoint["state_dict"])
        if "current_model_state" in checkpoint:
            load_weights(pl_module, checkpoint["current_model_state"], pl_module.strict_loading, str(trainer.ckpt_path))


class EMAWeightAveraging(WeightAveraging):
    """An exponential moving average: each sample makes it `decay * average + (1 - decay) * weights`.

    Args:
        update_every_n_steps: Steps between samples, or a cadence such as "10k samples". 0 takes none after steps.
        update_starting_at_step: The steps to wait for, or a string with any unit.
        update_starting_at_epoch: The epochs to wait for. From then on each epoch's end is a sample too.
    """

    def __init__(
        self,
        device: torch.device | str | int | None = None,
        use_buffers: bool = True,
        decay: float = 0.999,
        update_every_n_steps: int | str = 1,
        update_starting_at_step: int | str | None = None,
        update_starting_at_epoch: int | str | None = None,
        **kwargs: Any,
    ) -> None:
        if not hasattr(decay, "__float__") or not 0 <= decay <= 1 or kwargs:
            found = kwargs or repr(decay)
            raise InvalidArgument(f"The moving average is set by a `decay` from 0 to 1 alone, but received {found}.")
        super().__init__(device, use_buffers)
        self.decay, self.update_every_n_steps = decay, update_every_n_steps
        self.update_starting_at_step, self.update_starting_at_epoch = update_starting_at_step, update_starting_at_epoch
        self._cadences = self._schedule()

    def _schedule(self) -> list[Cadence]:
        """The cadence of the samples, then the starts, as the attributes stand now."""
        units = {"every_n_steps": "steps", "starting_at_step": "steps", "starting_at_epoch": "epochs"}
        given = ((getattr(self, f"update_{name}"), name) for name in units)
        return [parse_cadence(value or 0, f"update_{name}", units[name], zero=True) for value, name in given]

    def _blend(self) -> Blend:
        blend: Blend = get_ema_multi_avg_fn(self.decay)
        return blend

    def should_update(self, step_idx: int | None = None, epoch_idx: int | None = None) -> bool:
        every, *starts = self._schedule()
        if step_idx is not None:
            behind = replace(self._before, steps=step_idx, epochs=self._now.epoch)
        elif epoch_idx is not None:
            behind = replace(self._now, epochs=epoch_idx)
        else:
            return False
        if not all(start.reached(behind) for start in starts):
            return False
        if step_idx is not None and is_whole(self.update_every_n_steps):  # As in Lightning: index 0, n, 2n ...
            stride = max(self._now.steps - self._before.steps, 1)
            return every.size > 0 and every.passed(step_idx - stride, step_idx)
        if epoch_idx is not None and self.update_starting_at_epoch is not None and every.unit != "epochs":
            return True
        return every.size > 0 and self._due(every, epoch_idx)
