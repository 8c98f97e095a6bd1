import csv
import json
import math
import re
from html.parser import HTMLParser
from pathlib import Path

import lightning.pytorch as lightning
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import truestep
from truestep.commands.charts import Line, chart
from truestep.commands.main import main
from truestep.commands.run_logs import find_runs, read_run

TABLE = "epoch,loss,step,val_loss\r\n0,4.0,0,\r\n0,2.0,1,\r\n0,,1,3.0\r\n"


def write(table=TABLE, events=(), folder="run"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "metrics.csv").write_bytes(table if isinstance(table, bytes) else table.encode())
    if events:
        Path(folder, "events.jsonl").write_text("".join(events))
    return Path(folder)


def event(kind, step, spent=None, **more):
    seconds = {"seconds": {"data": spent, "step": 2 * spent, "validation": 0, "saving": 0}} if spent else {}
    return json.dumps({"event": kind, "step": step, "global_step": step + 1, **seconds, **more}) + "\n"


def points(curves):
    return {name: list(zip(*curve, strict=True)) for name, curve in curves.items()}


def train(library, logger, steps=8, ckpt_path=None):
    class Model(library.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch, index):
            self.log("loss", float(self.global_step))
            return self.weight * batch.sum()

        def validation_step(self, batch, index):
            self.log("val_loss", 0.5, on_step=True, on_epoch=True)

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=1.0)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    callbacks = [
        library.callbacks.LearningRateMonitor("step"),
        library.callbacks.ModelCheckpoint("out", "{step}", None),
    ]
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "log_every_n_steps": 1}
    logger = getattr(library.loggers, logger)("logs", "", 0)
    trainer = library.Trainer(max_steps=steps, logger=logger, callbacks=callbacks, **quiet)
    trainer.fit(Model(), DataLoader(torch.ones(4)), DataLoader(torch.ones(9)), ckpt_path=ckpt_path)
    return Path(trainer.log_dir)


@pytest.mark.parametrize("logger", ["CSVLogger", "TensorBoardLogger"])
@pytest.mark.parametrize("library", [truestep, lightning])
def test_the_logs_of_real_runs(library, logger):
    run = read_run(train(library, logger))
    assert points(run.curves)["loss"] == [(step, step) for step in range(8)]
    assert (run.marks["validation"], run.last_step) == ([3, 7], 7)
    (rates,) = run.rates.values()
    assert sorted(set(rates[1])) == [0.5, 1.0]
    assert (rates[0][0], rates[0][rates[1].index(0.5)]) == (0, 4)
    assert main(["report", "logs"]) == 0


def test_a_resume_supersedes_later_events_and_adds_its_time():
    first = [event("start", -1, resumed=False), event("rates", 0, rates=[1, 2]), event("validation", 3, 1)]
    first += [event("save", 3, 2, path="a"), event("rates", 4, rates=[9, 9]), event("validation", 5, 3)]
    second = [event("start", 3, resumed=True), event("rates", 6, rates=[3, 4]), event("validation", 7, 10)]
    run = read_run(write(events=[*first, event("save", 5, 4)[:30], *second, '{"eve']))
    assert run.marks == {"validation": [3, 7], "save": [3], "resume": [3]}
    assert points(run.rates) == {"group 0": [(0, 1), (6, 3)], "group 1": [(0, 2), (6, 4)]}
    assert (run.seconds["data"], run.seconds["step"], run.status) == (13, 26, "running, or killed")
    assert len(run.notes) == 2
    assert main(["report", "run"]) == 0
    assert "13.00 s (33%)" in Path("report.html").read_text()


@pytest.mark.parametrize(
    "table",
    [
        "\ufeff" + TABLE,
        TABLE.replace("\r\n", "\n"),
        TABLE.replace("\r\n", "\r"),
        TABLE.rstrip(),
        TABLE.replace(",", ";"),
        TABLE.replace(",", ";").replace(".", ","),
        TABLE.replace(",", "\t").replace("step", "Step"),
        TABLE.replace(",", ", "),
        TABLE.replace("\r\n", "\r\n,,,\r\n\r\n"),
        TABLE + "0,1.",
    ],
)
def test_a_table_as_it_is_really_saved(table):
    assert points(read_run(write(table)).curves) == {"loss": [(0, 4), (1, 2)], "val_loss": [(1, 3)]}


def test_what_is_left_out_or_reordered_is_said():
    run = read_run(write("step,loss,phase\n1,2,warm\n0,4,\n3,#N/A,\n2"))
    assert points(run.curves) == {"loss": [(0, 4), (1, 2)]}
    for words in ("'warm'", "'#N/A' at step 3", "Line 5", "go back"):
        assert words in " ".join(run.notes)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: None, "does not exist"),
        (Path("run").mkdir, "holds no logs"),
        (lambda: write(""), "is empty"),
        (lambda: write("My run\n" + TABLE), "starts with ['My run']"),
        (lambda: write("step,a,a\n1,2,3\n"), "distinct"),
        (lambda: write(TABLE.encode("utf-16")), "UTF-8"),
        (lambda: write(TABLE.replace("4.0", "4,0")), "5 cells in line 2"),
        (lambda: write("step,a\ntotal,3\n"), "'total'"),
        (lambda: write("step,a\nnan,3\n"), "not a number"),
        (lambda: write(events=["[1]\n"]), "not an event"),
    ],
)
def test_the_cause_is_named(make, cause, capsys):
    make()
    assert main(["report", "run"]) == 1
    assert re.search(f"error: run.*{re.escape(cause)}", capsys.readouterr().err)
    assert not Path("report.html").exists()


def test_a_log_is_never_overwritten():
    assert main(["report", str(write()), "-o", "run/metrics.csv"]) == 1
    assert Path("run/metrics.csv").read_bytes() == TABLE.encode()


def test_runs_are_overlaid_once_each_in_order():
    for number in (10, 2):
        write(folder=f"logs/version_{number}")
    assert [path.name for path in find_runs(Path("logs"))] == ["version_2", "version_10"]
    assert main(["report", "logs", "logs/version_2", "-o", "new/page.html"]) == 0
    loss = Path("new/page.html").read_text().split("<figure>")[1]
    assert re.findall(r'<g class="(run\d)"><path class="line"', loss) == ["run0", "run1"]


def test_users_text_stays_text():
    text = '<img src=x>"&amp;{0}'
    folder = write(events=[event("end", 1, 1, status=text)], folder=text)
    with open(folder / "metrics.csv", "w", newline="") as file:
        csv.writer(file).writerows([["step", text, f"lr-{text}", f"x{text}", "'=1+1"], [0, 1, 1, text, 1]])
    assert main(["report", text]) == 0
    parser, tags, shown = HTMLParser(), [], []
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), shown.append
    parser.feed(Path("report.html").read_text())
    assert not {"img", "script", "link"} & set(tags)
    assert text in shown and "=1+1" in shown


def test_a_long_curve_is_small_and_keeps_its_spike():
    values = [1.0] * 100_000
    values[54_321] = 50.0
    drawing = chart([Line(0, range(len(values)), values)], {0: {"validation": list(range(len(values)))}}, 0)
    assert len(drawing) < 50_000
    assert re.search(r'<polygon points="[^"]* 321\.\d,10\.0 ', drawing)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.floats(), min_size=1, max_size=4))
def test_any_values_are_drawn_inside_the_chart(values):
    drawing = chart([Line(0, range(len(values)), values)], {}, 0)
    heights = [float(height) for height in re.findall(r'cy="([^"]*)"', drawing)]
    assert len(heights) == sum(map(math.isfinite, values))
    assert all(10 <= height <= 220 for height in heights)
