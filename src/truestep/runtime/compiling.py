"""Compiling the steps, so that the counters that change on every call cause no recompilation."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import torch

from truestep.runtime.containers import map_tensors
from truestep.utilities.exceptions import InvalidArgument

_OPTIONS = ("fullgraph", "dynamic", "backend", "mode", "options", "disable")
_CLOCK = r".*\.clock\.(steps|epoch)$"

F = TypeVar("F", bound=Callable[..., Any])


def eager(function: F) -> F:
    """Keeps a function out of compiled graphs. The public `torch.compiler.disable` would add a second to the import."""
    return cast(F, torch._disable_dynamo(function))


def takes_a_counter(graph: torch.fx.GraphModule) -> bool:
    """Whether one of the graph's inputs is an integer that changes, and is not a tensor's size or stride."""
    inputs = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
    tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
    sizes = {str(size) for tensor in tensors for size in (*tensor.shape, *tensor.stride())}
    return any(isinstance(value, torch.SymInt) and str(value) not in sizes for value in inputs)


def inductor_with_graphs(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    """torch records a CUDA graph for each value of an integer input, so one that takes a counter is not replayed."""
    return torch._inductor.compile(graph, inputs, {"triton.cudagraphs": not takes_a_counter(graph)})


class Compiler:
    """Compiles with `torch.compile`'s options, or in the way that the user compiled the whole module."""

    def __init__(self, how: Mapping[str, Any] | Callable[..., Any]) -> None:
        self.how = how
        self.replays_graphs = False
        """Whether outputs and gradients live in memory that the next call overwrites."""

    @classmethod
    def for_argument(cls, given: Any, device: torch.device) -> "Compiler | None":
        if given is None or given is False:
            return None
        options = {} if given is True else given
        if not isinstance(options, Mapping) or not set(options) <= set(_OPTIONS):
            raise InvalidArgument(
                f"`compile` is True, or a dict with some of {list(_OPTIONS)}, but received {given!r}."
            )
        if device.type == "cuda" and not {"mode", "options", "backend"} & set(options):
            options = {**options, "backend": inductor_with_graphs}
        compiler = cls(dict(options))
        compiler.replays_graphs = device.type == "cuda" and (
            options.get("backend") in (inductor_with_graphs, "cudagraphs")
            or options.get("mode") in ("reduce-overhead", "max-autotune")
            or bool((options.get("options") or {}).get("triton.cudagraphs"))
        )
        return compiler

    def __getstate__(self) -> dict[str, Any]:
        """A user's wrapper cannot be pickled, so in another process its module is compiled with the defaults."""
        return {**vars(self), "how": self.how if isinstance(self.how, Mapping) else {}}

    def __call__(self, step: Callable[..., Any]) -> Callable[..., Any]:
        compiled = torch.compile(step, **self.how) if isinstance(self.how, Mapping) else self.how(step)
        config, index = torch.compiler.config, list(inspect.signature(step).parameters)[1:2]
        counters = ",".join(filter(None, (config.dynamic_sources, _CLOCK, *(f"L['{name}']" for name in index))))

        def compiled_step(*args: Any) -> Any:
            if self.replays_graphs:
                torch.compiler.cudagraph_mark_step_begin()
            outer, config.dynamic_sources = config.dynamic_sources, counters
            try:
                returned = compiled(*args)
            finally:
                config.dynamic_sources = outer
            return map_tensors(returned, torch.clone) if self.replays_graphs else returned

        return compiled_step
