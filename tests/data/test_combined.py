import pickle

import pytest

from tests.kit import Tally, make_trainer, numbers, stream
from truestep.utilities import CombinedLoader
from truestep.utilities.exceptions import InvalidArgument

BATCHES = {
    "min_size": [(1, 7), (2, 8)],
    "max_size_cycle": [(1, 7), (2, 8), (3, 7)],
    "max_size": [(1, 7), (2, 8), (3, None)],
    "sequential": [1, 2, 3, 7, 8],
}


def combined(mode):
    return CombinedLoader((numbers([1, 2, 3]), numbers([7, 8])), mode)


class Collects(Tally):
    def training_step(self, batch, batch_idx=0, dataloader_idx=0):
        self.seen.append(batch)
        return -self.w

    validation_step = predict_step = training_step


@pytest.mark.parametrize("mode", BATCHES)
def test_iterating_twice_and_after_pickling(mode):
    loader = combined(mode)
    assert len(loader) == len(BATCHES[mode])
    for _ in range(2):
        assert [batch for batch, _, _ in loader] == BATCHES[mode]
    assert [batch for batch, _, _ in pickle.loads(pickle.dumps(loader))] == BATCHES[mode]


@pytest.mark.parametrize("mode", BATCHES)
@pytest.mark.parametrize("entry", ["fit", "validate", "predict"])
def test_every_loop_takes_every_mode(mode, entry):
    model = Collects()
    getattr(make_trainer(max_epochs=2), entry)(model, combined(mode))
    assert model.seen == BATCHES[mode] * (2 if entry == "fit" else 1)


def test_sequential_counts_each_loader_from_zero_and_keeps_limits():
    loader = combined("sequential")
    loader.limits = [2, 1]
    assert [indices for _, *indices in loader] == [[0, 0], [1, 0], [0, 1]]


def test_a_plain_nesting_cycles_in_training_and_runs_in_turn_in_evaluation():
    data, model = {"a": stream(2), "b": [numbers([7])]}, Collects()
    make_trainer(max_epochs=1).fit(model, data, data)
    assert model.seen == [{"a": 1, "b": [7]}] * 2 + [1, 1, 7]


def test_bad_input():
    with pytest.raises(InvalidArgument, match="max_size_cycle"):
        combined("longest")
    with pytest.raises(InvalidArgument, match="2 items"):
        combined("min_size").limits = [1]
    with pytest.raises(TypeError, match="no length"):
        len(CombinedLoader([stream(1), numbers([1])], "max_size"))
    with pytest.raises(InvalidArgument, match="cycle"):
        list(CombinedLoader([iter([1]), range(3)], "max_size_cycle"))
