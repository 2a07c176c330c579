"""Tensor exchange: one generated function runs a session on a list of PyTorch's tensors.

Tensors cross by DLPack's C interface, with no copy. Python sees an OrtValue as a capsule.
"""

from __future__ import annotations

import enum

from onnx_ir import DataType

from ortgrad.kernels.codegen.language import BOOL, I16, I32, I64, PTR, Mutable, Var, where
from ortgrad.kernels.codegen.pointers import Pointer
from ortgrad.runtime.c_calls import Native, is_set

EXPORTS = ["run", "hold", "own_session"]
# DLPack's code for each type, with its width in the next byte.
_CODES = {
    DataType.INT8: 0, DataType.INT16: 0, DataType.INT32: 0, DataType.INT64: 0, DataType.UINT8: 1,
    DataType.FLOAT16: 2, DataType.FLOAT: 2, DataType.DOUBLE: 2, DataType.BFLOAT16: 4,
    DataType.BOOL: 6,
}  # fmt: skip
_TYPES = {kind: code | kind.bitwidth << 8 for kind, code in _CODES.items()}
_CPU = 1
_MANAGED = 10  # DLManagedTensorVersioned's length, in words. Its last six are a DLTensor.


class SessionTable(enum.IntEnum):
    """The table that `run` is given for a session."""

    SESSION = 0
    INPUT_NAMES = 1
    INPUTS = 2
    OUTPUT_NAMES = 3
    OUTPUTS = 4
    DOMAIN = 5
    KEPT = 6  # A reference to the Python objects that own this table, and all that it points to.


class _DLTensor:
    def __init__(self, words: Pointer) -> None:
        self.address = words.address
        self.data, self.shape, self.strides = (words.of(PTR) + i for i in (0, 3, 4))
        self.device, self.rank = words.of(I32) + 2, words.of(I32) + 4
        self.type, self.lanes = words.of(I16) + 10, words.of(I16) + 11


def write(k: Native) -> None:
    with k.function("drop_capsule", "void", capsule=PTR) as (capsule,):
        k.ort("ReleaseValue", _inside(k, capsule))
    with k.function("drop_tensor", "void", managed=PTR) as (managed,):
        k.ort("ReleaseValue", Pointer(managed, PTR)[1])
        k.python("PyMem_RawFree", None, managed)
    with k.function("drop_session", "void", capsule=PTR) as (capsule,):
        fields = Pointer(_inside(k, capsule), PTR)
        k.ort("ReleaseSession", fields[SessionTable.SESSION])
        k.ort("ReleaseCustomOpDomain", fields[SessionTable.DOMAIN])
        k.python("Py_DecRef", None, fields[SessionTable.KEPT])
    # A capsule frees the session, since a Python finalizer would swallow a KeyboardInterrupt.
    with k.function("own_session", PTR, plan=PTR) as (plan,):
        k.finish(k.python("PyCapsule_New", PTR, plan, k.null, k.symbol("drop_session")))
    with k.function("borrow", PTR, tensor=PTR) as (tensor,):
        k.finish(_borrow(k, tensor))
    with k.function("as_tensor", PTR, value=PTR) as (value,):
        k.finish(_as_tensor(k, value))
    with k.function("hold", PTR, tensor=PTR) as (tensor,):
        value = _invoke(k, "borrow", tensor)
        with k.when(~is_set(value)):
            k.finish(_refuse(k))
        k.finish(_as_capsule(k, value))
    parameters = {"plan": PTR, "values": PTR, "count": I64, "targets": PTR, "bound": I64}
    with k.function("run", PTR, **parameters) as (plan, *given):
        k.finish(_run(k, Pointer(plan, PTR), *given))


def _run(k: Native, plan: Pointer, values: Var, count: Var, targets: Var, bound: Var) -> Var:
    """The first `bound` outputs go into `targets`. The next `count` become tensors."""
    inputs, outputs = plan.of(I64)[SessionTable.INPUTS], plan.of(I64)[SessionTable.OUTPUTS]
    memory = _allocate(k, 3 * inputs + outputs + 1)
    feeds, borrowed, copies, fetches = (memory + i * inputs for i in range(4))
    result, fine = Mutable(k.null), Mutable(k.constant(True, BOOL))
    for i in k.loop(inputs):
        with k.when(fine.value):
            _feed(
                k, k.python("PyList_GetItem", PTR, values, i), feeds + i, borrowed + i, copies + i
            )
            fine.value = is_set(feeds[i])
    with k.when(fine.value):
        for i in k.loop(bound):
            fetches[i] = _inside(k, k.python("PyList_GetItem", PTR, targets, i))
        thread = k.python("PyEval_SaveThread", PTR)
        ends = (
            plan[SessionTable.INPUT_NAMES],
            feeds.address,
            inputs,
            plan[SessionTable.OUTPUT_NAMES],
            outputs,
        )
        status = k.ort("Run", plan[SessionTable.SESSION], k.null, *ends, fetches.address)
        k.python("PyEval_RestoreThread", None, thread)
        with k.when(is_set(status)):
            k.python("PyErr_SetString", None, k.address("error"), k.ort("GetErrorMessage", status))
            k.ort("ReleaseStatus", status)
        with k.when(~is_set(status)):
            result.value = _results(k, fetches + bound, outputs - bound, count)
    for i in k.loop(inputs):
        k.ort("ReleaseValue", borrowed[i])
        k.python("Py_DecRef", None, copies[i])
    k.python("PyMem_RawFree", None, memory.address)
    return result.value


