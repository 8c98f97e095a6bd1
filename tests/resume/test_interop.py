"""Lightning's checkpoints resume here, ours resume there, and files of earlier releases stay readable."""

import math
import signal
from functools import partial
from pathlib import Path

import lightning.pytorch as lightning
import pytest
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR
from torch.utils.data import DataLoader

import truestep
from tests.resume.kit import (
    Net,
    SizedStateful,
    Steps,
    Stream,
    at,
    every_step,
    inexact_notices,
    job,
    keeps_last,
    loader,
    read,
    shuffled,
    weights,
)
from tests.resume.make_fixture import FIXTURES, OPTIONS
from tests.resume.program import PERSISTENT
from tests.resume.program import stream as noisy_stream
from truestep.checkpoint.snapshot import FORMAT_VERSION


class Rewinding(SizedStateful):
    def __iter__(self):
        self.done %= self.batches
        return super().__iter__()


def stream():
    return DataLoader(Stream(), batch_size=4)


def model(library, manual=False, plateau=False):
    class Model(Steps, library.LightningModule):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            if not manual:
                return loss
            self.manual_backward(loss)
            for optimizer in self.optimizers():
                optimizer.step()
            self.zero_grad()

        def configure_optimizers(self):
            optimizers = [Steps.configure_optimizers(self) for _ in range(1 + manual)]
            if plateau:
                return optimizers, [{"scheduler": ReduceLROnPlateau(optimizers[0], patience=0), "monitor": "val_id"}]
            return optimizers, [] if manual else [StepLR(optimizers[0], 1, 0.5)]

    made = Model()
    made.automatic_optimization = not manual
    return made


def start(library, case, *hooks, **options):
    """Every file that the case's saver writes is kept, under its step."""
    settings = dict(CASES[case][1])
    saver = library.callbacks.ModelCheckpoint(
        f"ck-{library.__name__}", "{step}", auto_insert_metric_name=False, save_top_k=-1, **settings.pop("saver", {})
    )
    if settings.pop("scaled", False):
        scaler = torch.amp.GradScaler("cpu", 2.0**10, growth_interval=3)
        settings["plugins"] = [library.plugins.MixedPrecision("16-mixed", "cpu", scaler)]
    make = partial(model, library, settings.pop("manual", False), settings.pop("plateau", False))
    return job(saver, *hooks, make=make, library=library, **{**settings, **options})


STEPS = {"saver": {"every_n_train_steps": 2}}
CASES = {
    "step": (8, STEPS),
    "an epoch's last step": (6, STEPS),
    "step before a validation": (8, {**STEPS, "val": loader, "val_check_interval": 2}),
    "last step before a validation": (6, {**STEPS, "val": loader}),
    "validation": (9, {"val": loader, "val_check_interval": 3}),
    "an epoch's last validation": (6, {"val": loader, "val_check_interval": 3}),
    "epoch end": (6, {"val": loader}),
    "epoch end without validation": (12, {}),
    "accumulation": (4, {**STEPS, "accumulate_grad_batches": 2}),
    "stream": (8, {**STEPS, "data": stream}),
    "a stream's last step": (6, {**STEPS, "data": stream}),
    "plateau step before a validation": (12, {**STEPS, "val": loader, "plateau": True}),
    "manual": (16, {**STEPS, "manual": True}),
    "manual epoch end": (12, {"manual": True}),
    "scaler": (8, {**STEPS, "scaled": True}),
    "stateful loader": (8, {**STEPS, "data": Rewinding}),
}


@pytest.mark.parametrize("case", CASES)
def test_lightnings_checkpoint_resumes_here(case):
    step, whole = CASES[case][0], start(truestep, case)
    start(lightning, case)
    with inexact_notices() as notices:
        resumed = start(truestep, case, ckpt=f"ck-lightning.pytorch/{step}.ckpt")
    assert (resumed.global_step, resumed.current_epoch, weights(resumed)) == (whole.global_step, 3, weights(whole))
    owed = [
        (when, value) for when, value in whole.lightning_module.validations if when >= step + ("before" not in case)
    ]
    assert resumed.lightning_module.validations == owed
    assert resumed.precision_plugin.state_dict() == whole.precision_plugin.state_dict()
    assert len(notices) == 1 and "Lightning wrote" in notices[0]


def test_lightning_resumes_our_checkpoint_under_accumulation():
    whole = start(truestep, "accumulation")
    resumed = start(lightning, "accumulation", ckpt="ck-truestep/4.ckpt")
    assert (resumed.global_step, resumed.lightning_module.rates) == (9, whole.lightning_module.rates[8:])


@pytest.mark.parametrize("case", [case for case in CASES if case != "accumulation"])
def test_lightning_resumes_our_checkpoint_as_it_does_its_own(case):
    results = []
    for writer in (truestep, lightning):
        start(writer, case, max_steps=CASES[case][0] + 1)
        resumed = start(lightning, case, ckpt=f"ck-{writer.__name__}/{CASES[case][0]}.ckpt")
        module = resumed.lightning_module
        results.append(
            (module.fed, module.rates, module.validations, weights(module), resumed.precision_plugin.state_dict())
        )
    assert results[0] == results[1]


