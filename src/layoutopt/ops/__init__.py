"""One record for each op: its shapes, its axis rule and forms, its mult-adds, or why it is fixed.

Importing the package runs every module in it, which fills `registry.OPS`.
"""

import pkgutil
from importlib import import_module

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
