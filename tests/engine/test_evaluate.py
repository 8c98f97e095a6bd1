import weakref

import pytest
import torch

from tests.kit import Rows, Tally, make_trainer, numbers, ones, stream


class Layered(Tally):
    def __init__(self):
        super().__init__()
        self.live, self.frozen, self.modes = torch.nn.Dropout(), torch.nn.Dropout().eval(), set()

    def forward(self, batch):
        self.modes.add((str(self.trainer.state.stage.value), self.live.training, self.frozen.training))
        return super().forward(batch)

    def validation_step(self, batch, batch_idx):
        assert not self(batch).requires_grad

    test_step = validation_step


@pytest.mark.parametrize("entry", ["validate", "test", "predict"])
def test_every_submodule_gets_its_own_mode_back(entry):
    model, trainer = Layered(), make_trainer(max_epochs=2, num_sanity_val_steps=1)
    getattr(trainer, entry)(model, ones(1))
    trainer.fit(model, ones(2), ones(1))
    evaluating = {(stage, False, False) for stage in (entry, "sanity_check", "validate")}
    assert model.modes == {("train", True, False), *evaluating}


def test_the_sanity_check_leaves_no_trace():
    class Noisy(Tally):
        def validation_step(self, batch, batch_idx):
            self.log("noise", torch.rand(()), on_step=True)

        def on_train_start(self):
            assert self.trainer.callback_metrics == {}

    def run(sanity):
        torch.manual_seed(0)
        model, logger = Noisy(), Rows()
        trainer = make_trainer(max_epochs=2, num_sanity_val_steps=sanity, logger=logger)
        trainer.fit(model, numbers(range(6), shuffle=True), ones(2))
        return model.seen, logger.rows

    assert run(2) == run(0)


class Counts(Tally):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.seen.append(dataloader_idx)

    def count_tokens(self, batch):
        return 10 * len(batch)


@pytest.mark.parametrize(("steps", "seen"), [(1, [0, 1]), ("2 batches", [0, 0, 1]), (-1, [0, 0, 0, 1])])
def test_the_sanity_check_takes_its_batches_from_each_loader(steps, seen):
    model = Counts()
    make_trainer(max_epochs=0, num_sanity_val_steps=steps).fit(model, ones(1), [ones(3), ones(1)])
    assert model.seen == seen


@pytest.mark.parametrize("limit", [2, "2 batches", "2 samples", "11 tokens"])
@pytest.mark.parametrize("make", [ones, stream])
def test_a_limit_holds_for_each_loader(limit, make):
    model = Counts()
    make_trainer(limit_val_batches=limit).validate(model, [make(4), make(2), make(3)], verbose=False)
    assert model.seen == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("inference_mode", [True, False])
def test_inference_mode(inference_mode):
    class Asks(Tally):
        def predict_step(self, batch):
            return torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    assert make_trainer(inference_mode=inference_mode).predict(Asks(), ones(1)) == [(inference_mode, False)]


def test_predictions_come_by_batch_and_by_loader():
    model, trainer = Tally(), make_trainer()
    model.w.data.fill_(2)
    assert [batch.tolist() for batch in trainer.predict(model, numbers([1, 2, 3], 2))] == [[2, 4], [6]]
    assert trainer.predict(model, [numbers([1]), numbers([2, 3])]) == [[2], [4, 6]]


def test_predictions_that_are_not_returned_are_freed():
    made = []

    class Predicts(Tally):
        def predict_step(self, batch, batch_idx):
            assert sum(reference() is not None for reference in made) <= 2
            made.append(weakref.ref(output := torch.zeros(8)))
            return output

    assert make_trainer().predict(Predicts(), ones(30), return_predictions=False) is None
    assert len(made) == 30
