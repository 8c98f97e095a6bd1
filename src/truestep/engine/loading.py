"""From the loaders that were given, or the hooks that make them, to feeds and to batches on the device."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader

from truestep.data.combined import CombinedLoader, length_of
from truestep.data.feed import Feed
from truestep.data.samplers import shard_seed, sharded, unshuffled
from truestep.engine.agreement import warn_of_uneven_data
from truestep.engine.hooks import overrides
from truestep.runtime.containers import move_data_to_device
from truestep.runtime.precision import Precision
from truestep.runtime.randomness import capture_random
from truestep.runtime.seed import pl_worker_init_function, workers_are_seeded
from truestep.runtime.speedups import SideStreamCopier
from truestep.utilities.exceptions import InvalidArgument, MisconfigurationException

if TYPE_CHECKING:
    from truestep.engine.run import Run


@dataclass
class HookOf:
    """Loaders that come from this module's or datamodule's hook."""

    owner: Any


def has_source(run: Run, kind: str) -> bool:
    source = run.sources.get(kind)
    return overrides(source.owner, f"{kind}_dataloader") if isinstance(source, HookOf) else source is not None


def feed_for(run: Run, kind: str) -> Feed:
    """The feed of "train", "val", "test" or "predict" data, made on first use."""
    if kind not in run.feeds:
        load(run, kind)
    return run.feeds[kind]


def reload_if_due(run: Run, kind: str) -> bool:
    if kind not in run.feeds:
        return False
    moment = run.loaded_at[kind]
    # Loaders made only for the sanity check have served no epoch yet.
    due = run.plan.reload_due(-math.inf if "provisional" in moment else moment["clock"]["epoch"], run.clock.epoch)
    if due:
        load(run, kind)
    return due


def load(run: Run, kind: str) -> None:
    """Make the feed anew. No batch is fetched."""
    if kind in run.feeds:
        run.feeds.pop(kind).shut_down()
    run.loaded_at[kind] = {"clock": run.clock.state_dict(), "random": capture_random()}
    if kind != "train":
        run.position.evaluated_batches = {}
    source = run.sources[kind]
    if isinstance(source, HookOf):
        outer, run.metrics.hook = run.metrics.hook, f"{kind}_dataloader"
        owner = f"[Lightning{'Data' * (source.owner is not run.module)}Module]{type(source.owner).__name__}"
        source = run.timed(f"{owner}.{run.metrics.hook}", getattr(source.owner, run.metrics.hook))()
        run.metrics.hook = outer
    if isinstance(source, CombinedLoader):
        loaders = CombinedLoader(source.iterables, source._mode)
    else:
        loaders = CombinedLoader(source, "max_size_cycle" if kind == "train" else "sequential")
    if not loaders.flattened and kind == "train":
        raise InvalidArgument(f"The training data is {source!r}, which holds no loader.")
    loaders.flattened = [_prepared(run, kind, loader) for loader in loaders.flattened]
    limit, own = run.plan.pass_limits[kind], [length_of(loader) for loader in loaders.flattened]
    found = run.runtime.gather_objects(own)
    if len(counts := sorted(set(map(len, found)))) > 1:
        raise MisconfigurationException(f"Every rank needs the same number of {kind} loaders, but they have {counts}.")
    of_ranks = list(zip(*found, strict=True))
    # Training takes what the shortest rank has; evaluation takes everything.
    common = [(min if kind == "train" else max)(lengths) for lengths in of_ranks]
    for loader, length in zip(loaders.flattened, common, strict=True):
        if not length:
            hint = " With `drop_last=True` it needs at least `batch_size` rows." * getattr(loader, "drop_last", False)
            raise MisconfigurationException(
                f"The {kind} loader is empty: its length is 0.{hint} Give it data, or set `limit_{kind}_batches=0`."
            )
    equal = all(len(set(lengths)) == 1 for lengths in of_ranks)
    if kind == "train" and not equal:
        warn_of_uneven_data()
    lengths = [min(limit.of(length), most) for length, most in zip(common, own, strict=True)]
    run.feeds[kind] = feed = Feed(loaders, lengths, resumable=kind == "train")
    feed.equal_shards = equal and feed.keeps_its_length
    if kind == "val" and not loaders.flattened:
        run.can_validate = False


def _prepared(run: Run, kind: str, loader: Any) -> Any:
    if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
        hint = f" Does `{kind}_dataloader` return its loader?" if loader is None else ""
        raise InvalidArgument(f"The {kind} data must be an iterable such as a DataLoader, not {loader!r}.{hint}")
    if run.overfit and kind in ("train", "val"):
        loader = unshuffled(loader)
    if isinstance(loader, DataLoader) and loader.worker_init_fn is None and workers_are_seeded():
        loader.worker_init_fn = functools.partial(pl_worker_init_function, rank=run.runtime.data_rank)
    if run.shard_data and run.runtime.data_size > 1:
        runtime, position, training = run.runtime, run.position, kind == "train"
        position.shard_seed = shard_seed() if position.shard_seed is None else position.shard_seed
        # Ranks may be seeded apart, and evaluation counts each row once only if they deal from one order.
        seed = position.shard_seed if training else runtime.broadcast(position.shard_seed)
        loader = sharded(loader, runtime.data_rank, runtime.data_size, training, seed, run.overfit and kind != "test")
    return loader


def batch_preparer(run: Run, device: torch.device, convert: bool = True) -> Callable[[Any, int], Any]:
    """A function that converts a batch, and moves it through whichever transfer hooks were written."""
    precision = run.runtime.precision

    def hook(name: str) -> Any:
        owner = next((owner for owner in (run.datamodule, run.module) if overrides(owner, name)), None)
        return None if owner is None else getattr(owner, name)

    before, transfer, after = map(
        hook, ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
    )
    converts = convert and type(precision).convert_input is not Precision.convert_input

    ahead = run.max_speed and device.type == "cuda"
    move: Callable[[Any, torch.device], Any] = SideStreamCopier(device) if ahead else move_data_to_device

    def prepare(batch: Any, loader: int) -> Any:
        if converts:
            batch = precision.convert_input(batch)
        if before:
            batch = before(batch, loader)
        batch = transfer(batch, device, loader) if transfer else move(batch, device)
        return after(batch, loader) if after else batch

    return prepare


def positional_capacity(function: Callable[..., Any]) -> float:
    """How many positional arguments a function takes."""
    kinds = [parameter.kind for parameter in inspect.signature(function).parameters.values()]
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        return float("inf")
    return sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
