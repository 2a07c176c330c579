"""Creating a session with generated kernels through the C API. This needs no PyTorch."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ortgrad.kernels.codegen.compiler import addresses
from ortgrad.kernels.codegen.kernel import DOMAIN, ENTRY
from ortgrad.kernels.codegen.processor import Processor
from ortgrad.runtime import custom_operators
from ortgrad.runtime.c_api import FATAL, Handle, api

# Threads stop spinning when a run ends, and all sessions share one pool of memory.
_SETTINGS = {"session.force_spinning_stop": "1", "session.use_env_allocators": "1"}


class OperatorDomain:
    """The custom operators of one session. It must stay alive for as long as the session does."""

    def __init__(
        self,
        callbacks: Mapping[str, int],
        op_types: Iterable[str],
        code: Sequence[str],
        processor: Processor,
        threads: int,
        tally: ctypes.Array,
    ) -> None:
        kernels = [addresses(source, processor, [ENTRY])[0] for source in code]
        table = custom_operators.kernel_table(kernels, threads, tally)
        names = [ctypes.create_string_buffer(op_type.encode()) for op_type in op_types]
        self._operators = [custom_operators.operator(callbacks, name, table) for name in names]
        self._referenced: Any = table, tally, names
        self.handle = api().create("CreateCustomOpDomain", DOMAIN.encode())
        for operator in self._operators:
            api().call("CustomOpDomain_Add", self.handle, operator)

    def add_to(self, options: Handle) -> None:
        if self._operators:
            api().call("AddCustomOpDomain", options, self.handle)


@contextlib.contextmanager
def session_options(threads: int, settings: Mapping[str, str] | None = None) -> Iterator[Handle]:
    c, options = api(), api().create("CreateSessionOptions")
    try:
        c.call("SetSessionGraphOptimizationLevel", options, 0)
        c.call("SetIntraOpNumThreads", options, threads)
        c.call("SetSessionLogSeverityLevel", options, FATAL)
        for key, setting in {**_SETTINGS, **(settings or {})}.items():
            c.call("AddSessionConfigEntry", options, key.encode(), os.fsencode(setting))
        yield options
    finally:
        c.release("SessionOptions", options)


def create_session(model: bytes, options: Handle) -> Handle:
    return api().create("CreateSessionFromArray", api().environment, model, len(model), options)


def in_listed_order(model: Any) -> bytes:
    """Serialize a ModelProto so that its nodes run in the order that they have now.

    The C API cannot ask for that order, on which peak memory depends. ONNX Runtime searches depth
    first from the last node listed, which would leave every weight's gradient until the end.
    Reversing the list makes that search find the original order.
    """
    model.graph.node.reverse()
    return model.SerializeToString()
