"""Telling local paths from URLs, and finding the filesystem of either."""

import os
import re
from typing import Any

PathLike = str | os.PathLike[str]

_URL = re.compile(r"(\w+::)*[A-Za-z][\w+.-]+://")
_LOCAL_URL = re.compile(r"(file|local)://")


def is_local(path: PathLike) -> bool:
    """Whether `path` is on this machine's own filesystem: a plain path or a `file://` URL."""
    text = os.fspath(path)
    return not _URL.match(text) or bool(_LOCAL_URL.match(text))


def local_path(path: PathLike) -> str:
    """The absolute form of a local path. Links are left as they are, so `link/..` keeps its meaning."""
    text = os.fspath(path)
    text = os.path.expanduser(text.partition("://")[2] if _LOCAL_URL.match(text) else text)
    return text if os.path.isabs(text) else os.path.join(os.getcwd(), text)


def get_filesystem(path: PathLike, **kwargs: Any) -> Any:
    """The fsspec filesystem that holds `path`; `kwargs` are its options."""
    return locate(path, **kwargs)[0]


def locate(path: PathLike, **kwargs: Any) -> tuple[Any, str]:
    """The fsspec filesystem that holds `path`, and the path as that filesystem spells it."""
    import fsspec

    if is_local(path):  # fsspec would read a "::" in the name as a chain of protocols.
        return fsspec.filesystem("file", **kwargs), local_path(path)
    filesystem, inner_path = fsspec.url_to_fs(os.fspath(path), **kwargs)
    filesystem.invalidate_cache(inner_path)  # A remembered listing would hide what other processes wrote since.
    return filesystem, inner_path
