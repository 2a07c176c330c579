"""A session with generated kernels that runs on NumPy's arrays, and so needs no PyTorch."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ortgrad.graph import notes
from ortgrad.kernels.compiler import addresses
from ortgrad.kernels.kernel import DOMAIN, ENTRY
from ortgrad.kernels.processor import Processor, code_obstacle, host_variants
from ortgrad.runtime import custom_operators
from ortgrad.runtime.c_api import FATAL, SLOTS, Handle, api, library_path


def host_processor() -> Processor | None:
    """The processor to generate kernels for, or None if this process cannot run any."""
    return None if code_obstacle() or library_path() is None else host_variants()[0]


class Held:
    """An OrtValue, and the array whose memory it has borrowed, if any."""

    __slots__ = ("_array", "_release", "handle")

    def __init__(self, handle: int | None, array: np.ndarray | None = None) -> None:
        self.handle, self._array, self._release = handle, array, _releaser()

    def __del__(self) -> None:
        self._release(self.handle)

    @classmethod
    def of(cls, array: np.ndarray) -> Held:
        c, shape = api(), (ctypes.c_int64 * array.ndim)(*array.shape)
        facts = (
            array.ctypes.data,
            array.nbytes,
            shape,
            array.ndim,
            ir.DataType.from_numpy(array.dtype),
        )
        return cls(c.create("CreateTensorWithDataAsOrtValue", c.memory, *facts).value, array)

    def numpy(self) -> np.ndarray:
        """It shares the value's memory, and keeps that alive."""
        if self._array is not None:
            return self._array
        c, value = api(), Handle(self.handle)
        info = c.create("GetTensorTypeAndShape", value)
        rank = c.create("GetDimensionsCount", info).value or 0
        kind = ir.DataType(c.create("GetTensorElementType", info).value or 0).numpy()
        c.call("GetDimensions", info, shape := (ctypes.c_int64 * rank)(), rank)
        c.release("TensorTypeAndShapeInfo", info)
        if not (size := math.prod(shape) * kind.itemsize):
            return np.empty(list(shape), kind)
        memory: Any = (ctypes.c_byte * size).from_address(
            c.create("GetTensorMutableData", value).value or 0
        )
        memory.owner = self
        return np.frombuffer(memory, kind).reshape(list(shape))


class Compiled(NamedTuple):
    """A model as bytes, and the code of its generated nodes."""

    model: bytes
    kinds: list[str]
    kernels: list[int]  # Their addresses.

    @classmethod
    def of(cls, model: ir.Model, processor: Processor) -> Compiled:
        code, kinds = dict[str, int](), set[str]()
        for node in model.graph.all_nodes():
            if generated := notes.GENERATED.of(node):
                number = code.setdefault(generated.code, len(code))
                node.attributes.add(ir.AttrInt64(custom_operators.NUMBER, number))
                kinds.add(node.op_type)
        for value in (value for node in model.graph for value in node.outputs):
            value.shape = None  # ONNX Runtime would share buffers on the strength of their names.
        proto = ir.to_proto(model)
        proto.graph.node.reverse()  # ONNX Runtime searches from the last, and so keeps the order.
        kernels = [addresses(source, processor, [ENTRY])[0] for source in code]
        return cls(proto.SerializeToString(), sorted(kinds), kernels)


class ArraySession:
    def __init__(self, compiled: Compiled, threads: int, settings: Mapping[str, str]) -> None:
        c, data, tally = api(), compiled.model, (ctypes.c_int64 * 2)()
        table = custom_operators.kernel_table(compiled.kernels, threads, tally)
        names = [ctypes.create_string_buffer(kind.encode()) for kind in compiled.kinds]
        functions = custom_operators.callbacks("C library", c.address, c.memory.value)
        operators = [custom_operators.operator(functions, name, table) for name in names]
        domain, options = (
            c.create("CreateCustomOpDomain", DOMAIN.encode()),
            c.create("CreateSessionOptions"),
        )
        try:
            for operator in operators:
                c.call("CustomOpDomain_Add", domain, operator)
            if operators:
                c.call("AddCustomOpDomain", options, domain)
            c.call("SetSessionGraphOptimizationLevel", options, 0)
            c.call("SetIntraOpNumThreads", options, threads)
            c.call("SetSessionLogSeverityLevel", options, FATAL)
            c.call("DisableMemPattern", options)
            for key, setting in {"session.force_spinning_stop": "1", **settings}.items():
                c.call("AddSessionConfigEntry", options, key.encode(), os.fsencode(setting))
            self._session = c.create(
                "CreateSessionFromArray", c.environment, data, len(data), options
            )
        finally:
            c.release("SessionOptions", options)
        kept = table, tally, names, operators
        weakref.finalize(self, _close, os.getpid(), self._session, domain, kept).atexit = False

    def run(self, inputs: Mapping[str, Held], outputs: Sequence[str]) -> list[Held]:
        feeds = (Handle * len(inputs))(*(value.handle for value in inputs.values()))
        fetches = (Handle * len(outputs))()
        ends = _names(tuple(inputs)), feeds, len(feeds), _names(tuple(outputs)), len(fetches)
        api().call("Run", self._session, None, *ends, fetches)
        return list(map(Held, fetches))


@functools.lru_cache(16)
def _names(names: tuple[str, ...]) -> ctypes.Array:
    return (ctypes.c_char_p * len(names))(*map(str.encode, names))


def _close(process: int, session: Handle, domain: Handle, kept: object) -> None:
    if process == os.getpid():  # A forked child would wait for ever for its parent's threads.
        api().release("Session", session)
        api().release("CustomOpDomain", domain)


@functools.cache
def _releaser() -> Any:
    """A step frees thousands of values, and `Api.release` builds its function for each."""
    table = ctypes.cast(api().address, ctypes.POINTER(Handle))
    return ctypes.PYFUNCTYPE(None, Handle)(table[SLOTS["ReleaseValue"]])
