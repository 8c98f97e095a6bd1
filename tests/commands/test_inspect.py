import re
import shutil
from pathlib import Path

import lightning.pytorch as lightning
import pytest
import torch
from torch.utils.data import DataLoader

import truestep
from truestep.commands.main import main


class Marker:
    """Loading it with pickle would make a file."""

    def __reduce__(self):
        return Path.touch, (Path("ran"),)


class Config:
    def __init__(self):
        self.depth = 3


def train(library=truestep, callbacks=(), steps=6, **hyperparameters):
    class Model(library.LightningModule):
        def __init__(self, **hyperparameters):
            super().__init__()
            self.save_hyperparameters()
            self.layer, self.twin = torch.nn.Linear(100, 10), torch.nn.Linear(100, 10, bias=False)
            self.twin.weight = self.layer.weight
            self.register_buffer("sign", torch.full((50,), 1234.5))

        def training_step(self, batch, index):
            return self.layer(batch).sum()

        def validation_step(self, batch, index):
            self.log("val_loss", 0.25)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), momentum=0.9)

    saver = library.callbacks.ModelCheckpoint("out", "best", monitor="val_loss")
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = library.Trainer(max_steps=steps, callbacks=[saver, *callbacks], **quiet)
    loader = DataLoader(torch.ones(8, 100), batch_size=2)
    trainer.fit(Model(**hyperparameters), loader, loader)
    trainer.save_checkpoint("end.ckpt")
    return trainer


@pytest.fixture
def inspect(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        assert main(["inspect", *arguments]) == status
        printed = capsys.readouterr()
        return dict(re.findall(r"^  (.+?)  +(.*)$", printed.out, re.MULTILINE)) or printed.err

    return run


def test_position_scores_hyperparameters_and_sizes(inspect):
    train(lr=0.5)
    rows = inspect("end.ckpt")
    assert (rows["epoch"], rows["global_step"], rows["samples"]) == ("2", "6", "12")
    assert rows["stands"] == "after 2 batches of epoch 1"
    assert (rows["val_loss"], rows["lr"]) == ("0.25", "0.5")
    assert rows["best val_loss"] == f"0.25 in {Path('out/best.ckpt').resolve()}"
    assert rows["state_dict"] == "4.24 kB: 1,060 values in 3 tensors (float32)"
    assert rows["optimizer_states"].startswith("4.04 kB")
    assert rows["integrity"].startswith("whole")
    assert rows["resumes"] == "exactly, given the same code and data, a world size of 1, num_workers=0"
    assert inspect("out/best.ckpt")["stands"] == "at an epoch's end"


def test_what_does_not_resume_exactly(inspect):
    class InsideStep(truestep.Callback):
        def on_after_backward(self, trainer, module):
            trainer.save_checkpoint("inside.ckpt")

    train(callbacks=[InsideStep()]).save_checkpoint("weights.ckpt", weights_only=True)
    assert inspect("weights.ckpt")["resumes"] == "no: it holds only weights"
    assert "not exactly: it was taken inside a step" in inspect("inside.ckpt")["resumes"]
    checkpoint = torch.load("end.ckpt")
    checkpoint["truestep"]["world_size"] = 2  # As after an exception, when the other rank gives no state.
    torch.save(checkpoint, "alone.ckpt")
    assert "not exactly: one of its 2 ranks saved it alone" in inspect("alone.ckpt")["resumes"]
    train(lightning, lr=0.5)
    rows = inspect("end.ckpt")
    assert "not exactly" in rows["resumes"]
    assert (rows["written by"], rows["global_step"], rows["lr"]) == (f"Lightning {lightning.__version__}", "6", "0.5")


def test_objects_are_named_and_not_built_and_text_stays_text(inspect):
    train()
    checkpoint = torch.load("end.ckpt")
    checkpoint["hyper_parameters"] = {"marker": Marker(), "config": Config(), "a\x1b[2J\nb": 1}
    torch.save(checkpoint, "objects.ckpt")
    rows = inspect("objects.ckpt")
    assert not Path("ran").exists()
    assert rows["config"] == f"<{__name__}.Config>"
    assert "Config" in rows["needs weights_only=False for"]
    assert rows[r"a\x1b[2J\nb"] == "1"


def test_a_flipped_bit_in_a_tensor_is_found_unless_quick(inspect):
    train()
    content = bytearray(Path("end.ckpt").read_bytes())
    content[content.index(torch.full((50,), 1234.5).numpy().tobytes())] ^= 1
    Path("end.ckpt").write_bytes(content)
    rows = inspect("end.ckpt", status=1)
    assert rows["integrity"].startswith("DAMAGED") and rows["resumes"] == "no: it is damaged"
    assert "not checked" in inspect("end.ckpt", "--quick")["integrity"]


def test_a_folder_with_meta(inspect):
    train()
    Path("sharded").mkdir()
    shutil.copy("end.ckpt", "sharded/meta.pt")
    rows = inspect("sharded")
    assert rows["global_step"] == "6" and "shards were not read" in rows["integrity"]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "No such file"),
        (Path.mkdir, "is a folder"),
        (Path.touch, "it is empty"),
        (lambda path: path.write_text("epoch,step"), "starts with b'epoch,step'"),
        (lambda path: torch.save({"weight": 1}, path), "no checkpoint of a Trainer"),
        (lambda path: torch.save({"state_dict": {}, "callbacks": 3}, path), "not their usual contents"),
        (lambda path: torch.save({"truestep": {"version": 99}}, path), "Upgrade truestep"),
        (lambda path: (torch.save({}, path), path.write_bytes(path.read_bytes()[:-30])), "end is missing"),
    ],
)
def test_an_unreadable_file_is_named_with_the_cause(inspect, make, cause):
    make(Path("bad.ckpt"))
    message = inspect("bad.ckpt", status=1)
    assert "bad.ckpt" in message and cause in message
