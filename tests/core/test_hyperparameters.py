import dataclasses
import inspect
import pickle
import threading
from argparse import Namespace
from types import SimpleNamespace

import lightning.pytorch as lightning
import pytest
import torch
from omegaconf import OmegaConf

from truestep.core.hyperparameters import HyperparametersMixin, hyperparameters_to_log
from truestep.utilities.exceptions import InvalidArgument


class Ours(HyperparametersMixin):
    CHECKPOINT_HYPER_PARAMS_KEY = "hyper_parameters"
    CHECKPOINT_HYPER_PARAMS_NAME = "hparams_name"
    CHECKPOINT_HYPER_PARAMS_TYPE = "hparams_type"


def programs(base):
    class Flat(base):
        def __init__(self, how, x=1, *rest, z=3, **more):
            super().__init__()
            how = how(x)
            self.save_hyperparameters(*how.get("args", ()), ignore=how.get("ignore"), logger=how.get("logger", True))

    class Parent(base):
        def __init__(self, a, b=2):
            super().__init__()
            b *= 10
            self.save_hyperparameters()

    class Child(Parent):
        def __init__(self, c, a=5):
            super().__init__(a + 1)

    class SavesAgain(Parent):
        def __init__(self, c):
            super().__init__(c + 1)
            self.save_hyperparameters(ignore="b")

    class Outer(base):
        def __init__(self, own, **more):
            super().__init__()
            self.inner = Parent(3)
            self.save_hyperparameters()

    class Bystander:
        def __init__(self, own):
            super().__init__()
            self.inner = Parent(3)

    class ThroughMethod(base):
        def __init__(self, own):
            super().__init__()
            self.remember(inspect.currentframe() if own else None)

        def remember(self, frame):
            self.save_hyperparameters(frame=frame)

    @dataclasses.dataclass(eq=False)
    class Data(base):
        a: int = 1
        derived: int = dataclasses.field(init=False, default=3)

        def __post_init__(self):
            super().__init__()
            self.save_hyperparameters()

    return SimpleNamespace(**locals())


def config(x):
    return {"args": [x]}


FORMS = {
    "all": lambda p: p.Flat(lambda x: {"ignore": "how"}, 1, 2, q=4),
    "names": lambda p: p.Flat(lambda x: {"args": ["z", "q"]}, q=4),
    "ignored, unlogged": lambda p: p.Flat(lambda x: {"ignore": ("how", "x"), "logger": False}),
    "dict": lambda p: p.Flat(config, {"a": 1}),
    "dict from elsewhere": lambda p: p.Flat(lambda x: config({"a": 1})),
    "equal dict": lambda p: p.Flat(lambda x: config(dict(x)), {"a": 1}),
    "namespace": lambda p: p.Flat(config, Namespace(a=1)),
    "omegaconf": lambda p: p.Flat(config, OmegaConf.create({"a": {"b": 1}})),
    "omegaconf, ignored": lambda p: p.Flat(lambda x: {"args": [x], "ignore": "a"}, OmegaConf.create({"a": 1, "b": 2})),
    "none": lambda p: p.Flat(config, None),
    "inherited": lambda p: p.Child(1),
    "saved twice": lambda p: p.SavesAgain(1),
    "outer": lambda p: p.Outer(1),
    "inner": lambda p: p.Outer(1).inner,
    "inside a plain object": lambda p: p.Bystander(1).inner,
    "method": lambda p: p.ThroughMethod(0),
    "frame": lambda p: p.ThroughMethod(1),
    "dataclass": lambda p: p.Data(),
}


def lightning_trainer(**kwargs):
    return lightning.Trainer(enable_progress_bar=False, enable_checkpointing=False, accelerator="cpu", **kwargs)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_saves_what_lightning_saves(form):
    ours, theirs = (FORMS[form](programs(base)) for base in (Ours, lightning.LightningModule))
    assert list(ours.hparams.items()) == list(theirs.hparams.items())
    assert type(ours.hparams).__name__ == type(theirs.hparams).__name__
    assert ours.hparams_initial == theirs.hparams_initial
    assert ours._log_hyperparams == theirs._log_hyperparams

    trainer = lightning_trainer(logger=False)
    trainer.strategy.connect(theirs)
    trainer.save_checkpoint("theirs.ckpt")
    saved = torch.load("theirs.ckpt", weights_only=False)
    assert ours._hyperparameter_entries() == {key: value for key, value in saved.items() if key.startswith("h")}


