import io
import sys

import pytest

from truestep.engine.report import print_results


def test_a_row_for_each_metric_and_a_column_for_each_loader(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    print_results([{"loss/dataloader_idx_0": 0.5, "acc": 1.0}, {"loss/dataloader_idx_1": float("nan")}], "test")
    assert capsys.readouterr().out.splitlines() == [
        "-----------------------------------------",
        "Test metric   DataLoader 0   DataLoader 1",
        "-----------------------------------------",
        "acc                    1.0",
        "loss                   0.5            nan",
        "-----------------------------------------",
    ]


@pytest.mark.parametrize("results", [[], [{}], [{}, {}]])
def test_no_metrics_print_nothing(capsys, results):
    print_results(results, "validate")
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("width", [32, 40, 60, 80])
def test_a_narrow_terminal_wraps_names_and_splits_loaders_but_keeps_numbers_whole(capsys, monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    values = [(i + 1) / 7 for i in range(5)]
    print_results([{"x" * 70: value} for value in values], "validate")
    out = capsys.readouterr().out
    assert max(map(len, out.splitlines())) <= width
    assert all(out.count(str(value)) == out.count(f"DataLoader {i}") == 1 for i, value in enumerate(values))
    assert out.count("x") % 70 == 0


def test_names_that_the_encoding_lacks_are_escaped(monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr(sys, "stdout", stream)
    print_results([{"précision": 0.25}], "test")
    stream.seek(0)
    assert stream.read().splitlines()[3].split() == ["pr\\xe9cision", "0.25"]


def test_two_metrics_that_differ_only_in_the_loader_suffix_both_show(capsys):
    print_results([{"loss": 0.25, "loss/dataloader_idx_0": 0.75}, {}], "test")
    out = capsys.readouterr().out
    assert "0.25" in out and "0.75" in out
