"""A callback made of functions."""

from collections.abc import Callable
from typing import Any

from truestep.core.callback import Callback
from truestep.utilities.exceptions import InvalidArgument

_Hook = Callable[..., Any] | None


class LambdaCallback(Callback):
    """Each function given becomes the hook of that name, and takes that hook's arguments from `trainer` on."""

    def __init__(
        self,
        setup: _Hook = None,
        teardown: _Hook = None,
        on_fit_start: _Hook = None,
        on_fit_end: _Hook = None,
        on_sanity_check_start: _Hook = None,
        on_sanity_check_end: _Hook = None,
        on_train_batch_start: _Hook = None,
        on_train_batch_end: _Hook = None,
        on_train_epoch_start: _Hook = None,
        on_train_epoch_end: _Hook = None,
        on_validation_epoch_start: _Hook = None,
        on_validation_epoch_end: _Hook = None,
        on_test_epoch_start: _Hook = None,
        on_test_epoch_end: _Hook = None,
        on_validation_batch_start: _Hook = None,
        on_validation_batch_end: _Hook = None,
        on_test_batch_start: _Hook = None,
        on_test_batch_end: _Hook = None,
        on_train_start: _Hook = None,
        on_train_end: _Hook = None,
        on_validation_start: _Hook = None,
        on_validation_end: _Hook = None,
        on_test_start: _Hook = None,
        on_test_end: _Hook = None,
        on_exception: _Hook = None,
        on_save_checkpoint: _Hook = None,
        on_load_checkpoint: _Hook = None,
        on_before_backward: _Hook = None,
        on_after_backward: _Hook = None,
        on_before_optimizer_step: _Hook = None,
        on_before_zero_grad: _Hook = None,
        on_predict_start: _Hook = None,
        on_predict_end: _Hook = None,
        on_predict_batch_start: _Hook = None,
        on_predict_batch_end: _Hook = None,
        on_predict_epoch_start: _Hook = None,
        on_predict_epoch_end: _Hook = None,
    ) -> None:
        for name, hook in dict(locals()).items():
            if hook is not None and hook is not self:
                if not callable(hook):
                    raise InvalidArgument(f"`{name}` is a function or None, but received {hook!r}.")
                setattr(self, name, hook)
