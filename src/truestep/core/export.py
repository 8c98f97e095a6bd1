"""Exporting a module to other runtimes."""


class ExportMixin:
    _jit_is_scripting = False
