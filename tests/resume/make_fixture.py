"""Writes the checkpoints in fixtures/. From the project's root:

python -m tests.resume.make_fixture                  # our present format; never rewrite a released format's file
python -m tests.resume.make_fixture lightning-1.9    # with pytorch-lightning 1.9 importable
"""

import shutil
import sys
import tempfile
from contextlib import chdir
from functools import partial
from pathlib import Path

import torch

from tests.resume.kit import Net, Steps, job, keeps_last, loader, shuffled
from truestep.checkpoint.snapshot import FORMAT_VERSION

FIXTURES = Path(__file__).with_name("fixtures")
OPTIONS = {"make": partial(Net, 0.3), "data": shuffled, "val": loader, "accumulate_grad_batches": 2}
STEP = 4


def ours():
    # A memory:// folder keeps the paths of this machine out of the file.
    trainer = job(saver := keeps_last("memory://fixture", every_n_train_steps=STEP), crash=STEP, **OPTIONS)
    checkpoint = trainer.strategy.checkpoint_io.load_checkpoint(saver.last_model_path)
    torch.save(checkpoint, FIXTURES / f"format-{FORMAT_VERSION}.ckpt")


def lightning_1_9():
    import pytorch_lightning as pl

    assert pl.__version__.startswith("1.9."), pl.__version__

    class Model(Steps, pl.LightningModule):
        pass

    pl.seed_everything(7)
    saver = pl.callbacks.ModelCheckpoint("memory://fixture", every_n_train_steps=8)
    trainer = pl.Trainer(max_steps=9, logger=False, callbacks=[saver], enable_progress_bar=False)
    trainer.fit(Model(), loader())
    with saver._fs.open(saver.best_model_path) as source, open(FIXTURES / "lightning-1.9.ckpt", "wb") as target:
        shutil.copyfileobj(source, target)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        lightning_1_9() if sys.argv[1:] == ["lightning-1.9"] else ours()
