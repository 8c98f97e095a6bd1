"""The forecast of a random program is what that program then does."""

from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.optim import lr_scheduler

from tests.kit import Tally, make_trainer, numbers, ones
from truestep.callbacks import GradientAccumulationScheduler, ModelCheckpoint, StochasticWeightAveraging
from truestep.utilities.exceptions import InvalidArgument


class NotingSaves(ModelCheckpoint):
    def __init__(self, steps, **options):
        super().__init__(**options)
        self.steps = steps

    state_key = property(lambda self: str(id(self)))

    def _save_checkpoint(self, trainer, filepath):
        self.steps.add(trainer.global_step)


def quantities(*units, most=9):
    return st.builds("{} {}".format, st.integers(1, most), st.sampled_from(units))


def either(**choices):
    return st.one_of(st.just({}), *(st.fixed_dictionaries({name: values}) for name, values in choices.items()))


def merged(*parts):
    return st.tuples(*parts).map(lambda dicts: {name: value for part in dicts for name, value in part.items()})


UNITS = ("steps", "batches", "samples")
COUNT = st.integers(1, 3)
OPTIONS = merged(
    st.fixed_dictionaries({"max_epochs": st.integers(1, 5)}),
    either(max_steps=quantities(*UNITS, most=30)),
    either(limit_train_batches=quantities(*UNITS, most=6)),
    st.just({"check_val_every_n_epoch": None, "val_check_interval": 4})
    | either(val_check_interval=quantities(*UNITS, "epochs"))
    | merged(either(check_val_every_n_epoch=COUNT), either(val_check_interval=st.sampled_from([2, 0.5, 0.3, 1 / 3]))),
    either(validate_at_end=st.just(True)),
)
SAVERS = merged(
    either(every_n_train_steps=quantities(*UNITS), every_n_epochs=COUNT),
    either(monitor=st.just("score")),
    either(save_last=st.just(True), save_on_train_epoch_end=st.booleans()),
    either(save_top_k=st.sampled_from([0, -1])),
)
STEPPING = st.one_of(
    st.fixed_dictionaries({"interval": st.sampled_from(["step", "epoch", "validation"]), "frequency": COUNT}),
    st.fixed_dictionaries({"frequency": quantities(*UNITS)}),
)
WINDOWS = st.one_of(
    COUNT,
    st.dictionaries(st.integers(0, 3), COUNT, min_size=1),
    st.dictionaries(quantities("steps"), COUNT, min_size=1),
)
ANNEALING = st.fixed_dictionaries(
    {"swa_epoch_start": COUNT | st.just(0.5) | quantities(*UNITS), "annealing_epochs": COUNT | quantities(*UNITS)}
)


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(
    st.tuples(st.integers(1, 16), COUNT),
    st.sampled_from([True, True, False]),
    OPTIONS,
    WINDOWS,
    st.lists(SAVERS, max_size=2),
    st.none() | STEPPING,
    st.none() | ANNEALING,
)
def test_the_forecast_is_what_then_happens(shape, validates, options, windows, savers, stepping, annealing):
    assume(validates or not any("monitor" in saver for saver in savers))
    assume(validates or not options.get("validate_at_end"))
    saved = set()
    callbacks = [NotingSaves(saved, **saver) for saver in savers]
    callbacks += [StochasticWeightAveraging(0.01, **annealing)] if annealing else []
    if isinstance(windows, dict):
        callbacks.append(GradientAccumulationScheduler(windows))
    else:
        options = {**options, "accumulate_grad_batches": windows}
    model = Tally(schedule=stepping and (lambda opt: {"scheduler": lr_scheduler.ExponentialLR(opt, 0.9), **stepping}))
    data = numbers([1] * shape[0], shape[1]), ones(1) if validates else None
    try:
        trainer = make_trainer(*callbacks, **options)
        forecast = trainer.plan(model, *data)
    except InvalidArgument:
        assume(False)
    trainer.fit(model, *data)

    assert forecast.steps == trainer.global_step
    assert forecast.epochs == trainer.current_epoch
    assert forecast.validations == model.validated
    assert forecast.learning_rates == [[rate] for rate in model.rates]
    if annealing:  # The average is saved at the end only if it has a sample.
        saved.update({forecast.steps}.intersection(forecast.saves))
    assert forecast.saves == sorted(saved)
