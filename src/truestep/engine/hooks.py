"""Hook dispatch. Overrides are found once, so a hook that nobody wrote costs nothing."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

if TYPE_CHECKING:
    from truestep.engine.run import Run

C = TypeVar("C", bound=type)

SAVERS = "savers."
"""Before a hook's name: that hook of the checkpoint callbacks, which the loop calls later than everyone else's."""
MONITORS = "monitors."
"""Likewise: the epoch-end hook of callbacks that watch a value, which the module may log in its own."""
_SAVER_HOOKS = ("on_train_batch_end", "on_validation_end", "on_train_epoch_end")
_AFTER_SHARDS = {f"on_{word}_{end}" for word in ("validation", "test", "predict") for end in ("epoch_end", "end")}
_CALLBACKS_ONLY = (
    "on_sanity_check_start",
    "on_sanity_check_end",
    "on_exception",
    "on_save_checkpoint",
    "on_load_checkpoint",
    "on_window_end",
)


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


class Hook(NamedTuple):
    key: str
    """Names the hook's owner in a snapshot."""
    call: Callable[..., Any]
    users: bool
    """Whether it is the user's code, which may depend on anything."""


class Hooks(dict[str, tuple[Hook, ...]]):
    """For each hook's name, the overrides to call: the callbacks' in order, then the module's."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._callbacks: list[Any] = []
        self._keys: dict[int, str] = {}

    def __missing__(self, entry: str) -> tuple[Hook, ...]:
        run, name = self.run, entry.rpartition(".")[2]
        owners = [(self._keys[id(callback)], callback) for callback in self._callbacks]
        if name in _SAVER_HOOKS:
            owners = [(key, callback) for key, callback in owners if callback._saves == entry.startswith(SAVERS)]
        if name == "on_train_epoch_end" and not entry.startswith(SAVERS):
            owners = [(key, callback) for key, callback in owners if callback._monitors == (entry != name)]
        if entry == name and name not in _CALLBACKS_ONLY:
            owners.append(("module", run.module))
        hooks = []
        for key, owner in owners:
            if overrides(owner, name):
                method = getattr(owner, name)
                call = method if owner is run.module else partial(method, run.trainer, run.module)
                owner_name = (
                    f"[LightningModule]{type(owner).__name__}"
                    if owner is run.module
                    else f"[Callback]{owner.state_key}"
                )
                call = run.timed(f"{owner_name}.{name}", call)
                users = not str(getattr(method, "__module__", "")).startswith("truestep.")
                if users and entry in _AFTER_SHARDS:
                    call = partial(run.runtime.call_after_shards, call)
                hooks.append(Hook(key, call, users))
        self[entry] = found = tuple(hooks)
        return found

    def follow_callbacks(self) -> None:
        """Start afresh if the list of callbacks has changed."""
        if self._callbacks != self.run.callbacks:
            self._callbacks = list(self.run.callbacks)
            keys = [callback.state_key for callback in self._callbacks]
            numbered = (f"{key}#{keys[:index].count(key)}" for index, key in enumerate(keys))
            self._keys = dict(zip(map(id, self._callbacks), numbered, strict=True))
            self.clear()

    def key_of(self, callback: Any) -> str:
        """A name for a callback that is the same when the program starts again."""
        self.follow_callbacks()
        return self._keys.get(id(callback)) or str(callback.state_key)

    def call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Call each override, and give the module's answer."""
        self.follow_callbacks()
        metrics, answer = self.run.metrics, None
        outer, metrics.hook = metrics.hook, name
        for key, call, _ in self[name]:
            result = call(*args, **kwargs)
            if key == "module":
                answer = result
        metrics.hook = outer
        if metrics.from_graphs:
            metrics.log_from_graphs(self.run.module)
        return answer

    def call_owed(self, name: str, *args: Any) -> None:
        """Call the overrides that are still owed, so that a run resumed from inside one goes on with the next."""
        called, metrics = self.run.position.called, self.run.metrics
        metrics.hook = name.rpartition(".")[2]
        for key, call, _ in self[name]:
            if key not in called:
                called.append(key)
                try:
                    call(*args)
                except BaseException:
                    called.pop()
                    raise
        metrics.hook = None
        if metrics.from_graphs:
            metrics.log_from_graphs(self.run.module)

    def call_module(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Call a hook that only the module has, overridden or not."""
        metrics = self.run.metrics
        outer, metrics.hook = metrics.hook, name
        module = self.run.module
        answer = self.run.timed(f"[LightningModule]{type(module).__name__}.{name}", getattr(module, name))(
            *args, **kwargs
        )
        metrics.hook = outer
        return answer

    def of_users(self, name: str) -> list[Hook]:
        self.follow_callbacks()
        return [hook for hook in self[name] if hook.users]
