import inspect
import multiprocessing
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from truestep.accelerators import Accelerator
from truestep.plugins import CheckpointIO, Precision
from truestep.runtime.cluster import ClusterEnvironment
from truestep.runtime.ddp import DDPRuntime
from truestep.strategies.parallel import DEFAULT_TIMEOUT, ParallelStrategy
from truestep.utilities.exceptions import InvalidArgument

_SET_BY_THE_TRAINER = {"module", "device_ids", "output_device", "process_group", "device_mesh"}


class DDPStrategy(ParallelStrategy):
    """Every rank holds the model and trains on its own batches. Other keywords go to `DistributedDataParallel`."""

    def __init__(
        self,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
        ddp_comm_state: object | None = None,
        ddp_comm_hook: Callable[..., Any] | None = None,
        ddp_comm_wrapper: Callable[..., Any] | None = None,
        model_averaging_period: int | None = None,
        process_group_backend: str | None = None,
        timeout: timedelta | None = DEFAULT_TIMEOUT,
        start_method: str = "popen",
        **kwargs: Any,
    ) -> None:
        super().__init__(accelerator, parallel_devices, cluster_environment, checkpoint_io, precision_plugin)
        if start_method not in (methods := ["popen", *multiprocessing.get_all_start_methods()]):
            raise InvalidArgument(f"`start_method` is one of {methods}, but received {start_method!r}.")
        if model_averaging_period is not None:
            raise InvalidArgument(
                "`model_averaging_period` is not supported. `accumulate_grad_batches` also syncs less."
            )
        if ddp_comm_hook is None and (ddp_comm_state is not None or ddp_comm_wrapper is not None):
            raise InvalidArgument("`ddp_comm_state` and `ddp_comm_wrapper` need a `ddp_comm_hook`.")
        known = inspect.signature(DistributedDataParallel).parameters.keys() - _SET_BY_THE_TRAINER
        if unknown := sorted(kwargs.keys() - known):
            raise InvalidArgument(f"DDPStrategy has no option {unknown}. It passes on {sorted(known)}.")
        self._process_group_backend, self._timeout, self._start_method = process_group_backend, timeout, start_method
        self._ddp_kwargs, self._ddp_comm_state = kwargs, ddp_comm_state
        self._ddp_comm_hook, self._ddp_comm_wrapper = ddp_comm_hook, ddp_comm_wrapper

    def _make_runtime(self, devices: list[torch.device], num_nodes: int, precision: Precision) -> DDPRuntime:
        runtime = self._build(DDPRuntime, devices, num_nodes, precision)
        runtime.options = self._ddp_kwargs
        if self._ddp_comm_hook is not None:
            runtime.comm_hook = (self._ddp_comm_state, self._ddp_comm_hook, self._ddp_comm_wrapper)
        return runtime
