"""What loads without trust, and what does not. Every payload only makes a marker in the test's own folder."""

import argparse
import collections
import datetime
import decimal
import enum
import fractions
import io
import os
import pathlib
import pickle
import sys
import types
import warnings
import zipfile

import numpy as np
import pytest
import torch

from truestep.checkpoint import storage, trust
from truestep.utilities.parsing import AttributeDict


class Colour(enum.Enum):
    RED = "red"


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Model:
    class Mode(enum.StrEnum):
        FAST = "fast"


class MakesMarker:
    def __reduce__(self):
        return open, ("marker", "w")


@pytest.fixture(autouse=True)
def fresh_process(monkeypatch):
    monkeypatch.setattr(trust, "own_digests", set())
    monkeypatch.setattr(trust, "_warned", set())


def holding(instructions):
    """A checkpoint whose entry "x" is the result of these pickle instructions."""
    plain, result = io.BytesIO(), io.BytesIO()
    torch.save({}, plain)
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(result, "w") as target:
        for name in source.namelist():
            target.writestr(name, b"\x80\x02}Vx\n" + instructions + b"s." if "data.pkl" in name else source.read(name))
    return io.BytesIO(result.getvalue())


ORDINARY = [
    *(pathlib.Path("a/b"), pathlib.PureWindowsPath("C:/a"), Colour.RED, Access.READ | Access.WRITE, Model.Mode.FAST),
    *(argparse.Namespace(a=Colour.RED), types.SimpleNamespace(a=[1]), AttributeDict(a=1, b=AttributeDict(c=2))),
    *(np.float32(0.5), np.int64(3), np.bool_(True), np.str_("ab"), np.dtype(">i2"), np.float32),
    *(np.arange(6.0).reshape(2, 3).T, np.array([1, 2], ">i4"), np.array(["a", "bc"]), np.zeros((0, 2))),
    *(datetime.timedelta(hours=1), datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC), datetime.date(2020, 1, 2)),
    *(range(3), slice(1, None), {1}, frozenset({1}), b"", bytearray(b"a"), 1j, 10**700),
    *(collections.defaultdict(list, a=[1]), collections.deque([1, 2], 5), collections.Counter("aab")),
    *(decimal.Decimal("0.1"), fractions.Fraction(1, 3), torch.bfloat16, torch.device("cpu")),
    *(torch.nn.Parameter(torch.ones(2)), torch.eye(2).to_sparse(), torch.ones(2, dtype=torch.int16)),
]


@pytest.mark.parametrize("value", ORDINARY, ids=lambda value: type(value).__name__)
@pytest.mark.parametrize("zipped", [True, False])
def test_ordinary_values_need_no_trust(value, zipped):
    torch.save({"x": value}, "a.ckpt", _use_new_zipfile_serialization=zipped)
    before = set(torch.serialization.get_safe_globals())
    loaded = storage.load("a.ckpt", weights_only=True)["x"]
    assert set(torch.serialization.get_safe_globals()) == before
    expected = torch.load("a.ckpt", weights_only=False)["x"]
    assert (type(loaded), repr(loaded)) == (type(value), repr(expected))


def test_tensor_attributes_and_state_dict_metadata_survive():
    tensor = torch.ones(2)
    tensor.note = "kept"
    storage.save({"x": tensor, "state": torch.nn.BatchNorm1d(2).state_dict()}, "a.ckpt")
    loaded = storage.load("a.ckpt", weights_only=True)
    assert (loaded["x"].note, loaded["state"]._metadata[""]["version"]) == ("kept", 2)


@pytest.mark.parametrize("weights_only", [True, False])
@pytest.mark.parametrize(
    "module",
    ["pytorch_lightning.utilities.parsing", "lightning.fabric.utilities.data", "lightning_fabric.utilities.data"],
)
def test_lightnings_attribute_dict_becomes_ours(module, weights_only):
    loaded = storage.load(holding(f"c{module}\nAttributeDict\n".encode() + b")\x81Va\nK\x01s"), "cpu", weights_only)
    assert (type(loaded["x"]), loaded["x"].a) == (AttributeDict, 1)


@pytest.mark.parametrize("weights_only", [None, True])
@pytest.mark.parametrize("zipped", [True, False])
def test_foreign_objects_are_refused_and_all_named(weights_only, zipped):
    torch.save({"a": MakesMarker(), "b": torch.nn.Linear(1, 1)}, "a.ckpt", _use_new_zipfile_serialization=zipped)
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
    with pytest.raises(storage.UntrustedCheckpointError, match=r"a\.ckpt.*io\.open.*\.Linear.*weights_only=False"):
        storage.load("a.ckpt", weights_only=weights_only)
    assert not os.path.exists("marker")
    assert issubclass(storage.UntrustedCheckpointError, pickle.UnpicklingError)


