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
from ortgrad.kernels.codegen.processor import Processor, code_obstacle, host_variants
from ortgrad.runtime import custom_operators
from ortgrad.runtime.c_api import SLOTS, Handle, api, library_path
from ortgrad.runtime.c_loading import (
    OperatorDomain,
    create_session,
    in_listed_order,
    session_options,
)


def host_processor() -> Processor | None:
    """The processor to generate kernels for, or None if this process cannot run any."""
    return None if code_obstacle() or library_path() is None else host_variants()[0]


class OrtValue:
    """An OrtValue, and the array whose memory it has borrowed, if any."""

    __slots__ = ("_array", "_release", "handle")

    def __init__(self, handle: int | None, array: np.ndarray | None = None) -> None:
        self.handle, self._array, self._release = handle, array, _releaser()

    def __del__(self) -> None:
        self._release(self.handle)

    @classmethod
    def of(cls, array: np.ndarray) -> OrtValue:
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
        """An array that shares this value's memory and keeps it alive."""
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


class SerializedModel(NamedTuple):
    """A lowered model as bytes, with the types and the source of its generated kernels."""

    model: bytes
    op_types: list[str]
    code: list[str]

    @classmethod
    def of(cls, model: ir.Model) -> SerializedModel:
        op_types = {node.op_type for node in model.graph.all_nodes() if notes.GENERATED.of(node)}
        code = custom_operators.prepare_graph(model.graph)
        return cls(in_listed_order(ir.to_proto(model)), sorted(op_types), code)


class ArraySession:
    def __init__(
        self,
        model: SerializedModel,
        processor: Processor,
        threads: int,
        settings: Mapping[str, str],
    ) -> None:
        c, tally = api(), (ctypes.c_int64 * 2)()
        callbacks = custom_operators.callbacks("C library", c.address, c.memory.value)
        domain = OperatorDomain(callbacks, model.op_types, model.code, processor, threads, tally)
        with session_options(threads, settings) as options:
            domain.add_to(options)
            c.call("DisableMemPattern", options)
            self._session = create_session(model.model, options)
        weakref.finalize(self, _close, os.getpid(), self._session, domain).atexit = False

    def run(self, inputs: Mapping[str, OrtValue], outputs: Sequence[str]) -> list[OrtValue]:
        feeds = (Handle * len(inputs))(*(value.handle for value in inputs.values()))
        fetches = (Handle * len(outputs))()
        ends = _names(tuple(inputs)), feeds, len(feeds), _names(tuple(outputs)), len(fetches)
        api().call("Run", self._session, None, *ends, fetches)
        return list(map(OrtValue, fetches))


@functools.lru_cache(16)
def _names(names: tuple[str, ...]) -> ctypes.Array:
    return (ctypes.c_char_p * len(names))(*map(str.encode, names))


def _close(process: int, session: Handle, domain: OperatorDomain) -> None:
    if process == os.getpid():  # A forked child would wait for ever for its parent's threads.
        api().release("Session", session)
        api().release("CustomOpDomain", domain.handle)


@functools.cache
def _releaser() -> Any:
    """A step frees thousands of values, and `Api.release` builds a ctypes function each time."""
    table = ctypes.cast(api().address, ctypes.POINTER(Handle))
    return ctypes.PYFUNCTYPE(None, Handle)(table[SLOTS["ReleaseValue"]])
