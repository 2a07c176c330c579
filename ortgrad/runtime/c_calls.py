"""Calling ONNX Runtime's and Python's C functions from generated code."""

from __future__ import annotations

from ortgrad.kernels.codegen.language import I64, PTR, Int, Module, Type, Var
from ortgrad.kernels.codegen.pointers import Pointer
from ortgrad.runtime.c_api import SLOTS

# Addresses differ in each process, so the code finds them in a table and can itself be cached.
PYTHON = (
    "PyCapsule_GetPointer", "PyCapsule_IsValid", "PyCapsule_New", "PyErr_Clear", "PyErr_NoMemory",
    "PyErr_SetString", "PyEval_RestoreThread", "PyEval_SaveThread", "PyList_GetItem", "PyList_New",
    "PyList_SetItem", "PyMem_RawCalloc", "PyMem_RawFree", "PyObject_CallOneArg", "Py_DecRef",
)  # fmt: skip
ADDRESSES = (
    *PYTHON,
    "api",
    "memory",
    "describe",
    "adopt",
    "dense_copy",
    "has_neg_bit",
    "false",
    "error",
)
SETUP = "setup"


class Native(Module):
    """A module whose code calls C functions. First call its `setup` with a table of `ADDRESSES`."""

    def __init__(self) -> None:
        super().__init__()
        self._table = Pointer(self.variable("table"), PTR)
        self.null = self.constant(0, PTR)
        with self.function(SETUP, "void", table=PTR) as (table,):
            self._table.store(table)

    def address(self, name: str) -> Var:
        return Pointer(self._table.load(), PTR)[ADDRESSES.index(name)]

    def python(self, name: str, result: str | None, *arguments: Int) -> Var:
        return self.call(self.address(name), Type(result) if result else None, *arguments)

    def ort(self, name: str, *arguments: Int) -> Var:
        """Call a function of the C API. Most return a status, which is null on success."""
        function = Pointer(self.address("api"), PTR)[SLOTS[name]]
        return self.call(function, None if name.startswith("Release") else Type(PTR), *arguments)

    def get(self, name: str, kind: str, *arguments: Int) -> Var:
        """Call a function of the C API that cannot fail, and return its out-parameter."""
        result = Pointer.on_stack(self, kind, 1)
        self.ort(name, *arguments, result.address)
        return result.load()


def is_set(address: Var) -> Var:
    return address.bits_as(I64).differs(0)
