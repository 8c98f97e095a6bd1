"""An override of one of Lightning's private methods is honoured or refused."""

import importlib
import inspect

import pytest

import truestep
from tests.kit import Tally, make_trainer, ones
from truestep.trainer.removed import NEVER_CALLED

PACKAGES = ["", ".callbacks", ".loggers", ".profilers", ".tuner", ".cli", ".strategies", ".plugins", ".accelerators"]


def private_methods(kind):
    """The parameters of each private method or property that Lightning gives a class."""
    found = {
        name: item for cls in kind.__mro__[::-1] if "lightning" in cls.__module__ for name, item in vars(cls).items()
    }
    functions = {name: getattr(item, "fget", getattr(item, "__func__", item)) for name, item in found.items()}
    return {name: f for name, f in functions.items() if inspect.isfunction(f) and name[0] == "_" and "__" not in name}


def arguments(function):
    return [name for name in inspect.signature(function).parameters if name not in ("self", "cls")]


@pytest.mark.parametrize("package", PACKAGES)
def test_each_private_method_is_refused_or_takes_the_same_arguments(package):
    theirs, ours = (importlib.import_module(root + package) for root in ("lightning.pytorch", "truestep"))
    unsafe = []
    for class_name, kind in vars(theirs).items():
        if inspect.isclass(kind) and (own := getattr(ours, class_name, None)):
            refused = {name for cls in own.__mro__ for name in NEVER_CALLED.get(cls.__name__, ())}
            for name, function in private_methods(kind).items():
                method = getattr(own, name, None)
                method = getattr(method, "fget", method)
                if name not in refused and (method is None or arguments(method) != arguments(function)):
                    unsafe.append(f"{class_name}.{name}")
    assert unsafe == []


def overriding(base, name):
    mixin = type("Mixin", (), {name: lambda *_: None})
    return type("Mine", (mixin, base), {})


@pytest.mark.parametrize(
    ("argument", "base", "name", "options"),
    [
        ("callbacks", truestep.callbacks.ModelCheckpoint, "_save_topk_checkpoint", {}),
        ("callbacks", truestep.callbacks.ModelCheckpoint, "_update_best_and_save", {}),
        ("callbacks", truestep.callbacks.EarlyStopping, "_should_skip_check", {"monitor": "score"}),
        ("logger", truestep.loggers.TensorBoardLogger, "_sanitize_params", {"save_dir": "."}),
        ("profiler", truestep.profilers.SimpleProfiler, "_stats_to_str", {}),
        ("plugins", truestep.plugins.Precision, "_after_closure", {}),
    ],
)
def test_an_override_that_would_be_ignored_is_refused(argument, base, name, options):
    model, given = Tally(), overriding(base, name)(**options)
    with pytest.raises(NotImplementedError, match=rf"`Mixin` overrides \['{name}'\]"):
        make_trainer(**{"max_epochs": 1, "enable_checkpointing": True, argument: given}).fit(model, ones(1), ones(1))
    assert model.seen == []


def test_the_trainer_and_the_module_are_checked_too():
    with pytest.raises(NotImplementedError, match="_run"):
        overriding(truestep.Trainer, "_run")()
    with pytest.raises(NotImplementedError, match="_apply_batch_transfer_handler"):
        make_trainer(max_epochs=1).fit(overriding(Tally, "_apply_batch_transfer_handler")(), ones(1))


def test_a_namesake_of_the_users_keeps_its_own_private_methods():
    class Timer(truestep.Callback):
        def _check_time_remaining(self):
            pass

    model = Tally()
    make_trainer(max_epochs=1, callbacks=[Timer()]).fit(model, ones(2))
    assert model.w.item() == 2
