"""Which checkpoint a run takes, and that none is lost."""

import errno
import math
import multiprocessing
import os
import pickle
import resource
import shutil
import signal
import time
from functools import partial
from pathlib import Path

import pytest
import torch

from tests.checkpoint.test_remote_storage import bucket, folder, names, s3_endpoint, served  # noqa: F401
from tests.loggers.logs import content
from tests.resume.kit import QUIET, Crash, Net, at, die, every_step, job, keeps_last, loader, read, shuffled, weights
from truestep import Trainer
from truestep.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from truestep.checkpoint.storage import DamagedCheckpointError
from truestep.loggers import CSVLogger
from truestep.plugins.io import AsyncCheckpointIO, TorchCheckpointIO


class Worsening(Net):
    def validation_step(self, batch, batch_idx):
        self.log("val_id", float(self.current_epoch), batch_size=4)


def steps_in(directory="ck"):
    return {path.name: read(path)["global_step"] for path in Path(directory).glob("*.ckpt")}


def cut_off(path):
    Path(path).write_bytes(Path(path).read_bytes()[:2000])


def defaults(**options):
    """A start with the default saver, which keeps its files beside the logs."""
    return job(ModelCheckpoint(), logger=CSVLogger("."), **{"ckpt": "last", **options})


def test_last_continues_the_previous_starts_folder():
    for crash in (8, 14, None):
        trainer = defaults(crash=crash)
    assert os.listdir("lightning_logs") == ["version_0"]
    assert content(trainer.logger) == content(defaults(ckpt=None).logger)


@pytest.mark.parametrize(("make", "cause"), [(partial(Net, 0.5), "dropout"), (Worsening, "Net, not Worsening")])
def test_last_refuses_another_experiments_folder(make, cause):
    defaults(crash=8)
    with pytest.raises(RuntimeError, match=f"step=6.ckpt is of another experiment.*{cause}"):
        defaults(make=make)


def test_last_looks_past_another_experiment():
    defaults(crash=8)
    defaults(make=partial(Net, 0.5), ckpt=None)
    assert defaults().ckpt_path.endswith("version_0/checkpoints/epoch=0-step=6.ckpt")


def test_last_is_the_latest_and_best_is_the_best():
    trainer = job(keeps_last(monitor="val_id"), make=Worsening, val=loader)
    assert steps_in() == {"epoch=0-step=6.ckpt": 6, "last.ckpt": 18}
    for keyword, name in (("best", "epoch=0-step=6.ckpt"), ("last", "last.ckpt")):
        trainer.validate(trainer.lightning_module, loader(), ckpt_path=keyword, verbose=False)
        assert Path(trainer.ckpt_path).name == name
        assert torch.equal(trainer.lightning_module.body[0].bias, read(f"ck/{name}")["state_dict"]["body.0.bias"])


@pytest.mark.parametrize(
    ("ckpt", "error", "message"),
    [("best", ValueError, "saved nothing"), ("last", FileNotFoundError, "no checkpoint"), ("x", OSError, "x")],
)
def test_nothing_to_evaluate(ckpt, error, message):
    with pytest.raises(error, match=message):
        Trainer(**QUIET, logger=False).validate(Net(), loader(), ckpt_path=ckpt)


def test_last_falls_back_past_a_damaged_file_and_raises_when_all_are():
    job(keeps_last(save_top_k=-1), crash=12)
    cut_off("ck/last.ckpt")
    with pytest.warns(UserWarning, match=r"can be used is .*step=12.ckpt.*last.ckpt"):
        assert len(job(keeps_last(save_top_k=-1), ckpt="last").lightning_module.fed) == 6
    assert steps_in()["last.ckpt"] == 18
    for path in Path("ck").iterdir():
        cut_off(path)
    with pytest.raises(RuntimeError, match="none to use"):
        job(keeps_last(), ckpt="last")


def test_last_goes_by_the_order_of_saving_not_by_file_times_or_clocks(monkeypatch):
    job(every_step(), crash=3)
    now = time.time
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: now() - 3600)
        job(every_step(), ckpt="last", crash=5)
    os.utime("ck/1.ckpt")
    assert Path(job(every_step(), ckpt="last", max_steps=6).ckpt_path).name == "5.ckpt"


def test_resuming_an_older_file_leaves_the_runs_log_alone():
    first = job(every_step(), logger=CSVLogger("."))
    rows = content(first.logger)
    branch = job(every_step("branch"), logger=CSVLogger("."), ckpt="ck/7.ckpt", max_epochs=2)
    assert (content(first.logger), branch.logger.version) == (rows, 1)


class Payload:
    def __reduce__(self):
        return open, ("marker", "w")


