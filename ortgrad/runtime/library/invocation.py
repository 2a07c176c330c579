"""A library call: its description in plain data, and running it as a custom operator."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import json
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from onnx_ir import DataType
from torch import Tensor

from ortgrad import torch_internals as internals
from ortgrad.capture.symbolic import TORCH_DTYPES
from ortgrad.kernels.codegen.compiler import addresses
from ortgrad.kernels.codegen.kernel import ENTRY, Outcome, Slot
from ortgrad.kernels.codegen.language import I32, PTR, Module, Type
from ortgrad.kernels.codegen.pointers import Pointer
from ortgrad.kernels.codegen.processor import host_variants
from ortgrad.runtime.c_api import Handle
from ortgrad.runtime.c_calls import is_set
from ortgrad.runtime.library import attention, convolution, missing_kernels, recurrence
from ortgrad.runtime.session import RunError

# The functions that a call may name. Each takes its operands, then `out=` and its settings.
FUNCTIONS: dict[str, Callable[..., None]] = {
    "Attention": attention.forward,
    "AttentionGrad": attention.backward,
    "Cholesky": missing_kernels.cholesky,
    "Conv": convolution.forward,
    "ConvGrad": convolution.backward,
    "Ctc": missing_kernels.ctc,
    "CumSum": missing_kernels.cumulative_sum,
    "Fourier": missing_kernels.fourier,
    "GridSample": missing_kernels.grid_sample,
    "GroupedOuter": missing_kernels.grouped_outer,
    "GroupedProduct": missing_kernels.grouped_product,
    "Linear": missing_kernels.linear,
    "MaxPool": missing_kernels.max_pool,
    "Recurrence": recurrence.forward,
    "RecurrenceGrad": recurrence.backward,
    "RunningProduct": missing_kernels.running_product,
    "ScatterAdd": missing_kernels.scatter_add,
    "SolveTriangular": missing_kernels.solve_triangular,
}
_VIEWS: dict[str, Callable[..., Tensor]] = {
    "expand": Tensor.expand,
    "narrow": lambda x, numbers: x.narrow(*numbers),
    "permute": Tensor.permute,
    "view": Tensor.view,
}
_PYTHON = (
    "PyGILState_Ensure", "PyGILState_Release", "PyLong_FromVoidPtr", "PyObject_CallOneArg",
    "PyObject_SetAttrString", "PyErr_Fetch", "PyErr_NormalizeException",
    "PyException_SetTraceback", "Py_DecRef",
)  # fmt: skip
_Int = ctypes.c_int64
_Count = ctypes.CFUNCTYPE(_Int, Handle, _Int)
_Output = ctypes.CFUNCTYPE(Handle, Handle, _Int, ctypes.POINTER(_Int), _Int)
_Table = Handle * len(Slot)
_failure = threading.local()

# A constant, or `[i]` for element i of the node's first input, which is on the host.
Length = int | list[int]


class Operand(NamedTuple):
    """A contiguous input or output of the node, and the view of it that the function gets."""

    dtype: int
    shape: list[Length] | None  # None for a vector output whose length the function chooses.
    views: list[tuple[str, list[Length]]]


class LibraryCall(NamedTuple):
    function: str
    settings: dict[str, Any]
    sizes: int  # How many numbers of the first input are sizes.
    numbers: list[str]  # The names of its remaining numbers, which are passed as settings.
    inputs: list[Operand | None]
    outputs: list[Operand | None]  # None for an output that nothing reads.

    def to_json(self) -> str:
        return json.dumps(self._asdict())

    @classmethod
    def from_json(cls, text: str) -> LibraryCall:
        call = cls(**json.loads(text))
        inputs, outputs = ([x and Operand(*x) for x in xs] for xs in (call.inputs, call.outputs))
        return call._replace(inputs=inputs, outputs=outputs)


class _Layout:
    """An operand at known sizes."""

    def __init__(self, operand: Operand, sizes: Sequence[int], device: torch.device) -> None:
        def numbers(lengths: Sequence[Length]) -> list[int]:
            return [n if isinstance(n, int) else sizes[n[0]] for n in lengths]

        shape = numbers(operand.shape or ())
        self.shape, self.elements = (_Int * len(shape))(*shape), math.prod(shape)
        view = torch.empty(shape, dtype=TORCH_DTYPES[DataType(operand.dtype)], device="meta")
        for name, lengths in operand.views:
            view = _VIEWS[name](view, numbers(lengths))
        # Most steps reuse the same addresses. These tensors own no memory, so caching is free.
        self.at = functools.lru_cache(8)(functools.partial(_borrowed, view, self.elements, device))


def _borrowed(view: Tensor, elements: int, device: torch.device, memory: int | None) -> Tensor:
    with torch.inference_mode(False):
        if not elements:
            return torch.empty_like(view, device=device)
        storage = internals.borrowed_storage(memory, device, elements * view.itemsize)
        geometry = view.storage_offset(), view.shape, view.stride()
        return torch.empty(0, dtype=view.dtype, device=device).set_(storage, *geometry)


class _NoMemory(Exception):
    """ONNX Runtime could not allocate an output, and will say so itself."""


class Caller:
    """Runs one call. `address` and `queue` are for a session's table of kernels."""

    def __init__(self, call: LibraryCall, device: torch.device) -> None:
        self._call, self._function, self._device = call, FUNCTIONS[call.function], device
        self._layouts = functools.lru_cache(16)(functools.partial(_layouts, call, device))
        self._addresses = Handle * (1 + sum(map(bool, call.inputs)))
        self._numbers = _Int * (call.sizes + len(call.numbers))
        self._entry, self.address = self._run, _host_code()
        python = (ctypes.cast(getattr(ctypes.pythonapi, name), Handle) for name in _PYTHON)
        self.queue = (Handle * (len(_PYTHON) + 2))(*python, id(self._entry), id(_failure))

    def _run(self, address: int) -> None:
        call = self._call
        table: Any = _Table.from_address(address)
        data: Any = self._addresses.from_address(table[Slot.INPUTS])
        numbers = self._numbers.from_address(data[0] or 0)[:]
        count, output = _Count(table[Slot.COUNT]), _Output(table[Slot.OUTPUT])

        def given(position: int, layout: _Layout) -> Tensor:
            if count(address, position + 1) != layout.elements:
                raise RunError("an input has the wrong size")
            return layout.at(data[position + 1])

        def made(position: int, layout: _Layout | Operand) -> Any:
            if isinstance(layout, Operand):  # The function allocates it, given a length.
                sized = layout._replace(shape=[[0]])
                return lambda length: made(position, _Layout(sized, [length], self._device))
            memory = output(address, position, layout.shape, len(layout.shape))
            if table[Slot.STATUS]:
                raise _NoMemory
            return layout.at(memory)

        with contextlib.suppress(_NoMemory), internals.without_modes():
            inputs, outputs = self._layouts(tuple(numbers[: call.sizes]))
            self._function(
                *[x and given(*x) for x in inputs],
                out=[y and made(*y) for y in outputs],
                **call.settings,
                **dict(zip(call.numbers, numbers[call.sizes :], strict=True)),
            )


