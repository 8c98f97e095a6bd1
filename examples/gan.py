"""Train a GAN on scikit-learn's handwritten digits, with two optimizers and manual optimization.

Saves a picture of generated digits, one column for each class.
"""

import argparse
from pathlib import Path

import torch
from matplotlib.image import imsave
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import one_hot, pad, softplus
from torch.utils.data import DataLoader, TensorDataset

import truestep as L
from truestep.loggers import CSVLogger


def network(inputs, width, outputs):
    layers = nn.Linear(inputs, width), nn.LeakyReLU(0.2), nn.Linear(width, width), nn.LeakyReLU(0.2)
    return nn.Sequential(*layers, nn.Linear(width, outputs))


class GAN(L.LightningModule):
    """Both networks are told which digit an image should show."""

    def __init__(self, noise=16, width=128, lr=1e-3):
        super().__init__()
        self.save_hyperparameters()
        self.automatic_optimization = False
        self.generator, self.discriminator = network(noise + 10, width, 64), network(64 + 10, width, 1)

    def forward(self, labels):
        noise = torch.randn(len(labels), self.hparams.noise, device=self.device)
        return self.generator(torch.cat([noise, 3 * one_hot(labels, 10)], 1)).sigmoid()

    def realness(self, images, labels):
        return self.discriminator(torch.cat([images, one_hot(labels, 10)], 1))

    def training_step(self, batch, batch_idx):
        images, labels = batch
        of_generator, of_discriminator = self.optimizers()
        with self.toggled_optimizer(of_discriminator):  # Only this optimizer's parameters need gradients inside.
            loss = softplus(-self.realness(images, labels)) + softplus(self.realness(self(labels), labels))
            self.update(of_discriminator, "discriminator_loss", loss.mean())
        with self.toggled_optimizer(of_generator):
            self.update(of_generator, "generator_loss", softplus(-self.realness(self(labels), labels)).mean())

    def update(self, optimizer, name, loss):
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()
        self.log(name, loss, prog_bar=True)

    def configure_optimizers(self):
        parts = self.generator, self.discriminator
        return [torch.optim.Adam(part.parameters(), self.hparams.lr, betas=(0.5, 0.999)) for part in parts]


def main(epochs=150, out="demo_runs/gan"):
    L.seed_everything(0)
    images, labels = load_digits(return_X_y=True)
    images, labels = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    model = GAN()
    trainer = L.Trainer(max_epochs=epochs, logger=CSVLogger(out, name=""), log_every_n_steps="1 epoch")
    trainer.fit(model, DataLoader(TensorDataset(images, labels), batch_size=64, shuffle=True))

    wanted = torch.arange(10).repeat(50)
    with torch.no_grad():
        made = model(wanted)
    recognised = (labels[torch.cdist(made, images).argmin(1)] == wanted).float().mean()
    sheet = pad(made[:60].reshape(6, 10, 8, 8), (1, 1, 1, 1)).transpose(1, 2).reshape(60, 100)
    picture = Path(out, "digits.png")
    imsave(picture, sheet.repeat_interleave(8, 0).repeat_interleave(8, 1), cmap="gray_r")
    print(f"{recognised:.0%} of the generated digits are nearest to a real one of their class. See {picture}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--out", help="the folder for the logs, the checkpoint and the picture")
    main(**vars(parser.parse_args()))
