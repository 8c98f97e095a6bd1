"""Evaluation on unequal shards gives the one-process result, and nothing waits forever."""

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from torch.utils.data import DataLoader, DistributedSampler

from tests.distributed.ranks import ddp, of_ranks, on_ranks, rank, run
from tests.kit import Rows, Tally, kit_for, make_trainer, numbers, ones, stream
from truestep import seed_everything
from truestep.callbacks import EarlyStopping, ModelCheckpoint


class Measured(Tally):
    def __init__(self):
        super().__init__()
        self.mean, self.area = torchmetrics.MeanMetric(), torchmetrics.AUROC("binary")
        self.correlation, self.joined = torchmetrics.PearsonCorrCoef(), torchmetrics.CatMetric()
        self.retrieval = torchmetrics.retrieval.RetrievalMAP()
        self.group = torchmetrics.MetricCollection([torchmetrics.Precision("binary"), torchmetrics.Recall("binary")])

    def validation_step(self, batch, batch_idx):
        for reduction in ("mean", "sum", "max", "min"):
            self.log(reduction, getattr(batch, reduction)(), sync_dist=True, reduce_fx=reduction)
        scores, labels = (3 * batch).sin().abs(), (batch % 3 != 1).long()
        self.mean.update(batch)
        self.joined.update(batch)
        self.correlation.update(scores, batch)
        self.area.update(scores, labels)
        self.group.update(scores, labels)
        self.retrieval.update(scores, labels, (batch // 4).long())
        self.log_dict({"object": self.mean, "area": self.area, "retrieval": self.retrieval})

    def on_validation_epoch_end(self):
        self.log_dict({"joined": self.joined.compute().sum(), **self.group.compute()})
        if self.joined.compute().numel() > 3:  # torchmetrics sees no variance in shards of one row.
            self.log("correlation", self.correlation.compute())
        for metric in (self.joined, self.group, self.correlation):
            metric.reset()

    test_step, on_test_epoch_end = validation_step, on_validation_epoch_end


@on_ranks(3)
def test_any_number_of_rows_gives_the_one_process_result():
    loaders = [numbers(range(rows), 2) for rows in (1, 2, 3, 5, 7, 12)] + [numbers(range(9), 2, drop_last=True)]
    loaders.append(numbers(range(11), 2, shuffle=True))
    expected = [make_trainer().validate(Measured(), loader, verbose=False)[0] for loader in loaders]
    model = Measured()
    seed_everything(rank(), verbose=False)
    for loader, result in zip(loaders, expected, strict=True):
        for evaluate in (ddp().validate, ddp().test):
            found = evaluate(model, loader, verbose=False)[0]
            assert found == pytest.approx(result, abs=1e-5), (len(loader.dataset), found, result)


@on_ranks(2)
def test_five_rows_have_a_mean_of_two_where_lightning_pads():
    def mean(library, loader):
        class Mean(kit_for(library).Tally):
            def validation_step(self, batch, batch_idx):
                self.log("mean", batch.mean(), sync_dist=True)

        return ddp(library=library).validate(Mean(), loader, verbose=False)[0]["mean"]

    rows = torch.arange(5.0)
    assert mean("truestep", DataLoader(rows)) == 2
    assert mean("truestep", DataLoader(rows, sampler=DistributedSampler(rows, 2, rank()))) == 2
    assert mean("lightning.pytorch", DataLoader(rows)) == pytest.approx(10 / 6)


@on_ranks(3)
def test_predict_gives_each_row_once():
    model = Tally()
    model.w.data.fill_(1)
    for rows in (1, 5):
        batches = ddp().predict(model, numbers(range(rows), 2))
        assert sorted(row for own in of_ranks(batches) for batch in own for row in batch.tolist()) == list(range(rows))


class Gathering(Tally):
    def __init__(self):
        super().__init__()
        self.outputs, self.in_steps, self.total = [], [], torchmetrics.SumMetric()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.outputs.append(batch)
        self.total.update(batch)
        self.in_steps.append(self.all_gather(batch).tolist())
        self.trainer.strategy.barrier()

    def on_validation_epoch_end(self):
        self.at_end = self.all_gather(torch.cat(self.outputs))
        self.log_dict({"score": self.at_end.mean(), "total": self.total.compute()})
        self.outputs.clear()


@on_ranks(2)
def test_all_gather_stacks_equal_parts_and_joins_unequal_ones():
    for rows, in_steps, at_end in (
        (4, [[[0, 2], [1, 3]]], [[0, 2], [1, 3]]),
        (3, [[[0, 2, 1]]], [[0, 2, 1]]),
        (5, [[[0, 2], [1, 3]], [[4]]], [[0, 2, 4, 1, 3]]),
    ):
        ddp().validate(model := Gathering(), numbers(range(rows), 2), verbose=False)
        assert (model.in_steps, model.at_end.tolist()) == (in_steps[: 1 if rank() else None], at_end)
    ddp().validate(model := Gathering(), [numbers([1, 2, 3]), stream(1 + 2 * rank())], verbose=False)
    assert model.in_steps == [[[1], [2]], *[[[3]]] * (1 - rank()), [[1], [1]], *[[[1]]] * (2 * rank())]


@on_ranks(3)
def test_a_rank_without_rows_leaves_the_gathering_hook_to_the_others():
    saver, model = ModelCheckpoint("best", monitor="score"), Gathering()
    trainer = ddp(saver, EarlyStopping("score", patience=2), max_epochs=5, num_sanity_val_steps=2)
    trainer.fit(model, ones(3), numbers([1, 4]))
    assert (trainer.global_step, saver.best_model_score) == (3, 2.5)
    assert rank() == 2 or (model.at_end.tolist(), trainer.callback_metrics["total"]) == ([[1], [4]], 20)


def fail_at_the_end():
    class Faulty(Tally):
        def on_validation_epoch_end(self):
            raise KeyError("a real fault")

    ddp().validate(Faulty(), ones(1))


def test_an_error_in_that_hook_is_raised_by_the_ranks_with_rows():
    outcome = run(fail_at_the_end)
    assert outcome.codes == [1, 1] and "KeyError: 'a real fault'" in outcome.outputs[0]


@on_ranks(2)
def test_synced_step_rows_are_reduced_over_the_ranks_that_have_the_batch():
    class Stepwise(Tally):
        def validation_step(self, batch, batch_idx):
            self.log("mean", batch.mean(), on_step=True, sync_dist=True)

    ddp(logger=(logger := Rows())).validate(Stepwise(), numbers(range(9), 2), verbose=False)
    assert rank() or logger.of("mean_step") == [(0, 1.5), (1, 5.5), (2, 8)]


def reduce_by_hand(rows, blocking=True):
    class Raw(Tally):
        def validation_step(self, batch, batch_idx):
            dist.all_reduce(batch, async_op=not blocking)
            self.log("sum", batch)

    return ddp().validate(Raw(), ones(rows), verbose=False)


@on_ranks(2)
def test_raw_collectives_work_on_equal_shards():
    assert reduce_by_hand(4) == [{"sum": 2}]


@pytest.mark.parametrize("blocking", [True, False])
def test_raw_collectives_on_unequal_shards_end_the_job_with_the_remedy(blocking):
    outcome = run(reduce_by_hand, rows=3, blocking=blocking)
    assert outcome.codes == [1, 1], outcome.output
    assert all("use `self.all_gather`" in output for output in outcome.outputs)