internals.never_capture(Caller._run)


@contextlib.contextmanager
def raising_failures() -> Iterator[None]:
    """If a library call fails a run in this block, raise that call's own exception."""
    try:
        yield
    except RunError:
        if "error" not in vars(_failure):
            raise
        raise _failure.error from None
    finally:
        vars(_failure).clear()


def _layouts(call: LibraryCall, device: torch.device, sizes: tuple[int, ...]) -> list[list[Any]]:
    """For inputs and outputs, each one's position among the node's, and its layout if known."""

    def placed(x: Operand, positions: Iterator[int]) -> tuple[int, _Layout | Operand]:
        return next(positions), x if x.shape is None else _Layout(x, sizes, device)

    sides = (call.inputs, itertools.count()), (call.outputs, itertools.count())
    return [[x and placed(x, positions) for x in operands] for operands, positions in sides]


@functools.cache
def _host_code() -> int:
    """The address of code that calls `Caller._run`, and keeps any exception for the caller.

    A ctypes callback would print the exception and continue, even for a KeyboardInterrupt.
    """
    k = Module()
    with k.function(ENTRY, I32, call=PTR) as (address,):
        queue = Pointer(Pointer(address, PTR)[Slot.QUEUE], PTR)

        def python(name: str, result: str | None, *arguments: Any) -> Any:
            return k.call(queue[_PYTHON.index(name)], result and Type(result), *arguments)  # type: ignore[arg-type]

        lock = python("PyGILState_Ensure", I32)
        table = python("PyLong_FromVoidPtr", PTR, address)
        result = python("PyObject_CallOneArg", PTR, queue[len(_PYTHON)], table)
        python("Py_DecRef", None, table)
        with k.when(is_set(result)):
            python("Py_DecRef", None, result)
            python("PyGILState_Release", None, lock)
            k.finish(k.constant(Outcome.DONE, I32))
        error = Pointer.on_stack(k, PTR, 3)  # The exception's type, value and traceback.
        for name in ("PyErr_Fetch", "PyErr_NormalizeException"):
            python(name, None, *((error + i).address for i in range(3)))
        with k.when(is_set(error[2])):
            python("PyException_SetTraceback", I32, error[1], error[2])
        python("PyObject_SetAttrString", I32, queue[len(_PYTHON) + 1], k.string("error"), error[1])
        for i in range(3):
            python("Py_DecRef", None, error[i])
        python("PyGILState_Release", None, lock)
        k.finish(k.constant(Outcome.NOT_LAUNCHED, I32))
    return addresses(str(k), host_variants()[0], [ENTRY])[0]
