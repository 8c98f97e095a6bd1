"""SIGTERM and Ctrl-C end a run at a boundary, with a checkpoint."""

import multiprocessing
import os
import signal
import threading

import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.resume.kit import Net, Rows, at, job, keeps_last, loader, read, shuffled, weights
from tests.resume.program import PERSISTENT, WORKERS
from truestep import Callback
from truestep.callbacks import ModelCheckpoint, OnExceptionCheckpoint

SIGNALS = [(signal.SIGTERM, 143), (signal.SIGINT, 130)]


@pytest.fixture(autouse=True)
def ordinary_ctrl_c():
    signal.signal(signal.SIGINT, signal.default_int_handler)


def sends(*numbers, hook="on_before_backward", step=3):
    return at(hook, step, lambda trainer: [signal.raise_signal(number) for number in numbers])


@pytest.mark.parametrize(("number", "code"), SIGNALS)
@pytest.mark.parametrize(
    ("saver", "path"),
    [
        (lambda: OnExceptionCheckpoint("ck"), "ck/on_exception.ckpt"),
        (lambda: ModelCheckpoint("ck", save_on_exception=True), "ck/epoch=0-step=4.ckpt"),
        (lambda: ModelCheckpoint("ck"), "ck/interrupted.ckpt"),
        (lambda: keeps_last(save_weights_only=True), "ck/interrupted.ckpt"),
        (keeps_last, "ck/last.ckpt"),
    ],
)
def test_step_is_finished_and_saved(number, code, saver, path):
    with pytest.raises(SystemExit) as ended:
        job(saver(), sends(number), data=shuffled)
    assert (ended.value.code, read(path)["global_step"]) == (code, 4)
    assert weights(job(saver(), data=shuffled, ckpt="last")) == weights(job(data=shuffled))


def test_ctrl_c_never_saves_half_an_update():
    class HalfWay(torch.optim.Optimizer):
        def step(self, closure):
            closure()
            for index, parameter in enumerate(self.param_groups[0]["params"]):
                if index == 2 and parameter.max() == 2:
                    signal.raise_signal(signal.SIGINT)
                parameter.data.add_(1)

    class Counting(Net):
        def configure_optimizers(self):
            for parameter in self.parameters():
                parameter.data.zero_()
            return HalfWay(self.parameters(), {"lr": 1.0})

    with pytest.raises(SystemExit):
        job(OnExceptionCheckpoint("."), make=Counting)
    saved = read("on_exception.ckpt")
    assert [saved["global_step"], *(int(tensor.max()) for tensor in saved["state_dict"].values())] == [3] * 5


def test_weights_that_a_callback_swapped_in_for_validation_are_not_saved():
    class Swaps(Callback):
        def on_validation_start(self, trainer, module):
            module.body[0].weight.data.neg_()

        on_validation_end = on_validation_start

    with pytest.raises(SystemExit):
        job(keeps_last(), Swaps(), sends(signal.SIGTERM, hook="on_validation_batch_end", step=6), val=loader)
    assert weights(job(keeps_last(), Swaps(), val=loader, ckpt="last")) == weights(job(val=loader))


def test_second_ctrl_c_ends_the_run_at_once_and_spares_the_last_checkpoint():
    reached = []
    hooks = (sends(signal.SIGINT, signal.SIGINT, step=8), at("on_after_backward", 8, reached.append))
    with pytest.raises(SystemExit) as ended:
        job(keeps_last(save_on_exception=True), OnExceptionCheckpoint("ck"), *hooks)
    assert (ended.value.code, reached, read("ck/last.ckpt")["global_step"]) == (130, [], 6)
    assert sorted(os.listdir("ck")) == ["epoch=0-step=6.ckpt", "last.ckpt"]


def test_handlers_are_called_and_given_back():
    heard = []
    signal.signal(signal.SIGTERM, own := lambda number, frame: heard.append(number))
    with pytest.raises(SystemExit):
        job(sends(signal.SIGTERM))
    assert heard == [signal.SIGTERM]
    assert (signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)) == (own, signal.default_int_handler)


def test_fit_runs_outside_the_main_thread():
    steps = []
    thread = threading.Thread(target=lambda: steps.append(job(max_steps=2).global_step))
    thread.start()
    thread.join()
    assert steps == [2]


@pytest.mark.skipif(not hasattr(signal, "sigwaitinfo"), reason="needs POSIX process groups and sigwaitinfo")
@pytest.mark.parametrize(("number", "code"), SIGNALS)
@pytest.mark.parametrize("data", [lambda: shuffled(**PERSISTENT), lambda: StatefulDataLoader(Rows(), 4, **WORKERS)])
def test_signal_to_the_whole_process_group_with_workers(number, code, data):
    context = multiprocessing.get_context("fork")
    in_step, sent = context.Event(), context.Event()
    options = {"data": data, "max_epochs": 2}

    def train():
        os.setsid()
        job(keeps_last(), at("on_before_backward", 3, lambda trainer: (in_step.set(), sent.wait(60))), **options)

    process = context.Process(target=train)
    process.start()
    try:
        assert in_step.wait(60)
        os.killpg(process.pid, number)
        sent.set()
        process.join(60)
    finally:
        process.kill()
    assert (process.exitcode, read("ck/last.ckpt")["global_step"]) == (code, 4)
    assert weights(job(keeps_last(), ckpt="last", **options)) == weights(job(**options))
