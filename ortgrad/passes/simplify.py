"""Algebraic simplification and merging of equal nodes. Every result is kept, even inf and NaN."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Hashable
from typing import Any

import onnx_ir as ir
from onnx_ir import Graph, Node, Value

from ortgrad.graph import notes, walk
from ortgrad.graph.builder import Builder, schema
from ortgrad.graph.functions import rewrite
from ortgrad.graph.inference import BROADCASTING, broadcast
from ortgrad.graph.values import (
    DOMAIN,
    attribute,
    attributes,
    constant,
    dims,
    inputs,
    integers,
    opset,
    produced_by,
    rank,
    same_shape,
    scalar,
    symbolic_value,
)
from ortgrad.ops.indexing import spread
from ortgrad.passes.folding import RESHAPES as RESHAPES
from ortgrad.passes.folding import fold, is_output_identity, numpy_function

Rule = Callable[[Builder, Node], Any]
RANDOM = frozenset((
    "Bernoulli", "Dropout", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform",
    "RandomUniformLike",
))  # fmt: skip
_rules: dict[str, list[Rule]] = {}


def rule(*op_types: str) -> Callable[[Rule], Rule]:
    """Register a rewrite. It returns the node's replacement, or None where it does not apply."""

    def register(function: Rule) -> Rule:
        for op_type in op_types:
            _rules.setdefault(op_type, []).append(function)
        return function

    return register


def simplify(graph: Graph, frozen: Container[Node] = ()) -> None:
    """Simplify in one pass. Nodes in `frozen` are not rewritten, though others may reuse them."""
    walk.prune(graph)
    op = Builder(graph)
    seen: dict[Hashable, Node] = {}
    for node in graph:
        if node not in frozen and node.domain in ("", DOMAIN):
            # Lowering may have kept a Transpose out of its product on purpose.
            lowered = notes.FINAL.of(node) and node.op_type in ("Gemm", "Transpose")
            rules = () if lowered else (_fold, *_rules.get(node.op_type, ()))
            if any(rewrite(op, node, candidate) for candidate in rules):
                continue
        if (key := _merge_key(node)) is not None:
            first = seen.setdefault(key, node)
            if first is not node and node not in frozen:
                rewrite(op, node, functools.partial(_reuse, first))
    walk.prune(graph)


def _reuse(first: Node, op: Builder, node: Node) -> Any:
    notes.SHARED.set(first, True)
    return tuple(first.outputs)


def _merge_key(node: Node) -> Hashable | None:
    """A key that is equal for nodes that compute the same, or None for one never merged."""
    if node.op_type in RANDOM or node.domain not in ("", DOMAIN) or walk.subgraphs(node):
        return None
    if is_output_identity(node):
        return None
    settings = []
    for name, value in sorted(attributes(node).items()):
        if isinstance(value, ir.TensorProtocol):
            if value.size > 1024 or value.dtype == ir.DataType.STRING:
                return None
            value = value.dtype, value.shape.dims, value.tobytes()
        settings.append((name, repr(value)))
    operands = sorted(node.inputs, key=id) if node.op_type in ("Add", "Mul") else node.inputs
    present = tuple(bool(value.name) for value in node.outputs)
    version = (
        None if node.domain else getattr(schema(node.op_type, opset(node)), "since_version", 0)
    )
    plain_sum = node.op_type.startswith("Reduce") and notes.PLAIN_SUM.of(node)
    return node.domain, node.op_type, version, plain_sum, *operands, *settings, present


def _fold(op: Builder, node: Node) -> Any:
    """Fold the nodes whose result inference already knows, or that take one NumPy call."""
    y = node.outputs[0]
    if node.op_type == "Constant" or len(node.outputs) != 1 or is_output_identity(node):
        return None
    if (known := constant(y)) is not None:
        return op.const(known)
    return fold(op, node) if y.dtype and numpy_function(node) else None


@rule("Identity")
def _identity(op: Builder, node: Node) -> Any:
    x = inputs(node)[0]
    needed = x.producer() is None or x.is_graph_output() or x.graph is not node.graph
    return None if node.outputs[0].is_graph_output() and needed else x


@rule("Shape")
def _shape(op: Builder, node: Node) -> Any:
    """Take sizes from the graph's size inputs, so that backward need not save the tensor."""
    symbolic = symbolic_value(node.outputs[0])
    sizes = [op.resolve(dim) for dim in symbolic or ()]
    return None if symbolic is None or any(size is None for size in sizes) else op.value(sizes)