@pytest.mark.parametrize("limit", [{"max_epochs": 1}, {"max_steps": 6}], ids=str)
def test_lightnings_save_after_fit_resumes_here(limit):
    make = partial(model, truestep)
    job(make=partial(model, lightning), library=lightning, **limit).save_checkpoint("after.ckpt")
    resumed = job(make=make, ckpt="after.ckpt")
    assert (resumed.global_step, weights(resumed)) == (18, weights(job(make=make)))


@pytest.mark.parametrize("limit", [None, 1, 3])
@pytest.mark.parametrize("drop_last", [False, True])
def test_persistent_stream_gives_the_batches_that_it_gives_lightning(drop_last, limit):
    options = {"limit_train_batches": limit, "data": lambda: noisy_stream(21, drop_last=drop_last, **PERSISTENT)}
    assert weights(on(truestep, **options)) == weights(on(lightning, **options))


def test_both_write_the_same_keys():
    for library in (truestep, lightning):
        start(library, "scaler", max_steps=2)
    ours, theirs = read("ck-truestep/2.ckpt"), read("ck-lightning.pytorch/2.ckpt")
    assert set(ours) == {*theirs, "truestep"}
    assert set(ours["loops"]["fit_loop"]) == set(theirs["loops"]["fit_loop"])


def test_nan_after_resuming_lightnings_file_replaces_nothing():
    job(lightning.callbacks.ModelCheckpoint("ck", save_last=True), make=lambda: model(lightning), library=lightning)
    poison = at("on_train_batch_start", 19, lambda trainer: trainer.model.body[0].bias.data.fill_(math.nan))
    job(keeps_last(), poison, make=lambda: model(truestep), ckpt="last", max_epochs=4)
    assert read("ck/last.ckpt")["global_step"] == 18


def test_file_of_lightning_1_9_resumes():
    path = FIXTURES / "lightning-1.9.ckpt"
    assert read(path)["pytorch-lightning_version"] == "1.9.5"
    resumed = job(ckpt=path)
    assert (len(resumed.lightning_module.fed), resumed.global_step) == (10, 18)
    assert weights(resumed) == pytest.approx(weights(job()), abs=1e-5)  # Another machine wrote the file.
    assert Net.load_from_checkpoint(path).hparams == {"dropout": 0.0, "width": 8}


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_file_of_each_of_our_formats_resumes(version):
    whole = job(**OPTIONS)
    with inexact_notices() as notices:
        resumed = job(ckpt=FIXTURES / f"format-{version}.ckpt", **OPTIONS)
    assert (resumed.lightning_module.fed, notices) == (whole.lightning_module.fed[8:], [])
    assert weights(resumed) == pytest.approx(weights(whole), abs=1e-5)  # Another machine wrote the file.


@pytest.mark.parametrize("ckpt", ["ck/1.ckpt", "last"])
def test_newer_format_is_refused_by_name(ckpt):
    job(every_step(), max_steps=1)
    torch.save({**read("ck/1.ckpt"), "truestep": {"version": 99}}, "ck/1.ckpt")
    with pytest.raises(RuntimeError, match=rf"1\.ckpt has checkpoint format 99.*up to format {FORMAT_VERSION}"):
        job(every_step(), ckpt=ckpt)


def on(library, *hooks, **options):
    return job(*hooks, make=partial(model, library), library=library, **options)


@pytest.mark.parametrize("library", [truestep, lightning])
class TestDifferences:
    """Each holds here, and does not in Lightning."""

    def test_resume_inside_an_epoch_is_exact(self, library):
        whole = on(library, every_step(library=library), data=shuffled)
        resumed = on(library, every_step(library=library), data=shuffled, ckpt="ck/8.ckpt")
        assert (weights(resumed) == weights(whole)) == (library is truestep)

    def test_epoch_mean_covers_the_whole_epoch(self, library):
        on(library, every_step(library=library), crash=4)
        resumed = on(library, every_step(library=library), ckpt="ck/4.ckpt", max_epochs=1)
        assert (float(resumed.callback_metrics["train_id"]) == 11.5) == (library is truestep)

    def test_longer_run_finishes_the_cut_epoch(self, library):
        on(library, max_steps=4).save_checkpoint("cut.ckpt")
        assert (on(library, ckpt="cut.ckpt").lightning_module.fed[0][0] == 16) == (library is truestep)

    def test_last_finds_the_previous_start(self, library):
        for crash in (8, None):
            saver = library.callbacks.ModelCheckpoint(save_last=True)
            trainer = on(library, saver, logger=library.loggers.CSVLogger("."), ckpt="last", crash=crash)
        assert (len(trainer.lightning_module.fed) == 12) == (library is truestep)

    def test_nan_parameters_replace_nothing(self, library):
        poison = at("on_train_batch_start", 7, lambda t: t.model.body[0].bias.data.fill_(math.nan), library)
        on(library, library.callbacks.ModelCheckpoint("ck", save_last=True), poison)
        assert (read("ck/last.ckpt")["global_step"] == 6) == (library is truestep)

    def test_sigterm_saves_and_exits_with_143(self, library):
        sender = at("on_before_backward", 3, lambda trainer: signal.raise_signal(signal.SIGTERM), library)
        with pytest.raises(SystemExit) as ended:
            on(library, library.callbacks.ModelCheckpoint("ck"), sender)
        found = (ended.value.code, [read(path)["global_step"] for path in Path("ck").glob("*.ckpt")])
        assert (found == (143, [4])) == (library is truestep)
