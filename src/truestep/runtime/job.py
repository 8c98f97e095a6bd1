"""This process's part in a job of several: the ranks that it started, its groups, and ending together on a failure."""

import atexit
import gc
import os
import socket
import subprocess
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from truestep.runtime.cluster import ClusterEnvironment
from truestep.utilities.exceptions import MisconfigurationException

_START_FOLDER = os.getcwd()
_PARENT = "TRUESTEP_PARENT_PID"
_POLL_SECONDS = 0.25
_LAST_WORK_SECONDS = 0.1
_GRACE_SECONDS = 3.0
"""How long a rank has to notice another's failure by itself, and so to save and clean up, before it is ended."""
_STUCK_SECONDS = 5.0
_BLOCKING_MODULES = ("torch.distributed.distributed_c10d", "torch.autograd.graph", "torch.nn.parallel.distributed")
OUT_OF_STEP = (
    "The ranks are out of step: one called a torch.distributed collective or a backward pass that another did not. "
    "In evaluation the ranks may have unequal numbers of batches, so use `self.all_gather` or `trainer.strategy`'s "
    "collectives there, which allow for that. Elsewhere every rank makes each such call, `save_checkpoint` and "
    "`manual_backward` included."
)


class Job:
    """There is one in each process, since torch has one default group, and it serves every Trainer."""

    def __init__(self) -> None:
        self.control: Any = None
        """A gloo group for small messages between the hosts, which never waits for a device."""
        self.made_group = False
        self.first_error: str | None = None
        self._children: list[subprocess.Popen[bytes]] = []
        self._child_failed = threading.Event()
        self._leaving = False
        self._calls = self._joins = self._caller = 0
        self._root: Any = None
        self._watcher: tuple[threading.Thread, threading.Event] | None = None
        self._world: Any = None
        self._saving: Any = None
        self._store: Any = None
        self._met = (0, 0)
        """How many meetings are over, and how many collectives the default group had seen at the last one."""
        self._waiting: tuple[int, int] | None = None

    def launch(self, cluster: ClusterEnvironment, devices: int) -> None:
        """Run this program again for each other device of the node."""
        if self._children:
            return
        if not hasattr(sys.modules["__main__"], "__file__") or hasattr(sys, "ps1"):
            raise MisconfigurationException(
                'This strategy runs the script once for each device, but there is no script. Use "ddp_notebook".'
            )
        shared = {"MASTER_ADDR": cluster.main_address, "MASTER_PORT": str(cluster.main_port), _PARENT: str(os.getpid())}
        shared |= {"WORLD_SIZE": str(cluster.world_size()), "NODE_RANK": str(cluster.node_rank())}
        shared["OMP_NUM_THREADS"] = str(share_cores(devices))
        for local_rank in range(1, devices):
            ranks = {"LOCAL_RANK": str(local_rank), "RANK": str(cluster.global_rank() + local_rank)}
            command, environment = [sys.executable, *sys.orig_argv[1:]], {**os.environ, **shared, **ranks}
            self._children.append(subprocess.Popen(command, env=environment, cwd=_START_FOLDER))
        threading.Thread(target=self._watch_children, daemon=True).start()
        atexit.register(self._end_children, os.getpid())

    def join(self, cluster: ClusterEnvironment, backend: str, timeout: timedelta, device: torch.device) -> None:
        """Make the process groups, or take up those that exist."""
        size = cluster.world_size()
        if not dist.is_initialized():
            # A program may destroy the group between calls, and only the first store's port is known to all.
            self._root, self._joins = self._root or _open_store(cluster, timeout), self._joins + 1
            store, device_id = dist.PrefixStore(str(self._joins), self._root), device if device.type == "cuda" else None
            dist.init_process_group(backend, None, timeout, size, cluster.global_rank(), store, device_id=device_id)
            self.made_group = True
        if dist.get_world_size() != size:
            raise MisconfigurationException(f"This process is one of {dist.get_world_size()} ranks, not of {size}.")
        if self._world is not dist.group.WORLD:
            self._world, self._calls, self._saving = dist.group.WORLD, 0, None
            atexit.unregister(self._leave_group)
            atexit.register(self._leave_group, os.getpid())
            self.control = dist.new_group(backend="gloo", timeout=timeout)
            self._store = self._world.get_group_store().clone()
            self._met = (0, self.collectives())

    def collectives(self) -> int:
        """How many collectives this rank has begun in the default group."""
        return int(self._world._get_sequence_number_for_group())

    def meet(self, collective: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """Run a collective in the control group, and let the watchers see if another rank can never get here."""
        meetings, before = self._met
        self._waiting = (meetings, (now := self.collectives()) - before)
        collective(*args, group=self.control, **kwargs)
        self._waiting, self._met = None, (meetings + 1, now)

    def roll_call(self, message: tuple[str, Any] | None) -> list[Any]:
        """Every rank's message, which is None from one that only waits for the others."""
        messages: list[Any] = [None] * dist.get_world_size()
        with torch.inference_mode(False):
            self.meet(dist.all_gather_object, messages, message)
        return messages

    def saving_group(self) -> Any:
        """A group for sharded saves, which may run on another thread."""
        self._saving = self._saving or dist.new_group(backend="gloo")
        return self._saving

    def begin_call(self) -> None:
        self._calls, self._caller = self._calls + 1, threading.get_ident()
        self._leaving, self.first_error, ended = False, None, threading.Event()
        self._watcher = threading.Thread(target=self._watch_ranks, args=(ended,), daemon=True), ended
        self._watcher[0].start()

    def end_call(self, failure: BaseException | None = None) -> None:
        """Stop watching the others. A failure is made known to them, or is told of the one that came first."""
        if self._watcher is None:
            return
        (thread, ended), self._watcher, self._leaving = self._watcher, None, failure is not None
        ended.set()
        if failure is not None:
            if self._children and isinstance(failure, RuntimeError):  # A killed rank shows here as a lost connection.
                self._child_failed.wait(4 * _POLL_SECONDS)
            report = f"Rank {dist.get_rank()} failed first:\n{''.join(traceback.format_exception(failure))}"
            if (first := self._publish(report)) != report:
                failure.add_note(first)
        thread.join(_GRACE_SECONDS)

    def _publish(self, report: str) -> str:
        """Enter a failure unless one is known, and give the one that was first."""
        self.first_error = self.first_error or report
        if self._store is not None:
            with suppress(RuntimeError):  # The store is gone when the rank that kept it is.
                self.first_error = self._store.compare_set(
                    f"truestep/failure/{self._calls}", "", self.first_error
                ).decode()
        return self.first_error or report

    def _watch_ranks(self, ended: threading.Event) -> None:
        key, report, met, since = f"truestep/failure/{self._calls}", None, self._met, time.monotonic()
        # One server answers all ranks, so in a large job they ask less often.
        while report is None and not ended.wait(_POLL_SECONDS * max(1, dist.get_world_size() / 128)):
            if met != self._met:
                met, since = self._met, time.monotonic()
            try:
                if time.monotonic() - since > _STUCK_SECONDS and self._is_stuck():
                    self._publish(OUT_OF_STEP)
                report = self._store.get(key).decode() if self._store.check([key]) else None
            except RuntimeError:
                report = "The first rank, or its launcher, is gone."
        if report is not None:
            self.first_error = report
            if not ended.wait(_GRACE_SECONDS):
                self._abort(report)

    def _is_stuck(self) -> bool:
        """Whether this rank is in a collective of the default group that another passed by, on its way to a meeting."""
        if waiting := self._waiting:
            self._store.set("truestep/waiting", "{} {}".format(*waiting))
            return False
        begun, (meetings, before) = self.collectives(), self._met
        # gloo counts sends and receives too, which need not balance. It also blocks, so a stuck rank is seen to be.
        frame = sys._current_frames()[self._caller]
        blocked = frame.f_globals.get("__name__") in _BLOCKING_MODULES and frame.f_code.co_name not in ("send", "recv")
        if not blocked and dist.get_backend() != "nccl":
            return False
        theirs = self._store.get("truestep/waiting").split() if self._store.check(["truestep/waiting"]) else (-1, 0)
        return int(theirs[0]) == meetings and int(theirs[1]) < begun - before

    def _watch_children(self) -> None:
        while not (failed := [(rank, child) for rank, child in enumerate(self._children, 1) if child.poll()]):
            time.sleep(_POLL_SECONDS)
        report = self._publish(f"Local rank {failed[0][0]} ended with status {failed[0][1].returncode}.")
        self._child_failed.set()
        time.sleep(_GRACE_SECONDS)
        if not self._leaving:
            self._abort(report)

    def _abort(self, report: str) -> None:
        print(f"This rank ends because another one failed. {report}", file=sys.stderr, flush=True)
        for child in self._children:
            child.kill()
        os._exit(1)

    def _leave_group(self, owner: int) -> None:
        """End gloo's threads before Python does: one that frees a tensor while Python exits aborts the process."""
        if os.getpid() != owner:
            return
        if not self._leaving:  # After a failure, destroying a group may wait for a rank that is gone.
            self._root = self._store = self._world = self._saving = self.control = None
            if self.made_group and dist.is_initialized():
                dist.destroy_process_group()
            gc.collect()
        time.sleep(_LAST_WORK_SECONDS)  # For the threads of groups that something else still holds.

    def _end_children(self, owner: int) -> None:
        """Wait for the ranks that this one started, though not for long if it is failing."""
        if os.getpid() != owner:
            return
        self._leaving = self._leaving or hasattr(sys, "last_value")
        for child in self._children:
            try:
                status = child.wait(_GRACE_SECONDS if self._leaving else None)
            except subprocess.TimeoutExpired:
                child.kill()
            else:
                if status and not self._leaving:
                    self._abort(f"It ended with status {status}.")


def _open_store(cluster: ClusterEnvironment, timeout: timedelta) -> Any:
    """The key-value store through which the ranks find each other. A job on one machine keeps it off the network."""
    address, port, rank, size = cluster.main_address, cluster.main_port, cluster.global_rank(), cluster.world_size()
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        store = dist.TCPStore(address, port, size, False, timeout)
        return dist.PrefixStore(_name_of_attempt(store, rank, size), store)
    listener = (
        socket.create_server((address, port), backlog=size).detach() if address == "127.0.0.1" and not rank else None
    )
    return dist.TCPStore(address, port, size, not rank, timeout, multi_tenant=True, master_listen_fd=listener)


def _name_of_attempt(store: Any, rank: int, size: int) -> str:
    """torchrun's store outlives a restart, with dead ranks' addresses in it, and its agents count restarts apart."""
    if rank:
        name: str = store.get(f"truestep/attempt/{store.add('truestep/askers', 1)}").decode()
        store.add(name, 1)
        return name
    name, answered, deadline = uuid.uuid4().hex, 0, time.monotonic() + store.timeout.total_seconds()
    while store.add(name, 0) < size - 1:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Only {store.add(name, 0) + 1} of {size} ranks have started.")
        for answered in range(answered + 1, store.add("truestep/askers", 0) + 1):  # noqa: B020
            store.set(f"truestep/attempt/{answered}", name)
        time.sleep(0.01)
    return name


def share_cores(devices: int) -> int:
    """Give this process its share of the node's cores, unless the user has said how many."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // devices))
    return torch.get_num_threads()


def end_with(parent: int) -> None:
    """Leave no orphan: end this process when the one that started it is gone."""

    def wait(own_parent: int = os.getppid()) -> None:
        with suppress(OSError):
            while os.getppid() == own_parent:
                os.kill(parent, 0)  # It may have gone before this process got here.
                time.sleep(_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


JOB = Job()
if _PARENT in os.environ:
    end_with(int(os.environ.pop(_PARENT)))
