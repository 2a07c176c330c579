"""Keeping PyTorch's idle threads from spinning while ONNX Runtime needs the cores."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable

_SOFT_PAUSE = 1


@functools.cache
def torch_thread_pauser() -> Callable[[], object]:
    """A function that stops PyTorch's OpenMP workers, until its next parallel operator.

    After an operator they spin for milliseconds, and only the environment, read once at start-up,
    can change that. With no workers running, the call costs nothing.
    """
    try:  # The GNU runtime, if PyTorch has loaded it. Other runtimes are slow to pause.
        runtime = ctypes.CDLL("libgomp.so.1", mode=os.RTLD_NOLOAD)
        return functools.partial(runtime.omp_pause_resource_all, _SOFT_PAUSE)
    except (OSError, AttributeError):
        return lambda: None
