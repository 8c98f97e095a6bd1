"""Hook dispatch. Overrides are found once, so a hook that nobody wrote costs nothing."""

from typing import Any, TypeVar

C = TypeVar("C", bound=type)


def default_hooks(cls: C) -> C:
    """Mark a class's public methods as defaults, which the loops need not call."""
    for name, method in vars(cls).items():
        if callable(method) and not name.startswith("_"):
            method.is_default_hook = True
    return cls


def overrides(owner: Any, name: str) -> bool:
    """Whether `owner` has a hook of its own under this name, from its class or set on the instance."""
    hook = getattr(owner, name, None)
    return callable(hook) and getattr(hook, "is_default_hook", None) is not True
