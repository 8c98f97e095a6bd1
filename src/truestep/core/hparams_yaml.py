"""The YAML of hparams.yaml. Reading it imports nothing and calls nothing that the file names."""

import dataclasses
import enum
import pathlib
import re
import struct
import sys
from argparse import Namespace
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
import yaml

from truestep.core.hyperparameters import is_omegaconf
from truestep.utilities.parsing import AttributeDict

MAX_DEPTH = 64
MAX_VALUES = 100_000
_MAX_ARRAY = 1000
_PYTHON = "tag:yaml.org,2002:python/"


def plain(value: Any, resolve: bool = True, parents: tuple[int, ...] = ()) -> Any:
    """The value as hparams.yaml holds it: data stays data, and any other object is described in text."""

    def inner(item: Any) -> Any:
        return plain(item, resolve, (*parents, id(value)))

    if id(value) in parents:
        return "..."
    if is_omegaconf(value):
        return inner(sys.modules["omegaconf"].OmegaConf.to_container(value, resolve=resolve))
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or type(value) in (bool, int, float, complex, str, bytes) or isinstance(value, pathlib.PurePath):
        return value
    if hasattr(value, "__qualname__"):
        return f"{getattr(value, '__module__', '')}.{value.__qualname__}"
    if isinstance(value, Mapping):
        return {inner(key): inner(item) for key, item in value.items()}
    if isinstance(value, Namespace):
        return Namespace(**inner(vars(value)))
    if dataclasses.is_dataclass(value):
        return {field.name: inner(getattr(value, field.name, None)) for field in dataclasses.fields(value)}
    for kind in (list, tuple, set):
        if isinstance(value, kind):
            return kind(map(inner, value))
    if hasattr(type(value), "tolist") and torch.Size(getattr(value, "shape", ())).numel() <= _MAX_ARRAY:
        return inner(value.tolist())
    return re.sub(r" at 0x[0-9a-fA-F]+", "", str(value))


class _Dumper(yaml.Dumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def path(self, path: pathlib.PurePath) -> yaml.Node:
        return self.represent_sequence(f"{_PYTHON}object/apply:pathlib.{type(path).__name__}", path.parts)


class _Loader(yaml.SafeLoader):
    """Counts values and depth as they would be with every alias written out."""

    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self.values = self.depth = self.deepest = 0
        self.extents: dict[int, tuple[int, int]] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias = self.check_event(yaml.AliasEvent)
        values, deepest = self.values, self.deepest
        self.depth += 1
        self.deepest = self.depth
        self._check_limits()
        node = super().compose_node(parent, index)
        if is_alias:
            # An alias to a node that is not finished is a cycle, so without end.
            size, height = self.extents.get(id(node), (0, MAX_DEPTH))
            self.values, self.deepest = values + size, self.depth + height
        else:
            self.values += 1
            self.extents[id(node)] = (self.values - values, self.deepest - self.depth)
        self._check_limits()
        self.depth -= 1
        self.deepest = max(self.deepest, deepest)
        if isinstance(node, yaml.MappingNode) and not is_alias:
            _refuse_repeated_keys(node)
        return node

    def _check_limits(self) -> None:
        if self.deepest > MAX_DEPTH:
            raise ValueError(f"it nests deeper than {MAX_DEPTH} levels")
        if self.values > MAX_VALUES:
            raise ValueError(f"it holds more than {MAX_VALUES:,} values, counting each use of an alias")

    def python_tag(self, suffix: str, node: yaml.Node) -> Any:
        kind, _, name = suffix.partition(":")
        if kind == "tuple" and isinstance(node, yaml.SequenceNode):
            return tuple(self.construct_sequence(node, deep=True))
        if kind == "complex":
            return complex(node.value)
        found = _already_imported(name)
        is_enum = isinstance(found, enum.EnumType)
        if kind == "name" and (is_enum or _is_torch_class(found)):
            return found
        build = _member_by_value(found) if is_enum else _BUILDERS.get(name.rpartition(".")[2])
        if kind.startswith("object") and build:
            if isinstance(node, yaml.SequenceNode):
                return build(*self.construct_sequence(node, deep=True))
            if isinstance(node, yaml.MappingNode):
                return build(self.construct_mapping(node, deep=True))
        raise ValueError(
            f"line {node.start_mark.line + 1} asks for the Python object {name or kind!r}, and building that could "
            "run code. Write a plain value there, or give that argument to load_from_checkpoint() by keyword"
        )


def _refuse_repeated_keys(node: yaml.MappingNode) -> None:
    seen = set()
    for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
        if (key.tag, key.value) in seen:
            raise ValueError(f"line {key.start_mark.line + 1} sets {key.value!r} a second time")
        seen.add((key.tag, key.value))


def _already_imported(name: str) -> Any:
    module, _, attribute = name.rpartition(".")
    # Through __dict__, because a module's own __getattr__ may import.
    return getattr(sys.modules.get(module), "__dict__", {}).get(attribute)


def _is_torch_class(found: Any) -> bool:
    return isinstance(found, type) and found.__module__.startswith(("torch.nn.modules.", "torch.optim."))


def _member_by_value(members: Any) -> Callable[[Any], Any]:
    return lambda value: {repr(member.value): member for member in members}[repr(value)]


def _numpy_scalar(dtype: Mapping[str, Any], data: bytes) -> Any:
    codes = ("b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
    order = ">" if dtype["state"][1] == ">" else "<"
    return struct.unpack(order + "?bhiqBHIQefd"[codes.index(dtype["args"][0])], data)[0]


# What to make of the tags that PyYAML writes for everyday values, by the last part of the name in the tag.
_BUILDERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Path", "PosixPath", "WindowsPath"), pathlib.Path),
    "PurePosixPath": pathlib.PurePosixPath,
    "PureWindowsPath": pathlib.PureWindowsPath,
    "Namespace": lambda fields: Namespace(**fields),
    "AttributeDict": lambda fields: AttributeDict(fields.get("dictitems", {})),
    "OrderedDict": dict,
    "Size": torch.Size,
    "device": torch.device,
    "dtype": dict,
    "scalar": _numpy_scalar,
    "getattr": lambda members, name: members.__members__[name],
}

_Dumper.add_multi_representer(pathlib.PurePath, _Dumper.path)
_Loader.add_multi_constructor(_PYTHON, _Loader.python_tag)
# People write 1e-3, which YAML 1.1 would read as text.
for _side in (_Dumper, _Loader):
    _side.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d\d?$"), list("-+.0123456789")
    )


def dump(hparams: Any, resolve: bool) -> str:
    """The text of hparams.yaml."""
    return yaml.dump(plain(hparams, resolve), Dumper=_Dumper)


def parse(content: bytes, skip: Collection[str] = ()) -> dict[str, Any]:
    """The hyperparameters in the file, other than those in `skip`. Raises ValueError with the cause."""
    try:
        loader = _Loader(content)
        root = loader.get_single_node()
        if root is None:
            raise ValueError("it is empty. A file with no hyperparameters holds `{}`")
        if isinstance(root, yaml.MappingNode):
            root.value = [(key, value) for key, value in root.value if str(key.value) not in skip]
        hparams = loader.construct_document(root)
    except (yaml.YAMLError, LookupError, TypeError, AttributeError, RuntimeError, struct.error) as error:
        raise ValueError(f"it is not valid YAML in UTF-8 or UTF-16: {error}") from error
    if not isinstance(hparams, dict | Namespace):
        raise ValueError(f"expected lines of `name: value`, but it holds a {type(hparams).__name__}")
    return vars(hparams) if isinstance(hparams, Namespace) else hparams
