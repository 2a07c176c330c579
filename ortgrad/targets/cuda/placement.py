"""Keeping the host from waiting for the GPU: sizes stay on the host, and tensors on the device.

ONNX Runtime cannot be told where to put a node. It picks the CPU for a node that reads a result of
Shape, or of another node placed in this way, and otherwise only small constants and graph inputs.
"""

from __future__ import annotations

import functools
import math

import numpy as np
from onnx_ir import DataType, Graph, Node, Shape, Value

from ortgrad.graph import notes, walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import rewrite
from ortgrad.graph.values import attribute, constant, inputs, produced_by, symbolic_value
from ortgrad.passes.folding import MAX_ELEMENTS, fold
from ortgrad.passes.simplify import RANDOM
from ortgrad.targets.index_checks import INDEXED, count_out_of_range, index_source

_MAKE_TENSORS = ("ConstantOfShape", "Expand", "Range", "Tile", *RANDOM)
# On other operators, such as Resize, ONNX's reference evaluator differs from the kernels.
_FOLDED = frozenset((
    "Abs", "Add", "And", "ArgMax", "ArgMin", "Cast", "Ceil", "Clip", "Concat", "ConstantOfShape",
    "CumSum", "Div", "Equal", "Expand", "Floor", "Gather", "Greater", "GreaterOrEqual", "Identity",
    "Less", "LessOrEqual", "Max", "Min", "Mod", "Mul", "Neg", "NonZero", "Not", "Or", "Pad",
    "Range", "Reciprocal", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum", "Reshape", "Round",
    "ScatterElements", "Shape", "Sign", "Size", "Slice", "Sqrt", "Squeeze", "Sub", "Tile",
    "Transpose", "Unsqueeze", "Where",
))  # fmt: skip


def check_indices(graph: Graph) -> None:
    """Add an output that tells whether every index is in range, if any could be out of it.

    The CUDA kernels silently skip such an index, where the CPU kernels fail.
    """
    op = Builder(graph)
    if faults := _count_faults(op):
        graph.outputs.append(op.Equal(functools.reduce(op.Add, faults), 0))
    notes.CHECKED.set(graph, bool(faults))


def _count_faults(op: Builder) -> list[Value]:
    """For each node that may get indices out of range, the number of those indices."""
    faults = []
    for node in [node for node in op.graph if not node.domain]:
        if node.op_type == "If" and not notes.SAFE_BRANCH.of(node):  # As from `torch.cond`.
            faults += _count_faults_in_branches(op, node)
        if node.op_type not in INDEXED:
            continue
        data, indices = inputs(node, 2)
        indices = index_source(indices)
        if symbolic_value(data) or produced_by(indices, "ArgMax", "ArgMin", "ArgExtremum", "TopK"):
            continue
        size, known = op.size(data, attribute(node, "axis", 0)), constant(indices)
        if known is None or not isinstance(size, int) or not _within(known, size):
            faults.append(count_out_of_range(op, indices, size))
    return faults


def _count_faults_in_branches(op: Builder, node: Node) -> list[Value]:
    """Give an If one more output, if it needs one: the count for the branch that is taken."""
    branches = [Builder(body, op) for body in walk.subgraphs(node)]
    faults = list(map(_count_faults, branches))
    if not any(faults):
        return []
    for branch, counts in zip(branches, faults, strict=True):
        branch.finish(functools.reduce(branch.Add, counts or [branch.Identity(branch.const(0.0))]))
    node.resize_outputs(len(node.outputs) + 1)
    count = node.outputs[-1]
    count.name, count.dtype, count.shape = walk.fresh_name("faults"), DataType.FLOAT, Shape([])
    return [count]


def _within(indices: np.ndarray, size: int) -> bool:
    return bool(np.all((-size <= indices) & (indices < size)))


def fold_constants(graph: Graph) -> None:
    """Fold small constants. The GPU would compute them, and the host would wait for any size."""
    for body in walk.all_graphs(graph):
        op = Builder(body)
        for node in body:
            if not node.domain and node.op_type in _FOLDED and _has_small_result(node):
                rewrite(op, node, fold)


def _has_small_result(node: Node) -> bool:
    shape = node.outputs[0].shape
    if shape is not None and shape.is_static():
        return math.prod(shape.numpy()) <= MAX_ELEMENTS
    return node.op_type not in _MAKE_TENSORS


def place(graph: Graph) -> None:
    """Steer each node to the host or the device. Simplifying afterwards would undo this."""
    _hoist_sizes(graph, {x for x in graph.inputs if symbolic_value(x) is not None})
    _anchor_sizes(graph)
    on_host: set[Value] = set()
    for body in walk.all_graphs(graph):
        _anchor_kernels(Builder(body))
        _shield_inputs(Builder(body), on_host)
    op = Builder(graph)
    # ONNX Runtime synchronizes to copy an output from the host, or an unused input to the host.
    for position, y in enumerate(graph.outputs):
        if produced_by(y, "Constant") or (y in on_host and symbolic_value(y) is None):
            y = graph.outputs[position] = op.like(op.Reshape(y, op.Shape(y), allowzero=1), y)
        if y not in on_host:
            notes.SYMBOLIC_VALUE.set(y, None)  # The host could not read it without waiting.
    walk.prune(graph)
    for body in walk.all_graphs(graph):
        for x in body.inputs:
            if not x.uses() and not x.is_graph_output() and symbolic_value(x) is None:
                Builder(body).Identity(x)


