import math
import time
from pathlib import Path

import pytest
import torch
import yaml

from tests.kit import Tally, halving, make_trainer, names_in, numbers, ones, weight_in, weights_in
from truestep.callbacks import ModelCheckpoint
from truestep.loggers import CSVLogger
from truestep.utilities.exceptions import InvalidArgument, MisconfigurationException


class Logs(Tally):
    """Its score is best at weight 4. "loss" is the weight before each step, and "mean" the epoch's mean of that."""

    def __init__(self, score=lambda w: abs(w - 4.25)):
        super().__init__(score)

    def training_step(self, batch, batch_idx):
        self.log("loss", self.w)
        self.log("mean", self.w, on_step=False, on_epoch=True)
        return super().training_step(batch, batch_idx)


def fit(saver_options, model=None, batches=1, validates=True, **options):
    saver = ModelCheckpoint("saves", **saver_options)
    make_trainer(saver, **{"max_epochs": 6, **options}).fit(
        model or Logs(), ones(batches), ones(1) if validates else None
    )
    return saver


@pytest.mark.parametrize("at_epoch_end", [None, True, False])
def test_top_k_holds_only_validated_epochs(at_epoch_end):
    class Model(Tally):
        def validation_step(self, batch, batch_idx):
            self.log("valid_loss", 1 / self.w)

    options = {"monitor": "valid_loss", "save_top_k": 10, "filename": "model-{epoch:02d}-{valid_loss:.2f}"}
    trainer_options = {"check_val_every_n_epoch": 2, "weights_summary": None, "enable_model_summary": None}
    fit({**options, "save_on_train_epoch_end": at_epoch_end}, Model(), max_epochs=10, **trainer_options)
    assert names_in("saves") == [f"model-epoch={e:02d}-valid_loss={1 / (e + 1):.2f}.ckpt" for e in (1, 3, 5, 7, 9)]


@pytest.mark.parametrize(
    ("saver", "options", "weights"),
    [
        ({}, {}, [6]),
        ({"save_top_k": 0}, {}, []),
        ({"every_n_epochs": 0}, {}, []),
        ({"save_top_k": -1}, {"validates": False, "max_epochs": 2}, [1, 2]),
        ({"save_top_k": -1}, {"check_val_every_n_epoch": 3}, [3, 6]),
        ({"save_top_k": -1, "every_n_epochs": 2}, {"check_val_every_n_epoch": 3}, [2, 4, 6]),
        ({"save_top_k": -1, "every_n_train_steps": "3 epochs"}, {"batches": 2}, [6, 12]),
        ({"save_top_k": -1, "every_n_train_steps": 5}, {"batches": 4, "accumulate_grad_batches": 2}, [5, 10]),
        ({"monitor": "score"}, {}, [4]),
        ({"monitor": "score", "save_top_k": 3}, {}, [3, 4, 5]),
        ({"monitor": "score", "mode": "max", "save_top_k": 2}, {}, [1, 2]),
        ({"monitor": "score", "every_n_train_steps": 2}, {"batches": 2, "val_check_interval": 2}, [4]),
        ({"monitor": "score", "every_n_train_steps": 2, "save_top_k": -1}, {"val_check_interval": "3 steps"}, [3, 6]),
        ({"monitor": "score", "every_n_epochs": 4, "save_top_k": -1}, {"check_val_every_n_epoch": 3}, [6]),
        ({"monitor": "step", "mode": "max", "every_n_train_steps": 2, "save_top_k": 2}, {}, [4, 6]),
        ({"monitor": "epoch", "mode": "max", "save_top_k": 2}, {}, [5, 6]),
        ({"monitor": "loss", "every_n_train_steps": 2}, {"batches": 3, "max_epochs": 2}, [2]),
        ({"monitor": "mean", "save_top_k": -1}, {"batches": 2, "max_epochs": 2, "val_check_interval": 0.5}, [2, 4]),
    ],
    ids=str,
)
def test_which_weights_are_kept(saver, options, weights):
    fit(saver, **options)
    assert weights_in("saves") == weights


def test_what_the_callback_reports():
    saver = fit({"monitor": "score", "save_top_k": 2})
    assert (weight_in(saver.best_model_path), saver.best_model_score) == (4, 0.25)
    assert (weight_in(saver.kth_best_model_path), saver.kth_value) == (5, 0.75)
    saver.to_yaml()
    assert yaml.safe_load(Path("saves/best_k_models.yaml").read_text()) == saver.best_k_models


def test_a_nan_score_gives_way_to_any_other():
    fit({"monitor": "score"}, Logs(lambda w: math.nan if w == 1 else w), max_epochs=3)
    assert weights_in("saves") == [2]


def test_a_time_interval(monkeypatch):
    model = Logs()
    monkeypatch.setattr(time, "monotonic", lambda: 25.0 * len(model.seen))
    fit({"train_time_interval": "1 min", "save_top_k": -1}, model)
    assert weights_in("saves") == [3, 5]


def test_two_optimizers_cannot_jump_over_a_step_trigger():
    class Twice(Tally):
        def training_step(self, batch, batch_idx):
            self.optimizers().step()
            self.optimizers().step()

    model = Twice()
    model.automatic_optimization = False
    fit({"every_n_train_steps": 3, "save_top_k": -1, "filename": "{step:02d}"}, model)
    assert names_in("saves") == [f"step={step:02d}.ckpt" for step in (4, 6, 10, 12)]


