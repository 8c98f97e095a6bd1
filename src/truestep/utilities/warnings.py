"""Warning categories."""

import warnings


class PossibleUserWarning(UserWarning):
    """Something that is often a mistake, but may be meant."""


def disable_possible_user_warnings(module: str = "") -> None:
    """Silence `PossibleUserWarning`, everywhere or in the modules that match the pattern."""
    warnings.filterwarnings("ignore", module=module, category=PossibleUserWarning)
