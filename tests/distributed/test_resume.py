"""A resumed run has the same bits on every rank."""

from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch import nn

import truestep
from tests.distributed.ranks import Net, bits, ddp, in_order, of_ranks, on_ranks, rank, succeed, table
from tests.kit import Tally, numbers
from truestep.callbacks import EMAWeightAveraging, LambdaCallback
from truestep.strategies import DDPStrategy


def train(resume=None, saves=False, **options):
    def save(trainer, module, batch, batch_idx):
        if saves:
            trainer.save_checkpoint(f"{trainer.current_epoch}-{batch_idx}.ckpt")

    truestep.seed_everything(rank() + 10 * bool(resume), verbose=False)
    model = Net(nn.BatchNorm1d(6), nn.Dropout(0.3), *(nn.Linear(6, 6) for _ in range(2)))
    model._modules = dict(reversed(model._modules.items()))  # So that gradients are not ready in reverse order.
    callbacks = [LambdaCallback(on_train_batch_start=save), EMAWeightAveraging(decay=0.5)]
    trainer = ddp(*callbacks, max_epochs=2, val_check_interval="2 steps", **options)
    loader = table(10 * trainer.world_size, shuffle=True)
    trainer.fit(model, loader, table(5), ckpt_path=resume)
    return bits(model), {name: value.item() for name, value in trainer.callback_metrics.items()}, torch.rand(()).item()


def resume_everywhere(window, strategy):
    def options():
        return {"accumulate_grad_batches": window, "strategy": DDPStrategy(**strategy)}

    expected = train(saves=True, **options())
    for name in ("0-0", "0-1", "0-2", "0-4", "1-0"):
        assert train(f"{name}.ckpt", **options()) == expected, name


@pytest.mark.parametrize(
    ("ranks", "window", "strategy"),
    [
        (2, 3, {"gradient_as_bucket_view": True}),
        (3, 1, {}),
        (3, 3, {}),
        (3, 2, {"find_unused_parameters": True}),
        (2, 1, {"static_graph": True}),
        (3, 1, {"broadcast_buffers": False}),
    ],
)
def test_resume_is_exact_on_every_rank(ranks, window, strategy):
    succeed(resume_everywhere, ranks, window=window, strategy=strategy)


def first_rows():
    (trainer := ddp(max_steps=3)).fit(Tally(), in_order(numbers(range(12))))
    trainer.save_checkpoint("half.ckpt")


def other_rows():
    with pytest.warns(UserWarning, match="saved by 2 ranks") if rank() == 0 else nullcontext():
        ddp(max_epochs=1).fit(model := Tally(), in_order(numbers(range(12))), ckpt_path="half.ckpt")
    assert sorted(row for seen in of_ranks(model.seen) for (row,) in seen) == list(range(6, 12))
    assert model.w.item() == 7.5 + 17


def test_another_world_size_goes_on_with_the_rest_of_the_epoch():
    succeed(first_rows, 2)
    succeed(other_rows, 3)


@pytest.mark.parametrize("seed", [1, 8, 9])
@on_ranks(2)
def test_random_programs_resume_exactly(seed):
    from tests.resume import program

    drawn = program.draw(seed)
    drawn.trainer |= {"devices": 2, "strategy": "ddp"}
    drawn.events = False
    cuts = [cut for cut in drawn.cuts if cut[0] in ("signal", "step limit", "save_checkpoint")]
    cuts = cuts or [("signal", "on_before_backward", 3)]
    expected = program.outcome(drawn, Path("whole").absolute(), [])
    resumed = program.outcome(drawn, Path("cut").absolute(), cuts)
    for key in expected:
        assert resumed[key] == expected[key], (key, cuts, resumed[key], expected[key])
