"""Translations of ATen operators, a file per family. Importing this package registers them all.

An operator with no translation is decomposed if PyTorch defines it in terms of other operators, and
is otherwise handled as `fallback=` says. onnxscript's translations are adopted one by one, because
they are written for inference and many lose PyTorch's gradient or its precision.
"""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
