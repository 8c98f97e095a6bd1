"""Timing torch's operators, on the CPU and the GPU."""

import inspect
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.profiler import ProfilerAction, record_function

from truestep.profilers.profiler import Profiler
from truestep.utilities.cloud_io import PathLike
from truestep.utilities.exceptions import InvalidArgument

_RECORDING = (ProfilerAction.RECORD, ProfilerAction.RECORD_AND_SAVE)


def _default_schedule(step: int) -> ProfilerAction:
    """The third to fifth steps. The first stands in for them in a run that ends before."""
    record, save = _RECORDING
    return (save, ProfilerAction.WARMUP, record, record, save)[step] if step < 5 else ProfilerAction.NONE


class PyTorchProfiler(Profiler):
    """Runs `torch.profiler.profile`, which takes the `profiler_kwargs`, and reports a table for each kind of step.

    Each kind counts its own steps for the `schedule`. `emit_nvtx` marks the whole run for Nsight instead.
    """

    STEP_FUNCTIONS = {"training_step", "validation_step", "test_step", "predict_step"}
    AVAILABLE_SORT_KEYS = {"count"} | {
        key.format(device)
        for key in ("{}_time", "{}_time_total", "self_{}_time_total", "{}_memory_usage", "self_{}_memory_usage")
        for device in ("cpu", "cuda")
    }

    def __init__(
        self,
        dirpath: PathLike | None = None,
        filename: str | None = None,
        group_by_input_shapes: bool = False,
        emit_nvtx: bool = False,
        export_to_chrome: bool = True,
        row_limit: int = 20,
        sort_by_key: str | None = None,
        record_module_names: bool = True,
        table_kwargs: dict[str, Any] | None = None,
        **profiler_kwargs: Any,
    ) -> None:
        super().__init__(dirpath, filename)
        cuda = torch.cuda.is_available()
        if sort_by_key not in (None, *self.AVAILABLE_SORT_KEYS):
            raise InvalidArgument(f"`sort_by_key` is one of {sorted(self.AVAILABLE_SORT_KEYS)}, not {sort_by_key!r}.")
        if emit_nvtx and not cuda:
            raise InvalidArgument("`emit_nvtx=True` needs a CUDA device, and there is none.")
        known = inspect.signature(torch.autograd.profiler.emit_nvtx if emit_nvtx else torch.profiler.profile).parameters
        if unknown := sorted(profiler_kwargs.keys() - known):
            raise InvalidArgument(f"torch's profiler takes {list(known)}, but received {unknown}.")
        self._options = {"record_shapes": group_by_input_shapes, **profiler_kwargs}
        self._schedule = self._options.pop("schedule", _default_schedule)
        self._on_trace_ready = self._options.pop("on_trace_ready", None)
        sort_by = sort_by_key or ("cuda_time_total" if cuda else "cpu_time_total")
        self._table_options = {"sort_by": sort_by, "row_limit": row_limit, **(table_kwargs or {})}
        self._by_shapes, self._nvtx, self._chrome = group_by_input_shapes, emit_nvtx, export_to_chrome
        self._module_names = record_module_names
        self._tables: dict[str, str] = {}
        vars(self).update(_idle())

    profiler: Any
    _kind: str
    _steps: Counter[str]
    _marks: list[tuple[str, ExitStack]]
    _hooks: ExitStack

    def setup(self, stage: str, local_rank: int | None = None, log_dir: str | None = None) -> None:
        super().setup(stage, local_rank, log_dir)
        self._tables = {}

    def start(self, action_name: str) -> None:
        kind = action_name.rpartition(".")[2]
        if kind in self.STEP_FUNCTIONS and action_name.startswith("[Strategy]") and not self._nvtx:
            # A step lasts until the next begins, so that it holds its backward pass and its update.
            self._advance(kind)
        elif self.profiler is None:
            self._advance(self._kind)
        self._mark(action_name)

    def stop(self, action_name: str) -> None:
        names = [name for name, _ in self._marks]
        if action_name not in names:
            raise ValueError(f"The action {action_name!r} cannot stop, because it has not started.")
        self._marks.pop(-1 - names[::-1].index(action_name))[1].close()

    def summary(self) -> str:
        self._close()
        return self._report(self._tables)

    def teardown(self, stage: str | None) -> None:
        self._close()
        self._kind, self._steps = "", Counter()

    @property
    def _recording(self) -> bool:
        return self._nvtx or self.profiler.current_action in _RECORDING

    def _mark(self, name: str) -> None:
        self._marks.append((name, mark := ExitStack()))
        if self._recording:
            mark.enter_context(record_function(name))

    def _unmark(self) -> None:
        """No range may stay open while torch's profiler stops."""
        self._hooks.close()
        for _, mark in reversed(self._marks):
            mark.close()

    def _advance(self, kind: str) -> None:
        self._unmark()
        self._steps[self._kind] += bool(self._kind)
        if self._kind not in ("", kind):
            self._close()
        first, self._kind = not self._kind, kind
        if self.profiler is None:
            offset, make = self._steps[kind], torch.profiler.profile
            schedule = self._schedule and (lambda step: self._schedule(offset + step))
            self.profiler = (
                torch.autograd.profiler.emit_nvtx(**self._options)
                if self._nvtx
                else make(schedule=schedule, on_trace_ready=self._collect, **self._options)
            )
            self.profiler.__enter__()
        elif not first:
            self.profiler.step()
        names, self._marks = [name for name, _ in self._marks], []
        for name in names:
            self._mark(name)
        if self._module_names and self._recording:
            self._hooks.enter_context(register_module_forward_pre_hook(lambda m, _: self._mark(_label(m))))
            self._hooks.enter_context(
                register_module_forward_hook(lambda m, *_: self.stop(_label(m)), always_call=True)
            )

    def _close(self) -> None:
        self._unmark()
        if (profiler := self.profiler) is not None:
            self.profiler = None
            profiler.__exit__(None, None, None)

    def _collect(self, profiler: Any) -> None:
        name = self._kind or "records"
        self._tables[name] = profiler.key_averages(group_by_input_shape=self._by_shapes).table(**self._table_options)
        if self._on_trace_ready:
            self._on_trace_ready(profiler)
        elif self._chrome:
            number = "" if self._schedule is _default_schedule else f".{self._steps[self._kind]}"
            with tempfile.TemporaryDirectory() as folder:
                profiler.export_chrome_trace(f"{folder}/trace.json")
                self._write(f"-{name}{number}.pt.trace.json", Path(folder, "trace.json").read_bytes())

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), **_idle()}


def _idle() -> dict[str, Any]:
    return {"profiler": None, "_kind": "", "_steps": Counter(), "_marks": [], "_hooks": ExitStack()}


def _label(module: torch.nn.Module) -> str:
    return f"[module]{type(module).__name__}"
