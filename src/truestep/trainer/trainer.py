"""The Trainer."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any, Literal

from truestep.accelerators import Accelerator
from truestep.callbacks import Callback, StochasticWeightAveraging, Timer, WeightAveraging
from truestep.checkpoint.transfer import write_checkpoint
from truestep.core.datamodule import LightningDataModule
from truestep.core.module import LightningModule, check_clipping
from truestep.engine.hooks import overrides
from truestep.engine.loading import HookOf
from truestep.engine.report import print_results
from truestep.engine.run import Run
from truestep.engine.states import TrainerFn
from truestep.loggers import CSVLogger, Logger, TensorBoardLogger
from truestep.loggers.logger import DummyLogger
from truestep.plugins import AsyncCheckpointIO, TorchCheckpointIO
from truestep.preview import Forecast, plan_fit
from truestep.profilers import Profiler, choose_profiler
from truestep.runtime.compiling import Compiler
from truestep.schedule.cadence import parse_cadence
from truestep.schedule.plan import Interval, PassLimit, Plan
from truestep.strategies import ParallelStrategy, Strategy
from truestep.trainer.assembly import SUMMARY_DEPTHS, as_list, assemble_callbacks, assemble_loggers
from truestep.trainer.hardware import Plugin, choose_hardware, set_backend_flags
from truestep.trainer.lifecycle import execute
from truestep.trainer.removed import explains_keywords
from truestep.trainer.views import TrainerViews
from truestep.tuner import Tuner
from truestep.utilities.cloud_io import PathLike, is_local
from truestep.utilities.exceptions import InvalidArgument, MisconfigurationException
from truestep.utilities.rank_zero import rank_zero_info, rank_zero_warn


class Trainer(TrainerViews):
    """Runs the loops. The arguments are Lightning's, and every interval and limit also takes a string with a unit."""

    @explains_keywords
    def __init__(
        self,
        *,
        accelerator: str | Accelerator = "auto",
        strategy: str | Strategy = "auto",
        devices: list[int] | str | int = "auto",
        num_nodes: int = 1,
        precision: int | str | None = None,
        logger: Logger | Iterable[Logger] | bool | None = None,
        callbacks: list[Callback] | Callback | None = None,
        fast_dev_run: int | bool = False,
        max_epochs: int | str | None = None,
        min_epochs: int | str | None = None,
        max_steps: int | str = -1,
        min_steps: int | str | None = None,
        max_time: str | timedelta | dict[str, float] | None = None,
        limit_train_batches: int | float | str | None = None,
        limit_val_batches: int | float | str | None = None,
        limit_test_batches: int | float | str | None = None,
        limit_predict_batches: int | float | str | None = None,
        overfit_batches: int | float | str = 0.0,
        val_check_interval: Interval | None = None,
        check_val_every_n_epoch: int | str | None = 1,
        num_sanity_val_steps: int | str | None = None,
        log_every_n_steps: int | str | None = None,
        enable_checkpointing: bool | None = None,
        enable_progress_bar: bool | None = None,
        enable_model_summary: bool | None = None,
        accumulate_grad_batches: int = 1,
        gradient_clip_val: int | float | None = None,
        gradient_clip_algorithm: str | None = None,
        deterministic: bool | str | None = None,
        benchmark: bool | None = None,
        inference_mode: bool = True,
        use_distributed_sampler: bool = True,
        profiler: Profiler | str | None = None,
        detect_anomaly: bool = False,
        barebones: bool = False,
        plugins: Plugin | list[Plugin] | None = None,
        sync_batchnorm: bool = False,
        reload_dataloaders_every_n_epochs: int | str = 0,
        default_root_dir: PathLike | None = None,
        enable_autolog_hparams: bool = True,
        model_registry: str | None = None,
        weights_summary: str | None = "top",
        auto_lr_find: bool | str = False,
        auto_scale_batch_size: bool | str | None = False,
        stochastic_weight_avg: bool = False,
        speed: Literal["exact", "max"] = "exact",
        compile: bool | dict[str, Any] = False,
        loss_weighting: Literal["batches", "samples", "tokens"] = "batches",
        validate_at_end: bool = False,
        on_nonfinite: Literal["skip", "raise"] | None = None,
    ) -> None:
        for name, choice, allowed in (
            ("speed", speed, ("exact", "max")),
            ("loss_weighting", loss_weighting, ("batches", "samples", "tokens")),
            ("on_nonfinite", on_nonfinite, (None, "skip", "raise")),
        ):
            if choice not in allowed:
                raise InvalidArgument(f"`{name}` is one of {list(allowed)}, but received {choice!r}.")
        if not isinstance(auto_lr_find, bool | str):
            raise InvalidArgument(f"`auto_lr_find` is True or an attribute's name, but received {auto_lr_find!r}.")
        if auto_scale_batch_size not in (None, False, True, "power", "binsearch"):
            raise InvalidArgument(
                f'`auto_scale_batch_size` is True, "power" or "binsearch", but received {auto_scale_batch_size!r}.'
            )
        if model_registry is not None:
            raise InvalidArgument("`model_registry` is not supported. Give ModelCheckpoint a remote `dirpath`.")
        if weights_summary not in list(SUMMARY_DEPTHS) or (weights_summary is None and enable_model_summary):
            raise InvalidArgument(
                f'`weights_summary` is "top", "full" or None, which contradicts `enable_model_summary=True`; '
                f"received {weights_summary!r}."
            )
        fast_dev_run = False if fast_dev_run is None else fast_dev_run
        if not isinstance(fast_dev_run, int) or fast_dev_run < 0:
            raise InvalidArgument(f"`fast_dev_run` is True or a number of batches, but received {fast_dev_run!r}.")
        check_clipping(gradient_clip_val, gradient_clip_algorithm)
        extras = {
            "logger": logger,
            "enable_checkpointing": enable_checkpointing,
            "enable_progress_bar": enable_progress_bar,
            "enable_model_summary": enable_model_summary,
            "log_every_n_steps": log_every_n_steps,
            "num_sanity_val_steps": num_sanity_val_steps,
        }
        if barebones:
            slow = {**extras, "fast_dev_run": fast_dev_run, "detect_anomaly": detect_anomaly, "profiler": profiler}
            if asked := [name for name, value in slow.items() if value]:
                raise InvalidArgument(f"`barebones=True` turns off everything that costs time, so leave out {asked}.")
        defaults = {"log_every_n_steps": 50, "num_sanity_val_steps": 2}
        on: dict[str, Any] = {
            name: value if value is not None else 0 if barebones else defaults.get(name, True)
            for name, value in extras.items()
        }

        limits = {"train": limit_train_batches, "val": limit_val_batches}
        limits |= {"test": limit_test_batches, "predict": limit_predict_batches}
        overfit = not PassLimit.parse(overfit_batches, "overfit_batches").off
        if overfit:
            limits["train"] = limits["val"] = overfit_batches
        schedule: dict[str, Any] = {
            "max_epochs": max_epochs,
            "min_epochs": min_epochs,
            "max_steps": max_steps,
            "min_steps": min_steps,
            "val_check_interval": 1.0 if val_check_interval is None else val_check_interval,
            "check_val_every_n_epoch": check_val_every_n_epoch,
            "num_sanity_val_steps": math.inf if on["num_sanity_val_steps"] == -1 else on["num_sanity_val_steps"],
            "log_every_n_steps": on["log_every_n_steps"],
            "validate_at_end": validate_at_end,
            "accumulate_grad_batches": accumulate_grad_batches,
            "reload_dataloaders_every_n_epochs": reload_dataloaders_every_n_epochs,
            **{f"limit_{kind}_batches": 1.0 if limit is None else limit for kind, limit in limits.items()},
        }
        plan = Plan(**schedule)
        if batches := int(fast_dev_run):
            schedule |= {f"limit_{kind}_batches": batches for kind in limits}
            schedule |= {"max_epochs": 1, "max_steps": batches, "num_sanity_val_steps": 0}
            schedule |= {"val_check_interval": 1.0, "check_val_every_n_epoch": 1}
            plan = Plan(**schedule)
            rank_zero_info(f"`fast_dev_run` runs {batches} batch(es) of each loop, and logs and saves nothing.")

        root = os.fspath(default_root_dir or os.getcwd())
        self._default_root_dir = (
            os.path.normpath(os.path.expanduser(root)) if is_local(root) and "://" not in root else root
        )
        given = as_list(callbacks, Callback, "callbacks")
        if max_time is not None:
            if any(isinstance(callback, Timer) and callback._duration is not None for callback in given):
                raise InvalidArgument("Give `max_time` or a Timer with a duration, not both.")
            if parse_cadence(max_time, "max_time").unit != "seconds":
                raise InvalidArgument(f"`max_time={max_time!r}` is not a time. Give other units in `max_steps`.")
            given.append(Timer(max_time))
        if stochastic_weight_avg and not any(isinstance(callback, WeightAveraging) for callback in given):
            given.append(StochasticWeightAveraging())
        summary_depth = SUMMARY_DEPTHS[weights_summary] if on["enable_model_summary"] else 0
        loggers = assemble_loggers(on["logger"] or False, self._default_root_dir)

        hardware = choose_hardware(accelerator, strategy, devices, num_nodes, precision, plugins)
        set_backend_flags(deterministic, benchmark)
        io = hardware.io
        self._awaits_saves = speed == "max" and type(io) is TorchCheckpointIO
        if self._awaits_saves:
            io = hardware.strategy.checkpoint_io = AsyncCheckpointIO(io)
        self._compiler = hardware.runtime.compiler = Compiler.for_argument(compile, hardware.runtime.device)
        self._run = hardware.strategy._run = Run(
            trainer=self,
            plan=plan,
            runtime=hardware.runtime,
            io=io,
            callbacks=assemble_callbacks(given, on["enable_checkpointing"], on["enable_progress_bar"], summary_depth),
            loggers=[DummyLogger()] if fast_dev_run and loggers else loggers,
            gradient_clip_val=gradient_clip_val,
            gradient_clip_algorithm=gradient_clip_algorithm and gradient_clip_algorithm.lower(),
            inference_mode=inference_mode,
            overfit=overfit,
            loss_weighting=loss_weighting,
            on_nonfinite=on_nonfinite,
            max_speed=speed == "max",
            shard_data=use_distributed_sampler,
            sync_batchnorm=sync_batchnorm,
            profiler=choose_profiler(profiler or None),
        )
        self.strategy, self._devices, self.num_nodes = hardware.strategy, hardware.devices, hardware.num_nodes
        self.fast_dev_run, self.overfit_batches, self.barebones = fast_dev_run, overfit_batches, barebones
        self.enable_autolog_hparams, self._detect_anomaly = enable_autolog_hparams, detect_anomaly
        self.auto_lr_find, self.auto_scale_batch_size = auto_lr_find, auto_scale_batch_size
        self._chosen_ckpt_path: PathLike | None = None

    def fit(
        self,
        model: LightningModule,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: LightningDataModule | None = None,
        ckpt_path: PathLike | None = None,
        weights_only: bool | None = None,
    ) -> None:
        """Train. `ckpt_path` resumes from a file, from "best", or from "last", which also serves a first start.

        `weights_only=False` says that the checkpoint is trusted to run code.
        """
        self._attach(model, datamodule, train=train_dataloaders, val=val_dataloaders)
        execute(self, TrainerFn.FITTING, self._path_for(ckpt_path), weights_only)

    def validate(
        self,
        model: LightningModule | None = None,
        dataloaders: Any = None,
        ckpt_path: PathLike | None = None,
        verbose: bool = True,
        datamodule: LightningDataModule | None = None,
        weights_only: bool | None = None,
    ) -> list[dict[str, float]]:
        """Run one validation, and give each loader's results. With no model, the last one's best weights are used."""
        self._attach(model, datamodule, val=dataloaders)
        results = execute(self, TrainerFn.VALIDATING, self._path_for(ckpt_path, model is None), weights_only)
        return self._reported(results, "validate", verbose)

    def test(
        self,
        model: LightningModule | None = None,
        dataloaders: Any = None,
        ckpt_path: PathLike | None = None,
        verbose: bool = True,
        datamodule: LightningDataModule | None = None,
        weights_only: bool | None = None,
    ) -> list[dict[str, float]]:
        """As `validate`, with the test step and data."""
        self._attach(model, datamodule, test=dataloaders)
        results = execute(self, TrainerFn.TESTING, self._path_for(ckpt_path, model is None), weights_only)
        return self._reported(results, "test", verbose)

    def predict(
        self,
        model: LightningModule | None = None,
        dataloaders: Any = None,
        datamodule: LightningDataModule | None = None,
        return_predictions: bool | None = None,
        ckpt_path: PathLike | None = None,
        weights_only: bool | None = None,
    ) -> Any:
        """Give each batch's predictions, on the CPU; with several loaders, a list for each."""
        self._attach(model, datamodule, predict=dataloaders)
        path, spawns = self._path_for(ckpt_path, model is None), self._run.runtime.start_method is not None
        if spawns and return_predictions:
            raise InvalidArgument(
                "Predictions stay in the processes that a spawning or forking strategy starts. Write them with a "
                'BasePredictionWriter, or use `strategy="ddp"`.'
            )
        return execute(self, TrainerFn.PREDICTING, path, weights_only, return_predictions is not False and not spawns)

    def tune(
        self,
        model: LightningModule,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        dataloaders: Any = None,
        datamodule: LightningDataModule | None = None,
        scale_batch_size_kwargs: dict[str, Any] | None = None,
        lr_find_kwargs: dict[str, Any] | None = None,
        method: str = "fit",
    ) -> dict[str, Any]:
        """Run the Tuner's searches that `auto_scale_batch_size` and `auto_lr_find` ask for, and give their results."""
        given, results = (model, train_dataloaders, val_dataloaders, dataloaders, datamodule, method), dict[str, Any]()
        if mode := self.auto_scale_batch_size:
            options = ({"mode": mode} if isinstance(mode, str) else {}) | (scale_batch_size_kwargs or {})
            results["scale_batch_size"] = Tuner(self).scale_batch_size(*given, **options)  # type: ignore[arg-type]
        if name := self.auto_lr_find:
            options = ({"attr_name": name} if isinstance(name, str) else {}) | (lr_find_kwargs or {})
            results["lr_find"] = Tuner(self).lr_find(*given, **options)  # type: ignore[arg-type]
        if not results:
            rank_zero_warn("`tune` has nothing to do: give the Trainer `auto_lr_find` or `auto_scale_batch_size`.")
        return results

    def plan(
        self,
        model: LightningModule,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: LightningDataModule | None = None,
    ) -> Forecast:
        """What `fit` would do, found without a training step and leaving no trace."""
        return plan_fit(self, lambda: self._attach(model, datamodule, train=train_dataloaders, val=val_dataloaders))

    def save_checkpoint(
        self, filepath: PathLike, weights_only: bool | None = None, storage_options: Any = None
    ) -> None:
        """Save the run as it stands. Call it on every rank."""
        if self._run.module is None:
            raise AttributeError("There is no model to save: call `trainer.fit`, or `trainer.strategy.connect(model)`.")
        with self._run.journal.timing("save", path=str(filepath)):
            write = self._run.timed("save_checkpoint", write_checkpoint)
            write(self._run, filepath, bool(weights_only), storage_options)
            if self._awaits_saves and not self._run.save_may_lag:
                self._run.io.wait()
                self._run.runtime.barrier()

    def init_module(self, empty_init: bool | None = None) -> AbstractContextManager[None]:
        """Modules made inside are on the run's device and in its precision. `empty_init` skips initialising them."""
        return self._run.runtime.creating(bool(empty_init))

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Print in the first process of each node."""
        if self.local_rank == 0:
            print(*args, **kwargs)

    @property
    def ckpt_path(self) -> Any:
        """The checkpoint that the last call loaded. A path set here is used by later calls that give none."""
        return self._chosen_ckpt_path or self._run.ckpt_path

    @ckpt_path.setter
    def ckpt_path(self, path: PathLike | None) -> None:
        self._chosen_ckpt_path = self._run.ckpt_path = path

    @property
    def default_root_dir(self) -> str:
        return self._default_root_dir

    @property
    def log_dir(self) -> str | None:
        logger = self.logger
        if isinstance(logger, CSVLogger | TensorBoardLogger):
            return logger.log_dir
        return self.default_root_dir if logger is None else logger.save_dir

    @property
    def device_ids(self) -> list[int]:
        return [position if device.index is None else device.index for position, device in enumerate(self._devices)]

    @property
    def num_devices(self) -> int:
        return len(self._devices)

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int] | None:
        return self.strategy.distributed_sampler_kwargs if isinstance(self.strategy, ParallelStrategy) else None

    def _attach(self, model: Any, datamodule: Any, **loaders: Any) -> None:
        """Connect the module, and say where each kind of data comes from."""
        run, first = self._run, next(iter(loaders))
        if run.state.status == "running" and run.state.fn == "fit" and run.position.in_epoch:
            raise MisconfigurationException(
                "The Trainer was called inside an epoch of its own `fit`. Use a second Trainer on a copy of the model."
            )
        if model is None and first != "train":
            model = run.module
        elif hasattr(model, "dynamo_ctx"):
            model, run.runtime.compiler = model._orig_mod, self._compiler or Compiler(model.dynamo_ctx)
        else:
            run.runtime.compiler = self._compiler
        if not isinstance(model, LightningModule):
            foreign = " It derives from Lightning's own class." * ("LightningModule" in str(type(model).__mro__))
            raise InvalidArgument(f"`model` must be a truestep LightningModule, not {type(model).__name__}.{foreign}")
        if isinstance(loaders[first], LightningDataModule) and datamodule is None:
            datamodule, loaders[first] = loaders[first], None
        if datamodule is not None and not isinstance(datamodule, LightningDataModule):
            raise InvalidArgument(f"`datamodule` must be a LightningDataModule, not {type(datamodule).__name__}.")
        if datamodule is not None and any(given is not None for given in loaders.values()):
            raise MisconfigurationException("Give loaders or a datamodule, not both.")
        self.strategy.connect(model)
        if datamodule is not None:
            run.datamodule, datamodule.trainer = datamodule, self
        elif first != "train" and loaders[first] is None and not overrides(model, f"{first}_dataloader"):
            datamodule = run.datamodule
        for kind, given in loaders.items():
            hook = f"{kind}_dataloader"
            # A datamodule's `setup` may be what attaches its hooks.
            from_module = datamodule is None or (overrides(model, hook) and not overrides(datamodule, hook))
            run.sources[kind] = HookOf(model if from_module else datamodule) if given is None else given

    def _instead_of(self, fn: TrainerFn, search: Callable[[], Any]) -> Any:
        """Set up and tear down as this call would, with a search in place of its loop."""
        return execute(self, fn, None, None, instead=search)

    def _path_for(self, given: Any, model_omitted: bool = False) -> Any:
        if given is not None:
            self._chosen_ckpt_path = None
            return given
        if self._chosen_ckpt_path is None and model_omitted:
            rank_zero_warn(
                'No model was passed, so the best checkpoint is loaded. `ckpt_path="best"` says so outright.'
            )
            return "best"
        return self._chosen_ckpt_path

    def _reported(self, results: list[dict[str, float]], stage: str, verbose: bool) -> list[dict[str, float]]:
        if verbose and self.is_global_zero:
            print_results(results, stage)
        return results
