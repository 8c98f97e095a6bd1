from __future__ import annotations

from datetime import timedelta
from typing import Any, Literal

import torch

from truestep.plugins import Precision
from truestep.runtime.runtime import Runtime
from truestep.strategies.parallel import DEFAULT_TIMEOUT, ParallelStrategy
from truestep.utilities.exceptions import InvalidArgument


class ModelParallelStrategy(ParallelStrategy):
    """The module shards itself in `configure_model`, over `self.device_mesh`.

    Its dimensions are "data_parallel" and "tensor_parallel". By default each node is one tensor-parallel group.
    """

    def __init__(
        self,
        data_parallel_size: Literal["auto"] | int = "auto",
        tensor_parallel_size: Literal["auto"] | int = "auto",
        save_distributed_checkpoint: bool = True,
        process_group_backend: str | None = None,
        timeout: timedelta | None = DEFAULT_TIMEOUT,
    ) -> None:
        super().__init__()
        for size in (data_parallel_size, tensor_parallel_size):
            if size != "auto" and (type(size) is not int or size < 1):
                raise InvalidArgument(f'A parallel size is "auto" or an int of 1 or more, but received {size!r}.')
        self._data_parallel_size, self._tensor_parallel_size = data_parallel_size, tensor_parallel_size
        self._save_distributed_checkpoint = save_distributed_checkpoint
        self._process_group_backend, self._timeout = process_group_backend, timeout

    @property
    def device_mesh(self) -> Any:
        return self._run.runtime.mesh

    def _make_runtime(self, devices: list[torch.device], num_nodes: int, precision: Precision) -> Runtime:
        from truestep.runtime.sharded import ShardedRuntime  # Importing torch's sharding takes a second.

        runtime = self._build(ShardedRuntime, devices, num_nodes, precision)
        data, tensor, ranks = self._data_parallel_size, self._tensor_parallel_size, runtime.world_size
        if tensor == "auto":
            tensor = len(devices) if data == "auto" else ranks // int(data)
        if tensor < 1 or ranks % tensor or data not in ("auto", ranks // tensor):
            raise InvalidArgument(
                f"`data_parallel_size={data!r}` times `tensor_parallel_size={self._tensor_parallel_size!r}` must come "
                f"to the {ranks} ranks."
            )
        runtime.tensor_parallel_size, runtime.saves_shards = tensor, self._save_distributed_checkpoint
        return runtime
