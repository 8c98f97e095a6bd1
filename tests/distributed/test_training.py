"""Training on several ranks, against one process and against Lightning."""

import time
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SequentialSampler, WeightedRandomSampler

from tests.distributed.ranks import (
    Net,
    agreed,
    bits,
    ddp,
    flat,
    in_order,
    net_for,
    of_ranks,
    on_ranks,
    rank,
    size,
    table,
)
from tests.kit import Rows, Tally, kit_for, make_trainer, numbers, ones, plateau, stream
from truestep.callbacks import (
    BackboneFinetuning,
    EarlyStopping,
    EMAWeightAveraging,
    LambdaCallback,
    StochasticWeightAveraging,
)
from truestep.plugins import MixedPrecision
from truestep.strategies import DDPStrategy
from truestep.utilities.exceptions import MisconfigurationException


def assert_as_one_process(make, callbacks=tuple, strategy="ddp", rows=28, **options):
    one, many = make(), make()
    make_trainer(*callbacks(), max_epochs=3, **options).fit(one, table(rows, 2 * size()))
    ddp(*callbacks(), max_epochs=3, strategy=strategy, **options).fit(many, in_order(table(rows, 2)))
    agreed(bits(many))
    torch.testing.assert_close(flat(many), flat(one), rtol=0, atol=2e-5)
    assert not torch.allclose(flat(many), flat(make()))


def two_optimizers(base):
    class Manual(base):
        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                self.toggle_optimizer(optimizer)
                optimizer.zero_grad()
                self.manual_backward(self.loss(batch))
                optimizer.step()
                self.untoggle_optimizer(optimizer)

        def configure_optimizers(self):
            return [torch.optim.SGD(part.parameters(), lr=0.05) for part in (self.body, self.head)]

    def make(*middle):
        model = Manual(*middle)
        model.automatic_optimization = False
        return model

    return make


@pytest.mark.parametrize("case", ["plain", "accumulation", "manual", "hook", "bucket views", "unshuffled", "weighted"])
@on_ranks(2)
def test_weights_and_rows_are_lightnings(case):
    def train(library):
        kit = kit_for(library)
        kit.lib.seed_everything(3)
        make = two_optimizers(net_for(library)) if case == "manual" else net_for(library)
        model, logger = make(nn.Identity() if case == "manual" else nn.BatchNorm1d(6), nn.Dropout(0.2)), kit.Rows()
        options = {
            "manual": {"find_unused_parameters": True},
            "hook": {"ddp_comm_hook": default_hooks.allreduce_hook},
            "bucket views": {"gradient_as_bucket_view": True, "static_graph": True},
        }
        trainer = ddp(
            library=library,
            strategy=kit.lib.strategies.DDPStrategy(**options.get(case, {})),
            logger=logger,
            max_epochs=2,
            log_every_n_steps=1,
            num_sanity_val_steps=1,
            accumulate_grad_batches=2 if case == "accumulation" else 1,
        )
        order = {"unshuffled": {}, "weighted": {"sampler": WeightedRandomSampler(range(1, 32), 31)}}
        trainer.fit(model, table(31, 4, **order.get(case, {"shuffle": True})), table(8, shuffle=case == "hook"))
        return bits(model), logger.rows

    (weights, rows), (expected_weights, expected_rows) = train("truestep"), train("lightning.pytorch")
    assert weights == expected_weights
    if rank() == 0:
        assert rows == [(step, pytest.approx(row, rel=1e-6)) for step, row in expected_rows]


@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize("option", [None, "find_unused_parameters", "static_graph", "gradient_as_bucket_view"])
@on_ranks(2)
def test_two_ranks_equal_one_process_on_the_joined_batches(option, accumulation):
    def make():
        model = Net()
        model.unused = nn.Linear(1, 1) if option in ("find_unused_parameters", "static_graph") else None
        return model

    strategy = DDPStrategy(**({option: True} if option else {}))
    refused = option == "static_graph" and accumulation > 1
    with pytest.raises(MisconfigurationException, match="cannot accumulate") if refused else nullcontext():
        assert_as_one_process(make, strategy=strategy, accumulate_grad_batches=accumulation, gradient_clip_val=0.5)


