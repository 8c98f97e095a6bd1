import sys

import pytest

pytest.importorskip("jsonargparse")


@pytest.fixture(autouse=True)
def no_command_line(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
