"""The plan against a model that lists every batch of the run and uses none of the package's arithmetic."""

import math
from dataclasses import dataclass
from fractions import Fraction
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.kit import Rows, Tally, halving, make_trainer, numbers, ones, stream
from truestep.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from truestep.schedule.clock import Clock
from truestep.schedule.estimate import estimate_steps
from truestep.schedule.plan import Plan
from truestep.utilities.exceptions import MisconfigurationException

TOKENS_A_ROW = 3
UNITS = ["steps", "batches", "samples", "tokens", "epochs"]


@dataclass
class Case:
    rows: int
    batch_size: int
    windows: list
    """The window size of the first epochs. The last one stays."""
    max_epochs: int
    limit: tuple | None
    most_batches: int | None
    validation: tuple

    def window(self, epoch):
        return self.windows[min(epoch, len(self.windows) - 1)]

    @property
    def batches(self):
        sizes = [len(range(self.rows)[at : at + self.batch_size]) for at in range(0, self.rows, self.batch_size)]
        return sizes[: self.most_batches]

    def options(self):
        kind, size, extra = self.validation
        validation = {
            "unit": {"val_check_interval": f"{size} {extra}"},
            "across": {"val_check_interval": size, "check_val_every_n_epoch": None},
            "within": {"val_check_interval": size, "check_val_every_n_epoch": extra},
            "parts": {"val_check_interval": 1 / size, "check_val_every_n_epoch": extra},
        }[kind]
        return {
            "max_epochs": self.max_epochs,
            "max_steps": "{} {}".format(*self.limit) if self.limit else -1,
            "limit_train_batches": self.most_batches or 1.0,
            **validation,
        }


def cadences(units=UNITS):
    return st.tuples(st.integers(1, 14), st.sampled_from(units))


@st.composite
def cases(draw, most_rows, most_epochs):
    case = Case(
        rows=draw(st.integers(1, most_rows)),
        batch_size=draw(st.integers(1, 3)),
        windows=draw(st.lists(st.integers(1, 4), min_size=1, max_size=3)),
        max_epochs=draw(st.integers(1, most_epochs)),
        limit=draw(st.none() | cadences()),
        most_batches=draw(st.none() | st.integers(1, 9)),
        validation=(),
    )
    epochs = st.integers(1, 3)
    case.validation = draw(
        cadences().map(lambda cadence: ("unit", *cadence))
        | st.tuples(st.just("across"), st.integers(1, 14), st.none())
        | st.tuples(st.just("within"), st.integers(1, len(case.batches)), epochs)
        | st.tuples(st.just("parts"), st.integers(1, 7), epochs)
    )
    return case


def boundaries(case):
    """The totals after each update of the run."""
    totals, found = dict.fromkeys([*UNITS, "padded"], 0), []
    for epoch in range(case.max_epochs):
        waiting, done = case.batches, 0
        while waiting:
            taken, waiting = waiting[: case.window(epoch)], waiting[case.window(epoch) :]
            grown = {"steps": 1, "batches": len(taken), "samples": sum(taken), "tokens": TOKENS_A_ROW * sum(taken)}
            grown |= {"padded": case.window(epoch), "epochs": int(not waiting)}
            before, totals = totals, {unit: totals[unit] + grown[unit] for unit in totals}
            found.append({"before": before, "now": totals, "epoch": epoch, "span": (done, done + len(taken))})
            done += len(taken)
            if case.limit and totals[case.limit[1]] >= case.limit[0]:
                return found
    return found


def holds_a_multiple(low, high, size):
    return next(n * size for n in count(1) if n * size > low) <= high


def steps_due(case, size, unit):
    return [b["now"]["steps"] for b in boundaries(case) if holds_a_multiple(b["before"][unit], b["now"][unit], size)]


def validations(case):
    kind, size, extra = case.validation
    if kind in ("unit", "across"):
        return steps_due(case, size, extra or "padded")
    gap = size if kind == "within" else Fraction(len(case.batches), size)
    chosen = [b for b in boundaries(case) if (b["epoch"] + 1) % extra == 0]
    return [b["now"]["steps"] for b in chosen if holds_a_multiple(*b["span"], gap)]


