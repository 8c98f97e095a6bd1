"""The loop leaves out torch's wrapper around `optimizer.step` only while nobody could notice."""

import functools

import pytest
import torch
from torch.optim import Adam, lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from tests.speed.kit import Net, fit


class Scheduled(Net):
    """Hands its optimizer to `prepare`, after a scheduler has wrapped its `step`."""

    def __init__(self, prepare):
        super().__init__()
        self.prepare = prepare

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.9)
        self.handle = self.prepare(optimizer)
        return [optimizer], [scheduler]


def noting(calls, function):
    @functools.wraps(function)
    def noted(*args, **kwargs):
        calls.append(True)
        return function(*args, **kwargs)

    return noted


REGISTER = {
    "before": Adam.register_step_pre_hook,
    "after": Adam.register_step_post_hook,
    "before all": lambda _, hook: register_optimizer_step_pre_hook(hook),
    "after all": lambda _, hook: register_optimizer_step_post_hook(hook),
}


@pytest.mark.parametrize("register", REGISTER.values(), ids=REGISTER)
def test_step_hooks_run(register):
    calls = []
    model = Scheduled(lambda optimizer: register(optimizer, lambda *_: calls.append(True)))
    try:
        fit(model)
    finally:
        model.handle.remove()
    assert len(calls) == 18


def test_a_step_replaced_on_the_optimizer_runs():
    calls = []
    fit(Scheduled(lambda optimizer: setattr(optimizer, "step", noting(calls, optimizer.step))))
    assert len(calls) == 18


def test_a_step_replaced_on_the_class_runs(monkeypatch):
    calls = []
    Net().configure_optimizers()  # torch wraps the class's method when the first one is made.
    monkeypatch.setattr(Adam, "step", noting(calls, Adam.step))
    fit(Net())
    assert len(calls) == 18


@pytest.mark.filterwarnings("error:.*lr_scheduler.step")
def test_a_scheduler_knows_that_the_optimizer_has_stepped():
    trainer = fit(Scheduled(lambda optimizer: None))
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.01 * 0.9**3)


def test_the_profiler_sees_each_step():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fit(Net(), max_epochs=1)
    assert sum(event.name == "Optimizer.step#Adam.step" for event in profile.events()) == 6
