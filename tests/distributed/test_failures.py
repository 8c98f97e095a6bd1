"""When one rank fails or is signalled, all end."""

import os
import signal
import time

import pytest
import torch

from tests.distributed.ranks import ddp, on_ranks, rank, run, succeed
from tests.kit import Tally, ones, weight_in
from truestep.callbacks import OnExceptionCheckpoint
from truestep.engine import agreement
from truestep.runtime import job


def suffer(mishap, victim, hook="on_before_backward"):
    def act(*_):
        if model.global_step < 2 and hook != "setup":
            return
        if rank() != victim:
            time.sleep(600 if mishap == "raise while the others are busy" else 0)
        elif mishap == "save alone":
            trainer.save_checkpoint("alone.ckpt")
        elif isinstance(mishap, int):
            os.kill(os.getpid(), mishap)
        else:
            raise ValueError("a bad sample")

    trainer, model = ddp(OnExceptionCheckpoint(".", "rescue"), max_epochs=3), Tally()
    setattr(model, hook, lambda *args, **kwargs: act())
    trainer.fit(model, ones(12), ones(4))


@pytest.mark.parametrize(
    ("victim", "hook"),
    [(0, "on_before_backward"), (1, "on_before_backward"), (1, "on_validation_batch_end"), (1, "setup")],
)
def test_an_error_on_one_rank_ends_all_and_is_shown(victim, hook):
    outcome = run(suffer, mishap="raise", victim=victim, hook=hook)
    assert outcome.codes == [1, 1]
    assert "ValueError: a bad sample" in outcome.outputs[0]


def test_ranks_that_wait_for_nobody_end_too():
    outcome = run(suffer, 3, mishap="raise while the others are busy", victim=2)
    assert outcome.codes == [1, 1, 1]
    assert all("ValueError: a bad sample" in output for output in outcome.outputs)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_rank_ends_the_others(victim):
    codes = run(suffer, mishap=signal.SIGKILL, victim=victim).codes
    assert (codes[victim], codes[1 - victim]) == (-signal.SIGKILL, 1)


def resume():
    ddp(max_epochs=3).fit(model := Tally(), ones(12), ckpt_path="rescue.ckpt")
    assert (model.w.item(), len(model.seen)) == (18, 15)


@pytest.mark.parametrize(("number", "victim"), [(signal.SIGTERM, 0), (signal.SIGTERM, 1), (signal.SIGINT, 1)])
def test_a_signal_to_one_rank_saves_and_ends_all(number, victim):
    assert run(suffer, mishap=number, victim=victim).codes == [128 + number] * 2
    assert weight_in("rescue.ckpt") == 3 and len(torch.load("rescue.ckpt")["truestep"]["ranks"]) == 2
    succeed(resume)


def test_a_save_on_one_rank_alone_is_an_error_and_no_hang():
    outcome = run(suffer, mishap="save alone", victim=0)
    assert outcome.codes == [1, 1] and "`save_checkpoint`" in outcome.outputs[0]


@pytest.mark.parametrize(("room", "batches"), [(8, 1), (7, 3)])
@on_ranks(2)
def test_a_signal_waits_for_the_window_if_the_pending_gradients_are_too_large(room, batches):
    agreement._MOST_PENDING_BYTES, model = room, Tally()
    model.on_after_backward = lambda: signal.raise_signal(signal.SIGTERM)
    with pytest.raises(SystemExit):
        ddp(max_epochs=1, accumulate_grad_batches=3).fit(model, ones(12))
    assert len(model.seen) == batches


def signal_after_training():
    model = Tally()
    model.on_fit_end = lambda: rank() and signal.raise_signal(signal.SIGTERM)
    ddp(OnExceptionCheckpoint(".", "rescue"), max_epochs=1).fit(model, ones(4))


def test_a_signal_after_the_last_step_is_agreed_on_too():
    assert run(signal_after_training).codes == [143, 143]


@on_ranks(3)
def test_a_slow_rank_is_not_taken_for_a_stuck_one():
    def collect_and_ponder():
        if rank():
            torch.distributed.send(torch.ones(1), 0)
            return
        for source in (1, 2):
            torch.distributed.recv(torch.ones(1), source)
        time.sleep(2)

    job._STUCK_SECONDS, job._GRACE_SECONDS, model = 0.1, 0.1, Tally()
    model.on_train_epoch_end = collect_and_ponder
    ddp(max_epochs=1).fit(model, ones(3))
    assert job.JOB.first_error is None
