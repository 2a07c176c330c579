"""The functions by which ONNX Runtime runs a generated kernel as a custom operator.

They are generated too, so no Python runs inside a graph.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections.abc import Mapping, Sequence

import onnx_ir as ir
from onnx_ir import DataType

from ortgrad.graph import notes
from ortgrad.kernels.codegen.compiler import addresses
from ortgrad.kernels.codegen.kernel import MOST_INPUTS, Outcome, Slot
from ortgrad.kernels.codegen.language import I32, I64, PTR, Type, Var, where
from ortgrad.kernels.codegen.pointers import Pointer
from ortgrad.kernels.codegen.processor import host_variants
from ortgrad.runtime.c_api import VERSION, Handle
from ortgrad.runtime.c_calls import ADDRESSES, SETUP, Native, is_set

NUMBER = "kernel"  # The attribute that tells which of its session's kernels a node runs.
# OrtCustomOp's functions. Each operator takes and gives any number of tensors of any types.
_CALLBACKS = (
    None, "name", "zero", "zero", "one", "zero", "one", None, "zero", "variadic", "variadic",
    "zero", "zero", "zero", "one", "zero", "create", "compute", None, "one", "one", *[None] * 4,
)  # fmt: skip
# An operator for a GPU also names its provider, and has an extra first input: sizes on the host.
_FOR_A_GPU = {2: "provider", 3: "input_type", 4: "two", 9: "input_arity", 11: "input_memory"}
EXPORTS = sorted({*filter(None, _CALLBACKS), *_FOR_A_GPU.values()})
_NAME, KERNELS, _PROVIDER = range(len(_CALLBACKS) + 1, len(_CALLBACKS) + 4)  # Our own fields.
_VARIADIC, _ON_THE_HOST = 2, -2
_FIELDS = 4  # For each kernel in a table.
_FAILURES = {
    Outcome.BAD_INDEX: "an index is out of range",
    Outcome.BAD_SIZE: "an input has the wrong size",
    Outcome.NOT_LAUNCHED: "a kernel could not be launched",
}
_CONTEXT, _ALLOCATOR, _SCRATCH = range(len(Slot), len(Slot) + 3)
_INVALID_ARGUMENT = 2


def prepare_graph(graph: ir.Graph) -> list[str]:
    """Make a lowered graph ready to serialize, and return the source of each distinct kernel."""
    code: dict[str, int] = {}
    for node in graph.all_nodes():
        if generated := notes.GENERATED.of(node):
            node.attributes.add(ir.AttrInt64(NUMBER, code.setdefault(generated.code, len(code))))
    # ONNX Runtime would share a buffer between values whose symbolic sizes have equal names.
    for value in (value for node in graph for value in node.outputs):
        value.shape = None
    return list(code)


def operator(
    functions: Mapping[str, int],
    name: ctypes.Array,
    kernels: ctypes.Array | None,
    provider: ctypes.Array | None = None,
) -> ctypes.Array:
    """An OrtCustomOp. The caller keeps it and the arguments alive as long as its session."""
    keys = dict(enumerate(_CALLBACKS)) | (_FOR_A_GPU if provider else {})
    fields = [VERSION, *(functions[key] if key else None for key in keys.values())]
    fields += [None if x is None else ctypes.addressof(x) for x in (name, kernels, provider)]
    return (ctypes.c_void_p * len(fields))(*fields)


def kernel_table(
    kernels: Sequence[int], threads: int, tally: ctypes.Array, queues: Sequence[ctypes.Array] = ()
) -> ctypes.Array:
    """On a GPU, each kernel has a queue: see `Slot.QUEUE`."""
    pairs = itertools.zip_longest(kernels, map(ctypes.addressof, queues))
    fields = [x for code, queue in pairs for x in (code, threads, ctypes.addressof(tally), queue)]
    return (ctypes.c_void_p * len(fields))(*fields)


@functools.cache
def callbacks(copy: str, api: int, memory: int | None = None) -> dict[str, int]:
    """The functions of a custom operator, for one copy of ONNX Runtime. They need no PyTorch.

    Modules with equal source share one table of addresses, so `copy` makes the source distinct.
    """
    write(k := Native())
    k.string(copy)
    names = [SETUP, *EXPORTS]
    functions = dict(zip(names, addresses(str(k), host_variants()[0], names), strict=True))
    table = (Handle * len(ADDRESSES))(*map({"api": api, "memory": memory}.get, ADDRESSES))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(table))  # The code reads it until the process ends.
    ctypes.CFUNCTYPE(None, Handle)(functions[SETUP])(table)
    return functions


def write(k: Native) -> None:
    for name, number in (("zero", 0), ("one", 1), ("two", 2), ("variadic", _VARIADIC)):
        with k.function(name, I64):
            k.finish(k.index(number))
    for name, field in (("name", _NAME), ("provider", _PROVIDER)):
        with k.function(name, PTR, operator=PTR) as (op,):
            k.finish(Pointer(op, PTR)[field])
    for name, *answers in (
        ("input_type", int(DataType.INT64), 0),
        ("input_arity", 0, _VARIADIC),
        ("input_memory", _ON_THE_HOST, 0),
    ):
        with k.function(name, I64, operator=PTR, position=I64) as (_, position):
            k.finish(where(position.equals(0), *answers))
    with k.function("create", PTR, operator=PTR, api=PTR, info=PTR, out=PTR) as (op, _, info, out):
        which = k.get("KernelInfoGetAttribute_int64", I64, info, k.string(NUMBER))
        Pointer(out, PTR).store((Pointer(Pointer(op, PTR)[KERNELS], PTR) + _FIELDS * which).address)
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
    call[Slot.TALLY], call[Slot.QUEUE] = kernel[2], kernel[3]
    for slot in (Slot.OUTPUT, Slot.PARALLEL, Slot.SCRATCH, Slot.COUNT):
        call[slot] = k.symbol(slot.name.lower())
    call[Slot.STATUS] = call[_ALLOCATOR] = call[_SCRATCH] = k.null
    outcome = k.call(kernel[0], Type(I32), call.address)
    with k.when(is_set(call[_SCRATCH])):
        k.ort("AllocatorFree", call[_ALLOCATOR], call[_SCRATCH])
    with k.when(is_set(call[_ALLOCATOR])):
        k.ort("ReleaseAllocator", call[_ALLOCATOR])
    for failure, message in _FAILURES.items():
        with k.when(outcome.equals(failure)):
            k.finish(k.ort("CreateStatus", _INVALID_ARGUMENT, k.string(message)))
    return call[Slot.STATUS]


def _services(k: Native) -> None:
    """What a kernel may call. `kernel.Slot` describes each."""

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
