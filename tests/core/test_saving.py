import contextlib
import enum
from pathlib import Path

import lightning.pytorch as lightning
import pytest
import torch
from omegaconf import DictConfig, OmegaConf

from truestep.core.hyperparameters import HyperparametersMixin
from truestep.core.saving import load_from_checkpoint, save_hparams_to_yaml
from truestep.utilities.exceptions import InvalidArgument


class Colour(enum.Enum):
    RED = "red"


class Net(HyperparametersMixin, torch.nn.Module):
    CHECKPOINT_HYPER_PARAMS_KEY = "hyper_parameters"
    CHECKPOINT_HYPER_PARAMS_NAME = "hparams_name"
    CHECKPOINT_HYPER_PARAMS_TYPE = "hparams_type"
    strict_loading = True

    def __init__(self, width, extra=None):
        super().__init__()
        self.save_hyperparameters()

    def configure_model(self):
        self.layer = torch.nn.Linear(self.hparams.width, 1)

    def on_load_checkpoint(self, checkpoint):
        self.weight_before_loading = self.layer.weight.clone()


def write(hparams, width=2, **entries):
    weights = torch.nn.ModuleDict({"layer": torch.nn.Linear(width, 1)}).state_dict()
    torch.save({"state_dict": weights, "hyper_parameters": hparams, **entries}, "a.ckpt")
    return weights


def test_a_lightning_checkpoint_rebuilds_the_module():
    class Theirs(lightning.LightningModule):
        def __init__(self, width, extra):
            super().__init__()
            self.save_hyperparameters()
            self.layer = torch.nn.Linear(width, 1)

    theirs, trainer = Theirs(3, Path("x")), lightning.Trainer(logger=False, accelerator="cpu")
    trainer.strategy.connect(theirs)
    trainer.save_checkpoint("a.ckpt")
    with open("a.ckpt", "rb") as file:
        for source in ("a.ckpt", Path("a.ckpt"), file):
            ours = load_from_checkpoint(Net, source)
            assert ours.hparams == {"width": 3, "extra": Path("x")}
            assert torch.equal(ours.layer.weight, theirs.layer.weight)
            assert not torch.equal(ours.weight_before_loading, theirs.layer.weight)


@pytest.mark.parametrize(
    ("entries", "kwargs"),
    [
        ({"hparams_name": "conf"}, {"b": 5, "a": 3}),
        ({"hparams_name": "conf"}, {"conf": {"z": 1}}),
        ({"hparams_name": "kwargs"}, {"a": 3}),
        ({"hparams_name": "gone"}, {}),
        ({"hyper_parameters": {}, "hparams": {"a": 7}}, {}),
        ({"hparams_name": "conf"}, {"hparams_file": "h.yaml"}),
        ({}, {"hparams_file": "h.csv"}),
    ],
)
@pytest.mark.filterwarnings("ignore:The state dict")
def test_the_constructor_gets_what_lightning_gives_it(entries, kwargs):
    class Open(lightning.LightningModule):
        def __init__(self, a=None, conf=None, **kwargs):
            super().__init__()
            self.received = (a, conf, kwargs)

    class Closed(Open):
        def __init__(self, a=None, conf=None):
            super().__init__(a, conf)

    Path("h.yaml").write_text("b: 4")
    Path("h.csv").write_text("key,value\na,9")
    base = {"state_dict": {}, "pytorch-lightning_version": "1.9.5", "hyper_parameters": {"a": 1, "b": 2}}
    torch.save({**base, **entries}, "a.ckpt")
    for cls in (Open, Closed):
        expected = cls.load_from_checkpoint("a.ckpt", **kwargs).received
        assert load_from_checkpoint(cls, "a.ckpt", **kwargs).received == expected


@pytest.mark.parametrize("kind", [dict, DictConfig])
def test_a_config_comes_back_with_attributes(kind):
    class Configured(Net):
        def __init__(self, conf):
            super().__init__(conf.width)
            self.conf = conf

    write(OmegaConf.create({"width": 2}), hparams_name="conf", hparams_type=kind)
    assert isinstance(load_from_checkpoint(Configured, "a.ckpt", weights_only=False).conf, kind)


