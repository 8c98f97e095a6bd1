"""`truestep inspect FILE`: what a checkpoint holds."""

import argparse
import os
import reprlib
import zipfile
from collections.abc import Mapping
from datetime import datetime
from types import SimpleNamespace
from typing import IO, Any

import torch

from truestep.checkpoint import interop, snapshot, storage
from truestep.checkpoint.allowed import Refused, modern_name, resolve
from truestep.checkpoint.integrity import ZIP_MAGIC, verify_archive
from truestep.checkpoint.unpickler import _Unpickler
from truestep.runtime.containers import map_leaves, map_tensors
from truestep.utilities.cloud_io import locate

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 200
_brief.maxlist = _brief.maxtuple = _brief.maxdict = 20


class _Unread(dict[Any, Any]):
    """Takes the place of an object that could be built only by running its code."""

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a checkpoint of truestep's or Lightning's: a path or a URL")
    parser.add_argument("--quick", action="store_true", help="do not read the tensors to compare their checksums")


def main(args: argparse.Namespace) -> int:
    """Print the description. The exit status is 1 if the file is damaged."""
    sharded, unread = storage.is_folder(args.file), set[str]()
    name = os.path.join(args.file, storage.META) if sharded else args.file
    if not sharded and os.path.isdir(name):
        raise ValueError(
            f"{args.file} is a folder, and has no meta.pt as a sharded checkpoint does. Name a file in it."
        )
    try:
        with storage._naming("read", name), storage._opened(name) as file:
            checkpoint = storage._read(file, name, "cpu", _pickle_module(unread), lazy=True)
            integrity, size = _integrity(file, args.quick), file.seek(0, os.SEEK_END)
        if not isinstance(checkpoint, Mapping) or not checkpoint.keys() & {"state_dict", snapshot.KEY}:
            raise ValueError(f"{name} is no checkpoint of a Trainer: it holds {_plain(_brief.repr(checkpoint))[:300]}.")
        snapshot.check_format({"state_dict": {}, **checkpoint}, name, for_training=False)
        if sharded:
            filesystem, inner = locate(args.file)
            size = filesystem.du(inner)
            integrity = _shards_integrity(checkpoint, args.file, args.quick) or integrity
        sections = describe(_with_shapes(checkpoint) if sharded else checkpoint, sharded)
    except (RuntimeError, storage.UntrustedCheckpointError) as error:
        raise ValueError(_plain(str(error))) from error
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(f"{name} has the keys of a checkpoint, but not their usual contents: {error!r}.") from error
    sections["File"] |= {"size": _bytes(size), "integrity": integrity}
    if damaged := integrity.startswith("DAMAGED"):
        sections["File"]["resumes"] = "no: it is damaged"
    if unread:
        sections["File"]["needs weights_only=False for"] = ", ".join(sorted(unread))
    for title, rows in sections.items():
        width = max((len(_plain(str(key))) for key in rows), default=0)
        lines = [f"  {_plain(str(key)):{width}}  {_plain(str(value))}" for key, value in rows.items()]
        print(title, *lines or ["  none"], sep="\n")
    return int(damaged)


def describe(checkpoint: Mapping[str, Any], sharded: bool = False) -> dict[str, dict[str, Any]]:
    """The rows to print, under their headings."""
    own = checkpoint.get(snapshot.KEY, {})
    file = {"written by": "truestep" if own else f"Lightning {checkpoint.get('pytorch-lightning_version', '')}"}
    if own:
        file["saved at"] = f"{datetime.fromtimestamp(own['saved_at']).astimezone():%Y-%m-%d %H:%M:%S %z}"
        file["model"] = own["identity"]["model"]
    file["resumes"] = _resumption(checkpoint, own, sharded)
    position = {key: checkpoint.get(key, "not recorded") for key in ("epoch", "global_step")}
    scores = {}
    for progress in own.get("ranks", [])[:1]:
        clock, place = progress["clock"], progress["position"]
        done = f"after {clock['batches'] - place['epoch_start']['batches']:,} batches of epoch {clock['epoch']}"
        position["stands"] = done if place["in_epoch"] and clock["epochs"] == clock["epoch"] else "at an epoch's end"
        position |= {
            unit: f"{round(clock[unit], 2):,}" for unit in ("batches", "samples", "tokens", "seconds") if clock[unit]
        }
        askers = sorted({asker for rank in own["ranks"] for asker in rank["stop_requests"]})
        optional = {"batches in the open window": place["held"], "stop asked by": ", ".join(askers)}
        position |= {key: value for key, value in optional.items() if value}
        scores = {name: f"{value:.6g}" for name, (value, _) in progress["metrics"]["shown"][0].items()}
    for state in (checkpoint.get("callbacks") or {}).values():
        for key, label in (("current_score", "last ranked"), ("best_model_score", "best")):
            if isinstance(state, Mapping) and state.get("monitor") and state.get(key) is not None:
                where = f" in {state.get('best_model_path')}" if label == "best" else ""
                scores[f"{label} {state['monitor']}"] = f"{float(state[key]):.6g}{where}"
    given = (("", checkpoint.get("hyper_parameters")), ("data.", checkpoint.get("datamodule_hyper_parameters")))
    settings = {f"{prefix}{key}": _brief.repr(value) for prefix, held in given for key, value in (held or {}).items()}
    sizes = {key: text for key, value in checkpoint.items() if (text := _tensor_sizes(value))}
    return {
        "File": file,
        "Position": position,
        "Scores": scores,
        "Hyperparameters": settings or own.get("identity", {}).get("hparams", {}),
        "Sizes": sizes,
    }


