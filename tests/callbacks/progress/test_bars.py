"""The built-in bars, on an emulated terminal and in a log, under a clock that the test moves."""

import copy
import io
import itertools
import logging
import pickle
import random
import re
import subprocess
import sys

import lightning.pytorch as lightning
import pyte
import pytest
import rich.console
import torch
import tqdm
from torch.utils.data import DataLoader

import truestep
from truestep.callbacks.progress import ProgressBar, RichProgressBar, TQDMProgressBar
from truestep.callbacks.progress.rich_progress import RichProgressBarTheme
from truestep.callbacks.progress.tqdm_progress import Tqdm
from truestep.utilities.exceptions import InvalidArgument
from truestep.utilities.rank_zero import log

both_bars = pytest.mark.parametrize("kind", [TQDMProgressBar, RichProgressBar])
both_outputs = pytest.mark.parametrize("terminal", [True, False], ids=["terminal", "log"])


class Output(io.StringIO):
    terminal = False
    now = 1000.0

    def isatty(self):
        return self.terminal

    def time(self):
        return self.now

    def lines(self):
        """What a reader would see."""
        screen = pyte.Screen(150, 60)
        pyte.Stream(screen).feed(self.getvalue().replace("\n", "\r\n"))
        return "\n".join(line.rstrip() for line in screen.display).rstrip().splitlines()


@pytest.fixture
def output(monkeypatch):
    def make(terminal):
        out = Output()
        out.terminal = terminal
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.setattr(sys, "stdout", out)
        console = rich.console.Console(width=150, force_terminal=terminal, get_time=out.time)
        monkeypatch.setattr(rich, "_console", console)
        for clock in ("paced.monotonic", "rich_columns.monotonic", "tqdm_progress.monotonic", "tqdm_progress.time"):
            monkeypatch.setattr(f"truestep.callbacks.progress.{clock}", out.time)
        monkeypatch.setattr(tqdm.std, "time", out.time)
        return out

    return make


def model(out=None, seconds=0.0, lib=truestep):
    """A module whose every step takes `seconds`, and whose logged `step` counts the batches of the epoch."""

    def work():
        if out is not None:
            out.now += seconds

    class Model(lib.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch, batch_idx):
            work()
            self.log("seen", batch_idx + 1.0, prog_bar=True)
            return self.layer(batch).sum()

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            work()
            self.log("score", self.current_epoch + 0.5, prog_bar=True)

        def test_step(self, batch, batch_idx, dataloader_idx=0):
            work()

        predict_step = test_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    return Model()


def data(batches):
    return DataLoader(torch.ones(batches, 1))


class Stream:
    def __iter__(self):
        yield from data(4)


def trainer(*callbacks, lib=truestep, **flags):
    defaults = {"max_epochs": 1, "logger": False, "enable_checkpointing": False, "enable_model_summary": False}
    return lib.Trainer(callbacks=list(callbacks), **{**defaults, **flags})


def at(hook, action):
    callback = truestep.Callback()
    setattr(callback, hook, action)
    return callback


@both_bars
@both_outputs
@pytest.mark.parametrize("seconds", [0, 1])
def test_the_last_state_is_all_that_stays(output, kind, terminal, seconds):
    out = output(terminal)
    trainer(kind(), max_epochs=2).fit(model(out, seconds), data(3), data(2))
    *earlier, last = out.lines()
    assert len(earlier) == (0 if terminal else 1)
    assert re.match(r"Epoch 1.* 3/3 .*seen(=|: )3.000.*score(=|: )1.500", last)
    assert terminal or not re.search("[\r\x1b]", out.getvalue())
    assert sys.stdout is out


@both_bars
def test_a_long_epoch_logs_a_line_every_thirty_seconds(output, kind):
    out = output(False)
    trainer(kind(), enable_model_summary=True).fit(model(out, 1), data(100))
    assert [re.search(r"(\d+)/100 ", line)[1] for line in out.lines()] == ["30", "60", "90", "100"]
    assert all("1.00it/s" in line for line in out.lines())


