"""Running the steps of a module that was passed through `torch.compile`."""

from collections.abc import Callable
from typing import Any

import torch


def compiled_step(compiler: Callable[..., Any], module: Any, step: Callable[..., Any]) -> Callable[..., Any]:
    """The step under the wrapper's own compiler settings. The module is left as it was, so that it still pickles."""
    step, log = compiler(step), torch.compiler.disable(module.log)

    def call(*args: Any) -> Any:
        vars(module)["log"] = log  # Traced, its bookkeeping would compile the step anew for each batch.
        try:
            return step(*args)
        finally:
            del vars(module)["log"]

    return call
