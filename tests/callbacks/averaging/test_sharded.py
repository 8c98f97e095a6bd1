"""Two real processes: the average of a model that FSDP2 has sharded, and batch norm on uneven data."""

import subprocess
import sys
from types import SimpleNamespace

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader

import truestep
from truestep.callbacks.averaging.average import Average


def test_two_ranks(tmp_path):
    ranks = [subprocess.Popen([sys.executable, __file__, str(rank), str(tmp_path / "store")]) for rank in range(2)]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def check_shards():
    from torch.distributed.fsdp import fully_shard

    def assert_holds(state, module):
        whole = {key: value.full_tensor() for key, value in state.items()}
        torch.testing.assert_close(whole, dict(module.state_dict()))

    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 1))  # Uneven shards, and an empty one.

    plain, sharded, batch, blend = build(), fully_shard(build()), torch.randn(4, 3), get_ema_multi_avg_fn(0.5)
    expected, average = AveragedModel(plain, multi_avg_fn=blend), Average("cpu", use_buffers=True)
    optimizer = torch.optim.SGD([*plain.parameters(), *sharded.parameters()], lr=0.1, foreach=False)
    for step in range(4):
        optimizer.zero_grad()
        for module in (plain, sharded):
            module(batch).square().mean().backward()
        optimizer.step()
        expected.update_parameters(plain)
        average.update(sharded, blend)

        average.put_in(sharded, SimpleNamespace(world_size=1))
        with torch.no_grad():
            torch.testing.assert_close(sharded(batch), expected(batch))
        assert_holds(average.state(sharded, sharded.state_dict(), trained=True), plain)
        with torch.no_grad():
            sharded(batch)  # Leaves the parameters gathered.
        average.take_out(sharded)
        assert_holds(sharded.state_dict(), plain)

        saved = average.state(sharded, sharded.state_dict())
        assert_holds(saved, expected.module)
        average.restore(average.count, saved if step else {key: value.full_tensor() for key, value in saved.items()})


def check_batch_norm(rank):
    """The first rank has three batches of ones and the second two of fives, so two of each are measured."""

    class Normed(truestep.LightningModule):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(1)

        def training_step(self, batch, batch_idx):
            return self.norm(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    swa = truestep.callbacks.StochasticWeightAveraging()
    trainer = truestep.Trainer(
        max_epochs=2,
        callbacks=[swa],
        logger=False,
        enable_checkpointing=False,
        accelerator="cpu",
        use_distributed_sampler=False,
    )
    trainer.fit(model := Normed(), DataLoader(torch.full((6 - 2 * rank, 1), 1.0 + 4 * rank), 2))
    assert (model.norm.running_mean.item(), model.norm.num_batches_tracked.item()) == (3, 4)


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=int(sys.argv[1]), world_size=2)
    check_shards()
    check_batch_norm(int(sys.argv[1]))
    torch.distributed.destroy_process_group()
