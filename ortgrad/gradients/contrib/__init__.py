"""ONNX Runtime's fused operators, as its optimizers and onnxruntime-genai's builder write them.

Most have a body in standard operators, which replaces the node when it needs a gradient. Where the
schema leaves something unspecified, a body does what the CPU kernel of ONNX Runtime 1.32 does.
"""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
