import json
from pathlib import Path

import pytest

from tests.cli.parts import parts_for
from truestep.cli import LightningCLI

parts = parts_for("truestep")
CLEAN = "trainer:\n  max_epochs: 3\n  gradient_clip_val: 0.001\nmodel:\n  label: café\n"
BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}, *a{n - 1}]\n" for n in range(1, 25))


def read(content, option="--config"):
    Path("run.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return LightningCLI(parts.Net, run=False, seed_everything_default=False, args=[option, "run.yaml"])


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "---\n# note\n" + CLEAN.replace("0.001", "1e-3  "),
        "\ufeff" + json.dumps({"trainer": {"max_epochs": 3, "gradient_clip_val": 1e-3}, "model": {"label": "café"}}),
        "trainer.max_epochs: 3\ntrainer.gradient_clip_val: .001\nmodel.label: café",
    ],
)
def test_as_people_save_and_type_it(content):
    cli = read(content)
    assert (cli.trainer.max_epochs, cli.trainer.gradient_clip_val, cli.model.hparams.label) == (3, 0.001, "café")


@pytest.mark.parametrize(
    ("content", "option", "cause"),
    [
        ("trainer:\n  max_epoch: 3", "--config", "max_epoch"),
        ("model:\n  width: wide", "--config", "model.width"),
        ("widht: 3", "--model", "widht"),
        ("trainer:\n  logger: {class_path: lightning.pytorch.loggers.Nope}", "--config", "no counterpart"),
        ("trainer:\n\tmax_epochs: 3", "--config", "Line 2 is indented with a tab"),
        ("trainer:\n  max_epochs:\xa03\n  min_epochs: 1", "--config", "Line 2 has a no-break space"),
        ("trainer:\n\xa0\xa0max_epochs: 3", "--config", "Line 2 has a no-break space"),
        (CLEAN + "trainer:\n  min_epochs: 1", "--config", "line 6 sets 'trainer' a second time"),
        (CLEAN.encode("utf-16"), "--config", "UTF-8"),
        (CLEAN.encode("cp1252"), "--model", "UTF-8"),
        ("#" * 2**21, "--config", "larger than 1 MiB"),
        ("#" * 2**21, "--model", "larger than 1 MiB"),
        ("model: " + "[" * 100_000, "--config", "deeper than 32"),
        ("model: &a [*a]", "--config", "deeper than 32"),
        (BOMB, "--trainer", "more than 20,000 values"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_refusal_names_the_file_and_the_cause(content, option, cause, capsys):
    with pytest.raises(SystemExit):
        read(content, option)
    message = capsys.readouterr().err.partition("error:")[2]
    assert "run.yaml" in message and cause in message


def test_a_value_that_the_trainer_refuses_names_the_file():
    with pytest.raises(ValueError, match=r"(?s)max_epochs.*run\.yaml"):
        read("trainer:\n  max_epochs: many")