@rule("Cast", "CastLike")
def _cast(op: Builder, node: Node) -> Any:
    x, to = inputs(node)[0], node.outputs[0].dtype
    if to is not None and (x.dtype == to or node.op_type == "CastLike"):
        return op.cast(x, to)
    return None


@rule(*RESHAPES, "Expand", "Tile", "ReduceSum", "ReduceMean")
def _unchanged_shape(op: Builder, node: Node) -> Any:
    x = inputs(node)[0]
    return x if same_shape(x, node.outputs[0]) else None


@rule(*RESHAPES)
def _reshape_twice(op: Builder, node: Node) -> Any:
    first, y = produced_by(node.inputs[0], *RESHAPES), node.outputs[0]
    if first is None or y.shape is None:
        return None
    x = inputs(first)[0]
    if same_shape(x, y):
        return x
    if node.op_type == "Reshape" and attribute(node, "allowzero"):
        return op.Reshape(x, node.inputs[1], allowzero=1)
    sizes: list[Any] = [op.resolve(dim) for dim in dims(y)]
    return None if any(size is None for size in sizes) else op.reshape(x, sizes)


@rule("Concat", "Sum")
def _single_input(op: Builder, node: Node) -> Any:
    return node.inputs[0] if len(node.inputs) == 1 else None


def permutation(node: Node) -> list[int] | None:
    """A Transpose's order of axes, or None if that depends on an unknown rank."""
    shape = inputs(node)[0].shape
    return attribute(node, "perm") or (None if shape is None else list(range(len(shape)))[::-1])


def reduction_axes(node: Node) -> list[int] | None:
    """The axes that a Reduce node reduces, or None if they or its operand's rank are unknown."""
    x, axes = inputs(node)[0], integers(node, "axes", 1)
    if x.shape is None or isinstance(axes, Value):
        return None
    return axes or list(range(0 if attribute(node, "noop_with_empty_axes") else rank(x)))


@rule("Transpose")
def _transpose(op: Builder, node: Node) -> Any:
    x, perm = inputs(node)[0], permutation(node)
    if perm is None:
        return None
    if perm == sorted(perm):
        return x
    if (first := produced_by(x, "Transpose")) and (inner := permutation(first)):
        return op.Transpose(first.inputs[0], perm=[inner[axis] for axis in perm])
    if x.shape is not None:
        moved = [axis for axis in perm if x.shape[axis] != 1]
        if moved == sorted(moved):
            return op.reshape(x, [op.size(x, axis) for axis in perm])
    if (source := produced_by(x, "Spread")) and len(x.uses()) == 1 and not x.is_graph_output():
        *parts, shape = inputs(source)
        updates, indices = (op.Transpose(part, perm=perm) for part in parts)
        axis = perm.index(attribute(source, "axis"))
        return spread(op, updates, indices, op.Gather(shape, perm), axis=axis)
    product = produced_by(x, "MatMul", "Gemm")
    if product and len(x.uses()) == 1 and (flipped := _flipped_product(op, product, perm)):
        return flipped
    return None


def _flipped_product(op: Builder, node: Node, perm: list[int]) -> Value | None:
    """The transpose of a product, as the product of the transposes."""
    a, b, bias = inputs(node, 3)
    if node.op_type == "Gemm" and bias is None:
        flip_a, flip_b = attribute(node, "transA", 0), attribute(node, "transB", 0)
        return op.Gemm(b, a, transA=not flip_b, transB=not flip_a, alpha=attribute(node, "alpha"))
    last = len(perm) - 1
    same_rank = all(x.shape is not None and len(x.shape) == len(perm) for x in (a, b))
    if node.op_type == "MatMul" and same_rank and perm == [*range(last - 1), last, last - 1]:
        return op.MatMul(op.Transpose(b, perm=perm), op.Transpose(a, perm=perm))
    return None


@rule("MatMul", "Gemm")
def _transposed_operand(op: Builder, node: Node) -> Any:
    """Fold the Transpose of a matrix operand into Gemm's `transA` or `transB`."""
    a, b, bias = inputs(node, 3)
    if not all(x.shape is not None and len(x.shape) == 2 for x in (a, b)):
        return None
    flips = [produced_by(x, "Transpose") for x in (a, b)]
    flips = [flip if flip and permutation(flip) == [1, 0] else None for flip in flips]
    if not any(flips) or not (a.dtype and a.dtype.is_floating_point()):
        return None
    settings = attributes(node)
    for name, flip in zip(("transA", "transB"), flips, strict=True):
        settings[name] = bool(settings.get(name)) != (flip is not None)
    a, b = (flip.inputs[0] if flip else x for flip, x in zip(flips, (a, b), strict=True))
    return op.Gemm(a, b, bias, **settings)


