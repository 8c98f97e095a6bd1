import collections
import enum
import sys
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch.core import saving as lightning_saving
from omegaconf import OmegaConf

from truestep.core import saving
from truestep.utilities.exceptions import InvalidArgument


class Colour(enum.Enum):
    RED = "red"


EVERYDAY = {
    "lr": 1e-5,
    "text": "é",
    "sizes": (1, (2, 3)),
    "path": Path("/a/b"),
    "nested": {"list": [1, None], "space": Namespace(a=1)},
    "colour": Colour.RED,
}


def read(content):
    Path("h.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return saving.load_hparams_from_yaml("h.yaml", use_omegaconf=False)


def test_everyday_values_are_written_as_lightning_writes_them_and_read_back():
    saving.save_hparams_to_yaml("ours.yaml", EVERYDAY)
    lightning_saving.save_hparams_to_yaml("./theirs.yaml", EVERYDAY, use_omegaconf=False)
    assert Path("ours.yaml").read_text() == Path("theirs.yaml").read_text()
    assert saving.load_hparams_from_yaml("ours.yaml") == {**EVERYDAY, "colour": "RED"}


def test_python_tags_of_harmless_values_are_read():
    hparams = {
        "colour": Colour.RED,
        "numbers": [np.float32(1.5), np.int64(-3), np.bool_(True), 1j],
        "device": torch.device("cpu"),
        "size": torch.Size([1, 2]),
        "ordered": collections.OrderedDict(a=1),
        "layer": torch.nn.ReLU,
    }
    assert read(yaml.dump(hparams)) == hparams


def test_objects_are_described_where_lightning_writes_a_file_that_it_cannot_read():
    hparams = {"layer": torch.nn.Linear(1, 1), "kind": torch.nn.ReLU, "t": torch.ones(2), "n": np.float32(2)}
    lightning_saving.save_hparams_to_yaml("./theirs.yaml", hparams)
    with pytest.raises(yaml.YAMLError):
        lightning_saving.load_hparams_from_yaml("theirs.yaml")
    saving.save_hparams_to_yaml("memory://hparams/h.yaml", {**hparams, "looks": "1e-3"})
    assert saving.load_hparams_from_yaml("memory://hparams/h.yaml") == {
        "layer": "Linear(in_features=1, out_features=1, bias=True)",
        "kind": "torch.nn.modules.activation.ReLU",
        "t": [1.0, 1.0],
        "n": 2.0,
        "looks": "1e-3",
    }


@pytest.mark.parametrize(("resolve", "expected"), [(True, 1), (False, "${a}")])
def test_interpolations(resolve, expected):
    saving.save_hparams_to_yaml("h.yaml", OmegaConf.create({"a": 1, "b": "${a}"}), use_omegaconf=resolve)
    assert yaml.safe_load(Path("h.yaml").read_text()) == {"a": 1, "b": expected}
    assert saving.load_hparams_from_yaml("h.yaml").b == 1


def test_a_typed_exponent_is_a_number():
    assert read("lr: 1e-3") == {"lr": 0.001}
    assert lightning_saving.load_hparams_from_yaml("h.yaml", use_omegaconf=False) == {"lr": "1e-3"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows(encoding):
    assert read("a: é\r\nb: 2\r\n".encode(encoding)) == {"a": "é", "b": 2}


def test_a_missing_file_is_an_error_not_an_empty_dict():
    with pytest.warns(RuntimeWarning):
        assert lightning_saving.load_hparams_from_yaml("none.yaml") == {}
    with pytest.raises(FileNotFoundError, match=r"none\.yaml"):
        saving.load_hparams_from_yaml("none.yaml")


@pytest.mark.parametrize(
    "tag",
    [
        "object/apply:builtins.open [marker, w]",
        "object/new:planted.make []",
        "name:planted.make ''",
        "name:builtins.open ''",
        "module:planted ''",
        "object/apply:builtins.getattr [!!python/name:torch.nn.modules.linear.Linear '', forward]",
    ],
)
def test_no_tag_runs_or_imports(tag, tmp_path, monkeypatch):
    Path("planted.py").write_text("open('marker', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InvalidArgument, match=r"h\.yaml"):
        read(f"a: !!python/{tag}")
    assert not Path("marker").exists()
    assert "planted" not in sys.modules


REFUSED = {
    "more than 100,000 values": "a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40)),
    "deeper than 64": "a: " + "[" * 5000,
    "nests deeper": "a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(99)),
    "64 levels": "a: &a [*a]",
    "larger than 4 MiB": "#" * (2**22 + 1),
    "line 2 sets 'a' a second time": "a: 1\na: 2",
    "is empty": "# nothing",
    "holds a list": "- 1",
    "UTF-8": "a: é".encode("cp1252"),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_bad_yaml_is_refused_with_its_cause(cause):
    with pytest.raises(InvalidArgument, match=rf"h\.yaml.*{cause}"):
        read(REFUSED[cause])


def test_modest_aliases_work():
    assert read("a: &x {k: 1}\nb: {<<: *x, j: 2}") == {"a": {"k": 1}, "b": {"k": 1, "j": 2}}


def test_tags_csv_is_lightnings():
    hparams = {"b": -1, "a": (1, 2), "c": "x", "e": 1e-5, "g": True, "none": None}
    saving.save_hparams_to_tags_csv("ours.csv", hparams)
    lightning_saving.save_hparams_to_tags_csv("./theirs.csv", hparams)
    assert Path("ours.csv").read_bytes() == Path("theirs.csv").read_bytes()
    assert saving.load_hparams_from_tags_csv("ours.csv") == lightning_saving.load_hparams_from_tags_csv("ours.csv")


def test_tags_csv_holds_no_formula_and_reads_back():
    hparams = {"=key": "=A1", "b": "'=A1", "c": "'tis"}
    saving.save_hparams_to_tags_csv("h.csv", hparams)
    assert Path("h.csv").read_text().splitlines()[1:] == ["'=key,'=A1", "b,''=A1", "c,'tis"]
    assert saving.load_hparams_from_tags_csv("h.csv") == hparams


def test_tags_csv_from_a_spreadsheet():
    Path("h.csv").write_text("\ufeffKey,Value,\r\n\r\n a , 1 ,\r\nb,TRUE,\r\nc,x ,\r\n,,\r\n")
    assert saving.load_hparams_from_tags_csv("h.csv") == {"a": 1, "b": True, "c": "x "}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("key;value\na;1", "header"),
        ("a,1", "header"),
        ("key,value\na,1,5", "line 2"),
        ("key,value\na,1\na,2", "line 3"),
    ],
)
def test_bad_tags_csv(content, cause):
    Path("h.csv").write_text(content)
    with pytest.raises(InvalidArgument, match=rf"h\.csv.*{cause}"):
        saving.load_hparams_from_tags_csv("h.csv")
