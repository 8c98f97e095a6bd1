"""Letting go of memory, and knowing when it has run out."""

import gc
from typing import Any

import torch

from truestep.runtime.containers import map_tensors

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "CUDNN_STATUS_NOT_SUPPORTED")


def recursive_detach(in_dict: Any, to_cpu: bool = False) -> Any:
    """A copy of the containers in which no tensor holds on to a graph."""
    return map_tensors(in_dict, lambda tensor: tensor.detach().cpu() if to_cpu else tensor.detach())


def is_oom_error(exception: BaseException) -> bool:
    """Whether torch raised this for want of memory on any device. cuDNN reports that as "not supported"."""
    said_so = isinstance(exception, RuntimeError) and any(sign in str(exception) for sign in _OUT_OF_MEMORY)
    return said_so or isinstance(exception, torch.OutOfMemoryError)


def garbage_collection_cuda() -> None:
    """Collect garbage, and hand the GPU memory that torch has cached back to the driver."""
    gc.collect()
    torch.cuda.empty_cache()