@rule("Unpair")
def _parts_of_pair(op: Builder, node: Node) -> Any:
    joined = produced_by(node.inputs[0], "Pair")
    return joined and tuple(joined.inputs)


@rule("Pair")
def _pair_of_parts(op: Builder, node: Node) -> Any:
    split = produced_by(node.inputs[0], "Unpair")
    return split.inputs[0] if split and list(split.outputs) == inputs(node) else None


@rule("Mul", "Div", "Pow")
def _by_one(op: Builder, node: Node) -> Any:
    a, b = inputs(node)
    for x, other in ((a, b), (b, a)) if node.op_type == "Mul" else ((a, b),):
        if scalar(other) == 1 and same_shape(x, node.outputs[0]):
            return x
    return None


@rule("Neg", "Not")
def _double_negation(op: Builder, node: Node) -> Any:
    first = produced_by(node.inputs[0], node.op_type)
    return first and first.inputs[0]


@rule("Add")
def _add_negative(op: Builder, node: Node) -> Any:
    for x, other in (inputs(node), inputs(node)[::-1]):
        if negation := produced_by(other, "Neg"):
            return x - inputs(negation)[0]
    return None


@rule("Add")
def _add_to_product(op: Builder, node: Node) -> Any:
    """Make an addend the bias of a Gemm."""
    for x, other in (inputs(node), inputs(node)[::-1]):
        gemm = produced_by(x, "Gemm")
        one_use = len(x.uses()) == 1 and not x.is_graph_output()
        takes_bias = gemm and len(gemm.inputs) == 2 and not notes.FINAL.of(gemm)
        if gemm and takes_bias and one_use and same_shape(x, node.outputs[0]):
            return op.Gemm(*gemm.inputs, other, **{**attributes(gemm), "beta": None})
    return None


@rule("Where")
def _negated_condition(op: Builder, node: Node) -> Any:
    condition, a, b = inputs(node)
    negation = produced_by(condition, "Not")
    return negation and op.Where(negation.inputs[0], b, a)


@rule(*BROADCASTING)
def _expanded_operand(op: Builder, node: Node) -> Any:
    """Drop an Expand where the operator's own broadcasting does the same."""
    operands, y = inputs(node), node.outputs[0]
    for position, value in enumerate(operands):
        if (expansion := produced_by(value, "Expand")) and not _repeats_short_rows(expansion):
            trial: list[Any] = [
                *operands[:position],
                expansion.inputs[0],
                *operands[position + 1 :],
            ]
            if all(x.shape is not None for x in trial) and y.shape == broadcast(map(dims, trial)):
                return op.emit(node.op_type, *trial, **attributes(node))
    return None


def _repeats_short_rows(expansion: Node) -> bool:
    """Whether an Expand makes short rows for several consumers.

    Broadcasting has an overhead for each row, so one shared Expand can then be cheaper.
    """
    x, y = inputs(expansion)[0], expansion.outputs[0]
    shared = notes.SHARED.of(expansion) or len(y.uses()) > 1
    if not x.shape or not y.shape or x.shape[-1] != 1 or not shared:
        return False
    return isinstance(y.shape[-1], int) and y.shape[-1] < 32


@rule("LogSoftmaxGrad")
def _cross_entropy_gradient(op: Builder, node: Node) -> Any:
    """Compute cross-entropy's gradient without the one-hot tensor."""
    picked, y, axis = (
        produced_by(node.inputs[0], "Spread"),
        inputs(node)[1],
        attribute(node, "axis"),
    )
    if picked is None or y.shape is None or attribute(picked, "axis") != axis % len(y.shape):
        return None
    updates, indices, _ = inputs(picked)
    total = op.ReduceSum(updates, [axis])
    if total.shape != [1 if i == axis % len(y.shape) else dim for i, dim in enumerate(y.shape)]:
        return None
    dense = op.Exp(y) * -total
    return op.ScatterElements(dense, indices, updates, axis=axis, reduction="add")
