"""Finding tied weights, and tying them again after a move has copied them apart."""

from torch.nn import Module


def find_shared_parameters(module: Module) -> list[list[str]]:
    """For each parameter that has several names, those names."""
    names: dict[int, list[str]] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
    return [group for group in names.values() if len(group) > 1]


def set_shared_parameters(module: Module, shared_params: list[list[str]]) -> Module:
    """Make every name of each group stand for the parameter that its first name does."""
    for first, *others in shared_params:
        for owner, _, attribute in (name.rpartition(".") for name in others):
            setattr(module.get_submodule(owner), attribute, module.get_parameter(first))
    return module
