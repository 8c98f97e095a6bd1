"""The least that trains: random data, and one linear layer."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from truestep.core import LightningDataModule, LightningModule

_SPLITS = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ("predict",)}


class RandomDataset(Dataset[Any]):
    """`length` rows of `size` numbers, drawn once."""

    def __init__(self, size: int, length: int) -> None:
        self.len, self.data = length, torch.randn(length, size)

    def __getitem__(self, index: int) -> Any:
        return self.data[index]

    def __len__(self) -> int:
        return self.len


class RandomDictDataset(RandomDataset):
    def __getitem__(self, index: int) -> Any:
        return {"a": self.data[index], "b": self.data[index] + 2}


class RandomIterableDataset(IterableDataset[Tensor]):
    """`count` rows of `size` numbers, drawn anew on each pass."""

    def __init__(self, size: int, count: int) -> None:
        self.size, self.count = size, count

    def __iter__(self) -> Iterator[Tensor]:
        return (torch.randn(self.size) for _ in range(self.count))


class RandomIterableDatasetWithLen(RandomIterableDataset):
    def __len__(self) -> int:
        return self.count


class _FourLoaders:
    def _loader(self, split: str) -> Any:
        return DataLoader(getattr(self, f"random_{split}"))

    def train_dataloader(self) -> Any:
        return self._loader("train")

    def val_dataloader(self) -> Any:
        return self._loader("val")

    def test_dataloader(self) -> Any:
        return self._loader("test")

    def predict_dataloader(self) -> Any:
        return self._loader("predict")


class BoringModel(_FourLoaders, LightningModule):
    """Learns to answer 1, and brings its own data."""

    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Linear(32, 2)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x)  # type: ignore[no-any-return]

    def loss(self, preds: Tensor, labels: Tensor | None = None) -> Tensor:
        return F.mse_loss(preds, torch.ones_like(preds) if labels is None else labels)

    def step(self, batch: Any) -> Tensor:
        return self.loss(self(batch))

    def training_step(self, batch: Any, batch_idx: int) -> Any:
        return {"loss": self.step(batch)}

    def validation_step(self, batch: Any, batch_idx: int) -> Any:
        return {"x": self.step(batch)}

    def test_step(self, batch: Any, batch_idx: int) -> Any:
        return {"y": self.step(batch)}

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, step_size=1)]

    def _loader(self, split: str) -> Any:
        return DataLoader(RandomDataset(32, 64))


class ManualOptimBoringModel(BoringModel):
    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch: Any, batch_idx: int) -> Any:
        optimizer, loss = self.optimizers(), self.step(batch)
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()
        return loss


class BoringDataModule(_FourLoaders, LightningDataModule):
    """A quarter of one random dataset for each split."""

    def __init__(self) -> None:
        super().__init__()
        self.random_full = RandomDataset(32, 256)

    def setup(self, stage: str) -> None:
        for split in _SPLITS[stage]:
            start = 64 * ("train", "val", "test", "predict").index(split)
            setattr(self, f"random_{split}", Subset(self.random_full, range(start, start + 64)))


class BoringDataModuleNoLen(_FourLoaders, LightningDataModule):
    """Streams that do not tell their length."""

    def setup(self, stage: str) -> None:
        for split in _SPLITS[stage]:
            count = {"train": 512, "val": 128, "test": 256, "predict": 64}[split]
            setattr(self, f"random_{split}", RandomIterableDataset(32, count))


class IterableBoringDataModule(_FourLoaders, LightningDataModule):
    """Two loaders for each split, one with a length and one without."""

    def setup(self, stage: str) -> None:
        for split in _SPLITS[stage]:
            count = {"train": 16, "val": 32, "test": 64, "predict": 128}[split]
            setattr(self, f"{split}_datasets", [RandomDataset(4, count), RandomIterableDataset(4, count)])

    def _loader(self, split: str) -> Any:
        return [DataLoader(dataset) for dataset in getattr(self, f"{split}_datasets")]


class DemoModel(LightningModule):
    """A model with two hyperparameters, for trying the command line."""

    def __init__(self, out_dim: int = 10, learning_rate: float = 0.02) -> None:
        super().__init__()
        self.l1, self.learning_rate = nn.Linear(32, out_dim), learning_rate

    def forward(self, x: Tensor) -> Tensor:
        return self.l1(x.flatten(1)).relu()  # type: ignore[no-any-return]

    def training_step(self, batch: Any, batch_nb: int) -> Any:
        return self(batch).sum()

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters(), lr=self.learning_rate)


class Net(nn.Module):
    """A convolutional classifier of 28 by 28 digits. Gives log-probabilities."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 32, 3), nn.Conv2d(32, 64, 3)
        self.dropout1, self.dropout2 = nn.Dropout(0.25), nn.Dropout(0.5)
        self.fc1, self.fc2 = nn.Linear(64 * 12 * 12, 128), nn.Linear(128, 10)

    def forward(self, x: Tensor) -> Tensor:
        features = self.dropout1(F.max_pool2d(self.conv2(self.conv1(x).relu()).relu(), 2)).flatten(1)
        return F.log_softmax(self.fc2(self.dropout2(self.fc1(features).relu())), dim=1)
