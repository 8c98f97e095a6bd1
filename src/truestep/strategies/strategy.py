"""The base class of strategies."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from truestep.accelerators import Accelerator
from truestep.engine.optimizers import LRSchedulerConfig, configure_optimizers
from truestep.plugins import CheckpointIO, Precision
from truestep.runtime.runtime import Runtime

if TYPE_CHECKING:
    from truestep.engine.run import Run

T = TypeVar("T")


class Strategy(ABC):
    """Chooses the runtime. As `trainer.strategy`, it also offers that runtime's collectives."""

    _run: Run

    def __init__(
        self,
        accelerator: Accelerator | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
    ) -> None:
        self.accelerator, self.checkpoint_io, self.precision_plugin = accelerator, checkpoint_io, precision_plugin

    @abstractmethod
    def _make_runtime(self, devices: list[torch.device], num_nodes: int, precision: Precision) -> Runtime:
        """The runtime for these devices on each node."""

    @property
    def root_device(self) -> torch.device:
        return self._run.runtime.device

    @property
    def global_rank(self) -> int:
        return self._run.runtime.rank

    @property
    def local_rank(self) -> int:
        return self._run.runtime.local_rank

    @property
    def node_rank(self) -> int:
        return self._run.runtime.node_rank

    @property
    def world_size(self) -> int:
        return self._run.runtime.world_size

    @property
    def is_global_zero(self) -> bool:
        return self.global_rank == 0

    @property
    def lightning_module(self) -> Any:
        return self._run.module

    @property
    def model(self) -> Any:
        return self._run.module

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        return self._run.optimizers

    @property
    def lr_scheduler_configs(self) -> list[LRSchedulerConfig]:
        return self._run.schedulers

    @lr_scheduler_configs.setter
    def lr_scheduler_configs(self, configs: list[LRSchedulerConfig]) -> None:
        self._run.schedulers = configs

    def setup_optimizers(self, trainer: Any) -> None:
        """Call `configure_optimizers` again, and go on with what it returns."""
        configure_optimizers(trainer._run)

    def connect(self, model: Any) -> None:
        """Attach a module outside a run, so that `trainer.save_checkpoint` can save it."""
        self._run.module, model.trainer = model, self._run.trainer
        self._run.hooks.clear()

    def barrier(self, name: str | None = None) -> None:
        """Wait for every rank. The name only labels the call in the source."""
        self._run.runtime.barrier()

    def broadcast(self, obj: T, src: int = 0) -> T:
        return self._run.runtime.broadcast(obj, src)

    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> torch.Tensor:
        return self._run.runtime.all_gather(tensor, group, sync_grads)

    def reduce(self, tensor: T, group: Any = None, reduce_op: Any = "mean") -> T:
        return self._run.runtime.reduce(tensor, group, reduce_op)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        """Whether every rank, or without `all` any rank, decided so."""
        decisions = [bool(vote) for vote in self._run.runtime.gather_objects(bool(decision))]
        return False not in decisions if all else True in decisions

    def remove_checkpoint(self, filepath: Any) -> None:
        if self.is_global_zero:
            self._run.io.remove_checkpoint(filepath)
