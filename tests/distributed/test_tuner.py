"""The ranks agree on a search's losses, verdicts and result, and it leaves no trace on any."""

import pytest

from tests.distributed.ranks import agreed, ddp, no_launcher, on_ranks
from tests.kit import make_trainer
from tests.tuner.subjects import Bowl, Data, Net, outcome, seeded
from truestep.callbacks import BatchSizeFinder, LearningRateFinder
from truestep.tuner import Tuner


class Lopsided(Bowl):
    """Only the second rank is short of memory, and only its loss explodes."""

    def training_step(self, batch, batch_idx):
        self.room = 5 if self.global_rank else 100
        return super().training_step(batch, batch_idx) + 1e6 * (self.global_rank and self.global_step == 20)


def fitted(trainer, model, data):
    trainer.fit(model, data)
    return outcome(trainer)


@on_ranks(2)
def test_ranks_agree_on_what_only_one_of_them_sees():
    assert Tuner(ddp(max_epochs=2)).scale_batch_size(Lopsided(), mode="binsearch", margin=0) == 5
    assert len(agreed(Tuner(ddp(max_epochs=2)).lr_find(Lopsided()).results)["lr"]) == 21


@on_ranks(3)
def test_searches_leave_no_trace():
    trainer, model, data = ddp(max_epochs=2), seeded(Net), Data()
    size = Tuner(trainer).scale_batch_size(model, data)
    Tuner(trainer).lr_find(model, data, num_training=14, early_stop_threshold=None)
    assert fitted(trainer, model, data) == fitted(ddp(max_epochs=2), seeded(Net, model.lr), Data(size))
    trainer, model = ddp(BatchSizeFinder(), LearningRateFinder(num_training_steps=14), max_epochs=2), seeded(Net)
    assert fitted(trainer, model, Data()) == fitted(ddp(max_epochs=2), seeded(Net, model.lr), Data(size))


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_fork"])
@on_ranks(1, no_launcher)
def test_a_search_in_new_processes_sets_the_value_here(strategy):
    tuner, model = Tuner(make_trainer(max_epochs=2, devices=2, strategy=strategy)), Lopsided()
    assert tuner.scale_batch_size(model, mode="binsearch", margin=0) == model.batch_size == 5
    if strategy == "ddp_fork":
        finder = tuner.lr_find(model)
        assert len(finder.results["lr"]) == 21 and model.lr == finder.suggestion()
