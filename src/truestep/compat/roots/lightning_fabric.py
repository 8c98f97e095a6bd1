"""Found on the path of a process that inherited the switch, and replaced at once by the table's module."""

from truestep.compat.switch import take_over

take_over(__name__)
