import pytest
from torch.optim.lr_scheduler import ChainedScheduler, ConstantLR, OneCycleLR, SequentialLR

from tests.kit import Tally, kit_for, make_trainer, ones, stream
from truestep import Callback
from truestep.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint, StochasticWeightAveraging
from truestep.preview.failures import ScheduleTooShortError


def cycle(optimizer):
    return OneCycleLR(optimizer, 1.0, total_steps=4)


def one_cycle(make=cycle, **config):
    return Tally(schedule=lambda optimizer: {"scheduler": make(optimizer), "interval": "step", **config})


def warmed(optimizer):
    return SequentialLR(optimizer, [ConstantLR(optimizer), cycle(optimizer)], [3])


def cooled(milestone):
    return lambda optimizer: SequentialLR(optimizer, [cycle(optimizer), ConstantLR(optimizer)], [milestone])


class Unchecked(Tally):
    """Its own `lr_scheduler_step` keeps the check away, and so shows what torch does."""

    def lr_scheduler_step(self, scheduler, metric):
        scheduler.step()


@pytest.mark.parametrize(
    ("make", "config", "most"),
    [
        (cycle, {}, 4),
        (cycle, {"frequency": 2}, 9),
        (cycle, {"interval": "epoch"}, 14),
        (cycle, {"interval": "validation"}, 14),
        (warmed, {}, 7),
        (cooled(6), {}, 4),
        (lambda optimizer: ChainedScheduler([ConstantLR(optimizer), cycle(optimizer)]), {}, 4),
    ],
)
def test_exactly_the_runs_that_would_fail_are_refused(make, config, most):
    make_trainer(max_steps=most).fit(one_cycle(make, **config), ones(3), ones(1))
    model = one_cycle(make, **config)
    for call in ("plan", "fit"):
        with pytest.raises(ScheduleTooShortError, match=f"would raise at step {most + 1}"):
            getattr(make_trainer(max_steps=most + 1), call)(model, ones(3), ones(1))
    assert not model.seen
    with pytest.raises(ValueError, match="Tried to step"):
        make_trainer(max_steps=most + 1).fit(Unchecked(schedule=model.schedule), ones(3), ones(1))


def test_a_cycle_that_hands_over_in_time_runs():
    model = one_cycle(cooled(5))
    make_trainer(max_steps=9).fit(model, ones(3))
    assert len(model.rates) == 9


class Stopper(Callback):
    def on_train_epoch_end(self, trainer, module):
        trainer.should_stop = True


@pytest.mark.parametrize(
    ("callback", "options", "data"),
    [
        (EarlyStopping("score", stopping_threshold=100), {}, ones(3)),
        (Stopper(), {}, ones(3)),
        (LambdaCallback(on_train_epoch_end=Stopper().on_train_epoch_end), {}, ones(3)),
        (StochasticWeightAveraging(0.1, swa_epoch_start=2), {}, ones(3)),
        (Callback(), {"max_time": "0.000001 s"}, ones(3)),
        (Callback(), {}, stream(1, overstated=True)),
    ],
)
def test_a_run_that_may_be_cut_short_only_gets_a_warning(callback, options, data):
    trainer = make_trainer(callback, max_epochs=3, **options)
    forecast = trainer.plan(one_cycle(), data, ones(1))
    assert "OneCycleLR" in str(forecast)
    with pytest.warns(UserWarning, match="OneCycleLR"):
        trainer.fit(one_cycle(), data, ones(1))
    assert trainer.state.finished


def test_a_stop_that_a_minimum_holds_back_does_not_help():
    with pytest.raises(ScheduleTooShortError):
        make_trainer(EarlyStopping("score"), min_epochs=3, max_epochs=5).fit(one_cycle(), ones(3), ones(1))


def test_a_resumed_run_is_judged_by_what_is_left():
    saver = ModelCheckpoint("saved", filename="{step}", every_n_train_steps=2)
    make_trainer(saver, max_steps=2).fit(one_cycle(), ones(3))
    make_trainer(max_steps=4).fit(one_cycle(), ones(3), ckpt_path="saved/step=2.ckpt")
    with pytest.raises(ScheduleTooShortError, match=r"2 of its steps left.*step 5.*step 6"):
        make_trainer(max_epochs=2).fit(one_cycle(), ones(3), ckpt_path="saved/step=2.ckpt")


@pytest.mark.parametrize(("library", "trained"), [("lightning.pytorch", 5), ("truestep", 0)])
def test_lightning_finds_out_after_training(library, trained):
    pytest.importorskip(library)
    kit = kit_for(library)
    model = kit.Tally(schedule=one_cycle().schedule)
    with pytest.raises(ValueError, match="step"):
        kit.make_trainer(max_epochs=2).fit(model, ones(3))
    assert len(model.seen) == trained