@on_ranks(3)
def test_manual_optimization_batch_norm_and_averaging_equal_one_process():
    assert_as_one_process(two_optimizers(Net), rows=30)
    assert_as_one_process(lambda: Net(nn.BatchNorm1d(6)), rows=30, sync_batchnorm=True, accumulate_grad_batches=2)
    assert_as_one_process(Net, lambda: [EMAWeightAveraging(decay=0.8)], rows=30)
    assert_as_one_process(Net, lambda: [StochasticWeightAveraging(0.01, swa_epoch_start=1)], rows=30)
    with_norm = {"rows": 30, "sync_batchnorm": True}
    assert_as_one_process(lambda: Net(nn.BatchNorm1d(6)), lambda: [StochasticWeightAveraging(0.01, 1)], **with_norm)


@on_ranks(2)
def test_manual_optimization_shares_the_first_ranks_buffers_where_lightning_does_not():
    def statistics(library):
        model = two_optimizers(net_for(library))(nn.BatchNorm1d(6))
        trainer = ddp(library=library, strategy="ddp_find_unused_parameters_true", max_epochs=1)
        trainer.fit(model, table(16, 4), table(4))
        return of_ranks(bits(model))

    ours, theirs = statistics("truestep"), statistics("lightning.pytorch")
    assert ours[0] == ours[1] == theirs[0] != theirs[1]


@on_ranks(2)
def test_a_thawed_backbone_is_synced():
    def make():
        model = Net()
        model.backbone = model.body
        return model

    assert_as_one_process(make, lambda: [BackboneFinetuning(1)])


class Lookup(Tally):
    def __init__(self):
        super().__init__()
        self.w = None
        self.table = nn.Embedding.from_pretrained(torch.zeros(4, 1), freeze=False, sparse=True)

    def training_step(self, batch, batch_idx):
        return None if batch.item() == 3 else -self.table(batch.long()).sum()


@on_ranks(2)
def test_sparse_embeddings_with_a_skipped_batch():
    ddp(max_epochs=1).fit(model := Lookup(), numbers(range(4)))
    assert model.table.weight.flatten().tolist() == [0.5, 0.5, 0.5, 0]


@on_ranks(2)
def test_a_window_has_one_gradient_sync_and_each_batch_one_small_message():
    class Logging(Tally):
        def training_step(self, batch, batch_idx):
            self.log_dict({name: float(rank()) for name in "abcde"}, sync_dist=True, on_epoch=True)
            return super().training_step(batch, batch_idx)

    def note(trainer, module, batch, batch_idx):
        groups = dist.distributed_c10d._world.pg_map
        begun.append([group._get_sequence_number_for_group() for group in groups])

    begun, logger = [], Rows()
    options = {"accumulate_grad_batches": 3, "logger": logger, "log_every_n_steps": 1, "max_epochs": 1}
    ddp(LambdaCallback(on_train_batch_start=note), **options).fit(Logging(), ones(32))
    assert torch.tensor(begun[6:13]).diff(dim=0).tolist() == [[0, 1], [0, 1], [1, 1]] * 2
    assert rank() or logger.of("e_step") == [(step, 0.5) for step in range(6)]


@on_ranks(2)
def test_a_communication_hook_gets_its_state_and_wrapper():
    def doubling(calls, bucket):
        calls[bucket.buffer().dtype] += 1
        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])

    calls = Counter()
    strategy = DDPStrategy(
        ddp_comm_state=calls, ddp_comm_hook=doubling, ddp_comm_wrapper=default_hooks.fp16_compress_wrapper
    )
    ddp(strategy=strategy, max_epochs=1, accumulate_grad_batches=2).fit(model := Tally(), ones(8))
    assert (model.w.item(), calls) == (4, {torch.float16: 2})


def as_batches(*values):
    """This rank's own data, which is not divided."""
    return DataLoader(
        values, None, sampler=DistributedSampler(values, 1, 0, False), collate_fn=lambda value: value and torch.ones(1)
    )


class Skipping(Tally):
    def __init__(self, skipped):
        super().__init__()
        self.skipped = skipped

    def training_step(self, batch, batch_idx):
        return None if rank() == 1 and batch_idx in self.skipped else super().training_step(batch, batch_idx)


