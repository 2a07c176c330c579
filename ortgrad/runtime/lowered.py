"""A graph that is ready for ONNX Runtime, as plain data."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import onnx_ir as ir

from ortgrad.errors import Source
from ortgrad.graph import notes
from ortgrad.graph.functions import MICROSOFT
from ortgrad.graph.values import (
    IR_VERSION,
    attribute,
    inputs,
    look_through,
    produced_by,
    source,
    symbolic_value,
)
from ortgrad.passes.half import is_half
from ortgrad.passes.simplify import RESHAPES
from ortgrad.runtime.allocation import output_plan
from ortgrad.runtime.custom_operators import prepare_graph

LIBRARY = "Library"  # The kind of a node that makes a library call starts with it.
_SMALL_TENSOR = 2**14
_CONVOLUTIONS = ("Conv", "ConvTranspose")
_PRODUCTS = ("DeformConv", "Einsum", "Gemm", "MatMul")
HALF_PRODUCT = "half"


class CudaRequirements(NamedTuple):
    """What a run on a GPU must know of its graph."""

    plan: Any  # For `allocation.Allocator`.
    computed: list[int]  # The outputs that the GPU computes, as opposed to sizes.
    checked: bool  # Whether a last, added output tells if every index was in range.
    products: list[str]  # The values of `product_kind` among its nodes.
    convolutions: list[str]  # The names of the nodes that ONNX Runtime hands to cuDNN.
    pins: bool  # Whether a kernel may take pinned memory.
    unordered: str  # The name of a node that adds floats in no fixed order, if any.


class KernelNode(NamedTuple):
    """A node that runs a generated kernel."""

    name: str
    kind: str
    took: list[tuple[str, Source]]  # The operators that were fused into it.


class Lowered(NamedTuple):
    model: bytes
    inputs: list[str]
    outputs: list[str]
    flags: list[int]  # The outputs that are bool.
    small: bool
    sources: dict[str, Source]  # By node name.
    kernels: list[KernelNode]
    code: list[str]  # The source of each distinct kernel.
    needs: Any = None  # The fields of `CudaRequirements`, in a graph for a GPU.

    @classmethod
    def of(cls, graph: ir.Graph, needs: CudaRequirements | None = None) -> Lowered:
        small = _is_small(graph)
        # Short names need no allocation, and each call copies and hashes them all.
        for number, value in enumerate((*graph.inputs, *graph.outputs)):
            value.name = f"v{number}"
        kernels = [
            KernelNode(str(node.name), node.op_type, list(generated.nodes))
            for node in graph.all_nodes()
            if (generated := notes.GENERATED.of(node))
        ]
        code = prepare_graph(graph)
        return cls(
            ir.to_proto(ir.Model(graph, ir_version=IR_VERSION)).SerializeToString(),
            [str(value.name) for value in graph.inputs],
            [str(value.name) for value in graph.outputs],
            [i for i, value in enumerate(graph.outputs) if value.dtype == ir.DataType.BOOL],
            small,
            {str(node.name): source(node) for node in graph.all_nodes()},
            kernels,
            code,
            needs,
        )

    @classmethod
    def from_json(cls, fields: list[Any]) -> Lowered:
        """Restore the named tuples that JSON stored as lists."""
        graph = cls(*fields)
        sources = {name: Source(*entry) for name, entry in graph.sources.items()}
        kernels = [
            KernelNode(name, kind, [(operator, Source(*entry)) for operator, entry in took])
            for name, kind, took in graph.kernels
        ]
        return graph._replace(
            sources=sources, kernels=kernels, needs=graph.needs and CudaRequirements(*graph.needs)
        )


def cuda_requirements(graph: ir.Graph) -> CudaRequirements:
    nodes = [node for node in graph.all_nodes() if node.op_type != "Constant"]
    unordered = [
        str(node.name)
        for node in nodes
        if node.op_type == "ScatterElements"
        and attribute(node, "reduction") in ("add", "mul")
        and not notes.ANY_ORDER.of(node)
    ]
    computed = [i for i, y in enumerate(graph.outputs) if symbolic_value(y) is None]
    return CudaRequirements(
        output_plan(graph),
        computed,
        notes.CHECKED.of(graph),
        sorted(set(filter(None, map(product_kind, nodes)))),
        [str(node.name) for node in nodes if is_convolution(node)],
        notes.PINS.of(graph),
        unordered[0] if unordered else "",
    )


def is_convolution(node: ir.Node) -> bool:
    return not node.domain and node.op_type in _CONVOLUTIONS


def product_kind(node: ir.Node) -> str | None:
    """Which TF32 setting of PyTorch's governs the node: "conv", "matmul" or `HALF_PRODUCT`.

    The last has operands that hold half-precision numbers. TF32 is exact for those, so it may
    always be on.
    """
    # A kernel of Microsoft's domain may have a product inside.
    product = node.domain == MICROSOFT or (not node.domain and node.op_type in _PRODUCTS)
    kind, single = "matmul" if product else "conv", node.outputs[0].dtype == ir.DataType.FLOAT
    if not (is_convolution(node) or (product and single)):
        return None
    factors = inputs(node, 2) if node.op_type in (*_CONVOLUTIONS, "Gemm") else inputs(node)
    if len(factors) == 2 and all(x is not None and _holds_halves(x) for x in factors):
        return HALF_PRODUCT
    return kind if single else None


def _holds_halves(x: ir.Value) -> bool:
    x = look_through(x, *RESHAPES, "Expand", "Identity", "Slice", "Transpose")
    widening = produced_by(x, "Cast")
    return is_half(inputs(widening)[0] if widening and not is_half(x) else x)


def _is_small(graph: ir.Graph) -> bool:
    """Whether every node finishes faster than a second thread could wake to help."""
    for node in graph.all_nodes():
        if generated := notes.GENERATED.of(node):
            if generated.threaded:
                return False
            continue
        if node.op_type in RESHAPES:
            continue
        shapes = [value.shape for value in (*node.inputs, *node.outputs) if value is not None]
        if not all(shape is not None and shape.is_static() for shape in shapes):
            return False
        sizes = [math.prod(shape.numpy()) for shape in shapes if shape is not None]
        if max(sizes) > _SMALL_TENSOR or node.op_type in ("Conv", "Scan", "Loop"):
            return False
    return True
