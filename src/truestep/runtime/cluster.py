"""What a launcher's environment says about this process's place in the job."""

import os
import re
import signal
import socket
import subprocess
from abc import ABC, abstractmethod

import torch.distributed as dist

from truestep.utilities.exceptions import MisconfigurationException
from truestep.utilities.rank_zero import rank_zero_warn


def _number(*names: str, default: int = 0) -> int:
    return next((int(os.environ[name]) for name in names if os.environ.get(name)), default)


class ClusterEnvironment(ABC):
    """Subclass it for another scheduler, and pass an instance as `Trainer(plugins=...)`."""

    @property
    @abstractmethod
    def creates_processes_externally(self) -> bool:
        """Whether every rank is started for us."""

    @property
    def main_address(self) -> str:
        return os.environ.get("MASTER_ADDR", "127.0.0.1")

    @property
    def main_port(self) -> int:
        return _number("MASTER_PORT", default=12910)

    @staticmethod
    def detect() -> bool:
        return False

    @abstractmethod
    def world_size(self) -> int: ...

    @abstractmethod
    def global_rank(self) -> int: ...

    def local_rank(self) -> int:
        return _number("LOCAL_RANK")

    def node_rank(self) -> int:
        return _number("GROUP_RANK", "NODE_RANK")

    def local_world_size(self) -> int | None:
        """The processes on this node, where the launcher decides that."""
        return None

    def set_world_size(self, size: int) -> None:
        """Told what the Trainer's arguments come to. A launcher that knows better need not listen."""

    def set_global_rank(self, rank: int) -> None:
        """As `set_world_size`."""

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        if num_devices * num_nodes != self.world_size():
            raise MisconfigurationException(
                f"`devices={num_devices}` on `num_nodes={num_nodes}` needs {num_devices * num_nodes} processes, but "
                f"the launcher started {self.world_size()}. Make them agree, or leave both arguments out."
            )

    def teardown(self) -> None:
        """Called when a run ends."""


class LightningEnvironment(ClusterEnvironment):
    """No launcher: truestep starts each node's ranks. Several nodes need MASTER_ADDR, MASTER_PORT and NODE_RANK."""

    _world_size, _global_rank, _port = 1, 0, 0

    @property
    def creates_processes_externally(self) -> bool:
        return "LOCAL_RANK" in os.environ

    @property
    def main_port(self) -> int:
        self._port = _number("MASTER_PORT", default=self._port)
        if not self._port:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                self._port = probe.getsockname()[1]
        return self._port

    @staticmethod
    def detect() -> bool:
        return True

    def world_size(self) -> int:
        return self._world_size

    def global_rank(self) -> int:
        return self._global_rank

    def set_world_size(self, size: int) -> None:
        self._world_size = size

    def set_global_rank(self, rank: int) -> None:
        self._global_rank = rank


class TorchElasticEnvironment(ClusterEnvironment):
    """Started by `torchrun`."""

    creates_processes_externally = True

    @staticmethod
    def detect() -> bool:
        return "TORCHELASTIC_RUN_ID" in os.environ

    def world_size(self) -> int:
        return _number("WORLD_SIZE", default=1)

    def global_rank(self) -> int:
        return _number("RANK")

    def local_world_size(self) -> int | None:
        return _number("LOCAL_WORLD_SIZE") or None


class ProcessGroupEnvironment(TorchElasticEnvironment):
    """Something else, such as Ray Train, has already made the process group."""

    @staticmethod
    def detect() -> bool:
        return dist.is_available() and dist.is_initialized()

    def world_size(self) -> int:
        return dist.get_world_size()

    def global_rank(self) -> int:
        return dist.get_rank()

    def local_rank(self) -> int:
        return _number("LOCAL_RANK", default=dist.get_rank())

    def local_world_size(self) -> int | None:
        return super().local_world_size() or self.world_size()

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """The group is what it is, and `devices=1` may mean one for each of its workers."""


class SLURMEnvironment(ClusterEnvironment):
    """Started by `srun`. On `requeue_signal`, by default SIGUSR1, the run saves and puts its job back in the queue."""

    creates_processes_externally = True

    def __init__(self, auto_requeue: bool = True, requeue_signal: signal.Signals | None = None) -> None:
        self.auto_requeue, self.requeue_signal = auto_requeue, requeue_signal or signal.SIGUSR1

    @staticmethod
    def detect() -> bool:
        """An interactive allocation's shell is no task of a job step."""
        return "SLURM_NTASKS" in os.environ and os.environ.get("SLURM_JOB_NAME") not in ("bash", "interactive")

    @staticmethod
    def job_name() -> str | None:
        return os.environ.get("SLURM_JOB_NAME")

    @staticmethod
    def job_id() -> int | None:
        return _number("SLURM_JOB_ID") or None

    @staticmethod
    def resolve_root_node_address(nodes: str) -> str:
        """The first host of a list such as `gpu[07-09,12],cpu1`."""
        return re.split(r"[, ]", re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes))[0]

    @property
    def main_address(self) -> str:
        nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_NODELIST", "127.0.0.1")
        return os.environ.get("MASTER_ADDR") or self.resolve_root_node_address(nodes)

    @property
    def main_port(self) -> int:
        return _number("MASTER_PORT", default=15000 + (self.job_id() or 0) % 10000)

    def world_size(self) -> int:
        return _number("SLURM_NTASKS", default=1)

    def global_rank(self) -> int:
        return _number("SLURM_PROCID")

    def local_rank(self) -> int:
        return _number("SLURM_LOCALID")

    def node_rank(self) -> int:
        return _number("SLURM_NODEID")

    def local_world_size(self) -> int | None:
        return -(-self.world_size() // _number("SLURM_STEP_NUM_NODES", "SLURM_NNODES", default=1))

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        super().validate_settings(num_devices, num_nodes)
        if self.world_size() > 1 and "SLURM_STEP_ID" not in os.environ:
            rank_zero_warn(
                "No job step is running, so this task may wait for the others in vain. Use `srun python ...`."
            )

    def requeue(self) -> None:
        array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
        subprocess.run(["scontrol", "requeue", f"{array}_{task}" if array else str(self.job_id())], check=True)
