"""Translations of ATen operators, a file per family. Importing this registers them all.

An operator that is not listed here is decomposed if PyTorch itself defines it by others, and is
otherwise left to `fallback=`. onnxscript's translations are adopted one by one, never wholesale:
they are written for inference, and many lose PyTorch's gradient or its precision.
"""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