def sizes_on_host(graph: Graph) -> set[Value]:
    """The values that ONNX Runtime will compute on the host, once `place` has run."""
    sizes = {x for x in graph.inputs if symbolic_value(x) is not None}
    for node in graph.all_nodes():
        operands = [x for x in node.inputs if x is not None and constant(x) is None]
        derived = operands and sizes.issuperset(operands) and node.op_type not in _MAKE_TENSORS
        if node.op_type in ("Shape", "Size") or (derived and not notes.GENERATED.of(node)):
            sizes.update(node.outputs)
    return sizes


def _hoist_sizes(graph: Graph, sizes: set[Value]) -> None:
    """Move size arithmetic out of loop bodies, which forget that an outer value is on the host."""
    for outer in graph:
        if _computes_sizes(outer, sizes):
            sizes.update(outer.outputs)
        for body in walk.subgraphs(outer):
            _hoist_sizes(body, sizes)
            for node in body if outer.op_type != "If" else ():  # A branch not taken may be invalid.
                invariant = all(x.graph is not body for x in walk.operands(node))
                if invariant and all(y in sizes and not y.is_graph_output() for y in node.outputs):
                    body.remove(node)
                    graph.insert_before(outer, node)


def _computes_sizes(node: Node, sizes: set[Value]) -> bool:
    """Whether the node computes sizes, as opposed to filling a tensor of those sizes."""
    if node.op_type in ("Shape", "Size"):
        return True
    derived = sizes.issuperset(node.inputs) and not walk.subgraphs(node)
    return derived and node.op_type not in _MAKE_TENSORS and not notes.GENERATED.of(node)


def _anchor_sizes(graph: Graph) -> None:
    """Add a zero from a Shape to each size input, which moves its arithmetic to the CPU."""
    op = Builder(graph)
    empty = op.const(np.zeros(0, np.int64))
    op.cursor = empty.producer()
    zero = op.Shape(empty)
    for size in [x for x in graph.inputs if symbolic_value(x) is not None]:
        uses = list(size.uses())
        anchored = op.Add(size, zero if size.shape else op.Squeeze(zero))
        for node, position in uses:
            node.replace_input_with(position, anchored)


def _anchor_kernels(op: Builder) -> None:
    """Give a Shape's empty result to each generated kernel that has no sizes to read.

    A node that expects such a result on the host is itself kept on the device.
    """
    kernels = [n for n in op.graph if notes.GENERATED.of(n) and constant(n.inputs[0]) is not None]
    if kernels:
        op.cursor = (scalar := op.const(0)).producer()
        no_sizes = op.Shape(scalar)
        for node in kernels:
            node.replace_input_with(0, no_sizes)


def _shield_inputs(op: Builder, on_host: set[Value]) -> None:
    """Put an Identity after each input tensor that meets a size, as in a mean.

    The consumer then reads a node's result, not a graph input, and so stays on the device.
    """
    for node in [node for node in op.graph if not notes.GENERATED.of(node)]:
        operands = [x for x in walk.operands(node) if constant(x) is None]
        tensors = [x for x in operands if x not in on_host and symbolic_value(x) is None]
        if node.op_type in ("Shape", "Size") or (operands and not tensors):
            on_host.update(node.outputs)
        elif len(tensors) < len(operands):
            for position, x in enumerate(node.inputs):
                if x in tensors and x.producer() is None:
                    node.replace_input_with(position, _alias(op, x, node))
            if node.op_type in ("If", "Loop") and not any(x in tensors for x in node.inputs):
                _control_from_device(op, node)


def _control_from_device(op: Builder, node: Node) -> None:
    """Pass an If's condition, or a Loop's count, through the device.

    With only sizes as inputs, the node would run on the CPU and copy its results there.
    """
    position, control = next((i, x) for i, x in enumerate(node.inputs) if x is not None)
    is_flag = control.dtype == DataType.BOOL
    neutral = op.const(True if is_flag else 0)
    op.cursor = node
    on_device = op.Identity(neutral)
    result = op.emit("And" if is_flag else "Add", control, on_device)
    op.cursor = None
    node.replace_input_with(position, result)
    op.graph.remove(node)
    op.graph.insert_after(result.producer(), node)


def _alias(op: Builder, x: Value, consumer: Node) -> Value:
    """An Identity of `x`, which shares its memory, placed just before `consumer`."""
    alias = op.Identity(x)
    op.graph.remove(alias.producer())
    op.graph.insert_before(consumer, alias.producer())
    return alias