@both_bars
@both_outputs
def test_quick_epochs_are_drawn_and_read_by_the_clock(output, kind, terminal):
    reads = []

    class Counted(kind):
        def get_metrics(self, trainer, module):
            reads.append(trainer.global_step)
            return super().get_metrics(trainer, module)

    out = output(terminal)
    trainer(Counted(), max_epochs=100).fit(model(out, 0.002), data(4), data(1))  # one second in all
    assert len(reads) <= (12 if terminal else 2)
    assert out.getvalue().count("Epoch") <= (30 if terminal else 2)
    assert out.lines()[-1].startswith("Epoch 99")


@both_bars
def test_validation_shows_under_a_training_bar_that_is_up_to_date(output, kind):
    out, screens = output(True), []
    watcher = at("on_validation_epoch_end", lambda *_: screens.append(out.lines()))
    trainer(kind(), watcher, num_sanity_val_steps=0, val_check_interval=3).fit(model(out, 0.07), data(4), data(5))
    train, validation = screens[0]
    assert re.match("Epoch 0.* 3/4 ", train) and re.match("Validation.* 5/5 ", validation)


@both_bars
def test_leave_keeps_each_epoch(output, kind):
    out = output(True)
    trainer(kind(leave=True), max_epochs=3).fit(model(out, 0.5), data(2))
    assert [line[:7] for line in out.lines()] == ["Epoch 0", "Epoch 1", "Epoch 2"]
    assert all(" 2/2 " in line and "2.00it/s" in line for line in out.lines())


@both_bars
@both_outputs
def test_every_entry_point_with_several_loaders_and_no_length(output, kind, terminal):
    out = output(terminal)
    runner, module = trainer(kind()), model(out, 0.5)
    runner.fit(module, Stream(), [data(1), Stream()])
    runner.validate(module, [Stream(), data(3)], verbose=False)
    runner.test(module, [data(2), Stream()], verbose=False)
    runner.predict(module, data(5))
    expected = [r"Epoch 0.* 4/\? ", "Validation.* 3/3 ", r"Testing.* 4/\? ", "Predicting.* 5/5 "]
    assert [bool(re.match(*pair)) for pair in zip(expected, out.lines(), strict=True)] == [True] * 4


@both_bars
@both_outputs
def test_an_exception_leaves_the_position_and_a_clean_line(output, kind, terminal):
    def fail(trainer, module, batch, batch_idx):
        if batch_idx == 1 and not trainer.sanity_checking:
            raise RuntimeError("boom")

    out = output(terminal)
    with pytest.raises(RuntimeError, match="boom"):
        trainer(kind(), at("on_validation_batch_start", fail), val_check_interval=2).fit(
            model(out, 1), data(5), data(3)
        )
    print("after")
    last, after = out.lines()
    assert re.match("Epoch 0.* 2/5 ", last) and after == "after"
    assert sys.stdout is out


@both_bars
@both_outputs
def test_print_goes_above_the_bar(output, kind, terminal):
    out = output(terminal)
    speaker = at("on_train_batch_end", lambda trainer, module, *_: module.print("a", "[b]", sep="-", flush=True))
    trainer(kind(), speaker).fit(model(out, 1), data(2))
    assert out.lines()[:-1] == ["a-[b]", "a-[b]"]


@both_bars
@both_outputs
def test_the_frameworks_messages_get_lines_of_their_own(output, kind, terminal, monkeypatch):
    out = output(terminal)
    monkeypatch.setattr(log, "handlers", [logging.StreamHandler(out)])
    speaker = at("on_validation_batch_end", lambda *_: log.info("news"))
    trainer(kind(), speaker, num_sanity_val_steps=0).fit(model(out, 1), data(2), data(2))
    lines = out.lines()
    assert lines.count("news") == 2 and any(line.startswith("Training stopped") for line in lines)
    assert sum("Epoch 0" in line for line in lines) == 1 and not any("Validation" in line for line in lines)
    assert not log.filters