def flip_a_bit(path):
    data = bytearray(Path(path).read_bytes())
    data[data.index(read(path)["state_dict"]["body.0.weight"].numpy().tobytes()) + 3] ^= 0x40
    Path(path).write_bytes(data)


@pytest.mark.parametrize(
    ("spoil", "error", "cause"),
    [
        (cut_off, DamagedCheckpointError, ""),
        (flip_a_bit, DamagedCheckpointError, ""),
        (lambda path: Path(path).write_text("<html>"), DamagedCheckpointError, ""),
        (lambda path: torch.save(torch.ones(2), path), RuntimeError, ""),
        (lambda path: torch.save(Net().state_dict(), path), RuntimeError, "bare weights"),
        (lambda path: torch.save({**read(path), "extra": Payload()}, path), pickle.UnpicklingError, "open"),
        (lambda path: job(max_steps=1).save_checkpoint(path, weights_only=True), KeyError, "only weights"),
        (lambda path: job(make=partial(Net, width=3), max_steps=1).save_checkpoint(path), RuntimeError, "body.0"),
    ],
    ids=["cut off", "flipped bit", "text", "tensor", "state dict", "code", "weights only", "another model"],
)
def test_unusable_file_is_refused_by_name(spoil, error, cause):
    job(max_steps=1).save_checkpoint("given.ckpt")
    spoil("given.ckpt")
    with pytest.raises(error, match=f"(?s)given.ckpt.*{cause}"):
        job(ckpt="given.ckpt")
    assert not Path("marker").exists()


def test_state_of_another_kind_of_optimizer_is_refused_by_name():
    class UsesAdam(Net):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    job(make=UsesAdam, max_steps=1).save_checkpoint("adam.ckpt")
    job(max_steps=1).save_checkpoint("sgd.ckpt")
    for make, path in ((Net, "adam.ckpt"), (UsesAdam, "sgd.ckpt")):
        with pytest.raises(ValueError, match=path):
            job(make=make, ckpt=path)


class Improving(Net):
    def validation_step(self, batch, batch_idx):
        self.log("val_id", -float(self.current_epoch), batch_size=4)


@pytest.mark.parametrize("relocate", [shutil.move, shutil.copytree])
def test_moved_folder_keeps_its_ranking_and_nothing_outside_it_is_deleted(relocate):
    options = {"make": Improving, "val": loader, "ckpt": "last"}
    job(keeps_last("old", monitor="val_id", save_top_k=2), crash=12, **options)
    before = steps_in("old")
    relocate("old", "new")
    job(saver := keeps_last("new", monitor="val_id", save_top_k=2), **options)
    assert steps_in("new") == {"epoch=1-step=12.ckpt": 12, "epoch=2-step=18.ckpt": 18, "last.ckpt": 18}
    assert {Path(path).parent.name for path in saver.best_k_models} == {"new"}
    assert steps_in("old") == ({} if relocate is shutil.move else before)


def test_file_resumed_from_is_never_deleted():
    job(ModelCheckpoint("ck"), crash=6)
    job(ModelCheckpoint("ck"), ckpt="last")
    assert sorted(steps_in().values()) == [6, 18]


def test_metric_name_cannot_steer_a_file_out_of_its_folder():
    class Escapes(Net):
        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            self.log("../../loss", 1.0, batch_size=4)

    job(saver := ModelCheckpoint("a/b/ck", "{../../loss}"), make=Escapes, val=loader, max_epochs=1)
    assert Path(saver.best_model_path).resolve(strict=True).is_relative_to(Path("a/b/ck").resolve())


def poison(trainer):
    trainer.lightning_module.body[0].bias.data.fill_(math.nan)


@pytest.mark.parametrize("options", [{}, {"monitor": "val_id"}, {"every_n_train_steps": 6}])
def test_nan_parameters_replace_and_evict_nothing(options):
    with pytest.warns(UserWarning, match="gone NaN"):
        job(keeps_last(**options), at("on_train_batch_start", 7, poison), make=Improving, val=loader)
    assert steps_in() == {"epoch=0-step=6.ckpt": 6, "last.ckpt": 6}


def test_nan_replaces_no_file_of_an_earlier_run():
    job(keeps_last(enable_version_counter=False))
    job(keeps_last(enable_version_counter=False), at("on_train_batch_start", 0, poison))
    assert not read("ck/last.ckpt")["state_dict"]["body.0.bias"].isnan().any()


def test_last_file_goes_on_under_another_interval():
    job(keeps_last(every_n_train_steps=2, save_top_k=0), crash=8)
    job(keeps_last(every_n_train_steps=3, save_top_k=0), ckpt="ck/last.ckpt")
    assert steps_in() == {"last.ckpt": 18}