def test_an_enclosing_module_does_not_replace_an_inner_ones_argument():
    assert programs(lightning.LightningModule).Outer(1, a=99).inner.hparams.a == 99
    assert programs(Ours).Outer(1, a=99).inner.hparams.a == 3


def test_a_constructor_that_never_calls_super_is_recorded():
    def saved(base):
        class Bare(base):
            def __init__(self, a):
                self.save_hyperparameters()

        return Bare(1).hparams

    assert saved(lightning.LightningDataModule) == {}
    assert saved(Ours) == {"a": 1}


def holding(base=Ours, logger=True, **hparams):
    holder = base()
    holder.save_hyperparameters(hparams, logger=logger)
    return holder


def test_initial_values_are_a_copy():
    holder = holding(sizes=[1])
    holder.hparams.sizes.append(2)
    holder.hparams_initial.sizes.append(3)
    assert holder.hparams_initial == {"sizes": [1]}
    assert pickle.loads(pickle.dumps(holder)).hparams.sizes == [1, 2]


def test_what_cannot_be_pickled_leaves_the_checkpoint_but_not_hparams():
    theirs = holding(lightning.LightningModule, a=1, f=lambda: 7)
    theirs.validation_step = lambda batch: None
    with pytest.warns(UserWarning, match="'f'"):
        lightning_trainer(logger=False).validate(theirs, [0], verbose=False)
    assert "f" not in theirs.hparams

    ours = holding(a=1, f=lambda: 7, lock=threading.Lock())
    with pytest.warns(UserWarning, match="'(f|lock)' cannot be pickled"):
        assert ours._hyperparameter_entries()["hyper_parameters"] == {"a": 1}
    assert ours.hparams.f() == 7


def test_ignoring_leaves_the_users_config_alone():
    frozen = OmegaConf.create({"a": 1, "b": 2}, flags={"struct": True, "readonly": True})
    holder = Ours()
    holder.save_hyperparameters(frozen, ignore="a")
    assert (holder.hparams, frozen) == ({"b": 2}, {"a": 1, "b": 2})


def test_a_module_as_a_hyperparameter_warns():
    with pytest.warns(UserWarning, match=r"ignore=\['a'\]"):
        programs(Ours).Parent(torch.nn.ReLU())


@pytest.mark.parametrize(
    ("args", "message"), [(["lr"], r"\['lr'\].*'x'"), ([7], "received a int"), ([{"a": 1}, {"b": 1}], "one config")]
)
def test_bad_arguments(args, message):
    with pytest.raises(InvalidArgument, match=message):
        programs(Ours).Flat(lambda x: {"args": args})


@pytest.mark.parametrize(
    ("of_module", "of_data"),
    [
        ({"a": 1, "c": 2}, {"b": 1, "a": 1}),
        ({"a": 1, "logger": False}, {"a": 2}),
        ({"logger": False}, {"logger": False}),
        ({"a": 1, "_class_path": "x"}, {"_class_path": "y"}),
        ({}, {}),
    ],
)
def test_loggers_get_what_lightning_gives_them(of_module, of_data):
    received = []

    class Recorder(lightning.loggers.logger.DummyLogger):
        def log_hyperparams(self, params):
            received.extend(params.items() or [None])

    module, data = holding(lightning.LightningModule, **of_module), holding(lightning.LightningDataModule, **of_data)
    module.validation_step, data.val_dataloader = lambda batch: None, lambda: [0]
    lightning_trainer(logger=Recorder()).validate(module, datamodule=data, verbose=False)
    ours = hyperparameters_to_log(holding(**of_module), holding(**of_data))
    assert ([] if ours is None else list(ours.items()) or [None]) == received


def test_clashing_values_are_an_error_and_equal_tensors_are_not():
    with pytest.raises(RuntimeError, match=r"\['a'\]"):
        hyperparameters_to_log(holding(a=1), holding(a=2))
    assert list(hyperparameters_to_log(holding(a=torch.ones(2)), holding(a=torch.ones(2)))) == ["a"]
    assert hyperparameters_to_log(holding(a=1), None) == {"a": 1}
