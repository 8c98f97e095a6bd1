"""What a save in the background needs: a copy that training cannot change, and a thread that keeps order."""

import copy
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

import torch

from truestep.utilities.rank_zero import log


class Staging:
    """Copies checkpoints into host buffers that it keeps, since fresh memory costs several times the copy itself."""

    def __init__(self) -> None:
        self._buffers: list[torch.UntypedStorage] = []

    def copy(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """A deep copy in which tensors that shared memory still do."""
        spare = defaultdict(list)
        for buffer in self._buffers:
            if torch._C._storage_Use_Count(buffer._cdata) == 1:  # No tensor of an earlier copy is still around.
                spare[buffer.nbytes()].append(buffer)
        staged: dict[int, torch.UntypedStorage] = {}
        memo: dict[int, Any] = {}
        for tensor in _tensors(checkpoint, set()):
            if not _is_plain(tensor):
                if not tensor.is_leaf:  # deepcopy refuses these.
                    memo[id(tensor)] = tensor.detach().clone().requires_grad_()
                continue
            source = tensor.untyped_storage()
            if source._cdata not in staged:
                size = source.nbytes()
                buffer = spare[size].pop() if spare[size] else torch.UntypedStorage(size, device="cpu")
                buffer.copy_(source)
                staged[source._cdata] = buffer
            twin = torch.empty(0, dtype=tensor.dtype, device="cpu")
            twin.set_(staged[source._cdata], tensor.storage_offset(), tensor.shape, tensor.stride())
            if isinstance(tensor, torch.nn.Parameter):
                twin = torch.nn.Parameter(twin, requires_grad=False)
            memo[id(tensor)] = twin.requires_grad_(tensor.requires_grad)
        self._buffers = list(staged.values())
        return copy.deepcopy(checkpoint, memo)


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether storage, shape and dtype say all there is to say about the tensor."""
    special = tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg() or vars(tensor)
    dense = tensor.layout is torch.strided and tensor.device.type in ("cpu", "cuda")
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and dense and not special


def _tensors(value: Any, seen: set[int]) -> Iterator[torch.Tensor]:
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, torch.nn.Module):
        yield from _tensors(vars(value), seen)
    elif isinstance(value, dict | list | tuple):
        for item in dict.values(value) if isinstance(value, dict) else value:
            if not isinstance(item, int | float | str):
                yield from _tensors(item, seen)


class Worker:
    """Runs jobs in order on one thread, which lives only while there is work. A failure drops the jobs behind it."""

    def __init__(self) -> None:
        self._jobs: deque[tuple[Any, Callable[[], None]]] = deque()
        self._changed = threading.Condition()
        self._error: BaseException | None = None

    def submit(self, label: Any, job: Callable[[], None]) -> None:
        with self._changed:
            self.check()
            if not self._jobs:
                # Not a daemon, so that the interpreter finishes the queue before it exits.
                threading.Thread(target=self._run, name="truestep-checkpoint", daemon=False).start()
            self._jobs.append((label, job))

    def pending(self) -> list[Any]:
        """The labels of the jobs that have not finished, oldest first."""
        with self._changed:
            return [label for label, _ in self._jobs]

    def wait(self, until: Callable[[list[Any]], bool] = lambda pending: not pending) -> None:
        """Block until the pending labels satisfy `until`, and raise a job's failure."""
        with self._changed:
            self._changed.wait_for(lambda: until(self.pending()))
        self.check()

    def check(self) -> None:
        """Raise a job's failure, once."""
        if self._error is not None:
            with self._changed:
                error, self._error = self._error, None
            raise error

    def _run(self) -> None:
        more = bool(self.pending())  # Waits for the lock, under which `submit` adds the first job.
        while more:
            failure = None
            try:
                self._jobs[0][1]()
            except BaseException as error:
                log.error("Writing a checkpoint in the background failed: %s", error)  # In case nobody asks again.
                failure = error
            with self._changed:
                self._jobs.popleft()
                if failure is not None:
                    self._error = failure
                    self._jobs.clear()
                more = bool(self._jobs)
                self._changed.notify_all()
