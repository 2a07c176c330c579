"""A GPU whose kernels run in Triton's interpreter, on the CPU's memory.

All else is the real path: the custom operators, the generated code that launches, and the trial
of each kernel against its standard body. Only cuLaunchKernel is replaced.
"""

import base64
import contextlib
import ctypes
import json
import threading
import traceback
import warnings

import numpy as np
import pytest
import torch
from onnx_ir import DataType

from ortgrad.kernels.triton import compiler
from ortgrad.kernels.triton.kernel import WARP, Source
from ortgrad.runtime.c_api import Handle
from ortgrad.runtime.gpu import Gpu
from ortgrad.runtime.gpu_operators import WithGpuKernels
from ortgrad.runtime.ort import PROVIDERS
from ortgrad.runtime.python_session import PythonSession
from ortgrad.targets.cpu.target import StandardCpu
from ortgrad.targets.cuda.generated import GeneratedCuda, on_stock_kernels
from ortgrad.targets.cuda.trials import AGREES, Trials
from ortgrad.targets.devices import DeviceTarget
from tests.cuda import libraries

CAPABILITIES = []  # Each kernel is also compiled for these. `--compile-for` fills it.
_BFLOAT16 = DataType.BFLOAT16.numpy()
_LAUNCH = ctypes.CFUNCTYPE(
    ctypes.c_int, Handle, *[ctypes.c_uint] * 7, Handle, ctypes.POINTER(Handle), Handle
)
_one_at_a_time = threading.Lock()  # The interpreter patches `triton.language` while it runs.


def as_binary(source):
    """A stand-in for a compiled kernel, which holds its source for the interpreter."""
    for capability in CAPABILITIES:
        assert compiler.binary(source, capability).image.startswith(b"\x7fELF")
    return compiler.Binary(json.dumps(source).encode(), source.warps * WARP, 0)


def trust_kernels(monkeypatch):
    """No kernel runs on the stand-ins, so none can be tried, and any binary will do."""
    monkeypatch.setattr(Trials, "_verdict", lambda *_: AGREES)
    monkeypatch.setattr(Gpu, "compile", lambda _, source: as_binary(source))


class InterpretedGpu(Gpu):
    provider, identity = PROVIDERS["cpu"], "the interpreter"

    def __init__(self):
        super().__init__(torch.device("cpu"))
        self.sources, self.launches, self.error = {}, 0, None

        self._loaded, self._launcher = [None], _LAUNCH(self._launch)

    def current_stream(self):
        return contextlib.nullcontext()

    _context = current_stream

    def compile(self, source):
        self.sources[source.text] = source
        return as_binary(source)

    def queue(self, launch):
        self._loaded.append(Source(*json.loads(base64.b64decode(launch.binary))))
        return (Handle * 3)(ctypes.cast(self._launcher, Handle), len(self._loaded) - 1, 0)

    def _launch(self, function, blocks, _y, _z, threads, _ty, _tz, _shared, _stream, places, _):
        try:
            source = self._loaded[function]
            assert threads == source.warps * WARP
            count = len(source.signature)
            words = [ctypes.c_int64.from_address(place).value for place in places[: count + 2]]
            assert words[count:] == [0, 0]
            self.launches += 1
            _interpret(source, blocks, words[:count])
        except BaseException as error:
            self.error = error
            traceback.print_exception(error)
            return 1
        return 0


class InterpretedSession(WithGpuKernels, PythonSession):
    pass


class InterpretedKernels(GeneratedCuda):
    """Generates as for a GPU, and lowers the remaining nodes for the CPU, where they will run."""

    def __init__(self, gpu=None):
        super().__init__(gpu or InterpretedGpu())
        libraries.install()

    def key(self):
        return None

    def passes(self):
        own = list(super().passes())
        fused = [step.name for step in own].index("fuse") + 1
        return [*own[:fused], *StandardCpu().passes()[4:]]

    def compile(self, graph, role, after=None):
        return DeviceTarget.compile(self, graph, role, after)

    def open(self, graph, output_devices):
        return InterpretedSession(self.gpu, graph, self.device, output_devices)

    def _oracle(self, body):
        return on_stock_kernels(StandardCpu(), body)


def _interpret(source, blocks, words):
    import triton.language as tl
    from triton.runtime import JITFunction, interpreter

    def argument(kind, word):
        own = tl.str_to_ty(kind, None)
        data = np.array([word], np.uint64 if kind.startswith("*") else np.int64)
        return tl.tensor(interpreter.TensorHandle(data, own), own)

    with _one_at_a_time, pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        patch.setattr(interpreter, "_convert_float", _convert_float)
        patch.setattr(interpreter.InterpreterBuilder, "create_assert", _assert)
        patch.setattr(interpreter.InterpreterBuilder, "create_splat", _splat)
        patch.setattr(interpreter.InterpreterBuilder, "create_fma", _fma)
        options = interpreter.InterpreterOptions(debug=True, sanitize_overflow=False)
        patch.setattr(interpreter.interpreter_builder, "options", options)
        # Without TRITON_INTERPRET, which would also stop compilation, `tl.sum` refuses a call.
        patch.setattr(JITFunction, "__call__", lambda own, *args, **kwargs: own.fn(*args, **kwargs))
        function = compiler.python_function(source)
        function.__globals__["core"] = tl.core  # The interpreter patches the modules that it sees.
        executor = interpreter.GridExecutor(function, list(source.signature), (blocks,))
        executor(*map(argument, source.signature.values(), words))


def _convert_float(data, source, target, rounding):
    """Round to the nearest bfloat16, as a GPU does. Triton's interpreter truncates."""
    if source.is_bf16():
        return data.view(_BFLOAT16).astype(np.float32)
    return data.astype(_BFLOAT16).view(np.uint16)


def _assert(builder, condition, message):
    """Assert on a whole block. Triton's interpreter accepts only a scalar."""
    assert condition.data.all(), message


def _splat(builder, block, scalar):
    """Keep the scalar's type. Triton's interpreter gives a comparison its operands' type."""
    from triton.runtime.interpreter import TensorHandle

    return TensorHandle(np.full(block.shape, scalar.data.flat[0]), scalar.dtype.scalar)


def _fma(builder, *operands):
    """Before Triton 3.9, the interpreter's `fma` rounds twice."""
    from triton.runtime.interpreter import TensorHandle

    a, b, c = (x.data.astype(np.longdouble) for x in operands)
    return TensorHandle((a * b + c).astype(operands[2].data.dtype), operands[2].dtype.scalar)
