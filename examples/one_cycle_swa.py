"""Find a learning rate, then train on scikit-learn's digits with one-cycle and stochastic weight averaging.

Saves two pictures: the rate finder's curve, and the rate of each step.
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset, random_split

import truestep as L
from truestep.callbacks import LearningRateMonitor, StochasticWeightAveraging
from truestep.loggers import CSVLogger
from truestep.tuner import Tuner


class Classifier(L.LightningModule):
    def __init__(self, lr=0.01):
        super().__init__()
        self.lr = lr
        self.net = nn.Sequential(nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 10))

    def training_step(self, batch, batch_idx):
        images, labels = batch
        return cross_entropy(self.net(images), labels)

    def test_step(self, batch, batch_idx):
        images, labels = batch
        self.log("accuracy", (self.net(images).argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=self.lr, momentum=0.9, weight_decay=5e-4)
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.lr, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": cycle, "interval": "step", "name": "rate"}}


def new_axes():
    return Figure(figsize=(7, 3.5), dpi=110, layout="constrained").subplots()


def plot_rates(rates, averaged_from, path):
    axes = new_axes()
    axes.axvspan(averaged_from, len(rates), color="C1", alpha=0.15, linewidth=0, label="weights are averaged")
    axes.plot(rates, label="rate of each step")
    axes.set(xlabel="Step", ylabel="Learning rate", title="One-cycle, then SWA", xlim=(0, len(rates)), ylim=(0, None))
    axes.legend()
    axes.figure.savefig(path)


def main(epochs=30, out="demo_runs/one_cycle_swa"):
    L.seed_everything(0)
    out = Path(out)
    out.mkdir(parents=True, exist_ok=True)
    images, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
    train, test = random_split(digits, [0.8, 0.2])
    model, loader = Classifier(), DataLoader(train, batch_size=32, shuffle=True)

    searcher = L.Trainer(max_epochs=epochs, logger=False)
    search = Tuner(searcher).lr_find(model, loader, min_lr=1e-5, max_lr=10)  # Sets `model.lr`.
    axes = new_axes()
    search.plot(suggest=True, ax=axes)
    axes.figure.savefig(out / "rate_finder.png")

    swa = StochasticWeightAveraging(swa_lrs=model.lr / 5, swa_epoch_start=0.6, annealing_epochs=max(epochs // 10, 1))
    monitor = LearningRateMonitor()
    logger = CSVLogger("demo_runs", name="one_cycle_swa")
    trainer = L.Trainer(max_epochs=epochs, callbacks=[swa, monitor], logger=logger, log_every_n_steps=1)
    trainer.fit(model, loader)
    plot_rates(monitor.lrs["rate"], swa.swa_start * len(loader), out / "one_cycle_swa.png")

    (scores,) = trainer.test(model, DataLoader(test, batch_size=128), verbose=False)
    print(f"Peak rate {model.lr:.3g}, {swa.n_averaged} epochs averaged, test accuracy {scores['accuracy']:.1%}.")
    print(f"The pictures are in {out}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--out", help="the folder for the pictures")
    main(**vars(parser.parse_args()))
