import subprocess
import sys
from pathlib import Path

import pytest

from truestep.commands.main import COMMANDS, main


def run(*arguments):
    return subprocess.run([sys.executable, "-m", "truestep", "run", *arguments], capture_output=True, text=True)


@pytest.mark.parametrize("program", [["my scripts/train.py"], ["-m", "package.train"], ["--", "-train.py"]])
def test_the_program_starts_as_python_would_start_it(program):
    for path in map(Path, ["my scripts/train.py", "package/train.py", "-train.py"]):
        path.parent.mkdir(exist_ok=True)
        path.write_text("import sys; print(__name__, sys.argv, sys.path[0], 'torch' in sys.modules); sys.exit(3)")
    command = [*program, "--help", "-m", "a b", "--", "--version"]
    ours, plain = run(*command), subprocess.run([sys.executable, *command], capture_output=True, text=True)
    assert (ours.returncode, ours.stdout, ours.stderr) == (3, plain.stdout, "")


def test_a_traceback_is_the_programs_own():
    Path("fails.py").write_text("raise ValueError('mine')")
    assert run("fails.py").stderr == subprocess.run([sys.executable, "fails.py"], capture_output=True, text=True).stderr


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_every_rank_is_switched(strategy):
    Path("train.py").write_text(f"""
import pathlib, sys
import lightning as L
from lightning.pytorch.demos import BoringModel

class Model(BoringModel):
    def on_train_end(self):
        pathlib.Path(f"rank{{self.global_rank}}").write_text(f"{{L.Trainer.__module__}} {{sys.argv[1:]}}")

if __name__ == "__main__":
    L.Trainer(accelerator="cpu", devices=2, strategy={strategy!r}, max_steps=1, logger=False).fit(Model())
""")
    done = run("train.py", "--flag")
    assert done.returncode == 0, done.stderr
    assert [Path(f"rank{rank}").read_text() for rank in (0, 1)] == 2 * ["truestep.trainer.trainer ['--flag']"]


@pytest.mark.parametrize(
    ("arguments", "message"), [([], "Name a program"), (["-m"], "Name a program"), (["no.py"], "no file 'no.py'")]
)
def test_bad_input_gets_one_line(capsys, arguments, message):
    assert main(["run", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("truestep run: error: ") and message in line


def test_help_lists_every_command(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--help"])
    shown = " ".join(capsys.readouterr().out.split())
    assert all(f"{name} {summary}" in shown for name, summary in COMMANDS.items())
