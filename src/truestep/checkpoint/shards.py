"""A sharded checkpoint: a folder in which each rank writes its own part, through `torch.distributed.checkpoint`.

`meta.pt` holds the checkpoint with a placeholder for each sharded tensor, and names the subfolder that has them.
It is written last and renamed into place, so the folder is at every moment the old checkpoint or the new one.
"""

import io
import os
import pickle
import shutil
import uuid
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter
from torch.distributed.tensor import DTensor

from truestep.checkpoint import atomic, storage
from truestep.runtime.containers import map_leaves
from truestep.runtime.materialise import like, whole
from truestep.utilities.cloud_io import is_local, local_path, locate

_CHUNK = 4 * 2**20
_INDEX_NAMES = {
    "torch.distributed.checkpoint.metadata": "Metadata MetadataIndex StorageMeta TensorProperties "
    "TensorStorageMetadata ChunkStorageMetadata _MEM_FORMAT_ENCODING",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.serialization": "_get_layout",
    "torch": "Size",
}


def is_sharded(value: Any) -> bool:
    return isinstance(value, DTensor)


def gathered(checkpoint: dict[str, Any], keep: bool) -> dict[str, Any]:
    """The checkpoint with whole tensors in host memory. Every rank takes part, and only one need `keep` them."""

    found: dict[Any, Tensor | None] = {}

    def gather(tensor: DTensor) -> Tensor | None:
        if (key := _memory_of(tensor)) not in found:
            full = whole(tensor)
            found[key] = full.cpu() if keep else None
        return found[key]

    return map_leaves(checkpoint, is_sharded, gather)  # type: ignore[no-any-return]


def _memory_of(tensor: DTensor) -> Any:
    """The same for tied weights, which are stored once."""
    local = tensor.to_local()
    return local.untyped_storage()._cdata, local.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def split(checkpoint: dict[str, Any], copy: bool) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The checkpoint with placeholders, and the sharded tensors; with `copy`, in host memory of their own."""
    weights = {(tuple(v.shape), v.placements): k for k, v in checkpoint["state_dict"].items() if is_sharded(v)}
    tensors: dict[str, Tensor] = {}
    keys: dict[Any, str] = {}

    def placeholder(tensor: DTensor) -> dict[str, Any]:
        key, shape = keys.setdefault(_memory_of(tensor), str(len(keys))), tuple(tensor.shape)
        if key not in tensors:
            local = tensor.to_local().detach()
            local = local.to("cpu", copy=True) if copy else local
            tensors[key] = DTensor(local, tensor._spec, requires_grad=False)
        # On loading, it is spread as that weight then is, whatever the number of ranks.
        return {"shard": key, "shape": shape, "dtype": tensor.dtype, "like": weights.get((shape, tensor.placements))}

    return map_leaves(checkpoint, is_sharded, placeholder), tensors


def save(
    meta: dict[str, Any], tensors: dict[str, Tensor], path: str, group: Any, options: Any = None, link: str = ""
) -> None:
    """Called on every rank of `group`, all of which succeed or raise. `link` gets the same files, as hard links."""
    rank = dist.get_rank(group)
    name = _jointly(group, path, lambda: f"shards-{uuid.uuid4().hex[:12]}")[0]
    folder = os.path.join(path, name)

    def checksums() -> dict[str, int]:
        filesystem, inner = locate(folder, **(options or {}))
        files = (os.path.basename(file) for file in filesystem.ls(inner, detail=False))
        own = [file for file in files if file.startswith(f"__{rank}_") or (file == ".metadata" and not rank)]
        return {file: _checksum(filesystem, f"{inner}/{file}") for file in own}

    def commit(target: str) -> None:
        if is_local(target):
            atomic._sync_folder(os.path.join(target, name))
        storage.save({**meta, "shards": {"folder": name, "files": sums}}, os.path.join(target, storage.META), options)
        storage.remove_shards(target, keep=name, options=options)

    def add_link() -> None:
        with storage.making_way(link, for_folder=True):
            shutil.copytree(folder, os.path.join(link, name), copy_function=os.link)
            commit(link)

    with ExitStack() as stack:
        _jointly(group, path, None if rank else lambda: stack.enter_context(storage.making_way(path, for_folder=True)))
        writer = dcp.FileSystemWriter(folder) if is_local(path) else FsspecWriter(folder, **(options or {}))
        try:
            with _plainly("save", path):
                dcp.save(tensors, storage_writer=writer, process_group=group)
        except OSError:
            if is_local(path):  # The disk may be full.
                shutil.rmtree(folder, ignore_errors=True)
                with suppress(OSError):
                    os.rmdir(path)
            raise
        sums = {file: value for of_rank in _jointly(group, path, checksums) for file, value in of_rank.items()}
        _jointly(group, path, None if rank else lambda: commit(path))
    _jointly(group, link, add_link if link and not rank else None)


def _jointly(group: Any, path: str, action: Callable[[], Any] | None) -> list[Any]:
    """Every rank's result. If any fails, all raise, and none is left waiting."""
    result = failure = None
    try:
        result = action and action()
    except Exception as error:
        failure = error
    outcomes: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(outcomes, (result, failure and repr(failure)), group)
    for rank, (_, cause) in enumerate(outcomes):
        if cause:
            raise OSError(f"Could not save {path} on rank {rank}: {cause}") from failure
    return [result for result, _ in outcomes]