def test_explicit_trust_loads_anything_unless_torch_is_told_never_to():
    torch.save({"x": torch.nn.Linear(2, 3)}, "a.ckpt")
    assert storage.load("a.ckpt", weights_only=False)["x"].out_features == 3
    with torch.serialization.safe_globals([torch.nn.Linear]):
        assert storage.load("a.ckpt")["x"].out_features == 3
    os.environ["TORCH_FORCE_WEIGHTS_ONLY_LOAD"] = "1"
    with pytest.raises(storage.UntrustedCheckpointError):
        storage.load("a.ckpt", weights_only=False)


def test_enum_of_a_module_not_yet_imported_is_refused(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("import enum\nopen('marker', 'w').close()\nKind = enum.Enum('Kind', 'A')\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(storage.UntrustedCheckpointError, match=r"planted\.Kind"):
        storage.load(holding(b"cplanted\nKind\nK\x01\x85R"))
    assert "planted" not in sys.modules
    assert not os.path.exists("marker")


@pytest.mark.parametrize(
    "instructions",
    [
        b"cargparse\nNamespace\nN}Vchanged\nK\x01s\x86b",  # sets an attribute on a class
        b"csignal\nSignals\nK\x02\x85R}Vchanged\nK\x01sb",  # on an enum's member
        b"c__builtin__\ngetattr\ncpathlib\nPosixPath\nVmarker\n\x85RVtouch\n\x86R)R",  # calls a path's method
        b"c__builtin__\ngetattr\n",
        b"cenum\nEnum\nVNew\nVA\n\x86R",
        b"c_codecs\nencode\nVa\nVrot13\n\x86R",
        b"c__builtin__\nbytes\nVa\nVcp037\n\x86R",
        b"cnumpy\nndarray\nK\x01VO\n\x86R",
        b"(Vmarker\nVw\niio\nopen\n",
        b"ctorch._tensor\n_rebuild_from_type_v2\n(csignal\nSignals\ncsignal\nSignals\nK\x02\x85}tR",
    ],
)
def test_allowed_names_cannot_be_put_to_other_uses(instructions):
    with pytest.raises(storage.UntrustedCheckpointError):
        storage.load(holding(instructions))
    assert not os.path.exists("marker")
    assert not hasattr(argparse.Namespace, "changed")


@pytest.mark.parametrize("value", [np.array([{}], object), Model], ids=["objects", "class"])
def test_neighbours_of_ordinary_values_are_refused(value):
    torch.save({"x": value}, "a.ckpt")
    with pytest.raises(storage.UntrustedCheckpointError, match=r"dtype|Model"):
        storage.load("a.ckpt")


def test_first_save_of_other_objects_warns_with_their_keys():
    checkpoint = {"step": 1, "hyper_parameters": {"lr": 0.1, "backbone": torch.nn.Linear(1, 1), "all": [1, Model()]}}
    with pytest.warns(UserWarning, match=r"in hyper_parameters\['backbone'\] \(Linear\), .*\['all'\]\[1\].*Another"):
        storage.save(checkpoint, "a.ckpt")
    with warnings.catch_warnings(action="error"):
        storage.save(checkpoint, "b.ckpt")
    with pytest.warns(UserWarning, match=r"in folder \(PosixPath\)\. truestep loads it"):
        storage.save({"folder": pathlib.Path("a")}, "c.ckpt")


@pytest.mark.filterwarnings("ignore:The checkpoint")
def test_own_files_are_trusted_by_content():
    storage.save({"x": torch.nn.Linear(2, 3)}, "a.ckpt")
    storage.copy("a.ckpt", "b.ckpt")
    for source in ("a.ckpt", "b.ckpt", io.BytesIO(pathlib.Path("a.ckpt").read_bytes())):
        assert storage.load(source)["x"].out_features == 3
    with pytest.raises(storage.UntrustedCheckpointError):
        storage.load("a.ckpt", weights_only=True)
    torch.save({"x": MakesMarker()}, "a.ckpt")
    with pytest.raises(storage.UntrustedCheckpointError):
        storage.load("a.ckpt")
    assert not os.path.exists("marker")


@pytest.mark.filterwarnings("ignore")
def test_lightnings_file_with_ordinary_hyperparameters_loads_here_but_not_there():
    import lightning.pytorch as pl
    from lightning.pytorch.utilities.parsing import AttributeDict as Theirs

    class Configured(pl.LightningModule):
        def __init__(self, folder, options):
            super().__init__()
            self.save_hyperparameters()

    trainer = pl.Trainer(logger=False, accelerator="cpu")
    trainer.strategy.connect(Configured(pathlib.Path("data"), Theirs(colour=Colour.RED)))
    trainer.save_checkpoint("a.ckpt")
    loaded = storage.load("a.ckpt")["hyper_parameters"]
    assert loaded == {"folder": pathlib.Path("data"), "options": {"colour": Colour.RED}}
    assert type(loaded["options"]) is AttributeDict
    with pytest.raises(pickle.UnpicklingError):
        Configured.load_from_checkpoint("a.ckpt")
