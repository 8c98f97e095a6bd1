import inspect

import pytest

from tests.callbacks.backbone import BOTH, OURS, assert_resumes_anywhere, fit, points
from truestep.callbacks import LambdaCallback
from truestep.utilities.exceptions import InvalidArgument

HOOKS = list(inspect.signature(LambdaCallback).parameters)


def test_hooks_are_called_as_in_lightning():
    seen = {}
    for kit in BOTH:
        calls = seen[kit.lib] = []
        hooks = {name: lambda *_, name=name, calls=calls, **__: calls.append(name) for name in HOOKS}
        callback = kit.callbacks.LambdaCallback(**hooks)
        model = fit(kit, callback, validate=True, max_epochs=1, num_sanity_val_steps=1)
        model.trainer.save_checkpoint("one.ckpt")
        model.trainer.test(model, points(), verbose=False)
        model.trainer.predict(model, points())
    ours, theirs = seen.values()
    assert ours == theirs
    assert set(HOOKS) - set(ours) == {"on_exception", "on_load_checkpoint"}


def test_an_epoch_start_function_holds_for_a_resumed_epoch():
    def set_dropout(trainer, module):
        module.backbone[2].p = trainer.current_epoch / 5

    assert_resumes_anywhere(lambda: [LambdaCallback(on_train_epoch_start=set_dropout)])


def test_a_hook_must_be_callable():
    with pytest.raises(InvalidArgument, match="on_fit_end"):
        LambdaCallback(on_fit_end="print")


@pytest.mark.parametrize(
    "name",
    [
        "BackboneFinetuning",
        "BaseFinetuning",
        "BasePredictionWriter",
        "DeviceStatsMonitor",
        "LambdaCallback",
        "ModelPruning",
        "SpikeDetection",
        "ThroughputMonitor",
    ],
)
def test_signatures_methods_and_modules_are_lightnings(name):
    def arguments(function):
        parameters = inspect.signature(function).parameters.values()
        return [(each.name, getattr(each.default, "__name__", each.default)) for each in parameters]

    ours, theirs = (getattr(kit.callbacks, name) for kit in BOTH)
    assert ours.__module__.split(".")[-2:] == theirs.__module__.split(".")[-2:]
    assert arguments(ours) == arguments(theirs)
    for method in dir(theirs):
        if not method.startswith("_") and not hasattr(OURS.callbacks.Callback, method):
            mine, other = getattr(ours, method), getattr(theirs, method)
            assert arguments(mine) == arguments(other) if callable(other) else mine == other
