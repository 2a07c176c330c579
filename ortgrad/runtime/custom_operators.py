"""The functions by which ONNX Runtime runs a generated kernel as a custom operator.

They are generated too, so no Python runs inside a graph.
"""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence

from ortgrad.kernels.kernel import MOST_INPUTS, Outcome, Slot
from ortgrad.kernels.language import I32, I64, PTR, Type, Var, where
from ortgrad.kernels.memory import Pointer
from ortgrad.runtime.c_api import VERSION
from ortgrad.runtime.native import Native, is_set

NUMBER = "kernel"  # The attribute that tells which of its session's kernels a node runs.
# OrtCustomOp's functions. Each operator takes and gives any number of tensors of any types.
_CALLBACKS = (
    None, "name", "zero", "zero", "one", "zero", "one", None, "zero", "variadic", "variadic",
    "zero", "zero", "zero", "one", "zero", "create", "compute", None, "one", "one", *[None] * 4,
)  # fmt: skip
EXPORTS = sorted(set(filter(None, _CALLBACKS)))
_NAME, _KERNELS = len(_CALLBACKS) + 1, len(_CALLBACKS) + 2  # Our fields, which follow those.
_CONTEXT, _ALLOCATOR, _SCRATCH = range(len(Slot), len(Slot) + 3)
_INVALID_ARGUMENT = 2


def operator(
    functions: Mapping[str, int], name: ctypes.Array, kernels: ctypes.Array
) -> ctypes.Array:
    """An OrtCustomOp. The caller keeps it and the arguments alive as long as its session."""
    fields = [VERSION, *(functions[key] if key else None for key in _CALLBACKS)]
    return (ctypes.c_void_p * (_KERNELS + 1))(*fields, *map(ctypes.addressof, (name, kernels)))


def kernel_table(addresses: Sequence[int], threads: int, tally: ctypes.Array) -> ctypes.Array:
    shared = threads, ctypes.addressof(tally)
    fields = [field for address in addresses for field in (address, *shared)]
    return (ctypes.c_void_p * len(fields))(*fields)


def write(k: Native) -> None:
    for name, number in (("zero", 0), ("one", 1), ("variadic", 2)):
        with k.function(name, I64):
            k.finish(k.index(number))
    with k.function("name", PTR, operator=PTR) as (op,):
        k.finish(Pointer(op, PTR)[_NAME])
    with k.function("create", PTR, operator=PTR, api=PTR, info=PTR, out=PTR) as (op, _, info, out):
        which = k.get("KernelInfoGetAttribute_int64", I64, info, k.string(NUMBER))
        Pointer(out, PTR).store((Pointer(Pointer(op, PTR)[_KERNELS], PTR) + 3 * which).address)
        k.finish(k.null)
    _services(k)
    with k.function("compute", PTR, kernel=PTR, context=PTR) as (kernel, context):
        k.finish(_compute(k, Pointer(kernel, PTR), context))


def _compute(k: Native, kernel: Pointer, context: Var) -> Var:
    data, call = Pointer.on_stack(k, PTR, MOST_INPUTS), Pointer.on_stack(k, PTR, _SCRATCH + 1)
    for i in k.loop(k.get("KernelContext_GetInputCount", I64, context)):
        k.ort(
            "GetTensorMutableData",
            k.get("KernelContext_GetInput", PTR, context, i),
            (data + i).address,
        )
    call[Slot.INPUTS], call[Slot.THREADS], call[_CONTEXT] = data.address, kernel[1], context
    call[Slot.TALLY] = kernel[2]
    for slot in (Slot.OUTPUT, Slot.PARALLEL, Slot.SCRATCH, Slot.COUNT):
        call[slot] = k.symbol(slot.name.lower())
    call[Slot.STATUS] = call[_ALLOCATOR] = call[_SCRATCH] = k.null
    outcome = k.call(kernel[0], Type(I32), call.address)
    with k.when(is_set(call[_SCRATCH])):
        k.ort("AllocatorFree", call[_ALLOCATOR], call[_SCRATCH])
    with k.when(is_set(call[_ALLOCATOR])):
        k.ort("ReleaseAllocator", call[_ALLOCATOR])
    with k.when(outcome.differs(Outcome.DONE)):
        texts = map(k.string, ("an index is out of range", "an input has the wrong size"))
        message = where(outcome.equals(Outcome.BAD_INDEX), *texts)
        k.finish(k.ort("CreateStatus", _INVALID_ARGUMENT, message))
    return call[Slot.STATUS]


def _services(k: Native) -> None:
    """What a kernel may call. `kernels.kernel.Slot` describes each."""

    def attempt(call: Pointer, name: str, *arguments: Var | int) -> None:
        call[Slot.STATUS] = status = k.ort(name, *arguments)
        with k.when(is_set(status)):
            k.finish(k.null)

    with k.function("output", PTR, call=PTR, i=I64, sizes=PTR, rank=I64) as (address, *given):
        call, value = Pointer(address, PTR), Pointer.on_stack(k, PTR, 1)
        attempt(call, "KernelContext_GetOutput", call[_CONTEXT], *given, value.address)
        k.finish(k.get("GetTensorMutableData", PTR, value.load()))
    with k.function("parallel", PTR, call=PTR, task=PTR, count=I64, argument=PTR) as given:
        call, task, count, argument = Pointer(given[0], PTR), *given[1:]
        attempt(call, "KernelContext_ParallelFor", call[_CONTEXT], task, count, 0, argument)
        k.finish(k.null)
    with k.function("scratch", PTR, call=PTR, bytes=I64) as (address, size):
        call = Pointer(address, PTR)
        allocator, memory = (call + _ALLOCATOR).address, (call + _SCRATCH).address
        attempt(call, "KernelContext_GetAllocator", call[_CONTEXT], k.address("memory"), allocator)
        attempt(call, "AllocatorAlloc", call[_ALLOCATOR], size + 64, memory)
        k.finish((call[_SCRATCH].bits_as(I64) + 63 & -64).bits_as(PTR))
    with k.function("count", I64, call=PTR, i=I64) as (address, i):
        tensor = k.get("KernelContext_GetInput", PTR, Pointer(address, PTR)[_CONTEXT], i)
        info = k.get("GetTensorTypeAndShape", PTR, tensor)
        count = k.get("GetTensorShapeElementCount", I64, info)
        k.ort("ReleaseTensorTypeAndShapeInfo", info)
        k.finish(count)
