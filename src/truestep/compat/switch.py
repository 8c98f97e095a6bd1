"""Making Lightning's import names lead to truestep, in this process and in those that it starts."""

import os
import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from truestep.compat.aliases import Alias, resolve
from truestep.compat.table import ROOTS

# One tiny module for each root. On PYTHONPATH they reach every kind of child, and cost nothing until they are imported.
_ROOTS_FOLDER = os.path.join(os.path.dirname(__file__), "roots")


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] not in ROOTS:
            return None
        resolve(name)  # Raises for what truestep lacks, so that no other finder gets to look.
        return ModuleSpec(name, self, is_package=True)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return resolve(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in ROOTS:
            from truestep.compat import identity, private

            private.attach()
            identity.take_names_of(module.__name__)


_FINDER = _Finder()


def install() -> None:
    """From now on `lightning`, `pytorch_lightning` and `lightning_fabric` are truestep, here and in child processes.

    Call it before anything imports them. Calling it again does nothing.
    """
    if loaded := [root for root in ROOTS if not isinstance(sys.modules.get(root), Alias | None)]:
        raise RuntimeError(
            f"Lightning is imported already, as `{loaded[0]}`. Call `truestep.compat.install()` before that import; "
            "in a notebook, restart the kernel first."
        )
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    if _ROOTS_FOLDER not in sys.path:
        sys.path.insert(0, _ROOTS_FOLDER)  # multiprocessing hands this list to its children.
    inherited = os.environ.get("PYTHONPATH", "")
    if inherited.split(os.pathsep)[0] != _ROOTS_FOLDER:
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_ROOTS_FOLDER, inherited]))


def take_over(name: str) -> None:
    """Put the table's module in the place of the one from the roots folder that is being imported."""
    if name in ROOTS:
        del sys.modules[name]
        install()
        import_module(name)