@both_bars
@both_outputs
@pytest.mark.parametrize("how", ["refresh_rate", "disable"])
def test_a_bar_that_is_off_writes_nothing(output, kind, terminal, how):
    out = output(terminal)
    bar = kind(refresh_rate=int(how == "disable"))
    if how == "disable":
        bar.disable()
    runner = trainer(bar)
    runner.fit(model(out, 40), data(2), data(2))
    runner.predict(model(out, 40), data(2))
    assert bar.is_disabled and out.getvalue() == ""
    bar.enable()
    runner.predict(model(), data(2))
    assert len(out.lines()) == (how == "disable")


@both_bars
@both_outputs
def test_other_ranks_draw_nothing_even_when_enabled(output, kind, terminal):
    class SecondRank(truestep.Trainer):
        is_global_zero = False

    out, bar = output(terminal), kind()
    callbacks = [bar, at("on_fit_start", lambda *_: bar.enable())]
    SecondRank(callbacks=callbacks, max_epochs=1, logger=False, enable_checkpointing=False).fit(
        model(out, 40), data(2), data(2)
    )
    assert out.getvalue() == ""


@both_bars
@both_outputs
def test_copies_taken_in_mid_run_work_and_disturb_nothing(output, kind, terminal):
    out, bar, copies = output(terminal), kind(), []
    copier = at(
        "on_validation_epoch_end", lambda *_: copies.extend([copy.deepcopy(bar), pickle.loads(pickle.dumps(bar))])
    )
    trainer(bar, copier, num_sanity_val_steps=0).fit(model(), data(3), data(2))
    for other in copies:
        trainer(other).fit(model(), data(3), data(2))
    assert [" 3/3 " in line for line in out.lines()] == [True] * 3


@both_bars
@both_outputs
@pytest.mark.parametrize(
    "hook", ["on_train_batch_end", "on_validation_start", "on_validation_end", "on_train_epoch_end"]
)
def test_a_resumed_run_shows_its_position_and_its_own_rate(output, kind, terminal, hook):
    saves = []

    class Replayed(kind):
        def on_train_epoch_start(self, *args):
            super().on_train_epoch_start(*args)

    def save(trainer, *_):
        saves.append(f"{len(saves)}.ckpt")
        trainer.save_checkpoint(saves[-1])

    flags = {"num_sanity_val_steps": 0, "val_check_interval": 3}
    trainer(at(hook, save), enable_progress_bar=False, **flags).fit(model(), data(6), data(1))
    for path, bar in itertools.product(saves, (kind, Replayed)):
        out = output(terminal)
        trainer(bar(), **flags).fit(model(out, 1), data(6), data(1), ckpt_path=path)
        shown = [int(n) for n in re.findall(r"Epoch 0[^\r\n]*? (?:\x1b\[\d*m)?(\d)/6", out.getvalue())]
        assert all(n >= torch.load(path)["global_step"] for n in shown)
        assert all(float(rate) <= 1 for rate in re.findall(r"([\d.]+)it/s", out.getvalue()))
        if hook != "on_train_epoch_end":
            assert re.match("Epoch 0.* 6/6 ", out.lines()[-1])


@both_bars
@both_outputs
def test_no_random_generator_is_touched(output, kind, terminal):
    states = []
    for callbacks in ([kind()], []):
        truestep.seed_everything(0)
        out = output(terminal)
        trainer(*callbacks, enable_progress_bar=bool(callbacks)).fit(model(out, 1), data(3), data(2))
        states.append((random.random(), torch.rand(1).item()))
    assert states[0] == states[1]


