"""The package as a user gets it: built, installed outside the checkout, and training the demo."""

import csv
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def call(*command, **options):
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_package_trains_the_demo(tmp_path, source):
    copy, site = tmp_path / "copy", tmp_path / "site"
    shutil.copytree(ROOT / "src", copy / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    if source == "wheel":
        call(sys.executable, "-m", "build", "--wheel", "--no-isolation", copy)
        (package,) = (copy / "dist").glob("*.whl")
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit -m copy"):
            call("git", *command.split(), cwd=copy)
        package = f"git+{copy.as_uri()}"
    call(sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, package)
    assert (site / "truestep" / "py.typed").exists()

    script = "import runpy, sys, truestep; print(truestep.__file__); runpy.run_path(sys.argv[1], run_name='__main__')"
    environment = {**os.environ, "PYTHONPATH": str(site)}
    output = call(sys.executable, "-c", script, ROOT / "examples" / "digits.py", env=environment)
    assert output.startswith(str(site))
    assert float(re.search(r"Test accuracy ([\d.]+)%", output)[1]) >= 95
    run = tmp_path / "demo_runs" / "digits" / "version_0"
    assert len(list((run / "checkpoints").iterdir())) == 3
    with open(run / "metrics.csv") as file:
        assert 5 < max(int(row["epoch"]) for row in csv.DictReader(file)) < 99
