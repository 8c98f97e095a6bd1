"""Lightning's import names, and the private names that libraries built on it reach for."""

from truestep.compat.aliases import resolve
from truestep.compat.switch import install

__all__ = ["install", "resolve"]
