"""ONNX Runtime's stable C API, from the library that its wheels ship beside the Python module."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ortgrad.runtime.ort import package_folder

VERSION = 18
# Positions in OrtApi, a table of functions that only ever grows.
SLOTS = {
    "CreateStatus": 0, "GetErrorMessage": 2, "CreateEnv": 3, "SetOptimizedModelFilePath": 11,
    "CreateSessionFromArray": 8, "Run": 9, "CreateSessionOptions": 10, "EnableProfiling": 14,
    "DisableMemPattern": 17, "SetSessionLogSeverityLevel": 22,
    "SetSessionGraphOptimizationLevel": 23, "SetIntraOpNumThreads": 24, "CreateCustomOpDomain": 26,
    "CustomOpDomain_Add": 27, "AddCustomOpDomain": 28, "CreateTensorWithDataAsOrtValue": 49,
    "GetTensorMutableData": 51, "GetTensorElementType": 60, "GetDimensionsCount": 61,
    "GetDimensions": 62, "GetTensorShapeElementCount": 64, "GetTensorTypeAndShape": 65,
    "CreateCpuMemoryInfo": 69, "AllocatorAlloc": 75, "AllocatorFree": 76,
    "GetAllocatorWithDefaultOptions": 78, "KernelInfoGetAttribute_int64": 86,
    "KernelContext_GetInputCount": 88, "KernelContext_GetInput": 90, "KernelContext_GetOutput": 91,
    "ReleaseStatus": 93, "ReleaseSession": 95, "ReleaseValue": 96,
    "ReleaseTensorTypeAndShapeInfo": 99, "ReleaseSessionOptions": 100, "ReleaseCustomOpDomain": 101,
    "SessionEndProfiling": 110, "AddSessionConfigEntry": 130, "ReleaseAllocator": 132,
    "CreateAndRegisterAllocator": 144, "KernelContext_GetAllocator": 253,
    "KernelContext_ParallelFor": 274,
}  # fmt: skip
FATAL = 4  # The log level. Errors reach the user as exceptions, so they need no logging.
_TELEMETRY = "ORT_DISABLE_TELEMETRY"
_ARENA, _DEFAULT_MEMORY = 1, 0
Handle = ctypes.c_void_p


class Api:
    def __init__(self, base: int) -> None:
        """`base` is the address of an OrtApiBase."""
        get = ctypes.CFUNCTYPE(Handle, ctypes.c_uint32)(Handle.from_address(base).value or 0)
        self.address: int = get(VERSION)
        self._table = ctypes.cast(self.address, ctypes.POINTER(Handle))

    def call(self, name: str, *arguments: Any) -> None:
        if status := Handle(self._raw(name, Handle, *arguments)):
            message = self._raw("GetErrorMessage", ctypes.c_char_p, status)
            self.release("Status", status)
            raise RuntimeError(message.decode(errors="replace"))

    def create(self, name: str, *arguments: Any) -> Handle:
        """Call a function whose last parameter receives its result."""
        self.call(name, *arguments, ctypes.byref(result := Handle()))
        return result

    def release(self, kind: str, handle: Handle) -> None:
        self._raw(f"Release{kind}", None, handle)

    def _raw(self, name: str, result: Any, *arguments: Any) -> Any:
        """Integers pass as 64 bits, which is also right for narrower parameters."""
        wide = [ctypes.c_int64(x) if isinstance(x, int) else x for x in arguments]
        return ctypes.CFUNCTYPE(result, *[_type_of(x) for x in wide])(self._table[SLOTS[name]])(
            *wide
        )


class Library(Api):
    """The C library. It is a second copy of ONNX Runtime, separate from the Python module."""

    def __init__(self, path: Path) -> None:
        library = ctypes.CDLL(str(path))
        library.OrtGetApiBase.restype = Handle
        super().__init__(library.OrtGetApiBase())
        self.environment = self.create("CreateEnv", FATAL, b"ortgrad")
        self.memory = self.create("CreateCpuMemoryInfo", _ARENA, _DEFAULT_MEMORY)
        # All sessions share one arena. This fails harmlessly if the application registered one.
        self._raw("CreateAndRegisterAllocator", Handle, self.environment, self.memory, None)


def _type_of(argument: Any) -> Any:
    return ctypes.c_int64 if isinstance(argument, ctypes.c_int64) else Handle


def library_path() -> Path | None:
    folder = package_folder()
    found = (folder.glob(f"capi/libonnxruntime.{end}") for end in ("so*", "*dylib") if folder)
    return next(itertools.chain(*found), None)


@contextlib.contextmanager
def _without_telemetry() -> Iterator[None]:
    """The library reads the variable once, at start-up, and only ortgrad uses this copy."""
    asked = _TELEMETRY in os.environ
    os.environ.setdefault(_TELEMETRY, "1")
    try:
        yield
    finally:
        if not asked:
            del os.environ[_TELEMETRY]


@functools.cache
def api() -> Library:
    path = library_path()
    assert path is not None
    with _without_telemetry():
        return Library(path)