@pytest.mark.parametrize("option", [None, "find_unused_parameters", "static_graph"])
@on_ranks(2)
def test_a_batch_that_one_rank_skips_counts_as_zero(option):
    for skipped in ([0], [1], [3], [0, 1]):
        for window in (1,) if option == "static_graph" else (1, 2):
            strategy = DDPStrategy(**({option: True} if option else {}))
            trainer, model = ddp(max_epochs=1, accumulate_grad_batches=window, strategy=strategy), Skipping(skipped)
            trainer.fit(model, ones(8))
            assert model.w.item() == (4 - len(skipped) / 2) / window, (skipped, window)
    ddp(max_epochs=1).fit(model := Tally(), as_batches(1, None if rank() else 1, 1))
    assert model.w.item() == 2.5


@on_ranks(2)
def test_an_overflow_on_one_rank_drops_the_update_on_all():
    scaler = torch.amp.GradScaler("cpu", 4.0)
    trainer = ddp(max_epochs=1, plugins=MixedPrecision("16-mixed", "cpu", scaler))
    trainer.fit(model := Skipping([0]), in_order(numbers([1, 1, 1, float("inf"), 1, 1])))
    assert (model.w.item(), scaler.get_scale()) == (1.5, 2)


@on_ranks(2)
def test_uneven_data_ends_with_the_shortest_and_equal_weights():
    class Refusing(Tally):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if rank() == short and batch_idx == 3 else None

    for short in (0, 1):
        count = 3 if rank() == short else 5
        sources = [(Tally, stream(count)), (Tally, stream(count, overstated=True)), (Refusing, ones(10))]
        for kind, data in [*sources, (Tally, as_batches(*[1] * count))]:
            for window, updates in ((1, 6), (2, 4)):
                trainer, model = ddp(max_epochs=2, accumulate_grad_batches=window), kind()
                trainer.fit(model, data, ones(3))
                assert (model.w.item(), trainer.global_step) == (updates, updates)
                assert model.validated == [updates / 2, updates]


class Pairs:
    def __iter__(self):
        return iter([[0, 1], [2, 3, 4], [5], [6, 7]])

    def __len__(self):
        return 4


class Backwards(SequentialSampler):
    def __iter__(self):
        return reversed(range(len(self)))


@on_ranks(2)
def test_samplers_keep_their_order_and_the_ranks_share_it():
    def seen(epochs=1, **options):
        torch.manual_seed(rank())
        ddp(max_epochs=epochs).fit(model := Tally(), DataLoader(torch.arange(8.0), **options))
        return of_ranks(model.seen)

    assert seen(sampler=Backwards(range(8)), batch_size=2) == [[[7, 5], [3, 1]], [[6, 4], [2, 0]]]
    assert seen(batch_sampler=BatchSampler(Backwards(range(8)), 4, False)) == [[[7, 5, 3, 1]], [[6, 4, 2, 0]]]
    assert seen(batch_sampler=Pairs()) == [[[0, 1], [5]], [[2, 3, 4], [6, 7]]]
    for options in ({"shuffle": True}, {"sampler": WeightedRandomSampler([1] * 8, 8, replacement=False)}):
        first, second = seen(2, batch_size=4, **options)
        assert [sorted(a + b) for a, b in zip(first, second, strict=True)] == [list(range(8))] * 2
        assert first[0] != first[1]
    ddp(max_epochs=1, use_distributed_sampler=False).fit(model := Tally(), numbers(range(3)))
    assert model.seen == [[0], [1], [2]]


@on_ranks(2)
def test_a_custom_order_is_kept_where_lightning_shuffles_it():
    def seen(library):
        loader = numbers(range(8), 4, sampler=[7, 6, 5, 4, 3, 2, 1, 0])
        ddp(library=library, max_epochs=1).fit(model := kit_for(library).Tally(), loader)
        return of_ranks(model.seen)

    assert seen("truestep") == [[[7, 5, 3, 1]], [[6, 4, 2, 0]]] != seen("lightning.pytorch")


