"""The Tuner."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from truestep.engine.states import TrainerFn
from truestep.tuner.batch_size_scaling import KINDS, SizeSearch, set_size
from truestep.tuner.lr_finder import RateSearch, _LRFinder, set_rate
from truestep.tuner.trial import before_any_call, is_skipped, search_prepared
from truestep.utilities.exceptions import InvalidArgument

if TYPE_CHECKING:
    from truestep import LightningDataModule, LightningModule, Trainer


class Tuner:
    """Searches with a Trainer's settings. A search changes nothing but the value that it finds."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def lr_find(
        self,
        model: LightningModule,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        dataloaders: Any = None,
        datamodule: LightningDataModule | None = None,
        method: str = "fit",
        min_lr: float = 1e-8,
        max_lr: float = 1,
        num_training: int = 100,
        mode: str = "exponential",
        early_stop_threshold: float | None = 4.0,
        update_attr: bool = True,
        attr_name: str = "",
    ) -> _LRFinder | None:
        """Train at rates from `min_lr` to `max_lr`, and set `lr`, `learning_rate` or `attr_name` to the suggestion.

        The search ends early when the smoothed loss passes `early_stop_threshold` times its best.
        """
        if method != "fit":
            raise InvalidArgument(f'A rate search trains, so `method` is "fit", but received {method!r}.')
        search = RateSearch(min_lr, max_lr, num_training, mode, early_stop_threshold, update_attr, attr_name)
        trainer = self._trainer
        with before_any_call(trainer):
            self._attach(method, model, train_dataloaders, val_dataloaders, dataloaders, datamodule)
            name = search.attribute(model)
            if is_skipped(trainer):
                return None
            finder: _LRFinder = search_prepared(trainer, TrainerFn.FITTING, search.run)
            if name and (rate := finder.suggestion()) is not None:
                set_rate(model, name, rate)
        return finder

    def scale_batch_size(
        self,
        model: LightningModule,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        dataloaders: Any = None,
        datamodule: LightningDataModule | None = None,
        method: str = "fit",
        mode: str = "power",
        steps_per_trial: int = 3,
        init_val: int = 2,
        max_trials: int = 25,
        batch_arg_name: str = "batch_size",
        margin: float = 0.05,
        max_val: int = 8192,
    ) -> int | None:
        """Find the largest batch that `method` has the memory for, and set `batch_arg_name` to it.

        "power" doubles the size until it fails. "binsearch" then narrows the gap, and takes `margin` off.
        """
        search = SizeSearch(mode, steps_per_trial, init_val, max_trials, batch_arg_name, margin, max_val)
        trainer = self._trainer
        with before_any_call(trainer):
            self._attach(method, model, train_dataloaders, val_dataloaders, dataloaders, datamodule)
            search.check(trainer._run, method)
            if is_skipped(trainer):
                return None
            size: int = search_prepared(trainer, TrainerFn(method), search.run)
            set_size(model, batch_arg_name, size)
        return size

    def _attach(self, method: str, model: Any, train: Any, val: Any, other: Any, datamodule: Any) -> None:
        if method not in KINDS:
            raise InvalidArgument(f"`method` is one of {list(KINDS)}, but received {method!r}.")
        if any(given is not None for given in ([other] if method == "fit" else [train, val])):
            takes = "`train_dataloaders` and `val_dataloaders`" if method == "fit" else "`dataloaders`"
            raise InvalidArgument(f"With `method={method!r}` the loaders are given as {takes}.")
        loaders = {"train": train, "val": val} if method == "fit" else {KINDS[method]: other}
        self._trainer._attach(model, datamodule, **loaders)
