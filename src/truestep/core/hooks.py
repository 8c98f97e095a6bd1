"""The hooks of modules and datamodules, with their defaults."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from truestep.engine.hooks import default_hooks
from truestep.runtime.containers import move_data_to_device
from truestep.utilities.exceptions import MisconfigurationException


@default_hooks
class DataHooks:
    """Where the data comes from, and how a batch reaches the device."""

    prepare_data_per_node = True
    allow_zero_length_dataloader_with_multiple_devices = False

    def prepare_data(self) -> None:
        """Download or write data. It runs in one process of each node, so set no attributes here."""

    def setup(self, stage: str) -> None:
        """A call to fit, validate, test or predict begins, in every process."""

    def teardown(self, stage: str) -> None:
        """A call to fit, validate, test or predict has ended."""

    def train_dataloader(self) -> Any:
        """The training data: an iterable, or lists and dicts of them."""
        raise MisconfigurationException(f"{type(self).__name__} has no `train_dataloader` method.")

    def val_dataloader(self) -> Any:
        """The validation data: an iterable, or lists and dicts of them."""
        raise MisconfigurationException(f"{type(self).__name__} has no `val_dataloader` method.")

    def test_dataloader(self) -> Any:
        """The test data: an iterable, or lists and dicts of them."""
        raise MisconfigurationException(f"{type(self).__name__} has no `test_dataloader` method.")

    def predict_dataloader(self) -> Any:
        """The prediction data: an iterable, or lists and dicts of them."""
        raise MisconfigurationException(f"{type(self).__name__} has no `predict_dataloader` method.")

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Change a batch before it is moved."""
        return batch

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """Move a batch that the default cannot look into."""
        return move_data_to_device(batch, device)

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Change a batch on the device."""
        return batch


@default_hooks
class CheckpointHooks:
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add to the checkpoint before it is written."""

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Read from or change the checkpoint, before its weights are loaded."""


@default_hooks
class ModelHooks:
    """The module's counterparts of the hooks of `Callback`. Each runs after the callbacks'."""

    def configure_model(self) -> None:
        """Build or wrap layers. It runs at the start of every call, so it must do nothing the second time."""

    def on_fit_start(self) -> None: ...

    def on_fit_end(self) -> None: ...

    def on_train_start(self) -> None: ...

    def on_train_epoch_start(self) -> None: ...

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> int | None:
        """Return -1 to end the epoch without training on this batch."""
        return None

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None: ...

    def on_train_epoch_end(self) -> None: ...

    def on_train_end(self) -> None: ...

    def on_validation_start(self) -> None: ...

    def on_validation_epoch_start(self) -> None: ...

    def on_validation_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None: ...

    def on_validation_batch_end(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None: ...

    def on_validation_epoch_end(self) -> None: ...

    def on_validation_end(self) -> None: ...

    def on_test_start(self) -> None: ...

    def on_test_epoch_start(self) -> None: ...

    def on_test_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None: ...

    def on_test_batch_end(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None: ...

    def on_test_epoch_end(self) -> None: ...

    def on_test_end(self) -> None: ...

    def on_predict_start(self) -> None: ...

    def on_predict_epoch_start(self) -> None: ...

    def on_predict_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None: ...

    def on_predict_batch_end(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None: ...

    def on_predict_epoch_end(self) -> None: ...

    def on_predict_end(self) -> None: ...

    def on_before_zero_grad(self, optimizer: Optimizer) -> None: ...

    def on_before_backward(self, loss: Tensor) -> None: ...

    def on_after_backward(self) -> None: ...

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None: ...
