"""The base class of strategies with several processes."""

from datetime import timedelta
from typing import Any, TypeVar

import torch

from truestep.accelerators import Accelerator
from truestep.plugins import CheckpointIO, Precision
from truestep.runtime.cluster import ClusterEnvironment
from truestep.runtime.distributed import DistributedRuntime
from truestep.strategies.strategy import Strategy

R = TypeVar("R", bound=DistributedRuntime)

DEFAULT_TIMEOUT = timedelta(minutes=30)


class ParallelStrategy(Strategy):
    """One process for each of `parallel_devices`, on each node."""

    _process_group_backend: str | None = None
    _timeout: timedelta | None = None
    _start_method = "popen"

    def __init__(
        self,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
    ) -> None:
        super().__init__(accelerator, checkpoint_io, precision_plugin)
        self.parallel_devices, self.cluster_environment = parallel_devices, cluster_environment

    @property
    def process_group_backend(self) -> str | None:
        return self._process_group_backend

    @property
    def num_processes(self) -> int:
        return len(self.parallel_devices or ())

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self._run.runtime.data_size, "rank": self._run.runtime.data_rank}

    def _build(self, kind: type[R], devices: list[torch.device], num_nodes: int, precision: Precision) -> R:
        assert self.cluster_environment is not None
        self.parallel_devices, self.num_nodes, timeout = devices, num_nodes, self._timeout or DEFAULT_TIMEOUT
        options = (self.cluster_environment, self._process_group_backend, timeout, self._start_method)
        return kind(devices, num_nodes, precision, *options)
