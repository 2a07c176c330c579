"""The built-in gradient templates, a file per family. Importing this registers them all."""

import importlib
import pkgutil

from ortgrad.autodiff.registry import register_gradient

__all__ = ["register_gradient"]

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
