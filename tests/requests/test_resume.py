"""Token weighting, skipped updates, window means, scheduled windows and the closing validation, all at once."""

import pytest

from tests.requests.program import check_longer_run_after_every_limit, check_resume_from_every_point

PLANS = [{}, {"averaged": True}, {"val_check_interval": 1.0, "check_val_every_n_epoch": 2, "max_epochs": 3}]


@pytest.mark.parametrize("options", [*PLANS, {"max_steps": 5}], ids=str)
def test_resume_is_exact_from_every_point(options):
    check_resume_from_every_point(**options)


@pytest.mark.parametrize("options", PLANS, ids=str)
def test_a_longer_run_after_any_step_limit_is_the_uninterrupted_one(options):
    check_longer_run_after_every_limit(**options)