def _resumption(checkpoint: Mapping[str, Any], own: Mapping[str, Any], sharded: bool) -> str:
    if "optimizer_states" not in checkpoint and not (sharded and "ranks" in own):
        return "no: it holds only weights"
    if "ranks" not in own:
        return f"at the right position, but not exactly: {interop.progress_of(dict(checkpoint), True)['inexact'][0]}"
    if any(progress["inside_step"] for progress in own["ranks"]):
        return "at the right position, but not exactly: it was taken inside a step"
    if len(own["ranks"]) < own["world_size"]:
        return f"at the right position, but not exactly: one of its {own['world_size']} ranks saved it alone"
    progress = own["ranks"][0]
    workers = [cursor["workers"] for cursor in progress["feeds"].get("train", {}).get("cursors", [])]
    needs = f"the same code and data, a world size of {len(own['ranks'])}"
    needs += f", num_workers={','.join(map(str, workers))}" * bool(workers)
    if progress["position"]["owed"][:1] == ["batch_end_hooks"]:
        needs += ", and no `on_train_batch_end` hook after the one that saved"
    return f"exactly, given {needs}"


def _pickle_module(unread: set[str]) -> Any:
    """The safe unpickler, which here notes a name that it may not load, and goes on."""

    class Lenient(_Unpickler):
        weights_only = True

        def find_class(self, module: str, name: str) -> Any:
            if resolve(*modern_name(module, name)) is not None:
                return super().find_class(module, name)
            return self.stand_in(f"{module}.{name}")

        def load_reduce(self) -> None:
            try:
                super().load_reduce()
            except Refused as refusal:  # A guarded call, such as the `getattr` that a pickled method needs.
                self.stack[-1] = self.stand_in(str(refusal))

        def stand_in(self, name: str) -> Any:
            unread.add(name)
            kind = type(name, (_Unread,), {})
            return self._named.setdefault(id(kind), kind)

    return SimpleNamespace(Unpickler=Lenient, load=lambda file, **options: Lenient(file, **options).load())


def _integrity(file: IO[bytes], quick: bool) -> str:
    file.seek(0)
    if file.read(4) != ZIP_MAGIC or not any(record.CRC for record in zipfile.ZipFile(file).infolist()):
        return "unknown: it was saved without checksums"
    try:
        verify_archive(file, tensors=not quick)
    except zipfile.BadZipFile as error:
        return f"DAMAGED: {error}"
    return "the tensors were not checked; the rest is whole" if quick else "whole: every checksum matches"


def _shards_integrity(meta: Mapping[str, Any], path: str, quick: bool) -> str | None:
    """What there is to say beyond the state of `meta.pt`."""
    if "shards" not in meta:
        return "unknown: the shards were not read, as truestep did not write them"
    if not quick:
        from truestep.checkpoint import shards

        try:
            shards.verify(meta, path)
        except storage.DamagedCheckpointError as error:
            return f"DAMAGED: {error}"
    return None


def _with_shapes(meta: Mapping[str, Any]) -> Any:
    """The checkpoint with a tensor that takes no memory for each sharded one."""
    made: dict[str, torch.Tensor] = {}

    def stand_in(entry: dict[str, Any]) -> torch.Tensor:
        return made.setdefault(entry["shard"], torch.empty((), dtype=entry["dtype"]).expand(entry["shape"]))

    return map_leaves(meta, storage.is_placeholder, stand_in)


def _tensor_sizes(value: Any) -> str:
    """Tied weights count once."""
    found: dict[Any, torch.Tensor] = {}
    map_tensors(value, lambda t: found.setdefault((t.data_ptr(), t.shape) if t.layout == torch.strided else id(t), t))
    tensors = found.values()
    kinds = ", ".join(sorted({str(tensor.dtype).removeprefix("torch.") for tensor in tensors}))
    size, count = sum(t.numel() * t.element_size() for t in tensors), sum(t.numel() for t in tensors)
    return f"{_bytes(size)}: {count:,} values in {len(found):,} tensors ({kinds})" if found else ""


def _bytes(size: int) -> str:
    power = min((len(str(size)) - 1) // 3, 4)
    return f"{size / 1000**power:.4g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def _plain(text: str) -> str:
    """Text from the file cannot steer the terminal, or pass for a row of its own."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
