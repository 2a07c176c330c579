"""Giving a session of ONNX Runtime's Python module the custom operators for a GPU's kernels.

The C library beside that module is a second copy of ONNX Runtime, and the CUDA provider serves
only the copy that loads it first. The application may use the module, so ortgrad must too.
"""

from __future__ import annotations

import ctypes
import functools
import tempfile
import threading
from pathlib import Path
from typing import Any

from ortgrad.kernels.codegen.kernel import DOMAIN
from ortgrad.kernels.launch import Launch
from ortgrad.runtime import custom_operators
from ortgrad.runtime.c_api import Api, Handle
from ortgrad.runtime.elf import library_naming
from ortgrad.runtime.gpu import Gpu, host_code
from ortgrad.runtime.library.invocation import Caller, LibraryCall, raising_failures
from ortgrad.runtime.python_session import PythonSession

_loading = threading.RLock()


class WithGpuKernels(PythonSession):
    """A session with GPU kernels. They launch on the stream that was current when it opened."""

    def __init__(self, gpu: Gpu, *arguments: Any) -> None:
        self._gpu, self._tables = gpu, list[Any]()
        super().__init__(*arguments)

    def _load_with(self, options: Any, settings: Any) -> Any:
        if not self.graph.kernels:
            return super()._load_with(options, settings)
        code, queues, owners = zip(*map(self._prepared, self.graph.code), strict=True)
        table = custom_operators.kernel_table(code, 1, self.tally, queues)
        self._tables.append((table, queues, owners))
        with _loading:
            registry = _registry()
            address = registry.address_of(options)
            kinds = frozenset(kernel.kind for kernel in self.graph.kernels)
            domain, operators = registry.domain(self._gpu.provider, kinds)
            registry.api.call("AddCustomOpDomain", address, domain)
            for operator in operators:  # Each node looks its kernel up once, as the session opens.
                operator[custom_operators.KERNELS] = ctypes.addressof(table)
            return super()._load_with(options, settings)

    def _prepared(self, code: str) -> tuple[int, ctypes.Array, Any]:
        """The address of a node's host code, its queue, and an object that must outlive both."""
        if code.startswith("{"):  # In JSON, a library call is an object, and a launch a list.
            caller = Caller(LibraryCall.from_json(code), self._gpu.device)
            return caller.address, caller.queue, caller
        launch = Launch.from_json(code)
        return host_code(launch), self._gpu.queue(launch), None

    def _execute(self, *arguments: Any) -> Any:
        with raising_failures():
            return super()._execute(*arguments)


class _Registry:
    """The process's custom operators. They are never freed, since open sessions read them."""

    def __init__(self) -> None:
        self._seen = 0, 0
        self._callback = ctypes.CFUNCTYPE(Handle, Handle, Handle)(self._see)
        address = ctypes.cast(self._callback, Handle).value or 0
        with tempfile.TemporaryDirectory() as folder:
            self._path = str(path := Path(folder, "ortgrad_operators.so"))
            path.write_bytes(library_naming("RegisterCustomOps", address))
            # Once it is loaded, the loader knows it by its path, with or without the file.
            self._library = ctypes.CDLL(self._path)
        self._domains: dict[Any, Any] = {}
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def _see(self, options: int, api_base: int) -> None:
        self._seen = options, api_base

    def address_of(self, options: Any) -> int:
        """The address of the OrtSessionOptions, which the module reveals only to a library."""
        self._seen = 0, 0
        options.register_custom_ops_library(self._path)
        if not all(self._seen):  # Only an interrupt can stop the callback, and ctypes drops it.
            raise KeyboardInterrupt
        return self._seen[0]

    @functools.cached_property
    def api(self) -> Api:
        return Api(self._seen[1])

    def domain(self, provider: str, kinds: frozenset[str]) -> tuple[Handle, list[ctypes.Array]]:
        if (provider, kinds) not in self._domains:
            where, *names = (ctypes.create_string_buffer(x.encode()) for x in (provider, *kinds))
            functions = custom_operators.callbacks("Python module", self.api.address)
            operators = [custom_operators.operator(functions, x, None, where) for x in names]
            domain = self.api.create("CreateCustomOpDomain", DOMAIN.encode())
            for operator in operators:
                self.api.call("CustomOpDomain_Add", domain, operator)
            self._domains[provider, kinds] = domain, operators, where, names
        return self._domains[provider, kinds][:2]


_registry = functools.cache(_Registry)
