"""A session on the CPU through ONNX Runtime's C API, which can hold generated kernels."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx_ir import DataType

from ortgrad.capture.symbolic import TORCH_DTYPES
from ortgrad.kernels.codegen.processor import Processor
from ortgrad.runtime.bridge import bridge
from ortgrad.runtime.c_api import Handle, api
from ortgrad.runtime.c_loading import (
    OperatorDomain,
    create_session,
    in_listed_order,
    session_options,
)
from ortgrad.runtime.exchange import SessionTable
from ortgrad.runtime.lowered import Lowered
from ortgrad.runtime.session import Session
from ortgrad.runtime.threads import torch_thread_pauser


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
        dtype = TORCH_DTYPES[DataType(kind)]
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
        op_types = {kernel.kind for kernel in graph.kernels}
        domain = OperatorDomain(bridge().functions, op_types, graph.code, processor, threads, tally)
        with session_options(threads) as options:
            domain.add_to(options)
            if not graph.small:  # The pattern saves calls to the allocator, but not memory.
                c.call("DisableMemPattern", options)
            if profile:
                c.call("EnableProfiling", options, os.fsencode(profile))
            self._session = create_session(
                in_listed_order(onnx.load_model_from_string(graph.model)), options
            )
        ends = [
            (ctypes.c_char_p * len(x))(*map(str.encode, x)) for x in (graph.inputs, graph.outputs)
        ]
        fields = [field for names in ends for field in (ctypes.addressof(names), len(names))]
        kept: list[Any] = [domain, ends]
        kept.append(
            plan := (Handle * len(SessionTable))(self._session, *fields, domain.handle, id(kept))
        )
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
    """Load a model, and save it as ONNX Runtime has transformed it."""
    with session_options(1) as options:
        api().call("SetOptimizedModelFilePath", options, os.fsencode(path))
        api().release("Session", create_session(model, options))