@pytest.mark.parametrize("refresh_rate", [1, 2])
def test_tqdm_bars_hold_what_lightnings_do_at_every_batch(output, refresh_rate):
    output(True)
    traces = [], []
    for lib, trace in zip((truestep, lightning), traces, strict=True):

        class Traced(lib.callbacks.TQDMProgressBar):
            pass

        for hook, name in (("train", "train"), ("validation", "val"), ("test", "test"), ("predict", "predict")):

            def traced(self, *args, hook=hook, name=name, trace=trace, lib=lib, **kwargs):
                getattr(lib.callbacks.TQDMProgressBar, f"on_{hook}_batch_end")(self, *args, **kwargs)
                bar = getattr(self, f"{name}_progress_bar")
                trace.append((bar.desc, bar.n, bar.total, bar.leave, bar.pos, self.total_val_batches))

            setattr(Traced, f"on_{hook}_batch_end", traced)

        bar, module = Traced(refresh_rate, process_position=1), model(lib=lib)
        runner = trainer(
            bar, lib=lib, max_epochs=2, check_val_every_n_epoch=2, logger=lib.loggers.CSVLogger(".", version="abcdef")
        )
        runner.fit(module, data(3), [data(1), data(3)])
        trace.append(bar.train_progress_bar.postfix)
        runner.test(module, [data(3), Stream()])
        runner.predict(module, data(3))
    assert traces[0] == traces[1]