def on_two_nodes(index):
    return {"LOCAL_RANK": str(index % 2), "NODE_RANK": str(index // 2), "TEST_RANKS": "2"}


@on_ranks(4, on_two_nodes)
def test_prepare_data_runs_once_a_node_before_any_rank_goes_on():
    class Downloading(Tally):
        def prepare_data(self):
            time.sleep(0.2)
            Path(f"{self.prepare_data_per_node}-{self.global_rank}.data").touch(exist_ok=False)

        def setup(self, stage):
            self.found = sorted(path.stem for path in Path().glob(f"{self.prepare_data_per_node}-*"))

    for per_node, expected in ((True, ["True-0", "True-2"]), (False, ["False-0"])):
        model = Downloading()
        model.prepare_data_per_node = per_node
        ddp(max_steps=1, num_nodes=2).fit(model, ones(4))
        assert model.found == expected


@on_ranks(2)
def test_cadences_in_units_count_all_ranks():
    class Counting(Tally):
        def count_tokens(self, batch):
            return 1 + 3 * rank()

    for interval, steps in (("8 samples", [2, 4, 6]), ("15 tokens", [3, 6]), ("4 steps", [4])):
        ddp(max_epochs=1, val_check_interval=interval).fit(model := Counting(), ones(12, 2), ones(1))
        assert model.validated == steps


@on_ranks(2)
def test_stops_and_time_are_decided_together():
    def stop(trainer, module, outputs, batch, batch_idx):
        trainer.should_stop = rank() == 1 and batch_idx == 2

    (trainer := ddp(LambdaCallback(on_train_batch_end=stop), max_epochs=2)).fit(Tally(), ones(12))
    assert trainer.global_step == 3

    slow = LambdaCallback(on_train_batch_end=lambda *_: time.sleep(0.02 * rank()))
    trainer, model = ddp(slow, max_time="0.5 seconds", val_check_interval="0.1 seconds"), Tally()
    trainer.fit(model, ones(200), ones(3))
    assert agreed(model.validated) and 0 < agreed(trainer.global_step) < 100


@on_ranks(2)
def test_monitors_decide_alike_when_the_ranks_measure_differently():
    model = Tally(score=lambda w: -w if rank() else 1, schedule=plateau())
    (trainer := ddp(EarlyStopping("score", patience=3), max_epochs=9)).fit(model, ones(2), ones(2))
    assert (trainer.global_step, model.rates) == (4, [1, 1, 0.5, 0.25])


@on_ranks(2)
def test_values_are_matched_by_name():
    class Naming(Tally):
        def training_step(self, batch, batch_idx):
            values = {"low": 1.0, "high": 100.0, f"only {rank()}": 7.0 + rank()}
            for name in sorted(values, reverse=bool(rank())):
                self.log(name, values[name], sync_dist=True, on_epoch=True)
            self.log("most", rank(), sync_dist=True, reduce_fx="max")
            return super().training_step(batch, batch_idx)

    (trainer := ddp(max_epochs=1)).fit(Naming(), ones(4))
    expected = {"low": 1, "high": 100, "only 0": 7, "only 1": 8}
    expected = {name + end: value for name, value in expected.items() for end in ("", "_step", "_epoch")}
    assert trainer.callback_metrics == {**expected, "most": 1}


@on_ranks(2)
def test_the_strategys_collectives():
    class Gathering(Tally):
        def training_step(self, batch, batch_idx):
            return -self.all_gather(self(batch), sync_grads=True).sum()

    (trainer := ddp(max_epochs=1)).fit(model := Gathering(), numbers([1, 2]))
    strategy, own = trainer.strategy, torch.tensor(rank() + 1.0)
    assert model.w.item() == 3
    assert strategy.broadcast({"from": rank()}, src=1) == {"from": 1}
    assert [strategy.reduce(own.clone(), reduce_op=op).item() for op in ("mean", "sum", "max")] == [1.5, 3, 2]
    assert [strategy.reduce_boolean_decision(bool(rank()), all=every) for every in (True, False)] == [False, True]
    gathered = model.all_gather({"number": rank(), "flags": [own > 1]})
    assert (gathered["number"].tolist(), gathered["flags"][0].tolist()) == ([0, 1], [False, True])


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@on_ranks(2)
def test_nccl_equals_one_process():
    one, many = Net(nn.BatchNorm1d(6)), Net(nn.BatchNorm1d(6))
    options = {"max_epochs": 2, "accumulate_grad_batches": 2, "sync_batchnorm": True}
    (alone := make_trainer(**options)).fit(one, table(28, 4), table(5))
    (trainer := ddp(accelerator="cuda", **options)).fit(many, in_order(table(28, 2)), table(5))
    assert dist.get_backend() == "nccl"
    torch.testing.assert_close(flat(many), flat(one), rtol=0, atol=1e-3)
    assert trainer.callback_metrics["score"].item() == pytest.approx(alone.callback_metrics["score"].item(), abs=1e-3)
