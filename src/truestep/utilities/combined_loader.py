"""`CombinedLoader`, under the path that Lightning has for it."""

from truestep.data.combined import CombinedLoader

__all__ = ["CombinedLoader"]
