"""Loading the generated code that joins PyTorch, ONNX Runtime's C API and our kernels."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import torch

from ortgrad.kernels.codegen.compiler import addresses
from ortgrad.kernels.codegen.processor import code_obstacle, host_variants
from ortgrad.runtime import c_api, c_calls, custom_operators, exchange
from ortgrad.runtime.ort import ort
from ortgrad.runtime.session import RunError, dense_copy, has_neg_bit

_Object, _Address = ctypes.py_object, ctypes.c_void_p
_DESCRIBE, _ADOPT = 5, 4  # DLPackExchangeAPI's slots for reading a tensor and for making one.


@functools.cache
def obstacle() -> str:
    """Why this process cannot run generated kernels on the CPU, or "" if it can."""
    if reason := code_obstacle():
        return reason
    if c_api.library_path() is None:
        return "this build of ONNX Runtime has no C library"
    if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
        return "this PyTorch lacks DLPack's C interface"
    return ""


def prepare_runtime() -> None:
    """Raise if ONNX Runtime is missing. Its Python module is imported only where it is needed."""
    if obstacle():
        ort()


def source() -> str:
    k = c_calls.Native()
    custom_operators.write(k)
    exchange.write(k)
    return str(k)


class Bridge:
    def __init__(self) -> None:
        names = [c_calls.SETUP, *custom_operators.EXPORTS, *exchange.EXPORTS]
        self.functions = dict(
            zip(names, addresses(source(), host_variants()[0], names), strict=True)
        )
        opened = ctypes.PYFUNCTYPE(ctypes.POINTER(_Address), _Object, ctypes.c_char_p)
        capsule = torch.Tensor.__dlpack_c_exchange_api__
        dlpack = opened(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dlpack_exchange_api")
        found: dict[str, Any] = {
            name: ctypes.cast(getattr(ctypes.pythonapi, name), _Address) for name in c_calls.PYTHON
        }
        found |= {"api": c_api.api().address, "memory": c_api.api().memory}
        found |= {"describe": dlpack[_DESCRIBE], "adopt": dlpack[_ADOPT]}
        found |= {
            "dense_copy": id(dense_copy),
            "has_neg_bit": id(has_neg_bit),
            "false": id(False),
            "error": id(RunError),
        }
        table = (_Address * len(found))(*map(found.get, c_calls.ADDRESSES))
        # The table is never freed: tensors that are released at exit still read it.
        ctypes.pythonapi.Py_IncRef(_Object(table))
        ctypes.CFUNCTYPE(None, _Address)(self.functions[c_calls.SETUP])(table)
        count = ctypes.c_int64
        run = ctypes.PYFUNCTYPE(_Object, _Address, _Object, count, _Object, count)
        self.run = run(self.functions["run"])
        self.own_session = ctypes.PYFUNCTYPE(_Object, _Address)(self.functions["own_session"])
        self.hold = ctypes.PYFUNCTYPE(_Object, _Object)(self.functions["hold"])


bridge = functools.cache(Bridge)
