import pytest
import torch
import torchmetrics
from torchmetrics.functional.classification import multiclass_precision, multiclass_recall

from tests.kit import Rows, Tally, make_trainer, numbers, ones
from truestep.utilities.exceptions import InvalidArgument


class Sums(Tally):
    fails = False

    def __init__(self):
        super().__init__()
        self.trained, self.checked = torchmetrics.SumMetric(), torchmetrics.SumMetric()

    def training_step(self, batch, batch_idx):
        self.trained(batch)
        self.log("trained", self.trained, on_epoch=True)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.checked.update(batch)
        self.log("checked", self.checked)
        if self.fails and batch_idx:
            raise OSError


def test_a_metric_gives_batch_and_epoch_values_and_is_reset_after_each_pass():
    logger = Rows()
    trainer = make_trainer(
        max_epochs=2, logger=logger, log_every_n_steps=1, num_sanity_val_steps=1, val_check_interval=1
    )
    trainer.fit(Sums(), numbers([1, 2]), numbers([10, 20]))
    values = {name: [value for _, value in logger.of(name)] for name in ("trained_step", "trained_epoch", "checked")}
    assert values == {"trained_step": [1, 2, 1, 2], "trained_epoch": [3, 3], "checked": [30] * 4}


def test_a_pass_that_failed_leaves_nothing_in_the_metric():
    model, trainer = Sums(), make_trainer()
    model.fails = True
    with pytest.raises(OSError):
        trainer.validate(model, ones(3))
    model.fails = False
    assert trainer.validate(model, ones(3), verbose=False) == [{"checked": 3}]


def test_a_collection_with_shared_states_is_right_in_every_pass():
    class Scores(Tally):
        def __init__(self):
            super().__init__()
            kinds = torchmetrics.Precision, torchmetrics.Recall
            metrics = {kind.__name__: kind("multiclass", num_classes=3, average="macro") for kind in kinds}
            self.scores = torchmetrics.MetricCollection(metrics, prefix="val/")

        def validation_step(self, batch, batch_idx):
            self.scores.update(*batch.long().T)
            self.log_dict(self.scores)

    model, trainer, generator = Scores(), make_trainer(), torch.Generator().manual_seed(0)
    for _ in range(2):
        pairs = torch.randint(3, (20, 2), generator=generator)
        expected = {"val/Precision": multiclass_precision(*pairs.T, 3), "val/Recall": multiclass_recall(*pairs.T, 3)}
        assert trainer.validate(model, numbers(pairs.tolist(), 6), verbose=False) == [expected]


def test_a_metric_of_several_numbers_is_refused():
    model = Sums()
    model.checked = torchmetrics.CatMetric()
    with pytest.raises(InvalidArgument, match="single number"):
        make_trainer().validate(model, ones(2))
