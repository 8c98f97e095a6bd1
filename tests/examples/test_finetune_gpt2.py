"""The model comes from the Hugging Face hub, or from its cache."""

import csv
import runpy
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune_gpt2.py"
TEXT = "\n\n".join(f"The café opens at {hour}.\nIt is{' very' * (hour % 3)} quiet." for hour in range(1, 7))
SHORT = ["--tokens=60", "--validate-every=45", "--length=8", "--batch-size=2", "--accumulate=2", "--layers=1"]


@pytest.fixture(scope="module")
def example():
    return SimpleNamespace(**runpy.run_path(str(EXAMPLE)))


@pytest.fixture
def no_files_left(tmp_path):
    """Each checkpoint has 380 MB."""
    yield
    shutil.rmtree(tmp_path / "runs", ignore_errors=True)


def rows():
    (path,) = Path("runs").glob("*/metrics.csv")
    return list(csv.DictReader(path.read_text().splitlines()))


def test_a_stopped_run_carries_on_to_the_same_weights(example, no_files_left, monkeypatch, capsys):
    command = ["text.txt", "--out", "runs", *SHORT]
    Path("text.txt").write_text(TEXT, encoding="utf-8")
    expected, expected_rows = example.main(command).state_dict(), rows()
    first, last = (float(row["val_loss"]) for row in expected_rows if row["val_loss"])
    assert last < first
    assert f"is {last:.3f} a token" in capsys.readouterr().out
    shutil.rmtree("runs")

    trained = []

    def press_ctrl_c_inside_the_second_window(model, batch, batch_idx):
        trained.append(batch_idx)
        if batch_idx == 2:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(example.LanguageModel, "on_train_batch_start", press_ctrl_c_inside_the_second_window)
    with pytest.raises(SystemExit) as stopped:
        example.main(command)
    assert stopped.value.code == 130
    Path("text.txt").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")  # Saved again on Windows.
    weights = example.main(command).state_dict()
    assert trained == list(range(len(trained)))
    assert all(torch.equal(weights[name], expected[name]) for name in expected)
    assert rows() == expected_rows


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n"), ("utf-8-sig", "\r")])
def test_byte_order_marks_and_line_ends_do_not_matter(example, encoding, newline):
    Path("text.txt").write_text(TEXT + "\n\n", encoding=encoding, newline=newline)
    assert example.read("text.txt") == TEXT


def test_every_token_is_predicted_once_and_the_text_stays_text(example):
    data = example.Text("one two three four five\n \t\n\n<|endoftext|>", length=4, batch_size=9)
    targets = [token for piece in data.pieces for token in piece[1:].tolist()]
    tokenizer = example.AutoTokenizer.from_pretrained(example.MODEL)
    assert targets.count(tokenizer.eos_token_id) == 2
    assert tokenizer.decode(targets) == "one two three four five" + "<|endoftext|>" * 3
    assert example.LanguageModel.count_tokens(None, example.pad(data.pieces)) == len(targets)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read text.txt: No such file"),
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b"One line.", "too short: it makes 1 sequences"),
        (TEXT.encode("cp1252"), "not UTF-8"),
        (TEXT.encode("utf-16"), "not UTF-8"),
        ("plain".encode("utf-16-le"), "not UTF-8"),
    ],
    ids=["absent", "empty", "blank", "short", "cp1252", "utf-16", "utf-16-le"],
)
def test_a_file_that_cannot_be_used_is_named_with_the_cause(example, content, message):
    if content is not None:
        Path("text.txt").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        example.main(["text.txt"])
    assert not Path("demo_runs").exists()