def test_nan_from_inside_a_step_replaces_nothing():
    failing = at("on_after_backward", 6, lambda trainer: (poison(trainer), die(trainer)))
    job(keeps_last(save_on_exception=True), failing, crash=99)
    assert not read("ck/last.ckpt")["state_dict"]["body.0.bias"].isnan().any()


def test_last_passes_over_a_rescue_with_nan():
    job(keeps_last(), OnExceptionCheckpoint("ck"), at("on_train_batch_start", 7, poison), crash=9)
    with pytest.warns(UserWarning, match="on_exception.ckpt has NaN"):
        assert weights(job(keeps_last(), OnExceptionCheckpoint("ck"))) == weights(job())


class FailsAt(TorchCheckpointIO):
    def __init__(self, step):
        self.step = step

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        if checkpoint["global_step"] == self.step:
            raise OSError(errno.ENOSPC, "No space left on device", path)
        super().save_checkpoint(checkpoint, path, storage_options)


@pytest.mark.parametrize("step", [12, 18])
@pytest.mark.parametrize("wrap", [lambda io: io, AsyncCheckpointIO], ids=["direct", "background"])
def test_failed_save_raises_in_the_run_and_keeps_the_earlier_files(wrap, step):
    with pytest.raises(OSError, match="No space"):
        job(keeps_last(), plugins=[wrap(FailsAt(step))])
    assert list(steps_in().values()) == [step - 6] * 2
    assert weights(job(keeps_last(), ckpt="last")) == weights(job())


def test_reading_the_best_path_waits_for_a_background_save():
    class Slow(TorchCheckpointIO):
        def save_checkpoint(self, *args, **kwargs):
            time.sleep(0.05)
            super().save_checkpoint(*args, **kwargs)

    found, saver = [], ModelCheckpoint("ck")
    reader = at("on_train_batch_start", 6, lambda trainer: found.append(read(saver.best_model_path)["global_step"]))
    job(saver, reader, plugins=[AsyncCheckpointIO(Slow())], max_epochs=2)
    assert (found, list(steps_in().values())) == ([6], [12])


def test_death_between_the_files_of_one_save_is_made_good():
    class DiesCopying(TorchCheckpointIO):
        def copy_checkpoint(self, checkpoint, source, target):
            if checkpoint["global_step"] == 18:
                raise Crash
            super().copy_checkpoint(checkpoint, source, target)

    job(keeps_last(), plugins=[DiesCopying()], crash=99)
    job(keeps_last(), ckpt="last")
    assert steps_in() == {"epoch=2-step=18.ckpt": 18, "last.ckpt": 18}


@pytest.mark.parametrize(("handler", "code"), [(signal.SIG_DFL, -signal.SIGXFSZ), (signal.SIG_IGN, errno.EFBIG)])
def test_kill_or_full_disk_in_the_middle_of_a_save(handler, code):
    wide = partial(Net, width=5000)

    def cap_file_size(trainer):
        signal.signal(signal.SIGXFSZ, handler)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (65536, 65536))

    def train():
        try:
            job(keeps_last(save_top_k=0, every_n_train_steps=1), at("on_after_backward", 1, cap_file_size), make=wide)
        except OSError as error:
            os._exit(error.errno if "last.ckpt" in str(error) else 1)

    process = multiprocessing.get_context("fork").Process(target=train)
    process.start()
    process.join()
    assert (process.exitcode, steps_in()) == (code, {"last.ckpt": 1})


def test_denied_save_raises_with_the_files_name(monkeypatch):
    trainer = job(keeps_last(), max_epochs=1)

    def refuse(*args, **kwargs):  # Mode bits do not bind the superuser.
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(os, "replace", refuse)
    with pytest.raises(PermissionError, match=r"last\.ckpt"):
        trainer.save_checkpoint("ck/last.ckpt")
    assert steps_in()["last.ckpt"] == 6


@pytest.mark.parametrize("background", [False, True])
def test_run_on_remote_storage(folder, background):  # noqa: F811
    for crash in (8, None):
        plugins = [AsyncCheckpointIO()] * background
        trainer = job(keeps_last(folder), data=shuffled, ckpt="last", crash=crash, plugins=plugins)
    assert (len(trainer.lightning_module.fed), weights(trainer)) == (12, weights(job(data=shuffled)))
    assert names(folder) == ["epoch=2-step=18.ckpt", "last.ckpt"]


def test_last_is_the_newest_of_remote_files_saved_within_a_second(folder):  # noqa: F811
    job(every_step(folder), crash=4)
    assert job(every_step(folder), ckpt="last", max_steps=4).ckpt_path == f"{folder}/4.ckpt"


def test_resume_over_http(served):  # noqa: F811
    job(every_step(), data=shuffled, crash=4)
    assert weights(job(every_step("on"), data=shuffled, ckpt=f"{served}/ck/4.ckpt")) == weights(job(data=shuffled))
