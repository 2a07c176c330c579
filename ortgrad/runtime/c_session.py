"""A session on the CPU through ONNX Runtime's C API, which can hold generated kernels."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import weakref
from collections.abc import Sequence
from typing import Any

import onnx
import torch
from onnx_ir import DataType

from ortgrad.kernels.compiler import addresses
from ortgrad.kernels.kernel import DOMAIN, ENTRY
from ortgrad.kernels.processor import Processor
from ortgrad.runtime import custom_operators
from ortgrad.runtime.bridge import bridge
from ortgrad.runtime.c_api import FATAL, Handle, api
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

    def held_bytes(self, value: Any) -> int:
        opened = ctypes.PYFUNCTYPE(Handle, ctypes.py_object, Handle)
        inside = opened(("PyCapsule_GetPointer", ctypes.pythonapi))(value, None)
        info = api().create("GetTensorTypeAndShape", Handle(inside))
        count, kind = (
            api().create(f"GetTensor{x}", info) for x in ("ShapeElementCount", "ElementType")
        )
        api().release("TensorTypeAndShapeInfo", info)
        return math.ceil((count.value or 0) * DataType(kind.value or 0).itemsize)

    def _run(self, values: list[Any], count: int, targets: list[Any]) -> list[Any]:
        if self.threads > 1:
            torch_thread_pauser()()
        opened = self._opened.get(None) or self._open(None)
        return self._native(opened.address, values, count, targets, len(targets))

    def _load(self, settings: None) -> Any:
        return _Loaded(self.graph, self._processor, self.threads, self._profile_prefix)


class _Loaded:
    def __init__(self, graph: Lowered, processor: Processor, threads: int, profile: str) -> None:
        c = api()
        kernels = [addresses(code, processor, [ENTRY])[0] for code in graph.code]
        table = custom_operators.kernel_table(kernels, threads)
        names = [
            ctypes.create_string_buffer(name.encode()) for name in {k.kind for k in graph.kernels}
        ]
        operators = [custom_operators.operator(bridge().functions, name, table) for name in names]
        model = _for_its_own_order(graph.model)
        options, domain = (
            c.create("CreateSessionOptions"),
            c.create("CreateCustomOpDomain", DOMAIN.encode()),
        )
        with contextlib.ExitStack() as stack:
            stack.callback(c.release, "SessionOptions", options)
            for operator in operators:
                c.call("CustomOpDomain_Add", domain, operator)
            if operators:
                c.call("AddCustomOpDomain", options, domain)
            c.call("SetSessionGraphOptimizationLevel", options, 0)
            c.call("SetIntraOpNumThreads", options, threads)
            c.call("SetSessionLogSeverityLevel", options, FATAL)
            for key, setting in _SETTINGS.items():
                c.call("AddSessionConfigEntry", options, key, setting)
            if not graph.small:  # It saves calls to the allocator, but not memory.
                c.call("DisableMemPattern", options)
            if profile:
                c.call("EnableProfiling", options, os.fsencode(profile))
            self._session = c.create(
                "CreateSessionFromArray", c.environment, model, len(model), options
            )
        ends = [
            (ctypes.c_char_p * len(x))(*map(str.encode, x)) for x in (graph.inputs, graph.outputs)
        ]
        fields = [field for names in ends for field in (ctypes.addressof(names), len(names))]
        plan = (Handle * 5)(self._session, *fields)
        self.address = Handle(ctypes.addressof(plan))
        kept = table, names, operators, ends, plan
        weakref.finalize(self, _release, os.getpid(), self._session, domain, kept).atexit = False

    def end_profiling(self) -> str:
        allocator = api().create("GetAllocatorWithDefaultOptions")
        text = api().create("SessionEndProfiling", self._session, allocator)
        path = os.fsdecode(ctypes.string_at(text))
        api().call("AllocatorFree", allocator, text)
        return path


def _release(process: int, session: Handle, domain: Handle, kept: Any) -> None:
    if os.getpid() == process:  # A forked child would wait for threads that it does not have.
        api().release("Session", session)
        api().release("CustomOpDomain", domain)


def _for_its_own_order(model: bytes) -> bytes:
    """The model with its nodes listed backwards, so that they run in the order that they had.

    The C API cannot ask for that order, on which peak memory depends. ONNX Runtime searches depth
    first from the last node listed, and so would leave every weight's gradient until the end.
    """
    proto = onnx.load_model_from_string(model)
    proto.graph.node.reverse()
    return proto.SerializeToString()
