import importlib
import os
import pickle
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import pytest

from truestep import compat
from truestep.compat import switch
from truestep.version import LIGHTNING_VERSION

HABITS = Path(__file__).with_name("client_habits.py")


def call(*arguments, **environment):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
    return done.stdout


@pytest.mark.parametrize(("library", "launcher"), [("lightning", []), ("truestep", ["-m", "truestep", "run"])])
def test_the_habits_of_clients(library, launcher):
    real = importlib.import_module("lightning.pytorch.callbacks")
    saving = real.ModelCheckpoint("out", "{step}", "score", save_top_k=2)
    saving.best_model_path = "earlier.ckpt"
    made = [real.EarlyStopping("score", 0.5, patience=2), saving, real.TQDMProgressBar(2), real.RichProgressBar(3)]
    Path("callbacks.pickle").write_bytes(pickle.dumps(made))
    given = {"EXPECTED_LIBRARY": library, "PICKLED_BY_LIGHTNING": os.path.abspath("callbacks.pickle")}
    call(*launcher, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", str(HABITS), **given)


def test_only_install_touches_the_names():
    script = """
import os, sys
from importlib.util import find_spec

def state():
    return find_spec("lightning").origin, list(sys.meta_path), list(sys.path), os.environ.get("PYTHONPATH")

import truestep, torch
before = state()
truestep.compat.resolve("lightning.pytorch").callbacks.model_checkpoint.ModelCheckpoint()
assert state() == before and not [name for name in sys.modules if name.partition(".")[0] == "lightning"]
assert truestep.callbacks.ModelCheckpoint.__module__.startswith("truestep.")

truestep.compat.install()
once = state()
truestep.compat.install()
import pytorch_lightning
assert pytorch_lightning.Trainer is truestep.Trainer and state()[1:] == once[1:]
"""
    call("-c", script)


def test_install_after_lightning_was_imported_is_refused():
    importlib.import_module("lightning")
    with pytest.raises(RuntimeError, match="restart the kernel"):
        compat.install()
    assert switch._FINDER not in sys.meta_path


def test_the_distributions_have_the_version_that_is_followed():
    found = {each.name: each.version for each in distributions(path=[switch._ROOTS_FOLDER])}
    assert found == dict.fromkeys(["lightning", "pytorch-lightning"], LIGHTNING_VERSION)
