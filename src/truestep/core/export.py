"""Exporting a module to other runtimes."""

import inspect
import io
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch

from truestep.checkpoint.atomic import replacing
from truestep.utilities.cloud_io import PathLike, is_local, local_path
from truestep.utilities.exceptions import InvalidArgument


class ExportMixin(torch.nn.Module):
    """`to_onnx` and `to_torchscript`, and what torch's own exporters need of a module."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if ExportMixin in cls.__bases__:  # TorchScript would try to compile LightningModule's properties.
            found = inspect.getmembers_static(cls, lambda member: isinstance(member, property))
            cls.__jit_unused_properties__ = [name for name, _ in found]  # type: ignore[attr-defined]

    @property
    def _jit_is_scripting(self) -> bool:
        """Whether the attribute that asks is being read by TorchScript, which reads them all and stands no error."""
        reader: str = sys._getframe(2).f_globals.get("__name__", "")
        return reader.startswith(("torch.jit.", "torch._jit_"))

    @torch.no_grad()
    def to_onnx(self, file_path: PathLike | io.BytesIO | None = None, input_sample: Any = None, **kwargs: Any) -> Any:
        """Export `forward`, in eval mode, with `torch.onnx.export`, which takes the `kwargs`.

        `input_sample` is by default `example_input_array`, and passes through the batch transfer hooks.
        """
        needed = ["onnx", "onnxscript"] if kwargs.get("dynamo", True) else ["onnx"]
        if missing := [name for name in needed if find_spec(name) is None]:
            raise ModuleNotFoundError(f"`to_onnx` needs more packages: pip install {' '.join(missing)}")
        target: Any = file_path
        if isinstance(file_path, str | os.PathLike):
            if not is_local(file_path):
                raise InvalidArgument(f"`to_onnx` writes to a local path or a BytesIO, but received {file_path!r}.")
            os.makedirs(os.path.dirname(target := local_path(file_path)), exist_ok=True)
        args, keywords = _arguments(self, input_sample, "input_sample")
        if args and isinstance(args[-1], dict):
            args += ({},)  # torch takes a last dict for the keyword arguments.
        with _in_eval_mode(self):
            return torch.onnx.export(self, args, target, **{"kwargs": keywords or None, **kwargs})

    def to_tensorrt(self, *args: Any, **kwargs: Any) -> None:
        """Not supported."""
        raise NotImplementedError("`to_tensorrt` is not supported. Export with `to_onnx`, which TensorRT reads.")

    @torch.no_grad()
    def to_torchscript(
        self, file_path: PathLike | None = None, method: str = "script", example_inputs: Any = None, **kwargs: Any
    ) -> Any:
        """Compile `forward`, in eval mode, with `torch.jit.script` or `torch.jit.trace`, which takes the `kwargs`.

        A trace runs `example_inputs`, by default `example_input_array`, through the batch transfer hooks.
        """
        if method not in ("script", "trace"):
            raise InvalidArgument(f'`method` is "script" or "trace", but received {method!r}.')
        if method == "trace":
            args, keywords = _arguments(self, example_inputs, "example_inputs")
            kwargs |= {"example_kwarg_inputs": keywords} if keywords else {"example_inputs": args}
        with _in_eval_mode(self):
            compiled = getattr(torch.jit, method)(self, **kwargs)
        if file_path is not None:
            with replacing(file_path) as file:
                torch.jit.save(compiled, file)
        return compiled


def _arguments(module: Any, given: Any, name: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The example as `forward` takes it. A dict holds keyword arguments if `forward` takes all of its keys."""
    example = module.example_input_array if given is None else given
    if example is None:
        raise InvalidArgument(f"The export needs an input to run: pass `{name}`, or set `self.example_input_array`.")
    example = module._prepare_batch(example)
    if isinstance(example, Mapping):
        try:
            inspect.signature(module.forward).bind(**example)
        except TypeError:
            return (example,), {}
        return (), dict(example)
    return example if isinstance(example, tuple) else (example,), {}


@contextmanager
def _in_eval_mode(module: torch.nn.Module) -> Iterator[None]:
    modes = {child: child.training for child in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for child, training in modes.items():
            child.training = training
