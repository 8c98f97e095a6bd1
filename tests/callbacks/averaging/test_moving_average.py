import copy
import pickle

import pytest
import torch
from torch.optim import swa_utils

from tests.callbacks.averaging.nets import Net, assert_same, rows
from tests.kit import Tally, make_trainer, numbers, ones, stream, weight_in
from truestep.callbacks import EMAWeightAveraging, ModelCheckpoint, StochasticWeightAveraging, WeightAveraging
from truestep.plugins import MixedPrecision
from truestep.utilities.exceptions import InvalidArgument, MisconfigurationException


class EachEpoch(WeightAveraging):
    def should_update(self, step_idx=None, epoch_idx=None):
        return epoch_idx is not None


def moving(samples):
    average, *rest = samples
    for sample in rest:
        average = (average + sample) / 2
    return average


@pytest.mark.parametrize("use_buffers", [True, False])
@pytest.mark.parametrize("kind", ["mean", "avg_fn", "multi_avg_fn", "ema"])
def test_the_average_is_that_of_torch_in_a_plain_loop(kind, use_buffers):
    multi = {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.8)}
    functions = {"mean": {}, "avg_fn": {"avg_fn": swa_utils.get_ema_avg_fn(0.8)}}.get(kind, multi)
    plain = Net()
    optimizer = plain.configure_optimizers()["optimizer"]
    expected = swa_utils.AveragedModel(plain, use_buffers=use_buffers, **functions)
    for _ in range(3):
        for batch in rows():
            optimizer.zero_grad()
            plain(batch).backward()
            optimizer.step()
            expected.update_parameters(plain)
    callback = (
        EMAWeightAveraging(None, use_buffers, 0.8) if kind == "ema" else WeightAveraging(None, use_buffers, **functions)
    )
    make_trainer(callback, max_epochs=3).fit(model := Net(), rows())
    assert_same(model, expected.module, skip="num_batches_tracked")


@pytest.mark.parametrize(
    ("options", "samples"),
    [
        ({}, range(1, 13)),
        ({"update_every_n_steps": 5}, [1, 6, 11]),
        ({"update_every_n_steps": "5 steps"}, [5, 10]),
        ({"update_every_n_steps": "9 samples"}, [3, 5, 7, 9, 12]),
        ({"update_every_n_steps": "2 epochs"}, [8]),
        ({"update_starting_at_step": 9}, [10, 11, 12]),
        ({"update_starting_at_step": "36 samples"}, [10, 11, 12]),
        ({"update_starting_at_epoch": 2}, [9, 10, 11, 12, 12]),
        ({"update_starting_at_epoch": 1, "update_every_n_steps": 0}, [8, 12]),
        ({"update_starting_at_step": 100}, []),
    ],
)
def test_which_updates_are_sampled(options, samples):
    model, callback = Tally(), EMAWeightAveraging(decay=0.5, **options)
    make_trainer(callback, max_epochs=3, accumulate_grad_batches=2).fit(model, ones(8, 2))
    assert (callback.n_averaged, model.w.item()) == (len(samples), pytest.approx(moving(samples or [12])))


def test_a_dropped_update_is_no_sample():
    scaling = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=4.0))
    make_trainer(WeightAveraging(), max_epochs=1, plugins=[scaling]).fit(model := Tally(), numbers([1, torch.inf, 1]))
    assert model.w.item() == 1.5


def test_an_epoch_that_is_cut_short_is_no_sample():
    make_trainer(EachEpoch(), max_steps=5).fit(model := Tally(), ones(2))
    assert model.w.item() == 3


def test_validation_measures_the_average_once_there_is_one_and_training_goes_on_without_it():
    measured = []
    model = Tally(score=lambda w: measured.append(w) or w)
    make_trainer(EMAWeightAveraging(decay=0.5, update_starting_at_step=2), max_epochs=3).fit(model, ones(2), ones(1))
    assert measured == [2, moving([3, 4]), moving([3, 4, 5, 6])]


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("data", [ones(3), stream(3), stream(3, overstated=True)])
@pytest.mark.parametrize("kind", [EachEpoch, WeightAveraging, lambda: StochasticWeightAveraging(swa_epoch_start=1)])
def test_a_ranked_checkpoint_holds_the_weights_that_were_measured(kind, data, weights_only):
    saver = ModelCheckpoint(
        monitor="score", save_top_k=-1, save_weights_only=weights_only, save_on_train_epoch_end=True
    )
    make_trainer(kind(), saver, max_epochs=3, val_check_interval=3).fit(Tally(score=float), data, ones(1))
    assert len(saver.best_k_models) == 3
    assert {path: weight_in(path) for path in saver.best_k_models} == saver.best_k_models


def test_a_failed_validation_gives_the_trained_weights_back():
    model = Tally(score=lambda w: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        make_trainer(WeightAveraging(), max_epochs=1).fit(model, ones(3), ones(1))
    assert model.w.item() == 3


def test_tied_frozen_and_integer_tensors_come_through_unharmed():
    model = Tally()
    model.tied, model.frozen = model.w, torch.nn.Parameter(torch.randn(500), requires_grad=False)
    model.register_buffer("positions", torch.arange(500))
    before, saver = copy.deepcopy(model), ModelCheckpoint(every_n_train_steps=3)
    make_trainer(EMAWeightAveraging(decay=0.9), saver, max_epochs=1).fit(model, ones(3), ones(1))
    assert model.w.item() == pytest.approx(0.9 * 1.1 + 0.3)
    assert_same(model, before, skip=("w", "tied"))
    assert_same(model, torch.load(saver.best_model_path)["state_dict"])


def test_one_extra_copy_is_held_even_during_validation():
    callback, held = WeightAveraging(), []

    class Counted(Net):
        def on_validation_batch_start(self, *args):
            held.append(len(callback._average.tensors) + len(callback._average.displaced))

        on_train_epoch_end = on_fit_end = on_validation_batch_start

    make_trainer(callback, max_epochs=1).fit(model := Counted(), rows(), rows(4))
    assert held == [len(model.state_dict())] * 3


@pytest.mark.parametrize("kind", [WeightAveraging, EMAWeightAveraging, StochasticWeightAveraging])
def test_callbacks_can_be_sent_to_another_process(kind):
    make_trainer(pickle.loads(pickle.dumps(kind())), max_epochs=3).fit(model := Tally(), ones(2))
    assert 1 < model.w.item() < 6


@pytest.mark.parametrize(
    "make",
    [
        lambda: WeightAveraging(decay=0.9),
        lambda: WeightAveraging(avg_fn=max, multi_avg_fn=max),
        lambda: EMAWeightAveraging(decay=1.5),
        lambda: EMAWeightAveraging(avg_fn=max),
        lambda: EMAWeightAveraging(update_every_n_steps=-1),
        lambda: EMAWeightAveraging(update_starting_at_step="3 laps"),
    ],
)
def test_bad_arguments(make):
    with pytest.raises(InvalidArgument):
        make()


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        ([EMAWeightAveraging(), StochasticWeightAveraging()], "one average"),
        ([EMAWeightAveraging(update_every_n_steps="1k tokens")], "count_tokens"),
    ],
)
def test_refused_before_training(callbacks, message):
    with pytest.raises(MisconfigurationException, match=message):
        make_trainer(*callbacks, max_epochs=1).fit(model := Tally(), ones(1))
    assert not model.seen
