"""A sharded checkpoint: a folder in which each rank writes its own part, through `torch.distributed.checkpoint`.

`meta.pt` holds the checkpoint with a placeholder for each sharded tensor, and names the subfolder that has them.
It is written last and renamed into place, so the folder is at every moment the old checkpoint or the new one.
"""

import io
import os
import pickle
import uuid
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter
from torch.distributed.tensor import DTensor

from truestep.checkpoint import storage
from truestep.runtime.containers import map_leaves
from truestep.runtime.sharded import like
from truestep.utilities.cloud_io import is_local, locate

_CHUNK = 4 * 2**20


def is_sharded(value: Any) -> bool:
    return isinstance(value, DTensor)


def gathered(checkpoint: dict[str, Any], keep: bool) -> dict[str, Any]:
    """The checkpoint with whole tensors in host memory. Every rank takes part, and only one need `keep` them."""

    def whole(tensor: Any) -> Tensor | None:
        full = tensor.detach().to(tensor.device_mesh.device_type).full_tensor()
        return full.cpu() if keep else None

    return map_leaves(checkpoint, is_sharded, whole)  # type: ignore[no-any-return]


def split(checkpoint: dict[str, Any], copy: bool) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The checkpoint with placeholders, and the sharded tensors; with `copy`, in host memory of their own."""
    weights = {(tuple(v.shape), v.placements): k for k, v in checkpoint["state_dict"].items() if is_sharded(v)}
    tensors: dict[str, Tensor] = {}

    def placeholder(tensor: DTensor) -> dict[str, Any]:
        key, shape = str(len(tensors)), tuple(tensor.shape)
        tensors[key] = tensor.detach()
        if copy:
            local = tensor.to_local().detach().to("cpu", copy=True)
            tensors[key] = DTensor(local, tensor._spec, requires_grad=False)
        # On loading, it is spread as that weight then is, whatever the number of ranks.
        return {"shard": key, "shape": shape, "dtype": tensor.dtype, "like": weights.get((shape, tensor.placements))}

    return map_leaves(checkpoint, is_sharded, placeholder), tensors


def save(meta: dict[str, Any], tensors: dict[str, Tensor], path: str, group: Any, options: Any = None) -> None:
    """Called on every rank of `group`."""
    rank, names = dist.get_rank(group), [f"shards-{uuid.uuid4().hex[:12]}"]
    dist.broadcast_object_list(names, 0, group)
    folder = os.path.join(path, names[0])
    with _plainly("save", path):
        writer = dcp.FileSystemWriter(folder) if is_local(path) else FsspecWriter(folder, **(options or {}))
        dcp.save(tensors, storage_writer=writer, process_group=group)
    filesystem, inner = locate(folder, **(options or {}))
    own = [os.path.basename(name) for name in filesystem.ls(inner, detail=False)]
    own = [name for name in own if name.startswith(f"__{rank}_") or (name == ".metadata" and not rank)]
    sums: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(sums, {name: _checksum(filesystem, f"{inner}/{name}") for name in own}, group)
    if rank == 0:
        files = {name: checksum for of_rank in sums for name, checksum in of_rank.items()}
        storage.save(
            {**meta, "shards": {"folder": names[0], "files": files}}, os.path.join(path, storage.META), options
        )
        for old in filesystem.ls(os.path.dirname(inner), detail=False):
            if os.path.basename(old).startswith("shards-") and os.path.basename(old) != names[0]:
                filesystem.rm(old, recursive=True)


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
        if _is_placeholder(value):
            make(value, name)
    checkpoint: dict[str, Any] = map_leaves(meta, _is_placeholder, make)
    with _plainly("load", path):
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


def _is_placeholder(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"shard", "shape", "dtype", "like"}


def _folder(meta: Mapping[str, Any], path: str) -> str:
    return os.path.join(path, os.path.basename(meta["shards"]["folder"]))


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
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except dcp.CheckpointException as error:
        rank, (cause, _) = next(iter(error.failures.items()))
        raise OSError(f"Could not {action} {path} on rank {rank}: {cause!r}") from error


class _Reader(FsspecReader):
    """torch reads its index with an open pickle, which would run any code in it."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        with self.fs.create_stream(self.fs.concat_path(self.path, ".metadata"), "rb") as file:
            return _IndexUnpickler(io.BytesIO(file.read())).load()


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Callable[..., Any]:
        of_index = module in ("torch.distributed.checkpoint.metadata", "torch.distributed.checkpoint.filesystem")
        if (
            of_index
            and "." not in name
            and name.endswith(("Metadata", "Index", "Properties", "Info", "Meta", "ENCODING"))
        ):
            return super().find_class(module, name)  # type: ignore[no-any-return]
        if module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype)):
            return getattr(torch, name)  # type: ignore[no-any-return]
        if (module, name) == ("torch.serialization", "_get_layout"):
            return torch.serialization._get_layout
        if module.startswith("pathlib") and name.endswith("Path"):
            return os.path.join
        raise storage.UntrustedCheckpointError(f"The checkpoint's index names {module}.{name}, which no index does.")