@pytest.mark.parametrize(("interval", "names"), [(2, ["2_2", "4_4", "6_6"]), (4, ["2_0", "4_4", "6_4"])])
def test_a_field_waits_for_a_validation_at_the_same_step_but_never_longer(interval, names):
    saver = {"filename": "{step}_{score:.0f}", "auto_insert_metric_name": False, "every_n_train_steps": 2}
    fit({**saver, "save_top_k": -1}, Logs(float), batches=20, max_steps=6, val_check_interval=interval)
    assert names_in("saves") == [f"{name}.ckpt" for name in names]


def test_an_epochs_last_save_is_ranked_by_the_validation_that_made_it_due():
    class SameName(Tally):
        def training_step(self, batch, batch_idx):
            self.log("score", 100, on_step=False, on_epoch=True)
            return super().training_step(batch, batch_idx)

    options = {"monitor": "score", "save_top_k": -1, "filename": "{score:.0f}"}
    saver = fit(options, SameName(float), batches=4, max_epochs=1, val_check_interval=2)
    assert (names_in("saves"), list(saver.best_k_models.values())) == (["score=2.ckpt", "score=4.ckpt"], [2, 4])


def test_an_epochs_last_step_save_is_ranked_by_the_steps_value():
    class Forked(Tally):
        def training_step(self, batch, batch_idx):
            self.log("loss", self.w, on_epoch=True)
            return super().training_step(batch, batch_idx)

    saver = fit({"monitor": "loss", "save_top_k": -1, "every_n_train_steps": 2}, Forked(), batches=4, max_epochs=1)
    assert list(saver.best_k_models.values()) == [1, 3]


@pytest.mark.parametrize(
    ("name", "path"), [("map@0.5", "epoch=0-map@0.5=0.25.ckpt"), ("val/loss", "epoch=0-val/loss=0.25.ckpt")]
)
def test_marks_in_a_metrics_name(name, path):
    class Named(Tally):
        def validation_step(self, batch, batch_idx):
            self.log(name, 0.25)

    saver = fit({"filename": f"{{epoch}}-{{{name}:.2f}}", "monitor": name}, Named(), max_epochs=1)
    assert Path(saver.best_model_path) == Path("saves", path).resolve(strict=True)


@pytest.mark.parametrize(("counter", "names"), [(True, ["x-v1.ckpt", "x.ckpt"]), (False, ["x.ckpt"])])
def test_another_runs_file_is_kept_by_the_version_counter(counter, names):
    for _ in range(2):
        fit({"filename": "x", "enable_version_counter": counter}, max_epochs=2)
    assert names_in("saves") == names


@pytest.mark.parametrize("save_last", [True, "link"])
@pytest.mark.parametrize(
    "saver", [{}, {"monitor": "score"}, {"save_top_k": 0}, {"save_top_k": -1}, {"every_n_train_steps": 1}], ids=str
)
def test_last_is_the_latest_throughout_the_run(saver, save_last):
    class Watches(Logs):
        def on_train_epoch_start(self):
            assert not self.current_epoch or weight_in("saves/last.ckpt") == self.w

    assert weight_in(fit({**saver, "save_last": save_last}, Watches()).last_model_path) == 6


def test_nan_parameters_replace_no_good_file():
    with pytest.warns(UserWarning, match="NaN"):
        make_trainer(ModelCheckpoint("saves", save_last=True, every_n_train_steps=1), max_epochs=1).fit(
            Tally(), numbers([1, 1, math.nan, 1])
        )
    assert weights_in("saves") == [2, 2]


def test_contents_with_and_without_the_training_state():
    whole = torch.load(fit({}, Tally(schedule=halving()), max_epochs=1).best_model_path)
    slim = torch.load(fit({"save_weights_only": True}, max_epochs=1).best_model_path)
    assert whole["lr_schedulers"][0]["_last_lr"] == [0.5] and "optimizer_states" not in slim


def test_save_on_exception():
    class Fails(Tally):
        def on_train_batch_start(self, batch, batch_idx):
            assert batch_idx < 2

    with pytest.raises(AssertionError):
        fit({"save_on_exception": True}, Fails(), batches=4)
    assert weights_in("saves") == [2]


@pytest.mark.parametrize("logged", [False, True])
def test_the_default_folder(tmp_path, logged):
    trainer = make_trainer(ModelCheckpoint(), max_epochs=1, logger=logged and CSVLogger(tmp_path, "run"))
    trainer.fit(Tally(), ones(1))
    assert (tmp_path / ("run/version_0" * logged) / "checkpoints/epoch=0-step=1.ckpt").exists()


def test_a_misspelt_monitor_lists_the_closest_name_first():
    model = Logs()
    with pytest.raises(MisconfigurationException, match=r"'scor'.*\['score', "):
        fit({"monitor": "scor"}, model)
    assert model.w == 1
    with pytest.warns(RuntimeWarning, match="scor"):
        fit({"monitor": "scor", "strict": False, "save_last": True})
    assert (names_in("saves"), weights_in("saves")) == (["last.ckpt"], [6])


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "auto"},
        {"save_top_k": -2},
        {"save_top_k": 2},
        {"save_last": "yes"},
        {"filename": "{epoch"},
        {"filename": "../up"},
        {"every_n_train_steps": -1},
        {"train_time_interval": 60},
        {"every_n_epochs": 1, "every_n_train_steps": 1},
    ],
    ids=str,
)
def test_bad_arguments_are_named(options):
    with pytest.raises(InvalidArgument, match=next(iter(options))):
        ModelCheckpoint(**options)
