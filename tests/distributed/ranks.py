"""Real ranks on loopback. They are forked from one server that has done the slow imports."""

import faulthandler
import functools
import importlib
import multiprocessing
import os
import socket
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from tests.kit import kit_for

DEADLINE = 240
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["pytest", "torch._dynamo", "torchmetrics", "lightning.pytorch", "truestep"])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


def _main(module, name, kwargs, environment, output):
    os.environ.update(LOOPBACK, **environment)
    faulthandler.dump_traceback_later(DEADLINE - 10, file=2)
    with open(output, "w") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    function = getattr(importlib.import_module(module), name)
    getattr(function, "__wrapped__", function)(**kwargs)


def run(function, ranks=2, environment=None, **kwargs):
    """Call a module-level function in one process for each rank. Gives their exit codes and their output."""
    port, processes = free_port(), []
    for index in range(ranks):
        own = environment(index) if environment else {"LOCAL_RANK": str(index), "TEST_RANKS": str(ranks)}
        arguments = (function.__module__, function.__name__, kwargs, {"MASTER_PORT": port, **own}, f"out{index}.txt")
        processes.append(_SERVER.Process(target=_main, args=arguments))
        processes[-1].start()
    end = time.monotonic() + DEADLINE
    for process in processes:
        process.join(max(end - time.monotonic(), 0))
    codes = [process.exitcode for process in processes]
    for process in processes:
        with suppress(ProcessLookupError):
            process.kill()
    assert all(Path(f"out{index}.txt").exists() for index in range(ranks)), f"A rank did not start: {codes}"
    outputs = [Path(f"out{index}.txt").read_text() for index in range(ranks)]
    return SimpleNamespace(codes=codes, outputs=outputs, output="\n".join(outputs))


def succeed(function, ranks=2, environment=None, **kwargs):
    outcome = run(function, ranks, environment, **kwargs)
    assert outcome.codes == [0] * ranks, outcome.output
    return outcome


def on_ranks(count, environment=None):
    """The test's body runs on each rank."""

    def decorate(test):
        @functools.wraps(test)
        def launch(**kwargs):
            succeed(test, count, environment, **kwargs)

        return launch

    return decorate


def no_launcher(index):
    """The environment of a process that starts its own ranks."""
    return {"MASTER_PORT": ""}


def rank():
    return int(os.environ["LOCAL_RANK"])


def size():
    return int(os.environ["TEST_RANKS"])


def ddp(*callbacks, library="truestep", **options):
    return kit_for(library).make_trainer(*callbacks, **{"devices": size(), "strategy": "ddp", **options})


def of_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def agreed(value):
    """The value, which must be the same on every rank."""
    values = of_ranks(value)
    assert all(other == value for other in values), values
    return value


def bits(module):
    return {name: value.cpu().numpy().tobytes() for name, value in module.state_dict().items()}


def flat(module):
    return torch.cat([value.double().flatten() for value in module.state_dict().values() if value.ndim])


def table(rows, batch_size=2, **options):
    x = torch.randn(rows, 4, generator=torch.Generator().manual_seed(1))
    return DataLoader(TensorDataset(x, x.sum(1, keepdim=True).sin()), batch_size, **options)


def in_order(loader):
    """This rank's rows of the loader, which training would otherwise shuffle."""
    return DataLoader(
        loader.dataset, loader.batch_size, sampler=DistributedSampler(loader.dataset, size(), rank(), False)
    )


@functools.cache
def net_for(library):
    class Net(kit_for(library).lib.LightningModule):
        """A small regression, with `middle` between its two layers. It starts from the same weights every time."""

        def __init__(self, *middle):
            super().__init__()
            torch.manual_seed(0)
            self.body, self.head = nn.Sequential(nn.Linear(4, 6), *middle, nn.Tanh()), nn.Linear(6, 1)

        def loss(self, batch):
            return (self.head(self.body(batch[0])) - batch[1]).square().mean()

        def training_step(self, batch, batch_idx):
            self.log("loss", loss := self.loss(batch), on_step=True, on_epoch=True, sync_dist=True)
            return loss

        def validation_step(self, batch, batch_idx):
            self.log("score", self.loss(batch), on_step=True, on_epoch=True, sync_dist=True)

        test_step = validation_step

        def configure_optimizers(self):
            return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], lr=0.05, momentum=0.5)

    Net.__qualname__ = "Net"
    return Net


Net = net_for("truestep")
