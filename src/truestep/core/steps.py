"""The methods through which a module says how it trains and evaluates, with their defaults."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from truestep.engine.hooks import default_hooks
from truestep.runtime.containers import batch_size
from truestep.utilities.exceptions import MisconfigurationException


@default_hooks
class StepHooks(nn.Module):
    """The loops do what these defaults do without calling them, so only an override costs a call."""

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """Takes `(batch, batch_idx)`. Returns the loss, a dict with it under "loss", or None to skip the batch."""
        raise MisconfigurationException(f"{type(self).__name__} has no `training_step` method.")

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        """Takes `(batch, batch_idx)`, and `dataloader_idx` when there are several loaders."""

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        """Takes `(batch, batch_idx)`, and `dataloader_idx` when there are several loaders."""

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        """Takes the arguments of `test_step`, and returns the batch's predictions. The default calls `forward`."""
        return self(args[0] if args else kwargs["batch"])

    def configure_optimizers(self) -> Any:
        """Returns the optimizers, and perhaps their schedulers."""
        raise MisconfigurationException(f"{type(self).__name__} has no `configure_optimizers` method.")

    def count_samples(self, batch: Any) -> Any:
        """The samples in a batch. The default is the first dimension of its first tensor."""
        return batch_size(batch)

    def count_tokens(self, batch: Any) -> Any:
        """The tokens in a batch. Write it to give intervals and limits in tokens."""
        raise MisconfigurationException(f"{type(self).__name__} has no `count_tokens` method.")

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        loss.backward(*args, **kwargs)

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
        optimizer.zero_grad()

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Callable[[], Any] | None = None
    ) -> None:
        """Make the update. The closure runs the window's last batch, so an override must call it or pass it on."""
        optimizer.step(closure=optimizer_closure)

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        clip: Any = self.clip_gradients
        clip(optimizer, gradient_clip_val=gradient_clip_val, gradient_clip_algorithm=gradient_clip_algorithm)

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        """Step a scheduler that is due. `metric` is the monitored value for a plateau scheduler, and else None."""
        scheduler.step(*(() if metric is None else (metric,)))

    def on_validation_model_zero_grad(self) -> None:
        """Free the gradients before a validation in the middle of training."""
        self.zero_grad()

    def on_validation_model_eval(self) -> None:
        self.eval()

    def on_test_model_eval(self) -> None:
        self.eval()

    def on_predict_model_eval(self) -> None:
        self.eval()

    def on_validation_model_train(self) -> None:
        """Without an override, each submodule gets back the mode that it had."""
        self.train()

    def on_test_model_train(self) -> None:
        """Without an override, each submodule gets back the mode that it had."""
        self.train()