def test_rich_tasks_hold_what_lightnings_do_at_every_batch(output):
    output(False)
    traces = [], []
    for lib, trace in zip((truestep, lightning), traces, strict=True):

        def note(task, trace=trace):
            trace.append((task.description.strip(), task.completed, task.total))

        class Traced(lib.callbacks.RichProgressBar):
            def on_train_batch_end(self, *args):
                super().on_train_batch_end(*args)
                note(self.train_progress_bar)

            def on_validation_batch_end(self, trainer, *args):
                super().on_validation_batch_end(trainer, *args)
                note(self.val_sanity_check_bar if trainer.sanity_checking else self.val_progress_bar)

            def on_test_batch_end(self, *args):
                super().on_test_batch_end(*args)
                note(self.progress.tasks[self.test_progress_bar_id])

        runner, module = trainer(Traced(), lib=lib, max_epochs=2), model(lib=lib)
        runner.fit(module, data(3), [data(1), data(3)])
        runner.test(module, [data(3), data(2)])
    assert traces[0] == traces[1]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_step_limit_shortens_the_last_epochs_bar(output, accumulate):
    output(False)
    totals = {truestep: [], lightning: []}
    for lib, seen in totals.items():

        class Totals(lib.callbacks.TQDMProgressBar):
            def on_train_epoch_end(self, *args, seen=seen):
                seen.append((self.train_progress_bar.n, self.train_progress_bar.total))

        flags = {"max_epochs": None, "max_steps": 8 // accumulate, "accumulate_grad_batches": accumulate}
        trainer(Totals(), lib=lib, **flags).fit(model(lib=lib), data(6))
    assert totals[truestep] == [(6, 6), (2, 2)]
    assert (totals[lightning] == totals[truestep]) == (accumulate == 1)


@pytest.mark.parametrize(("limit", "total"), [("3 steps", 6), ("5 batches", 6), ("1 min", None)])
def test_a_limit_with_a_unit_gives_an_endless_stream_its_total(output, limit, total):
    output(False)
    bar = TQDMProgressBar()
    flags = {"max_epochs": None, "max_steps": limit, "accumulate_grad_batches": 2}
    stop = at("on_train_batch_end", lambda trainer, *args: setattr(trainer, "should_stop", args[-1] == 20))
    trainer(bar, stop, **flags).fit(model(), itertools.repeat(torch.ones(1, 1)))
    assert (bar.train_progress_bar.total, bar.train_progress_bar.n) == (total, total or 21)


@both_outputs
def test_overrides_are_honoured(output, terminal):
    class Mine(TQDMProgressBar):
        test_description = "Exam"

        def get_metrics(self, trainer, module):
            return {"mood": "fine"}

        def init_validation_tqdm(self):
            return tqdm.tqdm(disable=True)

        def init_predict_tqdm(self):
            return tqdm.tqdm(file=sys.stdout, bar_format="{n} guessed")

        def on_train_epoch_start(self, trainer, module):
            super().on_train_epoch_start(trainer, module)
            self.train_progress_bar.set_description("Round one")

    out = output(terminal)
    runner, module = trainer(Mine(), num_sanity_val_steps=0), model(out, 1)
    runner.fit(module, data(2), data(2))
    runner.test(module, data(2))
    runner.predict(module, data(2))
    train, test, predict = out.lines()
    assert re.match(r"Round one.* 2/2 .*mood=fine\]", train) and test.startswith("Exam") and predict == "2 guessed"
    assert "Validation" not in out.getvalue()


@both_outputs
def test_a_subclass_can_count_the_whole_run_itself(output, terminal):
    class WholeRun(TQDMProgressBar):
        def on_train_start(self, trainer, module):
            super().on_train_start(trainer, module)
            self.train_progress_bar.total = 6

        def on_train_epoch_start(self, *_):
            pass

        def on_train_batch_end(self, *_):
            self.train_progress_bar.update(1)

    out = output(terminal)
    trainer(WholeRun(), max_epochs=3).fit(model(out, 1), data(2), data(1))
    assert re.match("Training.* 6/6 ", out.lines()[-1])


def test_a_bar_of_ones_own_gets_totals_and_metrics(capsys):
    class Plain(ProgressBar):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            self.print(batch_idx, self.total_train_batches, self.total_val_batches, self.get_metrics(trainer, module))

    trainer(Plain(), num_sanity_val_steps=0).fit(model(), data(1), [data(2), data(3)])
    assert capsys.readouterr().out == "0 1 5 {'seen': 1.0}\n"


def test_rich_takes_a_theme_and_columns_and_shows_text_as_text(output):
    from rich.progress import TransferSpeedColumn

    class Mine(RichProgressBar):
        def configure_columns(self, trainer):
            return ["{task.description}", TransferSpeedColumn()]

        def get_metrics(self, trainer, module):
            return {"[bold]": 0.5, "n": 3, "pair": (1, 2)}

    out = output(True)
    theme = RichProgressBarTheme(metrics_text_delimiter=" | ", metrics_format=".1e")
    trainer(Mine(theme=theme)).fit(model(out, 0.25), data(9))
    assert out.lines() == ["Epoch 0/0 4 bytes/s [bold]: 5.0e-01 | n: 3 | pair: (1, 2)"]


def test_a_tqdm_used_alone_is_tidy_in_a_log(output):
    out = output(False)
    for _ in Tqdm(range(70), desc="Search", file=out):
        out.now += 1
    assert [re.match(r"Search.* (\d+)/70 ", line)[1] for line in out.getvalue().splitlines()] == ["30", "60", "70"]


@pytest.mark.parametrize("number", [0, 1, 1.0, 0.1, 1e-5, 12345.678, 123.0, 1234, -1.5, -123.0, 1e10, "12", "a", True])
def test_numbers_are_written_as_in_lightning(number):
    assert Tqdm.format_num(number) == lightning.callbacks.progress.tqdm_progress.Tqdm.format_num(number)


def test_nan_and_infinity_are_not_padded():
    assert [Tqdm.format_num(float(text)) for text in ("nan", "inf")] == ["nan", "inf"]


def test_wrong_arguments_are_refused():
    with pytest.raises(InvalidArgument, match=r"refresh_rate.*got -1"):
        TQDMProgressBar(refresh_rate=-1)
    with pytest.raises(InvalidArgument, match=r"process_position.*got 'top'"):
        TQDMProgressBar(process_position="top")
    with pytest.raises(InvalidArgument, match=r"metrics_format.*got '%.3f'"):
        RichProgressBar(theme=RichProgressBarTheme(metrics_format="%.3f"))


def test_rich_is_needed_only_to_make_a_rich_callback():
    program = """
import sys
sys.modules["rich"] = None
from truestep.callbacks import RichModelSummary, RichProgressBar
for kind in (RichModelSummary, RichProgressBar):
    try:
        kind()
    except ModuleNotFoundError as error:
        print(error)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).count("pip install rich") == 2
