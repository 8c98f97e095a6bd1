"""The base class of callbacks that save."""

from truestep.core.callback import Callback


class Checkpoint(Callback):
    """Its batch, validation and epoch end hooks are called last at their boundary, when the state is whole."""

    _saves = _monitors = True
