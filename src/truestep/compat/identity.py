"""Answering to Lightning's names in pickles and in `logging`."""

import logging
from collections.abc import Iterator
from importlib import import_module

from truestep import callbacks, loggers
from truestep.callbacks.early_stopping import EarlyStoppingReason
from truestep.compat.table import sources_of
from truestep.engine.states import RunningStage, TrainerFn, TrainerState, TrainerStatus
from truestep.utilities.parsing import AttributeDict
from truestep.utilities.rank_zero import log

_HALVES = {
    "lightning": {"pytorch": "lightning.pytorch", "fabric": "lightning.fabric"},
    "pytorch_lightning": {"pytorch": "pytorch_lightning", "fabric": "lightning_fabric"},
}
_loaded: list[dict[str, str]] = []

# For the classes that libraries pickle, the module in which Lightning defines each.
_EXPORTED = [getattr(package, name) for package in (callbacks, loggers) for name in package.__all__]
_HOMES: dict[type, str] = {
    **{
        kind: kind.__module__.replace("truestep.", "{pytorch}.")
        for kind in (*_EXPORTED, EarlyStoppingReason)
        if isinstance(kind, type) and sources_of(kind.__module__.replace("truestep.", "pytorch_lightning."))
    },
    **dict.fromkeys((RunningStage, TrainerFn, TrainerState, TrainerStatus), "{pytorch}.trainer.states"),
    callbacks.Callback: "{pytorch}.callbacks.callback",
    AttributeDict: "{fabric}.utilities.data",
}
# By the module of truestep's that speaks, the logger that Lightning says the same through.
_SPEAKERS = {
    "early_stopping": "{pytorch}.callbacks.early_stopping",
    "model_summary": "{pytorch}.callbacks.model_summary",
    "seed": "{fabric}.utilities.seed",
}
_CONSOLE = list(log.handlers)


def take_names_of(root: str) -> None:
    """Use the spelling of a root that has just been imported."""
    halves = _HALVES.get(root, _HALVES["pytorch_lightning"])
    if halves in _loaded:
        return
    _loaded.append(halves)
    # A class has one name. Libraries with allow-lists that know only one spelling know the older.
    if root != "lightning" or len(_loaded) == 1:
        for kind, home in _HOMES.items():
            kind.__module__ = import_module(home.format(**halves)).__name__
    for name in halves.values():
        top, logger = logging.getLogger(name.partition(".")[0]), logging.getLogger(name)
        top.setLevel(top.level or logging.INFO)
        for handler in _CONSOLE:
            logger.addHandler(handler)
            logger.propagate = False
    if len(_loaded) == 1:
        log.handlers, log.propagate = [_Relay()], False
        log.setLevel(logging.DEBUG if log.level == logging.INFO else log.level)


class _Relay(logging.Handler):
    """Passes a message to Lightning's loggers. Either spelling can drop it, and each handler gets it once."""

    def emit(self, record: logging.LogRecord) -> None:
        speaker = _SPEAKERS.get(getattr(record, "speaker", record.module), "{pytorch}.utilities.rank_zero")
        targets = [logging.getLogger(speaker.format(**halves)) for halves in _loaded]
        record.name = targets[0].name
        if all(target.isEnabledFor(record.levelno) and target.filter(record) for target in targets):
            for handler in dict.fromkeys(handler for target in targets for handler in _handlers(target)):
                if record.levelno >= handler.level:
                    handler.handle(record)


def _handlers(logger: logging.Logger | None) -> Iterator[logging.Handler]:
    while logger:
        yield from logger.handlers
        logger = logger.parent if logger.propagate else None
