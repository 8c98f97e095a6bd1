"""Putting together the Trainer's callbacks and loggers."""

from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any

from truestep.callbacks import Callback, Checkpoint, ModelCheckpoint, ModelSummary, ProgressBar, TQDMProgressBar
from truestep.engine.hooks import overrides
from truestep.loggers import CSVLogger, Logger, TensorBoardLogger
from truestep.utilities.exceptions import InvalidArgument, MisconfigurationException
from truestep.utilities.rank_zero import rank_zero_info

SUMMARY_DEPTHS = {"top": 1, "full": -1, None: 0}


def as_list(given: Any, kind: type, name: str) -> list[Any]:
    items = (
        [] if given is None else list(given) if isinstance(given, Iterable) and not isinstance(given, kind) else [given]
    )
    for item in items:
        if not isinstance(item, kind):
            hint = f" Give an instance: `{item.__name__}(...)`." if isinstance(item, type) else ""
            raise InvalidArgument(f"`{name}` takes a {kind.__name__} or a list of them, but received {given!r}.{hint}")
    return items


def assemble_callbacks(given: list[Callback], checkpointing: bool, bar: bool, summary_depth: int) -> list[Callback]:
    """The user's callbacks, and the default ones that are enabled and not among them."""
    callbacks = list(given)
    for kind, enabled, switch, default in (
        (ProgressBar, bar, "enable_progress_bar", TQDMProgressBar),
        (ModelSummary, summary_depth != 0, None, lambda: ModelSummary(summary_depth)),
        (Checkpoint, checkpointing, "enable_checkpointing", ModelCheckpoint),
    ):
        present = [callback for callback in given if isinstance(callback, kind)]
        if present and not enabled and switch:
            raise InvalidArgument(f"`{switch}=False` contradicts the {type(present[0]).__name__} in `callbacks`.")
        if kind is ProgressBar and len(present) > 1:
            raise InvalidArgument(f"`callbacks` can hold one progress bar, but received {present}.")
        if enabled and not present:
            callbacks.append(default())
    return in_calling_order(callbacks)


def with_module_callbacks(callbacks: list[Callback], returned: Any) -> list[Callback]:
    """Add what `configure_callbacks` returned, in place of callbacks of the same class or a base of it."""
    brought = as_list(returned, Callback, "configure_callbacks")
    replaced = [
        old for old in callbacks if type(old) is not Callback and any(isinstance(b, type(old)) for b in brought)
    ]
    if names := sorted({type(old).__name__ for old in replaced}):
        rank_zero_info(f"The module's `configure_callbacks` replaces the Trainer's {', '.join(names)}.")
    return in_calling_order([old for old in callbacks if old not in replaced] + brought)


def in_calling_order(callbacks: list[Callback]) -> list[Callback]:
    keys = [callback.state_key for callback in callbacks if overrides(callback, "state_dict")]
    if shared := [key for key in keys if keys.count(key) > 1]:
        raise MisconfigurationException(
            f"Two callbacks would save their state under the key {shared[0]!r}. Remove one, or give their class a "
            "`state_key` that tells them apart."
        )
    return sorted(callbacks, key=lambda callback: (not callback._searches, isinstance(callback, Checkpoint)))


def assemble_loggers(given: Any, root: str) -> list[Logger]:
    if given is None or given is True:
        return [TensorBoardLogger(root) if find_spec("tensorboard") else CSVLogger(root)]
    return [] if given is False else as_list(given, Logger, "logger")
