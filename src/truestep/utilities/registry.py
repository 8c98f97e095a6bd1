"""The names that `Trainer(accelerator=...)` and `Trainer(strategy=...)` take."""

from collections.abc import Callable
from typing import Any

from truestep.utilities.exceptions import InvalidArgument


class Registry(dict[str, dict[str, Any]]):
    """For each name, a class and the arguments to make it with."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def register(
        self, name: str, make: Any = None, description: str = "", override: bool = False, **init_params: Any
    ) -> Callable[..., Any]:
        """Give a class a name. Without the class, this is a decorator."""
        make = make or init_params.pop(self._kind, None)
        if name in self and not override:
            raise InvalidArgument(f"The {self._kind} {name!r} is registered already. `override=True` replaces it.")

        def enter(make: Callable[..., Any]) -> Callable[..., Any]:
            entry = {self._kind: make, f"{self._kind}_name": name}
            self[name] = {**entry, "description": description, "init_params": init_params}
            return make

        return enter(make) if make else enter

    def get(self, name: str, default: Any = None) -> Any:
        """A new object of that name, or `default` if one is given and there is no such name."""
        if name in self:
            return self[name][self._kind](**self[name]["init_params"])
        if default is None:
            raise KeyError(f"No {self._kind} is called {name!r}. These are: {sorted(self)}.")
        return default

    def remove(self, name: str) -> None:
        del self[name]

    def available_strategies(self) -> list[str]:
        return list(self)

    def available_accelerators(self) -> set[str]:
        return set(self)


AcceleratorRegistry, StrategyRegistry = Registry("accelerator"), Registry("strategy")
