"""A short run of benchmarks/soak.py."""

import runpy
from pathlib import Path

import pytest


@pytest.mark.parametrize("background", [False, True])
def test_killed_and_restarted_run_ends_like_an_undisturbed_one(background):
    soak = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "soak.py"))["soak"]
    _, different = soak(kills=4, background=background, epochs=4)
    assert different == []