@settings(derandomize=True, deadline=None, database=None, max_examples=400)
@given(cases(most_rows=70, most_epochs=8))
def test_the_plan_agrees_with_the_model(case):
    plan, expected = Plan(**case.options(), accumulation_schedule=case.window), boundaries(case)
    last = start = previous = Clock()
    validated = []
    for boundary in expected:
        now = dict(boundary["now"])
        clock = Clock(epoch=boundary["epoch"], windows=now["steps"], padded_batches=now.pop("padded"), **now)
        start = start if boundary["span"][0] else previous
        if plan.validation_due(last, clock, start, len(case.batches)):
            validated.append(clock.steps)
            last = clock
        assert plan.limit_reached(clock) == (boundary is expected[-1])
        previous = clock
    assert validated == validations(case)
    estimate = estimate_steps(plan, len(case.batches), case.batch_size, case.rows)
    assert estimate >= len(expected) if case.limit and case.limit[1] == "tokens" else estimate == len(expected)


class Counted(Tally):
    def count_tokens(self, batch):
        return TOKENS_A_ROW * len(batch)

    def training_step(self, batch, batch_idx):
        self.log("one", 1.0)
        return super().training_step(batch, batch_idx)

    def configure_optimizers(self):
        self.estimate = self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


class StepsOfSaves(ModelCheckpoint):
    def _save_checkpoint(self, trainer, filepath):
        self.steps = [*getattr(self, "steps", []), trainer.global_step]


@settings(derandomize=True, deadline=None, database=None, max_examples=120)
@given(cases(most_rows=14, most_epochs=4), cadences(), cadences(UNITS[:-1]), cadences())
def test_real_runs_agree_with_the_model(case, logging, saving, scheduling):
    model, logger = Counted(schedule=halving(frequency="{} {}".format(*scheduling))), Rows()
    saver = StepsOfSaves(every_n_train_steps="{} {}".format(*saving), save_top_k=-1)
    windows = GradientAccumulationScheduler(dict(enumerate(case.windows)))
    trainer = make_trainer(windows, saver, logger=logger, log_every_n_steps="{} {}".format(*logging), **case.options())
    trainer.fit(model, numbers([1] * case.rows, case.batch_size), ones(1))

    steps, halvings = len(boundaries(case)), steps_due(case, *scheduling)
    assert trainer.global_step == steps
    assert model.estimate == steps or case.limit[1] == "tokens"
    assert model.validated == validations(case)
    assert [step + 1 for step, _ in logger.of("one")] == steps_due(case, *logging)
    assert getattr(saver, "steps", []) == steps_due(case, *saving)
    assert model.rates == [0.5 ** sum(at <= step for at in halvings) for step in range(steps)]
    assert model.w.item() == pytest.approx(sum(model.rates))


def test_a_huge_run_is_estimated_without_walking_it():
    assert estimate_steps(Plan(max_epochs=10**12, accumulate_grad_batches=3), 67) == 23 * 10**12
    assert estimate_steps(Plan(max_epochs=2), math.inf) == math.inf


@pytest.mark.parametrize(
    ("data", "options", "steps"),
    [
        (ones(5), {"max_steps": 8}, 8),
        (stream(50), {"max_epochs": 2, "limit_train_batches": 3}, 6),
        (stream(5), {"max_steps": 7}, 7),
        (ones(9), {"max_epochs": 2, "limit_train_batches": "2 steps", "accumulate_grad_batches": 3}, 4),
        (ones(9, 2), {"max_epochs": 2, "limit_train_batches": "5 samples"}, 6),
    ],
)
def test_the_estimate_is_what_then_happens(data, options, steps):
    model = Counted()
    make_trainer(**options).fit(model, data)
    assert model.estimate == len(model.rates) == steps


def test_an_estimate_that_cannot_be_made_says_so():
    model = Counted()
    with pytest.warns(UserWarning, match="max_steps"):
        make_trainer(max_epochs=1).fit(model, stream(2))
    assert model.estimate == -1


@pytest.mark.parametrize(
    "name", ["max_steps", "min_steps", "val_check_interval", "log_every_n_steps", "limit_val_batches"]
)
def test_tokens_without_a_way_to_count_them_are_refused_before_training(name):
    model = Tally()
    with pytest.raises(MisconfigurationException, match="count_tokens"):
        make_trainer(max_epochs=1, **{name: "1k tokens"}).fit(model, ones(2), ones(1))
    assert not model.seen


@pytest.mark.parametrize("interval", [0.5, 4])
def test_an_interval_within_an_epoch_of_unknown_length_is_refused(interval):
    with pytest.raises(MisconfigurationException, match="val_check_interval"):
        trainer = make_trainer(max_epochs=1, limit_train_batches="5 samples", val_check_interval=interval)
        trainer.fit(Tally(), ones(5, 2), ones(1))
