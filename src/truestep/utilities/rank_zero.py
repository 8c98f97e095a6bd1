"""Doing and saying things on the first process only."""

import functools
import logging
import os
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

P = ParamSpec("P")
T = TypeVar("T")

log = logging.getLogger("truestep")
log.setLevel(log.level or logging.INFO)  # This module may load after a program has chosen a level.
if not logging.getLogger().hasHandlers():
    log.addHandler(logging.StreamHandler())
    log.propagate = False


class _RankZeroOnly:
    """Decorator: the function runs on global rank 0, and gives `default` elsewhere."""

    def __init__(self) -> None:
        # Until a run sets the rank, the launcher's environment is all that there is to go by.
        found = (os.environ.get(name) for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID"))
        self.rank = int(next((value for value in found if value), 0))

    def __call__(self, fn: Callable[P, T], default: Any = None) -> Callable[P, T]:
        @functools.wraps(fn)
        def on_rank_zero(*args: P.args, **kwargs: P.kwargs) -> T:
            return fn(*args, **kwargs) if self.rank == 0 else cast(T, default)

        return on_rank_zero


rank_zero_only = _RankZeroOnly()


@rank_zero_only
def rank_zero_debug(message: object, *args: Any, **kwargs: Any) -> None:
    log.debug(message, *args, **kwargs)


@rank_zero_only
def rank_zero_info(message: object, *args: Any, **kwargs: Any) -> None:
    log.info(message, *args, **kwargs)


@rank_zero_only
def rank_zero_warn(message: str | Warning, stacklevel: int = 3, **kwargs: Any) -> None:
    warnings.warn(message, stacklevel=stacklevel, **kwargs)


def rank_zero_deprecation(message: str | Warning, stacklevel: int = 4, **kwargs: Any) -> None:
    rank_zero_warn(message, stacklevel=stacklevel, **{"category": DeprecationWarning, **kwargs})


def rank_prefixed_message(message: str, rank: int | None) -> str:
    return message if rank is None else f"[rank: {rank}] {message}"
