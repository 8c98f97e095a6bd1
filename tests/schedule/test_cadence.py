from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from truestep.schedule.cadence import Cadence, parse_cadence
from truestep.schedule.clock import Clock
from truestep.schedule.ledger import Ledger
from truestep.utilities.exceptions import InvalidArgument


@pytest.mark.parametrize(
    ("spellings", "size", "unit"),
    [
        (["10000 steps", "10_000 Steps", "10k steps", "10K STEP", "1e4 steps", " 10000steps\n"], 10_000, "steps"),
        (["1 batch", "1 batches", "1batch", "1\u00a0batch"], 1, "batches"),
        (["2 epochs", "2.0 epoch"], 2, "epochs"),
        (["1.5M samples", "1.5e6 samples", "1500k sample"], 1_500_000, "samples"),
        (["1B tokens", "1b tokens", "1btokens", "1e9 token"], 10**9, "tokens"),
        (["9007199254740993 tokens"], 2**53 + 1, "tokens"),
        (["30 min", "0.5 h", "1800s", "00:00:30:00", timedelta(minutes=30), {"minutes": 30}], 1800, "seconds"),
        (["1 day", "24 hours", "01:00:00:00"], 86400, "seconds"),
    ],
)
def test_spellings_read_alike(spellings, size, unit):
    assert {parse_cadence(spelling, "x") for spelling in spellings} == {Cadence(size, unit)}


@pytest.mark.parametrize(
    "text", ["", "5", "5m", "5 ms", "steps", "5 stpes", "1,000 steps", "1.000 steps", "1.5 steps", "-1 steps", "1:30"]
)
def test_an_unclear_string_is_refused_with_the_units(text):
    with pytest.raises(InvalidArgument, match="steps, batches, epochs, samples, tokens") as error:
        parse_cadence(text, "interval")
    assert f"interval={text!r}" in str(error.value)


@pytest.mark.parametrize("value", [0, -1, "0 steps", 1.5, None, {"weks": 1}, timedelta(seconds=-1)])
def test_other_bad_values_name_their_argument(value):
    with pytest.raises(InvalidArgument, match="`interval"):
        parse_cadence(value, "interval", "steps")


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(1, 20), st.lists(st.integers(0, 30), max_size=20))
def test_a_job_is_due_exactly_when_a_multiple_was_reached_or_passed(size, strides):
    clock = Clock()
    ledger = Ledger(clock)
    for stride in strides:
        covered = range(clock.tokens + 1, clock.tokens + stride + 1)
        clock.tokens += stride
        assert ledger.take("job", Cadence(size, "tokens")) == any(count % size == 0 for count in covered)


def test_a_job_stays_due_until_served_and_lateness_does_not_shift_the_next():
    clock, cadence = Clock(), Cadence(5, "steps")
    ledger = Ledger(clock)
    clock.steps = 8
    assert ledger.due("job", cadence) and ledger.take("job", cadence) and not ledger.due("job", cadence)
    clock.steps = 10
    assert ledger.due("job", cadence)
