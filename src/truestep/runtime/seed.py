"""Seeding a process and its loader workers."""

import os
import random
from contextlib import AbstractContextManager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from truestep.runtime.randomness import isolated_random
from truestep.utilities.exceptions import InvalidArgument
from truestep.utilities.rank_zero import rank_zero_info, rank_zero_only, rank_zero_warn

_SEEDS = range(2**32)
_MMIX_MULTIPLIER = 6364136223846793005


def seed_everything(seed: int | None = None, workers: bool = False, verbose: bool = True) -> int:
    """Seed Python, NumPy and torch. With `workers`, each loader worker on each rank gets a stream of its own.

    Without a seed, the one in `PL_GLOBAL_SEED` is used, or else 0.
    """
    given = os.environ.get("PL_GLOBAL_SEED") if seed is None else seed
    if given is None:
        rank_zero_warn("No seed was given or found in PL_GLOBAL_SEED, so the seed is 0.")
    try:
        seed = int(given or 0)
    except (TypeError, ValueError):
        raise InvalidArgument(f"A seed must be an integer, but received {given!r}.") from None
    if seed not in _SEEDS:
        raise InvalidArgument(f"A seed must be from 0 to {_SEEDS[-1]}, but received {seed}.")
    if verbose:
        rank_zero_info(f"Seed set to {seed}", stacklevel=3)
    os.environ["PL_GLOBAL_SEED"], os.environ["PL_SEED_WORKERS"] = str(seed), str(int(workers))
    seed_host(seed)
    torch.manual_seed(seed)
    return seed


def seed_host(seed: int) -> None:
    """Seed the global generators, but for the devices'."""
    random.seed(seed)
    if numpy := _numpy():
        numpy.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def workers_are_seeded() -> bool:
    return os.environ.get("PL_SEED_WORKERS") == "1"


def reset_seed() -> None:
    """Seed again with the last seed, if there was one."""
    if "PL_GLOBAL_SEED" in os.environ:
        seed_everything(None, workers_are_seeded(), verbose=False)


def pl_worker_init_function(worker_id: int, rank: int | None = None) -> None:
    """Give a loader worker random streams that depend on its base seed, its number and its rank."""
    rank = rank_zero_only.rank if rank is None else rank
    base_seed = torch.initial_seed() - worker_id
    # These are the streams that Lightning's workers have, so augmented data comes out the same.
    seeds = [_murmur_mix(base_seed << 32 | worker_id << 16 | rank)]
    for _ in range(3):
        seeds.append((seeds[-1] * _MMIX_MULTIPLIER + 1) % 2**64)
    torch.manual_seed(seeds[1])
    random.seed(seeds[2] << 32 | seeds[3])
    if numpy := _numpy():
        numpy.random.seed(numpy.random.SeedSequence([base_seed, worker_id, rank]).generate_state(4))


def isolate_rng(include_cuda: bool = True) -> AbstractContextManager[None]:
    """A context that gives the global random states back as they were."""
    count = torch.cuda.device_count() if include_cuda else 0
    return isolated_random(*(torch.device("cuda", index) for index in range(count)))


def _murmur_mix(key: int) -> int:
    """The finaliser of MurmurHash3, which spreads nearby keys over all 64 bits."""
    for multiplier in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        key = (key ^ key >> 33) * multiplier % 2**64
    return key ^ key >> 33


def _numpy() -> Any:
    return find_spec("numpy") and import_module("numpy")
