"""Several processes: their collectives, which also hold when some ranks have run out of evaluation data."""

import warnings
from collections.abc import Callable, Iterable
from datetime import timedelta
from itertools import groupby
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from truestep.runtime.cluster import ClusterEnvironment
from truestep.runtime.job import JOB, OUT_OF_STEP
from truestep.runtime.precision import Precision
from truestep.runtime.runtime import Runtime
from truestep.runtime.seed import reset_seed
from truestep.utilities.exceptions import InvalidArgument, MisconfigurationException

T = TypeVar("T")

_REDUCTIONS: dict[str, Any] = {"sum": torch.sum, "max": torch.amax, "min": torch.amin, "product": torch.prod}
_PATIENCE = timedelta(days=7)
_BROADCAST_BYTES = 64 * 2**20


class DistributedRuntime(Runtime):
    """Ranks joined by torch.distributed. Subclasses say how the model is spread over them."""

    def __init__(
        self,
        devices: list[torch.device],
        num_nodes: int,
        precision: Precision,
        cluster: ClusterEnvironment,
        backend: str | None,
        timeout: timedelta,
        start_method: str = "popen",
    ) -> None:
        super().__init__(devices[0], precision)
        self.devices, self.num_nodes, self.timeout = devices, num_nodes, timeout
        self.cluster = cluster
        self.backend = backend or dist.Backend.default_device_backend_map.get(devices[0].type, "gloo")
        self.start_method = None if start_method == "popen" or cluster.creates_processes_externally else start_method
        self.alone = True
        """Before the groups exist, and after a failure, no operation waits for another rank."""
        self.uneven = False
        """Whether ranks may be at different batches, so that each collective starts with a roll call."""
        self.have_rows, self.collectives_before = [True], 0
        self.take_rank()

    def take_rank(self) -> None:
        cluster, count = self.cluster, len(self.devices)
        self.local_rank, self.node_rank = cluster.local_rank(), cluster.node_rank()
        cluster.set_world_size(count * self.num_nodes)
        cluster.set_global_rank(self.node_rank * count + self.local_rank)
        self.rank, self.world_size = cluster.global_rank(), cluster.world_size()
        self.device = self.devices[self.local_rank % count]

    def start(self) -> None:
        super().start()
        if not self.cluster.creates_processes_externally and len(self.devices) > 1:
            JOB.launch(self.cluster, len(self.devices))
        JOB.join(self.cluster, self.backend, self.timeout, self.device)
        JOB.begin_call()
        self.alone = self.uneven = False
        reset_seed()

    def finish(self) -> None:
        self.barrier()
        JOB.end_call()
        self.cluster.teardown()

    def fail(self, exception: BaseException, jointly: bool) -> None:
        JOB.end_call(exception)
        self.alone, self.uneven = self.alone or not jointly, False

    def exchange(self, numbers: list[float]) -> list[list[float]]:
        if self.alone:
            return [numbers]
        # gloo's all-gather goes around a ring, hop after hop. This sends as many messages, but all at once.
        copies = torch.tensor(numbers, dtype=torch.float64, device="cpu").repeat(self.world_size)
        JOB.meet(dist.all_to_all_single, gathered := torch.empty_like(copies), copies)
        return gathered.view(self.world_size, -1).tolist()

    def gather_objects(self, value: T) -> list[T]:
        return [value] if self.alone else list(self._gather_present(value).values())

    def collect(self, value: T) -> list[T]:
        if self.alone or self.uneven:
            return self.gather_objects(value)
        values = [value] * self.world_size if self.rank == 0 else None
        with torch.inference_mode(False):
            JOB.meet(dist.gather_object, value, values, 0)
        return values or [value]

    def _gather_present(self, value: T) -> dict[int, T]:
        return {rank: message[1] for rank, message in enumerate(self._roll_call(("value", value))) if message}

    def _roll_call(self, message: tuple[str, Any] | None) -> list[Any]:
        return JOB.roll_call(message)

    def begin_evaluation(self, module: torch.nn.Module, equal_shards: bool) -> None:
        self.uneven = not self.alone and (self.sharded or not equal_shards)
        self.collectives_before = 0 if self.alone else JOB.collectives()

    def await_other_shards(self) -> None:
        while self.uneven and any(messages := self._roll_call(None)):
            self._serve(*next(filter(None, messages)))

    def _serve(self, request: str, argument: Any) -> None:
        """Do what the ranks that still have batches need of this one."""

    def end_evaluation(self) -> None:
        self.uneven = False

    def any_rows(self, has_rows: bool) -> bool:
        begun = 0 if self.alone or self.sharded else JOB.collectives() - self.collectives_before
        reports = self.gather_objects((has_rows, begun))
        # A device's collective does not block its host, so one that no other rank joined would meet a later one.
        if any(count != begun for _, count in reports):
            raise MisconfigurationException(OUT_OF_STEP)
        self.have_rows = [has for has, _ in reports]
        return any(self.have_rows)

    def call_after_shards(self, hook: Callable[[], Any]) -> None:
        """A rank with no rows has nothing to add, so where the hook fails on that, the others gather without it."""
        if self.alone or all(self.have_rows):
            hook()
            return
        self.uneven = True
        try:
            hook()
        except Exception as error:
            if self.have_rows[self.rank]:
                raise
            warnings.warn(f"Rank {self.rank} had no rows, and leaves a hook to the others: {error!r}", stacklevel=1)
        self.await_other_shards()
        self.uneven = False

    def barrier(self, patient: bool = False) -> None:
        if patient and not self.alone:
            JOB.meet(dist.monitored_barrier, timeout=_PATIENCE)
        elif self.uneven:
            self.gather_objects(None)
        elif not self.alone:
            JOB.meet(dist.barrier)

    def broadcast(self, value: T, source: int = 0) -> T:
        if self.alone:
            return value
        if self.uneven:
            return self._gather_present(value if self.rank == source else None).get(source, value)  # type: ignore[return-value]
        box = [value]
        with torch.inference_mode(False):
            JOB.meet(dist.broadcast_object_list, box, source)
        return box[0]

    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        pieces, sent = [], 0
        for tensor in tensors if not self.alone else ():
            sent += tensor.nbytes
            pieces.append(((str(tensor.dtype), tensor.device.type, sent // _BROADCAST_BYTES), tensor.data))
        for (_, kind, _), group in groupby(sorted(pieces, key=lambda piece: piece[0]), lambda piece: piece[0]):
            members = [tensor for _, tensor in group]
            flat = torch.cat([tensor.reshape(-1) for tensor in members])
            dist.broadcast(flat.view(torch.uint8), 0, JOB.control if kind == "cpu" else None)
            for tensor, values in zip(members, flat.split([t.numel() for t in members]), strict=True):
                tensor.copy_(values.view_as(tensor))

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """The ranks' tensors stacked; or, if their lengths differ, joined into one and stacked alone."""
        if self.alone:
            return tensor
        tensor = tensor.contiguous()
        if self.uneven and group is None:
            parts = [part.to(tensor.device) for part in self.gather_objects(for_the_wire(tensor))]
        else:
            parts = self._gather_on_device(tensor, group, sync_grads)
        if all(part.shape == parts[0].shape for part in parts):
            return torch.stack(parts)
        return torch.cat([part for part in parts if part.numel()]).unsqueeze(0)

    def _gather_on_device(self, tensor: Tensor, group: Any, sync_grads: bool) -> list[Tensor]:
        own = (tuple(tensor.shape), tensor.dtype)
        forms = self.gather_objects(own) if group is None else [own] * dist.get_world_size(group)
        sizes = [torch.Size(shape).numel() for shape, _ in forms]
        flat = tensor.reshape(-1).to(forms[sizes.index(max(sizes))][1])  # An empty tensor's dtype is often a default.
        flat = torch.nn.functional.pad(flat, (0, max(sizes) - len(flat)))
        gather: Any = _GatherWithGradient.apply if sync_grads else _gathered
        gathered = gather(flat if sync_grads else flat.detach(), group)
        return [row[:size].view(shape) for row, size, (shape, _) in zip(gathered, sizes, forms, strict=True)]

    def reduce(self, tensor: T, group: Any = None, reduce_op: Any = "mean") -> T:
        name = str(getattr(reduce_op, "name", reduce_op or "sum")).lower().replace("avg", "mean")
        if name not in (*_REDUCTIONS, "mean"):
            raise InvalidArgument(f"`reduce_op` is mean or one of {list(_REDUCTIONS)}, but received {reduce_op!r}.")
        if self.alone or not isinstance(tensor, Tensor):
            return tensor
        if self.uneven and group is None:
            stacked = self.all_gather(tensor)
            result, count = _REDUCTIONS.get(name, torch.sum)(stacked, 0), len(stacked)
        else:
            result, count = tensor.detach().clone(), dist.get_world_size(group)
            dist.all_reduce(result, getattr(dist.ReduceOp, name.upper(), dist.ReduceOp.SUM), group)
        result = result / count if name == "mean" else result
        if result.dtype == tensor.dtype and not tensor.requires_grad:
            tensor.copy_(result)  # Lightning reduces in place, and programs rely on it.
        return result  # type: ignore[no-any-return]

    def ranks_of(self, group: Any) -> tuple[int, ...]:
        return tuple(dist.get_process_group_ranks(group))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}


def for_the_wire(tensor: Tensor) -> Tensor:
    # A view would be pickled with all of its storage.
    return tensor.detach().to("cpu", copy=True)


def _gathered(flat: Tensor, group: Any) -> Tensor:
    gathered = flat.new_empty(dist.get_world_size(group) * len(flat))
    dist.all_gather_single(gathered, flat, group)
    return gathered.view(dist.get_world_size(group), len(flat))


class _GatherWithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flat: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return _gathered(flat, group)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        total = gradients[0].contiguous().clone()
        dist.all_reduce(total, group=ctx.group)
        return total[dist.get_rank(ctx.group)], None