def verify(meta: Mapping[str, Any], path: str, rank: int = 0, ranks: int = 1) -> None:
    """Check this rank's share of the files."""
    filesystem, inner = locate(_folder(meta, path))
    for name, checksum in sorted(meta["shards"]["files"].items())[rank::ranks]:
        with suppress(FileNotFoundError):
            if _checksum(filesystem, f"{inner}/{os.path.basename(name)}") == checksum:
                continue
        raise storage.DamagedCheckpointError(f"{path} is damaged: its file {name} is missing, cut off or changed.")


def fill(
    meta: dict[str, Any], path: str, weights: Mapping[str, Tensor] | None = None, group: Any = None
) -> dict[str, Any]:
    """Read the placeholders' tensors: whole, or with every rank of `group` and spread as the live `weights` are."""
    tensors: dict[str, Tensor] = {}

    def make(placeholder: dict[str, Any], name: str | None = None) -> Tensor:
        if placeholder["shard"] in tensors:
            return tensors[placeholder["shard"]]
        template = (weights or {}).get(name or placeholder["like"])
        shape, dtype = placeholder["shape"], placeholder["dtype"]
        fits = template is not None and is_sharded(template) and template.shape == shape
        tensor = (
            torch.empty_like(template, dtype=dtype)
            if template is not None and fits
            else torch.empty(shape, dtype=dtype)
        )
        return tensors.setdefault(placeholder["shard"], tensor)

    for name, value in meta["state_dict"].items():
        if storage.is_placeholder(value):
            make(value, name)
    checkpoint: dict[str, Any] = map_leaves(meta, storage.is_placeholder, make)
    with _plainly("load", path), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        dcp.load(tensors, storage_reader=_Reader(_folder(meta, path)), process_group=group, no_dist=group is None)
    del checkpoint["shards"]
    return checkpoint


def spread(checkpoint: dict[str, Any], weights: Mapping[str, Tensor]) -> None:
    """Shard, in place, the whole tensors that are stored under the name of a sharded weight."""
    for key, value in checkpoint.items():
        if isinstance(value, dict):
            spread(value, weights)
        elif isinstance(value, Tensor) and key in weights and value.shape == weights[key].shape:
            checkpoint[key] = like(value, weights[key])


def _folder(meta: Mapping[str, Any], path: str) -> str:
    if "shards" not in meta:
        raise RuntimeError(
            f"{path} is a folder that truestep did not write. If Lightning did, make it one file with "
            "`python -m lightning.pytorch.utilities.consolidate_checkpoint`, and load that."
        )
    return os.path.join(local_path(path) if is_local(path) else path, os.path.basename(meta["shards"]["folder"]))


def _checksum(filesystem: Any, path: str) -> int:
    checksum = 0
    with filesystem.open(path, "rb") as file:
        while chunk := file.read(_CHUNK):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


@contextmanager
def _plainly(action: str, path: str) -> Iterator[None]:
    """torch's own exception is no `Exception`, and does not name the checkpoint."""
    try:
        yield
    except dcp.CheckpointException as error:
        rank, (cause, _) = next(iter(error.failures.items()))
        raise OSError(f"Could not {action} {path} on rank {rank}: {cause!r}") from error


class _Reader(FsspecReader):
    """torch reads its index with an open pickle, which would run any code in it."""

    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        filesystem, inner = locate(folder)
        try:
            self.index = _IndexUnpickler(io.BytesIO(filesystem.cat_file(f"{inner}/.metadata"))).load()
        except pickle.UnpicklingError as error:
            raise storage.UntrustedCheckpointError(f"{os.path.dirname(folder)} was not loaded. {error}") from None

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        return self.index


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Callable[..., Any]:
        # An entry of bytes, which no checkpoint of ours has, would be read with an open pickle too.
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or name in _INDEX_NAMES.get(module, "").split():
            return super().find_class(module, name)  # type: ignore[no-any-return]
        if module.startswith("pathlib") and name.endswith("Path"):
            return os.path.join
        raise pickle.UnpicklingError(f"Its index names {module}.{name}, which no index does.")
