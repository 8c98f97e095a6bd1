"""A small network with a backbone, on either library, and a check that a run resumes exactly from anywhere."""

import functools
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.kit import kit_for

OURS, THEIRS = BOTH = kit_for("truestep"), kit_for("lightning.pytorch")


def points(batches=2, **options):
    return DataLoader(torch.randn(batches * 4, 3, generator=torch.Generator().manual_seed(0)), 4, **options)


@functools.cache
def net_class(lib):
    class Net(lib.LightningModule):
        def __init__(self):
            super().__init__()
            self.backbone = nn.Sequential(nn.Linear(3, 6), nn.BatchNorm1d(6), nn.Dropout(0.2), nn.Linear(6, 5))
            self.head = nn.Linear(5, 4)

        def forward(self, batch):
            return self.head(self.backbone(batch).tanh())

        def training_step(self, batch, batch_idx):
            return (self(batch) - 1).square().mean()

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            self.log("score", self(batch).mean())

        test_step = validation_step

        def configure_optimizers(self):
            optimizer = torch.optim.Adam([value for value in self.parameters() if value.requires_grad], 0.05)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]

    return Net


def fit(kit, *callbacks, seed=0, ckpt_path=None, validate=False, model=None, batches=2, **flags):
    """Train for four epochs, and give the model."""
    torch.manual_seed(seed)
    model = model or net_class(kit.lib)()
    trainer = kit.make_trainer(*callbacks, **{"max_epochs": 4, **flags})
    trainer.fit(model, points(batches, shuffle=True), points(1) if validate else None, ckpt_path=ckpt_path)
    return model


def assert_same_weights(first, second, note=""):
    torch.testing.assert_close(
        dict(first.state_dict()), dict(second.state_dict()), rtol=0, atol=0, msg=lambda text: f"{note} {text}"
    )


def assert_parity(make, **options):
    assert_same_weights(*(fit(kit, make(kit.callbacks), **options) for kit in BOTH))


def saver(kit, folder="saved"):
    """Saves after every batch and every epoch."""

    def save(trainer, name):
        trainer.save_checkpoint(f"{folder}/{trainer.global_step:02}-{name}.ckpt")

    return kit.callbacks.LambdaCallback(
        on_train_batch_end=lambda trainer, module, outputs, batch, index: save(trainer, f"batch{index}"),
        on_train_epoch_end=lambda trainer, module: save(trainer, "epoch"),
    )


def assert_resumes_anywhere(make, **options):
    """From a checkpoint of any batch or epoch, a model with other initial weights ends on the same bits."""
    whole = fit(OURS, *make(), saver(OURS), **options)
    paths = sorted(Path("saved").iterdir())
    assert len(paths) >= 9
    for path in paths:
        resumed = fit(OURS, *make(), saver(OURS, "again"), seed=1, ckpt_path=path, **options)
        assert_same_weights(whole, resumed, path)
    return whole
