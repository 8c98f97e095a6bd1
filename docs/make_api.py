"""Write docs/api.md from the docstrings."""

import importlib
import inspect
from pathlib import Path

MODULES = ["", "callbacks", "loggers", "strategies", "accelerators", "plugins", "plugins.environments"]
MODULES += ["profilers", "tuner", "cli", "compat"]
PAGE = Path(__file__).with_name("api.md")


def signature(function):
    """Names and defaults. A default that is an object is shown as `...`, as its repr may hold an address."""

    def shown(parameter):
        plain = parameter.default is parameter.empty or isinstance(parameter.default, str | int | float | None)
        text = str(parameter.replace(annotation=parameter.empty, default=parameter.default if plain else ...))
        return text.replace("Ellipsis", "...")

    parameters = inspect.signature(function).parameters.values()
    return ", ".join(shown(parameter) for parameter in parameters if parameter.name not in ("self", "cls"))


def members(kind, listed):
    """The documented public methods and properties, but for those of a base class that has its own entry."""
    own = [base for base in kind.__mro__ if base.__module__.startswith("truestep.") and base not in listed - {kind}]
    for name, member in {name: member for base in reversed(own) for name, member in vars(base).items()}.items():
        member = getattr(member, "__func__", member)
        if name[0] != "_" and (inspect.isfunction(member) or isinstance(member, property)) and member.__doc__:
            call = "" if isinstance(member, property) else f"({signature(member)})"
            yield f"- `{name}{call}`: {' '.join(member.__doc__.split())}"


def render():
    modules = [importlib.import_module(f"truestep.{name}".rstrip(".")) for name in MODULES]
    public = [(module, name, getattr(module, name)) for module in modules for name in module.__all__]
    listed, seen = {value for _, _, value in public if inspect.isclass(value)}, set()
    lines = ["# API reference", "", "Written from the docstrings by `python docs/make_api.py`.", ""]
    for module, name, value in public:
        if not (inspect.isclass(value) or inspect.isfunction(value)) or value in seen:
            continue
        if module not in seen:
            lines += [f"## {module.__name__}", ""]
        seen |= {module, value}
        constructor = value.__init__ if inspect.isclass(value) else value
        arguments = signature(constructor) if inspect.isfunction(constructor) else ""
        lines += [f"### {name}", "", f"`{name}({arguments})`", "", inspect.cleandoc(value.__doc__ or ""), ""]
        if inspect.isclass(value) and (found := list(members(value, listed))):
            lines += [*found, ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
