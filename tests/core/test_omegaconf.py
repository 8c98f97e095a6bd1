import functools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

import truestep
from truestep.checkpoint import storage, trust

pytestmark = pytest.mark.filterwarnings("ignore:The checkpoint")
QUIET = {"max_steps": 1, "barebones": True, "accelerator": "cpu"}
PROGRAM = """
import torch, truestep

class Whole(truestep.LightningModule):
    def __init__(self, config, optimizer=torch.optim.SGD):
        super().__init__()
        self.save_hyperparameters(*([config] if optimizer is torch.optim.SGD else []))
        self.layer, self.optimizer = torch.nn.Linear(config.net.width, 1), optimizer

    def training_step(self, batch):
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return self.optimizer(self.parameters())
"""


@pytest.fixture
def program(tmp_path, monkeypatch):
    Path("configured.py").write_text(PROGRAM)
    monkeypatch.syspath_prepend(tmp_path)
    yield __import__("configured")
    del sys.modules["configured"]


def train(model, trainer, path):
    trainer.fit(model, torch.utils.data.DataLoader(torch.ones(2, 3)))
    trainer.save_checkpoint(path)


def reloaded(value):
    torch.save({"value": value}, "value.ckpt")
    return storage.load("value.ckpt")["value"]


def test_configs_load_in_a_fresh_process(program, monkeypatch):
    monkeypatch.setenv("WIDTH", "3")
    root = OmegaConf.create(
        {
            "secret": "not for the file",
            "model": {"net": {"width": "${oc.decode:${oc.env:WIDTH}}", "sizes": [1, "${.0}"], "pair": (1, 2)}},
        }
    )
    train(program.Whole(root.model), truestep.Trainer(**QUIET), "whole.ckpt")
    partial = functools.partial(torch.optim.Adam, lr=0.5)
    train(program.Whole(root.model, partial), truestep.Trainer(**QUIET), "named.ckpt")
    assert b"not for the file" not in Path("whole.ckpt").read_bytes() + Path("named.ckpt").read_bytes()
    monkeypatch.delenv("WIDTH")
    script = """
from configured import Whole
whole, named = Whole.load_from_checkpoint("whole.ckpt"), Whole.load_from_checkpoint("named.ckpt")
print(type(whole.hparams).__name__, whole.hparams.net.sizes, named.hparams.config.net.width)
print(named.configure_optimizers().defaults["lr"])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "DictConfig [1, 1] 3\n0.5\n", done.stderr


def test_hydra_builds_a_run_that_loads_without_trust(program, monkeypatch):
    instantiate = pytest.importorskip("hydra.utils").instantiate
    config = OmegaConf.create(
        {
            "model": {
                "_target_": "configured.Whole",
                "config": {"net": {"width": 3}},
                "optimizer": {"_target_": "torch.optim.Adam", "_partial_": True, "lr": 0.5},
            },
            "trainer": {
                "_target_": "truestep.Trainer",
                "max_steps": 2,
                "accelerator": "cpu",
                "enable_progress_bar": False,
                "logger": [{"_target_": "truestep.loggers.CSVLogger", "save_dir": "logs"}],
                "callbacks": [{"_target_": "truestep.callbacks.ModelCheckpoint", "save_last": True}],
            },
        }
    )
    trainer = instantiate(config.trainer)
    train(instantiate(config.model), trainer, "a.ckpt")
    monkeypatch.setattr(trust, "own_digests", set())
    assert program.Whole.load_from_checkpoint("a.ckpt").configure_optimizers().defaults["lr"] == 0.5
    assert trainer.global_step == 2 and "width: 3" in Path(trainer.log_dir, "hparams.yaml").read_text()


def test_a_resolver_in_a_file_is_called_only_with_trust(monkeypatch):
    monkeypatch.setenv("PRIVATE", "read")
    calls = {
        "after_backslash": r"\\${oc.env:PRIVATE}",
        "direct": "${oc.env:PRIVATE}",
        "by_reference": "${${name}:PRIVATE}",
        "listed": ["${oc.env:PRIVATE}"],
    }
    config = reloaded(OmegaConf.create({"name": "oc.env", "url": "http://${name}:1", "text": r"\${a:b}", **calls}))
    assert (config.url, config.text) == ("http://oc.env:1", "${a:b}")
    for key in ("direct", "after_backslash", "by_reference", "listed.0"):
        with pytest.raises(OmegaConfBaseException, match="weights_only"):
            OmegaConf.select(config, key)
    assert storage.load("value.ckpt", weights_only=False)["value"].direct == "read"


@pytest.mark.parametrize("container", [dict, OmegaConf.create])
def test_text_in_a_file_never_becomes_an_interpolation(program, container):
    net = {"width": 3, "a": "$", "b": "{oc.env:HOME}", "c": "${.a}${.b}" if container is not dict else "${oc.env:HOME}"}
    hparams = container({"net": net, "top": "${net.c}" if container is not dict else "${oc.env:HOME}"})
    entries = {"hyper_parameters": hparams, "hparams_name": "config", "hparams_type": DictConfig}
    torch.save({"state_dict": torch.nn.ModuleDict({"layer": torch.nn.Linear(3, 1)}).state_dict(), **entries}, "a.ckpt")
    loaded = program.Whole.load_from_checkpoint("a.ckpt").hparams
    assert (loaded.top, loaded.net.c) == ("${oc.env:HOME}",) * 2


class Calls:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize(
    "value",
    [
        Calls(DictConfig, ({"a": "${oc.env:HOME}"},)),
        Calls(torch.optim.SGD, ([torch.ones(1)],)),
        functools.partial(print, "x"),
        functools.partial(bytes, "x", "rot13"),
    ],
)
def test_only_the_forms_that_pickle_gives_them_are_loaded(value):
    with pytest.raises(Exception, match="weights_only=False"):
        reloaded(value)


def test_lightnings_checkpoint_of_a_config_loads_without_trust(program):
    lightning = pytest.importorskip("lightning.pytorch")
    theirs = {}
    exec(PROGRAM.replace("import torch, truestep", "import torch, lightning.pytorch as truestep"), theirs)
    root = OmegaConf.create({"width": 3, "unread": "${oc.env:HOME}", "model": {"net": {"width": "${width}"}}})
    train(theirs["Whole"](root.model), lightning.Trainer(**QUIET), "theirs.ckpt")
    assert program.Whole.load_from_checkpoint("theirs.ckpt").hparams.net.width == 3
    with pytest.raises(Exception, match="omegaconf"):
        theirs["Whole"].load_from_checkpoint("theirs.ckpt")
