"""Every scenario runs in one pair of processes."""

import warnings
from math import nan

import pytest
from torch.utils.data import DataLoader

from tests.distributed.ranks import agreed, ddp, in_order, on_ranks, rank
from tests.kit import Rows, Tally, halving, numbers, ones
from tests.requests import program
from tests.requests.test_endings import best, best_at, stop
from tests.requests.test_loss_weighting import Overstated, Unsized, WithClosure, batches
from tests.requests.test_nonfinite import Manual
from tests.resume.kit import at, weights
from truestep.callbacks import GradientAccumulationScheduler


def tokens_weigh_as_in_one_large_batch():
    rows = program.ragged()
    for kind, wrap, window in [
        (program.Speller, lambda loader: loader, 2),
        (program.Speller, lambda loader: loader, 3),
        (program.Speller, Unsized, 4),
        (WithClosure, Overstated, 5),
    ]:
        model, log = kind(), Rows()
        options = {"loss_weighting": "tokens", "accumulate_grad_batches": window, "log_every_n_steps": 1}
        ddp(max_epochs=2, logger=log, **options).fit(model, wrap(in_order(DataLoader(rows))))
        expected, losses = program.in_large_batches(rows.split(2 * window) * 2)
        assert agreed(weights(model)) == pytest.approx(expected, abs=1e-5)
        assert [loss for _, loss in log.of("loss")] == pytest.approx(losses, abs=1e-5)


def a_window_without_tokens_changes_nothing():
    model, rows = program.Speller(), program.ragged((3, 2, 0, 0, 0, 1))
    ddp(max_epochs=1, loss_weighting="tokens").fit(model, in_order(DataLoader(rows)))
    assert weights(model) == pytest.approx(program.in_large_batches([rows[:2], rows[4:]])[0], abs=1e-6)


def samples_weigh_across_ranks():
    model, data = Tally(), [batches([1], [2, 2, 2], None, [4]), batches([5, 5], [9], [1, 1, 1], None)][rank()]
    ddp(max_epochs=1, loss_weighting="samples", accumulate_grad_batches=2).fit(model, data)
    assert model.w.item() == pytest.approx(26 / 7 + 7 / 4)


def one_ranks_nan_skips_the_update_for_all():
    for model, window, expected in [(Tally(schedule=halving(interval="step")), 2, 1.5), (Manual(), 1, 5)]:
        data = batches([1], [1], [nan if rank() else 1], [1], [1], [1])
        ddp(max_epochs=1, on_nonfinite="skip", accumulate_grad_batches=window).fit(model, data)
        assert model.w == expected


def a_stop_on_one_rank_validates_and_restores_on_all():
    for step, expected in [(9, 8), (12, 12)]:
        model, stopper = best_at(step), at("on_train_epoch_end", 12 if rank() else -1, stop)
        options = {"max_epochs": 9, "check_val_every_n_epoch": 2, "validate_at_end": True}
        ddp(stopper, best(f"best{step}"), **options).fit(model, ones(8), ones(1))
        assert (model.validated, model.w) == ([8, 12], expected)


def windows_and_rates_follow_their_schedules():
    model = Tally(schedule=halving(interval="validation"))
    trainer = ddp(GradientAccumulationScheduler({"1 step": 2}), max_epochs=1, val_check_interval="2 steps")
    trainer.fit(model, in_order(numbers(range(10))), ones(2))
    assert model.w == 0.5 + 3.5 + 7.5 / 2


def resume_is_exact():
    program.check_resume_from_every_point(start=ddp, max_steps=5)
    program.check_longer_run_after_every_limit(start=ddp, max_epochs=1)


def a_sharded_model_ends_where_a_replicated_one_does():
    def run(strategy):
        model, rows = program.Speller(poisoned=[(1, 1)]), Rows()
        options = {"loss_weighting": "tokens", "accumulate_grad_batches": 2, "on_nonfinite": "skip", "max_steps": 4}
        trainer = ddp(best(strategy), strategy=strategy, logger=rows, validate_at_end=True, **options)
        data = DataLoader(program.ragged([length or 1 for length in program.LENGTHS[:10]]))
        trainer.fit(model, in_order(data), data)
        (restored,) = trainer.validate(model, data, verbose=False)
        return [score for _, score in rows.of("score")], restored["score"]

    (scores, restored), expected = run("fsdp"), run("ddp")
    assert scores == pytest.approx(expected[0])
    assert restored == pytest.approx(scores[0] + 1) != scores[1]  # The score adds `global_step % 3`.


def all_ranks_raise():
    model = Tally()
    with pytest.raises(FloatingPointError, match=r"step 1 .* of w"):
        ddp(max_epochs=1, on_nonfinite="raise").fit(model, batches([1], [nan if rank() else 1]))
    assert model.w == 1


@on_ranks(2)
def test_each_option_on_two_ranks():
    warnings.simplefilter("ignore")
    tokens_weigh_as_in_one_large_batch()
    a_window_without_tokens_changes_nothing()
    samples_weigh_across_ranks()
    one_ranks_nan_skips_the_update_for_all()
    a_stop_on_one_rank_validates_and_restores_on_all()
    windows_and_rates_follow_their_schedules()
    a_sharded_model_ends_where_a_replicated_one_does()
    resume_is_exact()
    all_ranks_raise()
