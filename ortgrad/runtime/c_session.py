"""A session on the CPU through ONNX Runtime's C API, which can hold generated kernels."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx
import torch

from ortgrad.capture.symbolic import TORCH_DTYPES
from ortgrad.kernels.compiler import addresses
from ortgrad.kernels.kernel import DOMAIN, ENTRY
from ortgrad.kernels.processor import Processor
from ortgrad.runtime import custom_operators
from ortgrad.runtime.bridge import bridge
from ortgrad.runtime.c_api import FATAL, Handle, api
from ortgrad.runtime.exchange import Plan
from ortgrad.runtime.lowered import Lowered
from ortgrad.runtime.session import Session
from ortgrad.runtime.threads import torch_thread_pauser

_SETTINGS = {b"session.force_spinning_stop": b"1", b"session.use_env_allocators": b"1"}


class CSession(Session):
    def __init__(self, graph: Lowered, processor: Processor) -> None:
        self._processor, self._native = processor, bridge().run
        super().__init__(graph, torch.device("cpu"))

    def hold(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        return list(map(bridge().hold, tensors))

    def as_tensor(self, value: Any) -> torch.Tensor:
        c, opened = api(), ctypes.PYFUNCTYPE(Handle, ctypes.py_object, Handle)
        inside = Handle(opened(("PyCapsule_GetPointer", ctypes.pythonapi))(value, None))
        info = c.create("GetTensorTypeAndShape", inside)
        rank, kind = (
            c.create(x, info).value or 0 for x in ("GetDimensionsCount", "GetTensorElementType")
        )
        c.call("GetDimensions", info, shape := (ctypes.c_int64 * rank)(), rank)
        c.release("TensorTypeAndShapeInfo", info)
        dtype = TORCH_DTYPES[kind]
        copy = torch.empty(list(shape), dtype=dtype, device=self.device)
        ctypes.memmove(copy.data_ptr(), c.create("GetTensorMutableData", inside), copy.nbytes)
        return copy

    def _run(self, values: list[Any], count: int, targets: list[Any], receipt: Any) -> list[Any]:
        if self.threads > 1:
            torch_thread_pauser()()
        opened = self._opened.get(None) or self._open(None)
        arguments = opened.address, values, count, targets, len(targets)
        if receipt is None:
            return self._native(*arguments)
        return receipt.call(self._native, arguments, list)

    def _load(self, settings: None) -> Any:
        return _Loaded(self.graph, self._processor, self.threads, self.tally, self._profile_prefix)


class _Loaded:
    def __init__(
        self, graph: Lowered, processor: Processor, threads: int, tally: ctypes.Array, profile: str
    ) -> None:
        c = api()
        kernels = [addresses(code, processor, [ENTRY])[0] for code in graph.code]
        table = custom_operators.kernel_table(kernels, threads, tally)
        names = [
            ctypes.create_string_buffer(name.encode()) for name in {k.kind for k in graph.kernels}
        ]
        operators = [custom_operators.operator(bridge().functions, name, table) for name in names]
        domain = c.create("CreateCustomOpDomain", DOMAIN.encode())
        with _options(threads) as options:
            for operator in operators:
                c.call("CustomOpDomain_Add", domain, operator)
            if operators:
                c.call("AddCustomOpDomain", options, domain)
            if not graph.small:  # It saves calls to the allocator, but not memory.
                c.call("DisableMemPattern", options)
            if profile:
                c.call("EnableProfiling", options, os.fsencode(profile))
            self._session = _create(_for_its_own_order(graph.model), options)
        ends = [
            (ctypes.c_char_p * len(x))(*map(str.encode, x)) for x in (graph.inputs, graph.outputs)
        ]
        fields = [field for names in ends for field in (ctypes.addressof(names), len(names))]
        kept: list[Any] = [table, tally, names, operators, ends]
        kept.append(plan := (Handle * len(Plan))(self._session, *fields, domain, id(kept)))
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))
        self.address = Handle(ctypes.addressof(plan))
        self._owner = bridge().own_session(self.address)

    def end_profiling(self) -> str:
        allocator = api().create("GetAllocatorWithDefaultOptions")
        text = api().create("SessionEndProfiling", self._session, allocator)
        path = os.fsdecode(ctypes.string_at(text))
        api().call("AllocatorFree", allocator, text)
        return path


def save_as_loaded(model: bytes, path: Path) -> None:
    """Load a model, and write what ONNX Runtime has made of it."""
    with _options(1) as options:
        api().call("SetOptimizedModelFilePath", options, os.fsencode(path))
        api().release("Session", _create(model, options))


@contextlib.contextmanager
def _options(threads: int) -> Iterator[Handle]:
    c, options = api(), api().create("CreateSessionOptions")
    try:
        c.call("SetSessionGraphOptimizationLevel", options, 0)
        c.call("SetIntraOpNumThreads", options, threads)
        c.call("SetSessionLogSeverityLevel", options, FATAL)
        for key, setting in _SETTINGS.items():
            c.call("AddSessionConfigEntry", options, key, setting)
        yield options
    finally:
        c.release("SessionOptions", options)


def _create(model: bytes, options: Handle) -> Handle:
    return api().create("CreateSessionFromArray", api().environment, model, len(model), options)


def _for_its_own_order(model: bytes) -> bytes:
    """The model with its nodes listed backwards, so that they run in the order that they had.

    The C API cannot ask for that order, on which peak memory depends. ONNX Runtime searches depth
    first from the last node listed, and so would leave every weight's gradient until the end.
    """
    proto = onnx.load_model_from_string(model)
    proto.graph.node.reverse()
    return proto.SerializeToString()
