import subprocess
import sys
from pathlib import Path

import pytest

from truestep.commands.main import main

SCRIPT = """
import sys
import lightning as L
from model import Model

if __name__ == "__main__":
    trainer = L.Trainer(max_epochs=int(sys.argv[2]), accelerator="cpu", devices=2, strategy="ddp")
    try:
        trainer.fit(Model(), ckpt_path="last")
    finally:
        open("final.pt", "w")
"""


def plan(*arguments):
    return subprocess.run([sys.executable, "-m", "truestep", "plan", *arguments], capture_output=True, text=True)


def test_a_lightning_script_is_planned_and_leaves_only_the_plot():
    pytest.importorskip("matplotlib")
    Path("train.py").write_text(SCRIPT)
    Path("model.py").write_text("from lightning.pytorch.demos import BoringModel as Model")
    done = plan("--plot", "plan.svg", "train.py", "--epochs", "3")
    assert done.returncode == 0, done.stderr
    assert "96, in 3 epoch(s)" in done.stdout and "3, at steps 32, 64, 96" in done.stdout
    assert "not from a checkpoint" in done.stdout
    assert sorted(path.name for path in Path().iterdir()) == ["model.py", "plan.svg", "train.py"]


def test_a_program_that_never_fits_is_an_error():
    Path("idle.py").write_text("")
    done = plan("-m", "idle")
    assert done.returncode == 1 and "without calling `Trainer.fit`" in done.stderr


def test_a_missing_script_is_named(capsys):
    assert main(["plan", "absent.py"]) == 1
    assert "absent.py" in capsys.readouterr().err


def test_a_refusal_fails_the_command_of_a_cli_program():
    Path("cli.py").write_text("""
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos import BoringModel
LightningCLI(BoringModel)
""")
    schedule = [
        "--optimizer=SGD",
        "--lr_scheduler=OneCycleLR",
        "--lr_scheduler.max_lr=1",
        "--lr_scheduler.total_steps=4",
    ]
    done = plan("cli.py", "fit", "--trainer.max_steps=1000", "--trainer.accelerator=cpu", *schedule)
    assert done.returncode == 1 and "error: OneCycleLR has 4 of its steps left" in done.stderr
    assert [path.name for path in Path().iterdir()] == ["cli.py"]