def _feed(k: Native, given: Var, feed: Pointer, borrowed: Pointer, copy: Pointer) -> None:
    """Store an OrtValue for one input in `feed`, or set a Python exception and leave it null."""
    with k.when(is_set(given)):
        is_held = k.python("PyCapsule_IsValid", I32, given, k.null).differs(0)
        with k.when(is_held):
            feed.store(_inside(k, given))
        with k.when(~is_held):
            borrowed.store(_invoke(k, "borrow", given))
            with k.when(~is_set(borrowed.load())):
                copy.store(k.python("PyObject_CallOneArg", PTR, k.address("dense_copy"), given))
                with k.when(is_set(copy.load())):
                    borrowed.store(_invoke(k, "borrow", copy.load()))
                    with k.when(~is_set(borrowed.load())):
                        _refuse(k)
            feed.store(borrowed.load())


def _results(k: Native, values: Pointer, length: Var, count: Var) -> Var:
    result = Mutable(k.python("PyList_New", PTR, length))
    for i in k.loop(length):
        wanted, item = is_set(result.value), Mutable(k.null)
        with k.when(~wanted):
            k.ort("ReleaseValue", values[i])
        with k.when(wanted):
            with k.when(i < count):
                item.value = _invoke(k, "as_tensor", values[i])
            with k.when(i >= count):
                item.value = _as_capsule(k, values[i])
            k.python("PyList_SetItem", I32, result.value, i, item.value)
            with k.when(~is_set(item.value)):
                k.python("Py_DecRef", None, result.value)
                result.value = k.null
    return result.value


def _borrow(k: Native, tensor: Var) -> Var:
    """An OrtValue that shares the tensor's memory, or null if the tensor needs a dense copy.

    This is the one check that every tensor passes before ONNX Runtime gets its pointer.
    """
    described = _DLTensor(Pointer.on_stack(k, I64, 6))
    lazy = k.python("PyObject_CallOneArg", PTR, k.address("has_neg_bit"), tensor)
    k.python("Py_DecRef", None, lazy)
    with k.when(lazy.bits_as(I64).differs(k.address("false").bits_as(I64))):
        k.python("PyErr_Clear", None)
        k.finish(k.null)
    with k.when(k.python("describe", I32, tensor, described.address).differs(0)):
        k.python("PyErr_Clear", None)
        k.finish(k.null)
    rank, code = described.rank.load().to(I64), described.type.load()
    shape, strides = Pointer(described.shape.load(), I64), Pointer(described.strides.load(), I64)
    count, dense = Mutable(k.index(1)), Mutable(is_set(described.data.load()))
    for i in k.loop(rank):
        size = shape[rank - 1 - i]
        dense.value &= size.equals(1) | strides[rank - 1 - i].equals(count.value)
        count.value *= size
    with k.when(~(dense.value | count.value.equals(0)) | described.device.load().differs(_CPU)):
        k.finish(k.null)
    kind = k.constant(0, I32)
    for option, own in _TYPES.items():
        kind = where(code.equals(own), option, kind)
    size, value = count.value * (code >> 11).to(I64), Pointer.on_stack(k, PTR, 1)
    value.store(k.null)
    facts = described.data.load(), size, shape.address, rank, kind, value.address
    k.ort("ReleaseStatus", k.ort("CreateTensorWithDataAsOrtValue", k.address("memory"), *facts))
    return value.load()


def _as_tensor(k: Native, value: Var) -> Var:
    info = k.get("GetTensorTypeAndShape", PTR, value)
    rank, kind = k.get("GetDimensionsCount", I64, info), k.get("GetTensorElementType", I32, info)
    managed = _allocate(k, _MANAGED + 2 * rank)
    shape = managed.of(I64) + _MANAGED
    k.ort("GetDimensions", info, shape.address, rank)
    k.ort("ReleaseTensorTypeAndShapeInfo", info)
    step = Mutable(k.index(1))
    for i in k.loop(rank):
        shape[2 * rank - 1 - i] = step.value
        step.value *= where(shape[rank - 1 - i] > 1, shape[rank - 1 - i], 1)
    code = k.constant(0, I16)
    for option, own in _TYPES.items():
        code = where(kind.equals(option), own, code)
    managed.of(I32)[0] = 1  # DLPack's major version.
    managed[1], managed[2] = value, k.symbol("drop_tensor")
    described = _DLTensor(managed + 4)
    described.data.store(k.get("GetTensorMutableData", PTR, value))
    described.device.store(_CPU)
    described.rank.store(rank.to(I32))
    described.type.store(code)
    described.lanes.store(1)
    described.shape.store(shape.address)
    described.strides.store((shape + rank).address)
    tensor = Pointer.on_stack(k, PTR, 1)
    tensor.store(k.null)
    k.python("adopt", I32, managed.address, tensor.address)
    return tensor.load()


def _allocate(k: Native, words: Var) -> Pointer:
    memory = k.python("PyMem_RawCalloc", PTR, words, 8)
    with k.when(~is_set(memory)):
        k.finish(k.python("PyErr_NoMemory", PTR))
    return Pointer(memory, PTR)


def _as_capsule(k: Native, value: Var) -> Var:
    return k.python("PyCapsule_New", PTR, value, k.null, k.symbol("drop_capsule"))


def _inside(k: Native, capsule: Var) -> Var:
    return k.python("PyCapsule_GetPointer", PTR, capsule, k.null)


def _invoke(k: Native, name: str, argument: Var) -> Var:
    return k.call(k.symbol(name), argument.type, argument)


def _refuse(k: Native) -> Var:
    message = k.string("a tensor has no dense memory on the CPU")
    k.python("PyErr_SetString", None, k.address("error"), message)
    return k.null
