"""The class that users' models derive from."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from truestep.core.export import ExportMixin
from truestep.core.hooks import CheckpointHooks, DataHooks, ModelHooks
from truestep.core.hyperparameters import HyperparametersMixin
from truestep.core.saving import class_only, load_from_checkpoint
from truestep.core.steps import StepHooks
from truestep.engine.loading import batch_preparer
from truestep.engine.optimizer_wrapper import LightningOptimizer
from truestep.metrics.objects import is_torchmetrics
from truestep.runtime.compiling import eager
from truestep.runtime.containers import map_leaves
from truestep.utilities.exceptions import InvalidArgument, MisconfigurationException
from truestep.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from truestep import Trainer
    from truestep.loggers import Logger


class LightningModule(HyperparametersMixin, ExportMixin, StepHooks, ModelHooks, DataHooks, CheckpointHooks):
    """A `torch.nn.Module` that also says how it is trained: its steps, its optimizers and what it logs."""

    CHECKPOINT_HYPER_PARAMS_KEY = "hyper_parameters"
    CHECKPOINT_HYPER_PARAMS_NAME = "hparams_name"
    CHECKPOINT_HYPER_PARAMS_TYPE = "hparams_type"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._trainer: Trainer | None = None
        self._device, self._dtype = torch.device("cpu"), torch.get_default_dtype()
        self._automatic_optimization = True
        self._example_input_array: Any = None
        self._strict_loading: bool | None = None
        self._toggled: dict[Tensor, bool] = {}

    @property
    def trainer(self) -> Trainer:
        if self._trainer is None and not self._jit_is_scripting:
            raise RuntimeError(f"{type(self).__qualname__} is not attached to a `Trainer`.")
        return self._trainer  # type: ignore[return-value]

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        for module in self.modules():
            if isinstance(module, LightningModule):
                module._trainer = trainer

    @property
    def automatic_optimization(self) -> bool:
        """Set it to False to call `manual_backward` and step the optimizers in `training_step` yourself."""
        return self._automatic_optimization

    @automatic_optimization.setter
    def automatic_optimization(self, automatic: bool) -> None:
        self._automatic_optimization = automatic

    @property
    def example_input_array(self) -> Any:
        """Arguments for `forward`, for the summary and for exports: a tensor, a tuple or a dict."""
        return self._example_input_array

    @example_input_array.setter
    def example_input_array(self, example: Any) -> None:
        self._example_input_array = example

    @property
    def strict_loading(self) -> bool:
        """Whether a checkpoint must have exactly this module's keys."""
        return self._strict_loading is not False

    @strict_loading.setter
    def strict_loading(self, strict: bool) -> None:
        self._strict_loading = strict

    @property
    def current_epoch(self) -> int:
        return self._trainer.current_epoch if self._trainer is not None else 0

    @property
    def global_step(self) -> int:
        return self._trainer.global_step if self._trainer is not None else 0

    @property
    def global_rank(self) -> int:
        return self._trainer.global_rank if self._trainer is not None else 0

    @property
    def local_rank(self) -> int:
        return self._trainer.local_rank if self._trainer is not None else 0

    @property
    def logger(self) -> Logger | None:
        return self._trainer.logger if self._trainer is not None else None

    @property
    def loggers(self) -> list[Logger]:
        return self._trainer.loggers if self._trainer is not None else []

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype

    @property
    def device_mesh(self) -> Any:
        """The mesh of ranks to shard over, under a sharding strategy."""
        return self._trainer._run.runtime.mesh if self._trainer is not None else None

    @property
    def on_gpu(self) -> bool:
        return self._device.type == "cuda"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Every move and cast comes through here, a parent's too, and an empty tensor shows what it does.
        start = torch.device("cpu") if self._device.type == "meta" else self._device
        probe = fn(torch.empty(0, device=start, dtype=self._dtype))
        self._device, self._dtype = probe.device, probe.dtype
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: str | Callable[..., Any] = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: Any = None,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        metric_attribute: str | None = None,
        rank_zero_only: bool = False,
        on_window: bool = False,
    ) -> None:
        """Record a number, a one-element tensor or a torchmetrics Metric.

        In training the default is a value for each step; in validation and testing it is the mean over the epoch,
        weighted by `batch_size`. A Metric is found by identity, and values are matched across ranks by name, so
        `metric_attribute` and `rank_zero_only` are never needed. With `on_window`, a step's value is the mean over
        its accumulation window, and not that of the window's last batch.
        """
        trainer = self._trainer
        if trainer is None or trainer.barebones:
            reason = "no Trainer is attached" if trainer is None else "the Trainer is barebones"
            rank_zero_warn(f"`self.log({name!r})` records nothing, because {reason}.")
            return
        run = trainer._run
        ranks = None if sync_dist_group is None else run.runtime.ranks_of(sync_dist_group)
        arguments = (
            prog_bar,
            logger,
            on_step,
            on_epoch,
            reduce_fx,
            enable_graph,
            sync_dist,
            add_dataloader_idx,
            ranks,
            on_window,
        )
        if is_dynamo_compiling():
            # The graph only hands the value out, and it is recorded when the step has returned.
            value = (value if enable_graph else value.detach()).clone() if isinstance(value, Tensor) else value
            run.metrics.from_graphs.append((run.metrics.hook, name, value, arguments, batch_size))
        else:
            run.metrics.log(run.module, name, value, arguments, batch_size)

    def log_dict(
        self,
        dictionary: Mapping[str, Any],
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: str | Callable[..., Any] = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: Any = None,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        rank_zero_only: bool = False,
        on_window: bool = False,
    ) -> None:
        """`log` each item of a dict, or each metric of a torchmetrics MetricCollection."""
        # A collection hands out copies of shared states unless asked not to, and copies would stop accumulating.
        options = {"keep_base": False, "copy_state": False} if is_torchmetrics(dictionary, "MetricCollection") else {}
        ours: dict[str, Any] = {"on_window": True} if on_window else {}  # An override of `log` may not take it.
        for name, value in dictionary.items(**options):
            self.log(
                name=name,
                value=value,
                prog_bar=prog_bar,
                logger=logger,
                on_step=on_step,
                on_epoch=on_epoch,
                reduce_fx=reduce_fx,
                enable_graph=enable_graph,
                sync_dist=sync_dist,
                sync_dist_group=sync_dist_group,
                add_dataloader_idx=add_dataloader_idx,
                batch_size=batch_size,
                rank_zero_only=rank_zero_only,
                **ours,
            )

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Print on the first process only, without breaking the progress bar."""
        if self.trainer.is_global_zero:
            bar = self.trainer.progress_bar_callback
            (bar.print if bar and getattr(bar, "is_enabled", True) else print)(*args, **kwargs)

    def all_gather(self, data: Any, group: Any = None, sync_grads: bool = False) -> Any:
        """Each tensor or number in `data`, stacked over the ranks. With one process no dimension is added."""
        runtime = self.trainer._run.runtime

        def gather(value: Any) -> Tensor:
            return runtime.all_gather(torch.as_tensor(value, device=self.device), group, sync_grads)

        with nullcontext() if sync_grads else torch.no_grad():
            return map_leaves(data, lambda item: isinstance(item, int | float) or hasattr(item, "__array__"), gather)

    @eager
    def optimizers(self, use_pl_optimizer: bool = True) -> Any:
        """The optimizer, or a list when there are several. Steps count only through the default wrappers."""
        run = self.trainer._run
        if [id(wrapper.optimizer) for wrapper in run.wrappers] != list(map(id, run.optimizers)):
            run.wrappers = [LightningOptimizer(optimizer, run) for optimizer in run.optimizers]
        found = list(run.wrappers) if use_pl_optimizer else run.optimizers
        return found[0] if len(found) == 1 else found

    def lr_schedulers(self) -> Any:
        """The scheduler, a list when there are several, or None."""
        found = [config.scheduler for config in self.trainer.lr_scheduler_configs]
        return found[0] if len(found) == 1 else found or None

    @eager
    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """`loss.backward()` for manual optimization, with loss scaling and the backward hooks."""
        if self.automatic_optimization:
            raise MisconfigurationException("`manual_backward` needs `self.automatic_optimization = False`.")
        run = self.trainer._run
        run.step.backward(run.runtime.before_manual_backward(loss), *args, **kwargs)

    @eager
    def toggle_optimizer(self, optimizer: Any) -> None:
        """Until `untoggle_optimizer`, the other optimizers' parameters need no gradient."""
        parameters = self.trainer.precision_plugin.main_params
        own = set(parameters(optimizer))
        for other in self.trainer.optimizers:
            for parameter in parameters(other):
                was = self._toggled.setdefault(parameter, parameter.requires_grad)
                parameter.requires_grad = was and parameter in own

    @eager
    def untoggle_optimizer(self, optimizer: Any) -> None:
        for parameter, requires_grad in self._toggled.items():
            parameter.requires_grad = requires_grad
        self._toggled.clear()

    @contextmanager
    def toggled_optimizer(self, optimizer: Any) -> Iterator[None]:
        self.toggle_optimizer(optimizer)
        try:
            yield
        finally:
            self.untoggle_optimizer(optimizer)

    @eager
    def clip_gradients(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Clip by "norm" or "value". What is not given is taken from the Trainer."""
        trainer = self.trainer
        chosen: list[Any] = []
        for name, given in (("val", gradient_clip_val), ("algorithm", gradient_clip_algorithm)):
            of_trainer = getattr(trainer, f"gradient_clip_{name}")
            if None not in (given, of_trainer) and given != of_trainer:
                raise MisconfigurationException(
                    f"`gradient_clip_{name}` is {of_trainer!r} in the Trainer and {given!r} in `clip_gradients`. "
                    "Give it in one place."
                )
            chosen.append(of_trainer if given is None else given)
        check_clipping(*chosen)
        trainer.precision_plugin.clip_gradients(optimizer, chosen[0] or 0.0, str(chosen[1] or "norm").lower())

    def freeze(self) -> Self:
        """Switch off all gradients, and go to eval mode."""
        return self.requires_grad_(False).eval()

    def unfreeze(self) -> Self:
        return self.requires_grad_(True).train()

    @class_only
    def load_from_checkpoint(
        cls: Any,
        checkpoint_path: Any,
        map_location: Any = None,
        hparams_file: Any = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """A new module, built from the checkpoint's hyperparameters and `kwargs`, with the checkpoint's weights."""
        return load_from_checkpoint(cls, checkpoint_path, map_location, hparams_file, strict, weights_only, **kwargs)

    def configure_callbacks(self) -> Any:
        """Callbacks that this module brings. They replace the Trainer's of the same class."""
        return []

    def _prepare_batch(self, batch: Any) -> Any:
        if self._trainer is not None:
            return batch_preparer(self._trainer._run, self.device, convert=False)(batch, 0)
        batch = self.transfer_batch_to_device(self.on_before_batch_transfer(batch, 0), self.device, 0)
        return self.on_after_batch_transfer(batch, 0)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_trainer": None}  # type: ignore[no-untyped-call]


def check_clipping(value: Any, algorithm: Any) -> None:
    if value is not None and (value is True or not isinstance(value, int | float) or value != value):
        raise InvalidArgument(f"`gradient_clip_val` is a number, but received {value!r}.")
    if algorithm is not None and str(algorithm).lower() not in ("norm", "value"):
        raise InvalidArgument(f'`gradient_clip_algorithm` is "norm" or "value", but received {algorithm!r}.')
