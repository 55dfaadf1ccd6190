"""Forms of several nodes at once. A pattern is replaced before layouts are planned.

Importing the package runs every module in it, which fills `matching.PATTERNS`.
"""

import pkgutil
from importlib import import_module

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
