import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.loggers import CSVLogger as LightningCSVLogger

from tests.loggers.logs import content, log
from truestep.loggers import CSVLogger, TensorBoardLogger

pytestmark = pytest.mark.filterwarnings("ignore:Experiment logs directory")
both = pytest.mark.parametrize("cls", [CSVLogger, TensorBoardLogger])

# Step 1 has rows on both sides of the checkpoint, and a later row has an earlier step.
BEFORE = [(0, {"loss": 3.0}), (1, {"loss": 2.0})]
AFTER = [(1, {"val": 0.5}), (0, {"val_step": 0.25}), (2, {"loss": 1.0, "group": {"x": 1.0}})]


def run(logger, before=BEFORE, after=AFTER):
    logger.log_hyperparams({"lr": 1})
    log(logger, before)
    position = logger.position()
    log(logger, after)
    logger.finalize("success")
    return position


def resume(logger, position, after=AFTER, checkpoint="elsewhere/a.ckpt"):
    logger.adopt(position, checkpoint)
    logger.log_hyperparams({"lr": 1})
    logger.save()
    logger.rewind(position)
    logger.rewind(position)
    log(logger, after)
    logger.finalize("success")
    return logger


@both
@pytest.mark.parametrize("store", ["", "memory://"])
def test_the_log_equals_the_uninterrupted_runs(cls, store, tmp_path):
    root = f"{store}{tmp_path}/logs"
    whole = cls("whole")
    run(whole)
    position = run(cls(root), after=[*AFTER, (3, {"late": 1.0})])
    assert {type(value) for value in position.values()} <= {str, int}
    resumed = cls(root)
    assert resumed.version == 1
    assert content(resume(resumed, position)) == content(whole)
    assert resumed.version == 0
    assert content(resume(cls(root, version=0), position)) == content(whole)


names = st.text("a,\"\n='é", min_size=1, max_size=2)
rows = st.lists(st.tuples(st.integers(0, 9), st.dictionaries(names, st.floats() | names, max_size=3)), max_size=4)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(before=rows, lost=rows, after=rows, cut=st.integers(0, 30))
def test_a_kill_at_any_byte(before, lost, after, cut):
    with tempfile.TemporaryDirectory() as root:
        whole, killed = CSVLogger(root, "whole"), CSVLogger(root)
        after = [*after, (9, {})]
        run(whole, before, after)
        position = run(killed, before, lost)
        log(killed, [(9, {"a": 'é,\n"'})])
        *_, last = content(killed).split(b"\r\n")[:-1]
        os.truncate(f"{killed.log_dir}/metrics.csv", len(content(killed)) - cut % (len(last) + 2))
        resumed = resume(CSVLogger(root), position, after)
        assert (resumed.version, content(resumed)) == (0, content(whole))


def test_dropped_rows_are_kept():
    position = run(CSVLogger("logs"), after=[(2, {"val": 7})])
    folder = Path(resume(CSVLogger("logs"), position, after=[]).log_dir)
    assert sorted(os.listdir(folder)) == ["hparams.yaml", "metrics.csv", "metrics.csv.dropped-1"]
    assert (folder / "metrics.csv").read_bytes() == b"loss,step\r\n3.0,0\r\n2.0,1\r\n"
    assert (folder / "metrics.csv.dropped-1").read_bytes() == b"loss,step,val\r\n,2,7\r\n"


def test_dropped_events_are_kept_and_a_nested_log_is_left_alone():
    logger, nested = TensorBoardLogger("logs"), TensorBoardLogger("logs", version=0, sub_dir="nested")
    position = run(logger)
    run(nested)
    [events] = Path(logger.log_dir).glob("*tfevents*")
    before = events.read_bytes(), content(nested)
    logger.rewind(position)
    [side] = Path(logger.log_dir).glob("*dropped*")
    assert (events.read_bytes() + side.read_bytes(), content(nested)) == before


@both
def test_a_moved_run_is_continued(cls):
    position = run(cls("logs"))
    expected = content(cls("logs", version=0))
    shutil.move("logs", "moved")
    resumed = resume(cls("moved"), position)
    assert (resumed.version, content(resumed)) == (0, expected)


def test_a_copied_run_is_continued_from_its_own_checkpoint():
    position = run(CSVLogger("logs"))
    shutil.copytree("logs", "copy")
    assert resume(CSVLogger("copy"), position, checkpoint="copy/checkpoints/a.ckpt").version == 0


@both
@pytest.mark.parametrize("before", [BEFORE, []])
def test_another_run_with_the_same_number_and_rows_is_left_alone(cls, before):
    position, other = run(cls("logs"), before), cls("other")
    run(other, before)
    expected = content(other)
    assert resume(cls("other"), position).version == 1
    assert content(other) == expected


@both
def test_a_folder_that_was_deleted_and_used_again_is_left_alone(cls):
    position = run(cls("logs"))
    shutil.rmtree("logs")
    run(cls("logs"), before=[(0, {"loss": 9.0}), (1, {"loss": 2.0})])
    assert resume(cls("logs"), position).version == 1


@pytest.mark.parametrize("change", [{"version": "../lightning_logs/version_0"}, {"kind": "other"}, {"name": "other"}])
def test_foreign_positions_are_not_adopted(change):
    position, logger = run(CSVLogger("logs")), CSVLogger("logs")
    logger.adopt({**position, **change}, "a.ckpt")
    assert logger.version == 1


def test_a_chosen_version_is_kept_and_its_other_log_set_aside():
    position = run(CSVLogger("logs"))
    run(CSVLogger("logs"), before=[(0, {"other": 1})])
    resumed = resume(CSVLogger("logs", version=1), position, after=[(2, {"a": 1})])
    assert content(resumed) == b"a,step\r\n1,2\r\n"
    assert "other" in Path(resumed.log_dir, "metrics.csv.old-1").read_text()


def test_a_validation_before_the_resume_does_not_cost_the_log():
    position = run(CSVLogger("logs"))
    logger = CSVLogger("logs", version=0)
    expected = content(logger)
    log(logger, [(0, {"val": 9.0})])
    assert content(resume(logger, position)) == expected


def test_a_resume_that_fails_before_it_starts_changes_nothing():
    position = run(CSVLogger("logs"))
    logger = CSVLogger("logs")
    logger.adopt(position, "a.ckpt")
    expected = content(logger)
    logger.log_hyperparams({"lr": 1})
    logger.finalize("failed")
    assert content(logger) == expected


def test_without_a_position_lightnings_rows_are_kept():
    theirs = LightningCSVLogger("logs")
    log(theirs, BEFORE)
    with open(f"{theirs.log_dir}/metrics.csv", "a") as file:
        file.write("1.2")
    resumed = resume(CSVLogger("logs", version=0), None, after=[(2, {"val": 1})])
    assert content(resumed) == b"loss,step,val\r\n3.0,0,\r\n2.0,1,\r\n,2,1\r\n"
    assert Path(resumed.log_dir, "metrics.csv.dropped-1").read_bytes().endswith(b"1.2")
