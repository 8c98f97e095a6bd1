"""A training script for the launchers. It trains a weight to 8, with a mishap on the way if it is asked for one."""

import argparse
import importlib
import json
import os
import signal
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
parser.add_argument("--library", default="truestep")
parser.add_argument("--mishap", choices=["kill", "wait", "raise"])
parser.add_argument("--on", type=int, default=1)
parser.add_argument("--devices", type=int)
args = parser.parse_args()
lib = importlib.import_module(args.library)


class Model(lib.LightningModule):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros(()))

    def on_train_start(self):
        self.began_at = self.global_step
        Path(f"{self.global_rank}.pid").write_text(str(os.getpid()))

    def training_step(self, batch, batch_idx):
        if args.mishap and (self.global_step, self.global_rank, self.began_at) == (3, args.on, 0):
            Path("mishap").touch()
            if args.mishap == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(600 if args.mishap == "wait" else 0)
            raise ValueError("a bad sample")
        return -self.w * batch.mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


saver = lib.callbacks.ModelCheckpoint("saved", every_n_train_steps=1)
options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "callbacks": saver}
trainer, model = lib.Trainer(accelerator="cpu", devices=args.devices or "auto", max_steps=8, **options), Model()
trainer.fit(model, DataLoader(torch.ones(32)), ckpt_path="last")
report = [model.w.item(), model.began_at, trainer.world_size, trainer.node_rank, type(trainer).__module__.split(".")[0]]
Path(f"{trainer.global_rank}.json").write_text(json.dumps(report))
