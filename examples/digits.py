"""Train a small network on scikit-learn's handwritten digits, then test its best checkpoint."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset, random_split

import truestep as L
from truestep.callbacks import EarlyStopping, ModelCheckpoint
from truestep.loggers import CSVLogger


class Digits(L.LightningDataModule):
    def setup(self, stage):
        images, labels = load_digits(return_X_y=True)
        data = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
        self.train, self.val, self.test = random_split(data, [0.7, 0.15, 0.15], torch.Generator().manual_seed(0))

    def train_dataloader(self):
        return DataLoader(self.train, batch_size=32, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val, batch_size=128)

    def test_dataloader(self):
        return DataLoader(self.test, batch_size=128)


class Classifier(L.LightningModule):
    def __init__(self, width=24, lr=3e-3):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(
            nn.Unflatten(1, (1, 8, 8)),
            nn.Conv2d(1, width, 3),
            nn.ReLU(),
            nn.Conv2d(width, width, 3),
            nn.ReLU(),
            nn.Flatten(),
            nn.Dropout(0.3),
            nn.Linear(width * 16, 10),
        )

    def training_step(self, batch, batch_idx):
        images, labels = batch
        loss = cross_entropy(self.net(images), labels)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.score(batch, "val")

    def test_step(self, batch, batch_idx):
        self.score(batch, "test")

    def score(self, batch, stage):
        images, labels = batch
        logits = self.net(images)
        self.log(f"{stage}_loss", cross_entropy(logits, labels), prog_bar=True)
        self.log(f"{stage}_accuracy", (logits.argmax(1) == labels).float().mean(), prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)


def main():
    L.seed_everything(0)
    best = ModelCheckpoint(monitor="val_loss", save_top_k=3, filename="{epoch:02d}-{val_loss:.3f}")
    trainer = L.Trainer(
        max_epochs=100,
        callbacks=[best, EarlyStopping("val_loss", patience=5)],
        logger=CSVLogger("demo_runs", name="digits"),
        log_every_n_steps="20 steps",
    )
    data = Digits()
    trainer.fit(Classifier(), data)
    (scores,) = trainer.test(Classifier.load_from_checkpoint(best.best_model_path), data)
    print(f"Test accuracy {scores['test_accuracy']:.1%} with {best.best_model_path}")


if __name__ == "__main__":
    main()
