"""This process's part in a job of several: the ranks that it started, its groups, and ending together on a failure."""

import atexit
import os
import subprocess
import sys
import threading
import time
import traceback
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
_GRACE_SECONDS = 3.0
"""How long a rank has to notice another's failure by itself, and so to save and clean up, before it is ended."""


class Job:
    """There is one in each process, since torch has one default group, and it serves every Trainer."""

    def __init__(self) -> None:
        self.control: Any = None
        """A gloo group for small messages between the hosts, which never waits for a device."""
        self.made_group = False
        self.first_error: str | None = None
        self._children: list[subprocess.Popen[bytes]] = []
        self._leaving = False
        self._calls = 0
        self._watcher: tuple[threading.Thread, threading.Event] | None = None
        self._world: Any = None
        self._saving: Any = None
        self._store: Any = None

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
            added = {"MASTER_ADDR": cluster.main_address, "MASTER_PORT": str(cluster.main_port)}
            added = {name: value for name, value in added.items() if name not in os.environ}
            os.environ.update(added)
            device_id = device if device.type == "cuda" else None
            dist.init_process_group(backend, "env://", timeout, size, cluster.global_rank(), device_id=device_id)
            for name in added:
                del os.environ[name]
            self.made_group = True
            atexit.register(self._leave_group, os.getpid())
        if dist.get_world_size() != size:
            raise MisconfigurationException(f"This process is one of {dist.get_world_size()} ranks, not of {size}.")
        if self._world is not dist.group.WORLD:
            self._world, self._calls, self._saving = dist.group.WORLD, 0, None
            self.control = dist.new_group(backend="gloo", timeout=timeout)
            self._store = self._world.get_group_store().clone()

    def saving_group(self) -> Any:
        """A group for sharded saves, which may run on another thread."""
        self._saving = self._saving or dist.new_group(backend="gloo")
        return self._saving

    def begin_call(self) -> None:
        self._calls += 1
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
        key, report = f"truestep/failure/{self._calls}", None
        while report is None and not ended.wait(_POLL_SECONDS):
            try:
                report = self._store.get(key).decode() if self._store.check([key]) else None
            except RuntimeError:
                report = "The first rank, or its launcher, is gone."
        if report is not None:
            self.first_error = report
            if not ended.wait(_GRACE_SECONDS):
                self._abort(report)

    def _watch_children(self) -> None:
        while not (failed := [(rank, child) for rank, child in enumerate(self._children, 1) if child.poll()]):
            time.sleep(_POLL_SECONDS)
        report = self._publish(f"Local rank {failed[0][0]} ended with status {failed[0][1].returncode}.")
        time.sleep(_GRACE_SECONDS)
        if not self._leaving:
            self._abort(report)

    def _abort(self, report: str) -> None:
        print(f"This rank ends because another one failed. {report}", file=sys.stderr, flush=True)
        for child in self._children:
            child.kill()
        os._exit(1)

    def _leave_group(self, owner: int) -> None:
        if os.getpid() == owner and dist.is_initialized() and not self._leaving:
            self._store = self._world = self._saving = self.control = None
            dist.destroy_process_group()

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


def share_cores(devices: int) -> int:
    """Give this process its share of the node's cores, unless the user has said how many."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // devices))
    return torch.get_num_threads()


def end_with(parent: int) -> None:
    """Leave no orphan: end this process when the one that started it is gone."""

    def wait() -> None:
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


JOB = Job()
if os.environ.get(_PARENT) == str(os.getppid()):
    end_with(os.getppid())
