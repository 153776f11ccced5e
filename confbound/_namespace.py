"""Keeps internal names out of tab completion.

A public package also exports, as `name as name`, what the other packages of the library need from
it. Those names must stay importable, but a user should be offered only those in `__all__`.
"""

import sys


def show_only_public_names(module_name: str) -> None:
    """Makes `dir()` of the module list its `__all__`, and nothing else (PEP 562)."""
    module = sys.modules[module_name]
    vars(module)["__dir__"] = lambda: module.__all__
