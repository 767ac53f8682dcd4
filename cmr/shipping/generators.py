"""The generators behind `random.random` and `numpy.random.rand`. Each process has its own.

`from random import random` binds one. A copy of it would draw the same numbers in every process.
"""

import sys
from importlib import import_module
from typing import Any

_PLACES = {"random": "_inst", "numpy.random.mtrand": "_rand"}


def global_generators() -> dict[str, Any]:
    """Those that are loaded, by module."""
    return {module: generator_of(module) for module in _PLACES if module in sys.modules}


def generator_of(module: str) -> Any:
    return getattr(import_module(module), _PLACES[module], NotImplemented)
