"""`validate_at_end` and `restore_best`. On `ones` the weight is the step."""

import pytest
import torch

from tests.kit import Rows, Tally, halving, make_trainer, ones, stream, weight_in, weights_in
from tests.resume.kit import at
from truestep.callbacks import (
    Checkpoint,
    EarlyStopping,
    EMAWeightAveraging,
    ModelCheckpoint,
    StochasticWeightAveraging,
    Timer,
)
from truestep.utilities.exceptions import InvalidArgument, MisconfigurationException


def fit(*callbacks, model=None, data=None, ckpt=None, **options):
    model, trainer = model or Tally(), make_trainer(*callbacks, **options)
    trainer.fit(model, ones(4) if data is None else data, ones(1), ckpt_path=ckpt)
    return model


def stop(trainer):
    trainer.should_stop = True


def an_hour_passes(trainer):
    timer = next(callback for callback in trainer.callbacks if isinstance(callback, Timer))
    timer.load_state_dict({"time_elapsed": {"train": 3600}})


class StopsAfterTheSaves(Checkpoint):
    def on_train_epoch_end(self, trainer, module):
        trainer.should_stop = trainer.current_epoch == 2


SPARSE = {"check_val_every_n_epoch": 2, "max_epochs": 9}
ENDINGS = {
    "steps inside an epoch": (lambda: [], {"max_steps": 6}, [4, 6]),
    "steps at a validation": (lambda: [], {"max_steps": 8}, [4, 8]),
    "steps at an epoch's end": (lambda: [], {**SPARSE, "max_steps": 12}, [8, 12]),
    "epochs": (lambda: [], {**SPARSE, "max_epochs": 3}, [8, 12]),
    "epochs of a stream": (lambda: [], {**SPARSE, "max_epochs": 3, "data": stream(4)}, [8, 12]),
    "a length too long": (lambda: [], {**SPARSE, "max_epochs": 3, "data": stream(4, overstated=True)}, [8, 12]),
    "samples": (lambda: [], {"max_steps": "7 samples", "val_check_interval": "5 steps"}, [5, 7]),
    "before any validation": (lambda: [], {"max_epochs": 1, "val_check_interval": "50 steps"}, [4]),
    "a short window": (lambda: [], {**SPARSE, "max_epochs": 1, "accumulate_grad_batches": 3}, [2]),
    "time": (lambda: [at("on_train_batch_start", 9, an_hour_passes), Timer("1 h")], SPARSE, [8, 10]),
    "time by epochs": (lambda: [at("on_train_batch_start", 9, an_hour_passes), Timer("1 h", "epoch")], SPARSE, [8, 12]),
    "a stop that validates": (lambda: [at("on_train_batch_end", 6, stop)], SPARSE, [6]),
    "a stop in another epoch": (lambda: [at("on_train_batch_end", 10, stop)], SPARSE, [8, 10]),
    "a stop in an open window": (
        lambda: [at("on_train_batch_end", 0, stop)],
        {**SPARSE, "accumulate_grad_batches": 3},
        [1],
    ),
    "a stop at an epoch's start": (lambda: [at("on_train_epoch_start", 4, stop)], SPARSE, [4]),
    "a stop at an epoch's end": (lambda: [at("on_train_epoch_end", 12, stop)], SPARSE, [8, 12]),
    "a stop in a validation": (lambda: [at("on_validation_end", 8, stop)], SPARSE, [8]),
    "a stop after the saves": (lambda: [StopsAfterTheSaves()], SPARSE, [8, 12]),
    "early stopping": (
        lambda: [EarlyStopping("step", patience=1, check_on_train_epoch_end=True)],
        {"val_check_interval": "5 steps", "max_epochs": 9},
        [5, 8],
    ),
}


@pytest.mark.parametrize("trigger", [{}, {"every_n_train_steps": 100}, {"every_n_epochs": 100}], ids=str)
@pytest.mark.parametrize("ending", ENDINGS)
def test_the_final_weights_are_validated_and_ranked_once(ending, trigger):
    callbacks, options, steps = ENDINGS[ending]
    saver, rows = ModelCheckpoint("ck", monitor="score", save_top_k=-1, **trigger), Rows()
    model = fit(*callbacks(), saver, validate_at_end=True, logger=rows, **options)
    assert model.validated == steps
    assert rows.of("score") == [(step - 1, -step) for step in steps]
    assert weights_in("ck") == (steps[-1:] if trigger else steps)
    assert model.w == steps[-1]


def test_the_default_leaves_them_alone():
    assert fit(max_steps=6).validated == [4]


