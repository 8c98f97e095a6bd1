"""The time of a training step on two ranks with five synced values, beside Lightning and a hand-written DDP loop.

The loop averages its five values in one all-reduce a step. A second loop, which syncs none, shows what that costs.
"""

import argparse
import logging
import os
import socket
import statistics
import time
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

NAMES = "abcde"


class Batches:
    """Ready batches, so that loading costs nothing. It times the steps between its 20th batch and its last."""

    def __init__(self, steps):
        self.steps, self.batch = steps, torch.randn(8, 32)

    def __len__(self):
        return self.steps + 21

    def __iter__(self):
        for index in range(len(self)):
            if index == 20:
                began = time.perf_counter()
            if index == self.steps + 20:
                self.microseconds = (time.perf_counter() - began) / self.steps * 1e6
            yield self.batch


def by_hand(batches, syncs=True):
    net = DistributedDataParallel(nn.Linear(32, 2))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    for batch in batches:
        loss = net(batch).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if syncs:
            dist.all_reduce(torch.stack([loss.detach() for _ in NAMES]))


def by_trainer(library, batches):
    class Model(library.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(32, 2)

        def training_step(self, batch, batch_idx):
            loss = self.net(batch).square().mean()
            for name in NAMES:
                self.log(name, loss, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    library.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet).fit(Model(), batches)


def measure(rank, steps, rounds):
    import lightning.pytorch

    import truestep

    os.environ["LOCAL_RANK"] = str(rank)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    programs = {
        "truestep": lambda batches: by_trainer(truestep, batches),
        "Lightning": lambda batches: by_trainer(lightning.pytorch, batches),
        "Hand-written loop": by_hand,
        "The loop, syncing no values": lambda batches: by_hand(batches, syncs=False),
    }
    times = {name: [] for name in programs}
    for _ in range(rounds):
        for name, program in programs.items():
            program(batches := Batches(steps))
            times[name].append(batches.microseconds)
    if rank == 0:
        medians = {name: statistics.median(values) for name, values in times.items()}
        loop = medians["Hand-written loop"]
        print("| Program | µs a step, median | Range | Above the loop |\n|---|--:|--:|--:|")
        for name, median in medians.items():
            print(f"| {name} | {median:.0f} | {min(times[name]):.0f} to {max(times[name]):.0f} | {median - loop:.0f} |")
        share = (medians["truestep"] - loop) / (medians["Lightning"] - loop)
        print(f"\ntruestep's time above the loop is {share:.0%} of Lightning's.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    torch.multiprocessing.spawn(measure, (args.steps, args.rounds), 2)
