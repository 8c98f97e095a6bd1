"""Exceptions that programs catch by name."""

import signal


class MisconfigurationException(Exception):
    """The Trainer, a module or a callback was set up in a way that cannot work."""


class InvalidArgument(MisconfigurationException, ValueError, TypeError):
    """An argument has a wrong value or type.

    Lightning raises any of the three base classes for this, so code that catches one keeps working.
    """


class SIGTERMException(SystemExit):
    """Ends a run that received SIGTERM, with the exit status that the signal would have given."""

    def __init__(self, code: int = 128 + signal.SIGTERM) -> None:
        super().__init__(code)
