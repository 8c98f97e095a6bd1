"""Real gloo processes that stay up between tests, and a model to shard in them.

A test under `@on_ranks(n)` runs in each of n processes, in one folder, and compares with one process by itself.
"""

import atexit
import functools
import importlib
import os
import subprocess
import sys
import tempfile
import traceback
import warnings
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.kit import make_trainer
from truestep import LightningModule
from truestep.strategies import FSDPStrategy, ModelParallelStrategy

DEADLINE = 300
_pools = {}


class Pool:
    def __init__(self, size, backend):
        self.folder, self.pipes, self.processes = tempfile.TemporaryDirectory(), [], []
        for rank in range(size):
            ours, theirs = Pipe()
            given = [theirs.fileno(), rank, size, backend, f"{self.folder.name}/store"]
            program = f"from tests.distributed.sharded_kit import serve; serve(*{given!r})"
            environment = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
            environment |= {"NCCL_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
            options = {"env": os.environ | environment, "pass_fds": given[:1], "cwd": Path(__file__).parents[2]}
            with open(f"{self.folder.name}/{rank}.log", "w") as log:
                self.processes.append(
                    subprocess.Popen([sys.executable, "-c", program], stdout=log, stderr=log, **options)
                )
            theirs.close()
            self.pipes.append(ours)
        atexit.register(self.close)

    def run(self, *request):
        """Gives the first failure, if there is one."""
        for pipe in self.pipes:
            pipe.send(request)
        waiting, failures = list(self.pipes), []
        while waiting and (ready := wait(waiting, 2 if any(failures) else DEADLINE)):
            try:
                failures.append(ready[0].recv())
            except (EOFError, OSError):
                break
            waiting.remove(ready[0])
        logs = "\n".join(path.read_text()[-4000:] for path in Path(self.folder.name).glob("*.log"))
        self.in_step = not waiting and len(set(map(bool, failures))) == 1
        return next(filter(None, failures), f"A rank died or hangs.\n{logs}" if waiting else None)

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()
        self.folder.cleanup()


def serve(descriptor, rank, size, backend, store):
    import faulthandler

    pipe = Connection(descriptor)
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=size)
    while True:
        module, name, folder, arguments = pipe.recv()
        faulthandler.dump_traceback_later(int(os.environ.get("STUCK_AFTER", DEADLINE - 10)), exit=True)
        os.chdir(folder)
        try:
            with warnings.catch_warnings():
                getattr(importlib.import_module(module), name).__wrapped__(**arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(f"On rank {rank}: {traceback.format_exc()}")
        faulthandler.cancel_dump_traceback_later()


def on_ranks(size, backend="gloo"):
    def decorate(test):
        @functools.wraps(test)
        def run(**arguments):
            key = size, backend
            pool = _pools[key] = _pools.get(key) or Pool(*key)
            failure = pool.run(test.__module__, test.__name__, os.getcwd(), arguments)
            if not pool.in_step or key != (2, "gloo"):
                _pools.pop(key).close()
            if failure:
                pytest.fail(failure, pytrace=False)

        return run

    return decorate


def on_first_rank(action):
    """Do something to the files while no rank uses them."""
    dist.barrier()
    if dist.get_rank() == 0:
        action()
    dist.barrier()


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.up, self.down, self.dropout = nn.Linear(4, 4), nn.Linear(4, 4), nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(self.down(self.up(x).tanh()))


class Net(LightningModule):
    """The head's three rows, and its one bias, do not divide among the ranks."""

    def __init__(self, dropout=0.0, optimizer="AdamW", seed=0):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(seed)
        self.blocks, self.head = nn.Sequential(Block(dropout), Block(dropout)), nn.Linear(4, 3)
        self.out = nn.Linear(3, 1)

    def configure_model(self):
        mesh = self.device_mesh if isinstance(getattr(self._trainer, "strategy", None), ModelParallelStrategy) else None
        if mesh is None or hasattr(self.blocks[0].up.weight, "placements"):
            return
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        for block in self.blocks if mesh["tensor_parallel"].size() > 1 else ():
            parallelize_module(block, mesh["tensor_parallel"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        for unit in (*self.blocks, self.head, self.out) if mesh["data_parallel"].size() > 1 else ():
            fully_shard(unit, mesh=mesh["data_parallel"])

    def forward(self, x):
        return self.out(self.head(self.blocks(x)).tanh()).squeeze(1)

    def loss(self, batch):
        return (self(batch[0]) - batch[1]).square().mean()

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("loss", self.loss(batch), sync_dist=True)
        self.log("rows", float(len(batch[0])), sync_dist=True, reduce_fx="sum")

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        options = {"momentum": 0.5} if self.hparams.optimizer == "SGD" else {"eps": 1e-3, "foreach": False}
        return getattr(torch.optim, self.hparams.optimizer)(self.parameters(), lr=0.05, **options)


STRATEGIES = {
    "root": lambda **options: FSDPStrategy(**options),
    "blocks": lambda **options: FSDPStrategy(auto_wrap_policy={Block}, **options),
    "folders": lambda: FSDPStrategy(auto_wrap_policy={Block}, state_dict_type="sharded"),
    "data": lambda: ModelParallelStrategy(tensor_parallel_size=1),
    "tensor": lambda **options: ModelParallelStrategy(tensor_parallel_size=2, **options),
}


def trainer_for(strategy, *callbacks, **options):
    """`strategy` is a name from STRATEGIES, anything that the Trainer takes, or None for one process."""
    strategy = STRATEGIES[strategy]() if strategy in STRATEGIES else strategy
    hardware = {"strategy": strategy, "devices": dist.get_world_size()} if strategy else {"strategy": "single_device"}
    return make_trainer(*callbacks, **{"max_epochs": 2, "devices": 1, **hardware, **options})


def dataset(rows):
    values = torch.randn(rows, 5, generator=torch.Generator().manual_seed(rows))
    return TensorDataset(values[:, :4].clone(), values[:, 4].clone())


def loader(trainer, rows=12, joint_batch=4, shuffle=False):
    """Batches that come to `joint_batch` rows over all ranks."""
    replicas = getattr(trainer.strategy, "distributed_sampler_kwargs", {}).get("num_replicas", 1)
    return DataLoader(dataset(rows), joint_batch // replicas, shuffle, None if shuffle else range(rows))


def fitted(strategy, *callbacks, model=None, shuffle=False, validates=False, ckpt_path=None, **options):
    """Three batches an epoch. With `validates`, three more that two ranks share unequally."""
    trainer, model = trainer_for(strategy, *callbacks, **options), model or Net()
    trainer.fit(
        model, loader(trainer, shuffle=shuffle), DataLoader(dataset(3)) if validates else None, ckpt_path=ckpt_path
    )
    return trainer


def weights(owner):
    state = getattr(owner, "lightning_module", owner).state_dict()
    return {key: (value.full_tensor() if hasattr(value, "placements") else value).cpu() for key, value in state.items()}


def assert_same(first, second, tolerance=1e-5):
    first, second = (each if isinstance(each, dict) else weights(each) for each in (first, second))
    torch.testing.assert_close(first, second, atol=tolerance, rtol=0)