def test_weights_that_are_already_at_the_limit_are_validated_on_resuming():
    fit(ModelCheckpoint("ck", "kept", every_n_epochs=1), **{**SPARSE, "max_epochs": 3})
    assert fit(ckpt="ck/kept.ckpt", validate_at_end=True, **{**SPARSE, "max_epochs": 3}).validated == [12]


def test_it_changes_nothing_of_the_training():
    def run(validate_at_end):
        average, model = StochasticWeightAveraging(swa_epoch_start=1), Tally(schedule=halving(interval="validation"))
        fit(average, model=model, validate_at_end=validate_at_end, **{**SPARSE, "max_epochs": 3})
        return model.w.item(), int(average.n_averaged), model.trainer.optimizers[0].param_groups[0]["lr"]

    assert run(True) == run(False) == (pytest.approx((4 + 8 + 10) / 3), 3, 0.5)


def test_a_moving_average_is_what_is_validated():
    saver = ModelCheckpoint("ck", monitor="score")
    model = fit(EMAWeightAveraging(decay=0.5), saver, max_steps=3, validate_at_end=True)
    assert model.w == weight_in(saver.best_model_path) == -saver.best_model_score == 2.25


def test_it_needs_something_to_validate():
    with pytest.raises(MisconfigurationException, match=r"validate_at_end.*validation data"):
        make_trainer(validate_at_end=True, max_epochs=1).fit(Tally(), ones(1))


def best(folder="ck", **options):
    return ModelCheckpoint(folder, monitor="score", restore_best=True, **options)


def best_at(step):
    return Tally(score=lambda w: abs(w - step))


@pytest.mark.parametrize(
    "options", [{}, {"save_top_k": 2}, {"save_weights_only": True}, {"save_last": "link"}, {"every_n_train_steps": 3}]
)
@pytest.mark.parametrize("speed", ["exact", "max"])
def test_fit_returns_the_best_weights(options, speed):
    model = fit(best(**options), EarlyStopping("score", patience=2), model=best_at(8), max_epochs=9, speed=speed)
    assert (model.w, model.global_step) == (8, 16)
    assert model.trainer.test(model, ones(1), verbose=False) == [{"score": 0}]


def test_the_best_may_be_the_greatest_or_the_closing_one():
    assert fit(best(mode="max"), max_epochs=3).w == 4
    assert fit(best(), max_steps=6).w == 4
    assert fit(best("other"), max_steps=6, validate_at_end=True).w == 6


def test_saves_at_the_end_of_training_hold_the_final_weights():
    model = best_at(4)
    model.on_train_end = lambda: model.trainer.save_checkpoint("own.ckpt")
    fit(best(), ModelCheckpoint("latest", save_last=True, every_n_train_steps=100), model=model, max_epochs=3)
    assert (model.w, weight_in("latest/last.ckpt"), weight_in("own.ckpt")) == (4, 12, 12)


def test_the_best_of_before_a_restart_is_found_in_a_moved_folder(tmp_path):
    fit(best(save_last=True), model=best_at(4), max_epochs=2)
    (tmp_path / "ck").rename("moved")
    model = fit(best("moved", save_last=True), model=best_at(4), max_epochs=4, ckpt="last")
    assert (model.w, weight_in("moved/last.ckpt")) == (4, 16)


def test_the_best_moving_average_is_restored():
    model = fit(EMAWeightAveraging(decay=0.5), best(), model=best_at(3), max_epochs=3)
    assert model.w == 3.125
    assert model.trainer.test(model, ones(1), verbose=False) == [{"score": 0.125}]
    model.trainer.save_checkpoint("after.ckpt", weights_only=True)
    assert weight_in("after.ckpt") == 3.125


def test_a_checkpoint_with_the_users_own_objects_is_restored():
    model = best_at(4)
    model.on_save_checkpoint = lambda checkpoint: checkpoint.update(layer=torch.nn.Tanh())
    with pytest.warns(UserWarning, match="more than tensors"):
        assert fit(best(), model=model, max_epochs=2).w == 4


def test_without_a_ranked_file_the_final_weights_stay():
    with pytest.warns(UserWarning, match="keeps its final weights"):
        assert fit(best(), max_steps=3).w == 3
    assert fit(best(), fast_dev_run=True).w == 1


def test_what_has_no_one_best_is_refused():
    for options in ({}, {"monitor": "score", "save_top_k": 0}):
        with pytest.raises(InvalidArgument, match="restore_best"):
            ModelCheckpoint(restore_best=True, **options)
    with pytest.raises(InvalidArgument, match="one callback"):
        fit(best(), best(mode="max"), max_epochs=1)