def test_a_datamodule_gets_its_own_arguments_and_state():
    class Data(lightning.LightningDataModule):
        def __init__(self, size):
            super().__init__()
            self.size = size

        def load_state_dict(self, state):
            self.state = state

    write({"size": 1}, datamodule_hyper_parameters={"size": 8}, **{Data.__qualname__: {"seen": 3}})
    data = load_from_checkpoint(Data, "a.ckpt")
    assert (data.size, data.state) == (8, {"seen": 3})


def test_the_module_follows_map_location():
    class Unloaded(Net):
        def load_state_dict(self, state_dict, strict):
            """Nothing can be copied from the meta device, the only other one that every machine has."""

    write({"width": 2})
    assert load_from_checkpoint(Unloaded, "a.ckpt", map_location="meta").layer.weight.is_meta


def test_weights_from_a_device_that_is_not_here_load_on_the_cpu(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:99")
        weights = write({"width": 2})
    assert torch.equal(load_from_checkpoint(Net, "a.ckpt").layer.weight, weights["layer.weight"])


def test_hparams_file_gives_back_the_objects_that_it_describes():
    write({"width": 5, "extra": [Colour.RED]})
    save_hparams_to_yaml("h.yaml", {"width": 2, "extra": [Colour.RED]})
    assert load_from_checkpoint(Net, "a.ckpt", hparams_file="h.yaml").hparams == {"width": 2, "extra": [Colour.RED]}


def test_a_keyword_stands_in_for_a_refused_tag():
    write({})
    Path("h.yaml").write_text("width: 2\nextra: !!python/object:some.Thing {}")
    with pytest.raises(InvalidArgument, match=r"line 2.*some\.Thing"):
        load_from_checkpoint(Net, "a.ckpt", hparams_file="h.yaml")
    assert load_from_checkpoint(Net, "a.ckpt", hparams_file="h.yaml", extra=1).hparams.extra == 1


def test_names_in_the_file_are_not_imported(tmp_path, monkeypatch):
    Path("planted.py").write_text("open('marker', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    write({"width": 2, "_instantiator": "planted.make", "extra": {"class_path": "planted.Thing"}})
    with contextlib.suppress(InvalidArgument):  # jsonargparse 4 would build it, and 5 leaves it as data.
        load_from_checkpoint(Net, "a.ckpt")
    hparams = load_from_checkpoint(Net, "a.ckpt", extra=1).hparams
    assert (hparams.width, hparams.extra) == (2, 1)
    assert not Path("marker").exists()


def test_strictness():
    class Lenient(Net):
        strict_loading = _strict_loading = False

    write({"width": 2}, state_dict={"other": torch.ones(1)})
    with pytest.raises(RuntimeError, match=r"(?s)a\.ckpt.*layer\.weight.*other"):
        load_from_checkpoint(Net, "a.ckpt")
    for cls, strict in ((Net, False), (Lenient, None)):
        with pytest.warns(UserWarning, match="Found keys"):
            load_from_checkpoint(cls, "a.ckpt", strict=strict)
    with pytest.raises(ValueError, match="conflict"):
        load_from_checkpoint(Lenient, "a.ckpt", strict=True)


def test_mistakes_are_named():
    weights = write({})
    with pytest.raises(TypeError, match=r"\['width'\].*a\.ckpt"):
        load_from_checkpoint(Net, "a.ckpt")
    with pytest.warns(UserWarning, match="extar"):
        load_from_checkpoint(Net, "a.ckpt", width=2, extar=1)
    with pytest.raises(ValueError, match=r"h\.txt"):
        load_from_checkpoint(Net, "a.ckpt", hparams_file="h.txt")
    torch.save(weights, "bare.pt")
    with pytest.raises(InvalidArgument, match=r"bare\.pt.*state_dict"):
        load_from_checkpoint(Net, "bare.pt")
