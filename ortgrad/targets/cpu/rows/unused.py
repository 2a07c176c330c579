"""Skipping the rows of each product that no output depends on, such as padding.

A sweep back from the outputs finds, for each value, a mask of the elements that are needed. A mask
narrows at a slice, at a multiplication by a mask, and at attention's masked keys. The masks are
computed in the graph, so a new pattern of padding needs no new compilation.

A skipped row holds other numbers than eager's, which a later node may multiply by zero. So a mask
passes only through nodes that keep finite numbers finite. Any other node needs all of its operands.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from onnx_ir import DataType, Graph, Node, Value

from ortgrad.autodiff.registry import has_users_template
from ortgrad.autodiff.sweep import dependents
from ortgrad.graph import walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import rewrite
from ortgrad.graph.values import (
    DOMAIN,
    attribute,
    dims,
    inputs,
    integers,
    is_float,
    produced_by,
    rank,
    scalar,
)
from ortgrad.graph.windows import with_shape
from ortgrad.ops.attention import MASKED_GAP
from ortgrad.ops.routing import stop_gradient
from ortgrad.ops.skipped_rows import gemm_on_rows
from ortgrad.passes.row_index import known_sizes
from ortgrad.passes.simplify import RESHAPES, permutation, simplify
from ortgrad.passes.split import estimated_size
from ortgrad.targets.cpu.rows.heads import is_linear
from ortgrad.targets.cpu.rows.masks import Mask, Masks

# A product is worth a mask from this many multiplications for each row, and in total.
LEAST_PER_ROW, LEAST_WORK = 2**12, 2**21
_SMALLEST_EPSILON = 1e-20  # The cube of its inverse root is finite.
# These operators keep finite numbers finite.
_FINITE = (
    "Abs", "Add", "And", "Cast", "Clip", "Cos", "Equal", "Erf", "Expand", "Gelu", "Greater",
    "GreaterOrEqual", "Identity", "LeakyRelu", "Less", "LessOrEqual", "Max", "Min", "Neg", "Not",
    "Or", "Relu", "ScaleWhere", "Sigmoid", "Silu", "Sin", "Softplus", "StopGradient", "Sub",
    "StraightThrough", "Tanh", "WithSlopes",
)  # fmt: skip
# The mask for each operand, by position. An operand that is not listed is needed in full.
NeededRows = dict[int, Mask | None]


def skip_unused_rows(graph: Graph, wrt: Sequence[Value]) -> None:
    op = Builder(graph)
    products = [node for node in graph if _is_expensive(op, node)]
    if not products:
        return
    sweep = _Sweep(op, products, wrt)
    for node in products:
        if rows := sweep.masks.anywhere(sweep.needs.get(node.outputs[0]), [1]):
            rewrite(op, node, functools.partial(_on_rows, sweep.masks.flags(rows)))
    walk.prune(graph)
    graph.sort()
    simplify(graph)


def _on_rows(rows: Value, op: Builder, node: Node) -> Value:
    a, b, bias = inputs(node, 3)
    return gemm_on_rows(op, a, b, rows, bias, flipped=attribute(node, "transB", 0))


def _is_expensive(op: Builder, node: Node) -> bool:
    if not produced_by(node.outputs[0], "Gemm", "MatMul") or has_users_template(node):
        return False
    if not is_linear(op, node) or not is_float(node.outputs[0]):
        return False
    rows, each = dims(node.outputs[0])[0], math.prod(map(estimated_size, dims(inputs(node)[1])))
    return each >= LEAST_PER_ROW and (not isinstance(rows, int) or rows * each >= LEAST_WORK)


class _Sweep:
    """Finds the needed elements of each value. Its rules map a result's mask to the operands'."""

    def __init__(self, op: Builder, products: Sequence[Node], wrt: Sequence[Value]) -> None:
        self.op, self.masks, nodes = op, Masks(op), list(op.graph)
        self._support = functools.cache(self._find_support)
        self._active = dependents(nodes, wrt)
        # The values that depend on a product. Only they get masks, and no mask may depend on them.
        self._downstream = {node.outputs[0] for node in products}
        for node in nodes:
            if not self._downstream.isdisjoint(walk.operands(node)):
                self._downstream.update(node.outputs)
        self.needs: dict[Value, Mask | None] = dict.fromkeys(op.graph.outputs)
        for node in reversed(nodes):
            operands = walk.operands(node)
            if self._downstream.isdisjoint(operands) or produced_by(
                node.outputs[0], "Shape", "Size"
            ):
                continue
            needed = self._through(node)
            for position, x in enumerate(node.inputs if needed else operands):
                if x in self._downstream:
                    mask = needed.get(position)
                    self.needs[x] = (
                        self.masks.union(self.needs[x], mask) if x in self.needs else mask
                    )

    def _through(self, node: Node) -> NeededRows:
        rule = _RULES.get(node.op_type) if node.domain in ("", DOMAIN) else None
        values = [x for x in (*node.inputs, *node.outputs) if x is not None]
        if not rule or has_users_template(node) or not all(map(self._is_sized, values)):
            return {}
        masks = [self.needs[y] for y in node.outputs if y in self.needs]
        if node.op_type == "Split" and masks:
            axis = attribute(node, "axis", 0)
            parts = (self.masks.anywhere(m, [axis]) for m in masks)
            return {0: functools.reduce(self.masks.union, parts)}
        if node.op_type == "LinearCrossEntropy":
            return self.head(node, self.needs.get(node.outputs[0]))
        only_first_is_used = len(masks) == 1 and node.outputs[0] in self.needs
        return rule(self, node, masks[0]) if only_first_is_used else {}

    def _is_sized(self, x: Value) -> bool:
        return x.shape is not None and 0 not in x.shape and known_sizes(self.op, x) is not None

    def _nonzero(self, x: Value, count: int, *, of_rows: bool = True) -> Mask | None:
        """Where a factor is nonzero, if it depends on no product and needs no gradient itself."""
        while (node := produced_by(x, "Cast", "Expand")) and (
            node.op_type == "Expand" or (not is_float(inputs(node)[0]) and is_float(x))
        ):
            x = inputs(node)[0]
        if x in self._downstream or x in self._active or not self._is_sized(x) or not rank(x):
            return None
        if of_rows and dims(x)[-1] != 1:
            return None
        return self.masks.where(
            x if x.dtype == DataType.BOOL else self.op.Not(self.op.Equal(x, 0)), count
        )

    def elementwise(self, node: Node, mask: Mask | None) -> NeededRows:
        operands = enumerate(node.inputs)
        return {
            i: self.masks.unbroadcast(mask, dims(x)) for i, x in operands if x in self._downstream
        }

    def masked(self, node: Node, mask: Mask | None) -> NeededRows:
        """Mul, KeepWhere and Where: each operand is needed only where the other lets it through."""
        operands, count, needed = inputs(node), rank(node.outputs[0]), self.elementwise(node, mask)
        gates = {"Mul": {0: 1, 1: 0}, "KeepWhere": {0: 1}, "Where": {1: 0, 2: 0}}[node.op_type]
        for i in needed.keys() & gates.keys():
            gate = operands[gates[i]]
            # Beyond two axes, a factor that varies within a row is too large to be worth reading.
            passes = self._nonzero(gate, count, of_rows=count > 2)
            if passes and i == 2:
                passes = Mask(self.op.Sub(1, passes.data), passes.shape)
            narrowed = self.masks.intersection(mask, passes)
            needed[i] = self.masks.unbroadcast(narrowed, dims(operands[i]))
        return needed

    def guarded(self, node: Node, mask: Mask | None) -> NeededRows:
        """Div, Pow, Reciprocal and Sqrt, whose results are finite only for some operands."""
        needed, operands = self.elementwise(node, mask), inputs(node)
        if node.op_type == "Pow":
            exponent = scalar(operands[1])
            safe_root = exponent in (0.5, -0.5) and _lower_bound(operands[0]) > 0
            return {0: needed.get(0)} if exponent in (1, 2, 3) or safe_root else {}
        safe = _lower_bound(operands[-1]) > 0
        return {i: rows for i, rows in needed.items() if safe or i < len(operands) - 1}

    def reshape(self, node: Node, mask: Mask | None) -> NeededRows:
        return {0: self.masks.reshaped(mask, dims(node.outputs[0]), dims(inputs(node)[0]))}

    def transpose(self, node: Node, mask: Mask | None) -> NeededRows:
        perm = permutation(node) or []
        return {0: self.masks.transposed(mask, sorted(range(len(perm)), key=perm.__getitem__))}

    def concat(self, node: Node, mask: Mask | None) -> NeededRows:
        return dict.fromkeys(
            range(len(node.inputs)), self.masks.anywhere(mask, [attribute(node, "axis")])
        )

    def slice(self, node: Node, mask: Mask | None) -> NeededRows:
        (x, starts, ends, _, steps), axes = inputs(node, 5), integers(node, "axes", 3)
        if (
            not isinstance(axes, list)
            or len(axes) != 1
            or not self._downstream.isdisjoint(node.inputs[1:])
        ):
            return {}
        axis, y = axes[0] % rank(x), node.outputs[0]
        if axis == rank(x) - 1:
            return {0: self.masks.anywhere(mask, [axis])}
        places = self.op.Slice(self.op.arange(self.op.size(x, axis)), starts, ends, [0], steps)
        places = with_shape(places, [dims(y)[axis]])
        return {0: self.masks.scattered(mask, dims(y), axis, places, dims(x)[axis])}

    def gather(self, node: Node, mask: Mask | None) -> NeededRows:
        (x, places), y = inputs(node), node.outputs[0]
        axis = attribute(node, "axis", 0) % rank(x)
        if node.op_type == "GatherElements":
            rows = axis == rank(x) - 1 and dims(x)[:-1] == dims(y)[:-1]
            return {0: self.masks.anywhere(mask, [axis])} if rows else {}
        if places in self._downstream or axis == rank(x) - 1:
            return {}
        flat = self.op.reshape(places, [self.op.numel(places)])
        shape = (*dims(x)[:axis], *dims(flat), *dims(x)[axis + 1 :])
        mask = self.masks.reshaped(mask, dims(y), shape)
        return {0: self.masks.scattered(mask, shape, axis, flat, dims(x)[axis])}

    def reduction(self, node: Node, mask: Mask | None) -> NeededRows:
        x, axes = inputs(node)[0], integers(node, "axes", 1)
        if not isinstance(axes, list) or not axes:
            return {}
        axes = [axis % rank(x) for axis in axes]
        kept = [1 if i in axes else dim for i, dim in enumerate(dims(x))]
        return {0: self.masks.reshaped(mask, dims(node.outputs[0]), kept)}

    def norm(self, node: Node, mask: Mask | None) -> NeededRows:
        count = rank(node.outputs[0])
        if attribute(node, "epsilon", 1e-5) < _SMALLEST_EPSILON:
            return {}
        return {0: self.masks.anywhere(mask, range(attribute(node, "axis", -1) % count, count))}

    def softmax(self, node: Node, mask: Mask | None) -> NeededRows:
        rows = self.masks.anywhere(mask, [attribute(node, "axis", -1)])
        return {0: self.masks.intersection(rows, self._support(node.outputs[0]))}

    def product(self, node: Node, mask: Mask | None) -> NeededRows:
        (a, b), masks, count = inputs(node, 2), self.masks, rank(node.outputs[0])
        if min(rank(a), rank(b)) < 2 or attribute(node, "transA"):
            return {}
        rows = masks.anywhere(mask, [-1])
        needed = {0: masks.unbroadcast(rows, dims(a))}
        if node.op_type == "MatMul" and b in self._downstream and rank(a) == count:
            # Attention needs a value where its weight is not zero, and a key where its score is.
            steps = masks.anywhere(masks.intersection(rows, self._support(a)), [-2])
            steps = masks.transposed(steps, [*range(count - 2), count - 1, count - 2])
            needed[1] = masks.unbroadcast(
                steps if self._support(a) else masks.anywhere(mask, [-2]), dims(b)
            )
        return needed

    def attention(self, node: Node, mask: Mask | None) -> NeededRows:
        (_, key, _, key_mask), masks, op = inputs(node, 4), self.masks, self.op
        queries, causal = masks.anywhere(mask, [2, 3]), attribute(node, "causal")
        # Under a causal mask, an additive mask's largest entry in a row may be hidden.
        usable = key_mask is not None and (key_mask.dtype == DataType.BOOL or not causal)
        visible = self._visible(key_mask, 4) if usable else None
        scores = masks.intersection(masks.transposed(queries, [0, 2, 1, 3]), visible)
        keys = masks.transposed(masks.anywhere(scores, [1, 2]), [0, 3, 1, 2])
        if causal and queries and queries.shape[1] == dims(key)[1]:
            later = op.CumSum(masks.read(queries), 1, reverse=1)
            keys = masks.intersection(keys, Mask(later, queries.shape))
        return {0: queries, 1: keys, 2: keys}

    def head(self, node: Node, mask: Mask | None) -> NeededRows:
        if (rows := self.masks.anywhere(mask, [1])) and not attribute(node, "gradients"):
            node.replace_input_with(3, self.op.Where(self.masks.flags(rows), inputs(node)[3], 0))
        counted = self._nonzero(inputs(node)[3], 2)
        return {0: counted, 5: counted}

    def _find_support(self, weights: Value) -> Mask | None:
        """Where the result of a softmax over masked scores may be nonzero."""
        if not self._is_sized(weights):
            return None
        if node := produced_by(weights, "Cast", "Identity", "ScaleWhere", *RESHAPES):
            return self._as_in(inputs(node)[0], weights, self._support)
        node = produced_by(weights, "Softmax")
        last = node and attribute(node, "axis", -1) % rank(weights) == rank(weights) - 1
        return self._unmasked(inputs(node)[0]) if node and last else None

    def _as_in(
        self, source: Value, view: Value, find: Callable[[Value], Mask | None]
    ) -> Mask | None:
        """The mask that `find` gives for `source`, reshaped for a view that keeps its last axis."""
        if not self._is_sized(source) or dims(source)[-1:] != dims(view)[-1:]:
            return None
        return self.masks.reshaped(find(source), dims(source), dims(view))

    def _unmasked(self, scores: Value) -> Mask | None:
        if node := produced_by(scores, "Cast", *RESHAPES):
            return self._as_in(inputs(node)[0], scores, self._unmasked)
        bias = self._bias(scores)
        return None if bias is None else self._visible(bias, rank(scores))

    def _bias(self, scores: Value) -> Value | None:
        """What masking would turn scores of zero into, or None if that is not known."""
        if scores not in self._downstream:
            return scores if self._is_sized(scores) else None
        if node := produced_by(scores, "Add"):
            terms = [bias for x in inputs(node) if (bias := self._bias(x)) is not None]
            return functools.reduce(self.op.Add, terms) if terms else None
        node = produced_by(scores, "Where")
        if node is None:
            return None
        flags = inputs(node)[0]
        if flags in self._downstream or not self._is_sized(flags):
            return None
        sides = (self._bias(x) or self.op.cast_like(0, scores) for x in inputs(node)[1:])
        return self.op.Where(flags, *sides)

    def _visible(self, mask: Value, count: int) -> Mask | None:
        """The keys that an attention mask, boolean or additive, leaves visible."""
        op = self.op
        if mask in self._downstream or not rank(mask):
            return None
        if mask.dtype != DataType.BOOL:
            bias = op.cast(stop_gradient(op, mask), DataType.FLOAT)
            mask = op.Not(op.GreaterOrEqual(op.Sub(op.ReduceMax(bias, [-1]), bias), MASKED_GAP))
        return self.masks.where(mask, count)


def _lower_bound(x: Value) -> float:
    """A lower bound on `x`, for the forms that a norm's divisor takes."""
    if (number := scalar(x)) is not None:
        return number if number >= _SMALLEST_EPSILON else min(number, 0)
    node = produced_by(x, "Add", "Div", "Mul", "Pow", "ReduceMean", "ReduceSum", "Sqrt")
    if node is None or x.dtype not in (DataType.FLOAT, DataType.DOUBLE):
        return -math.inf
    a, b = inputs(node, 2)
    if node.op_type in ("Mul", "Pow"):
        return 0 if (a is b if node.op_type == "Mul" else scalar(b) == 2) else -math.inf
    if node.op_type == "Div":
        return 0 if (scalar(b) or 0) > 0 and _lower_bound(a) >= 0 else -math.inf
    if node.op_type == "Add":
        term, number = (b, a) if scalar(a) is not None else (a, b)
        return -math.inf if scalar(number) is None else _lower_bound(term) + _lower_bound(number)
    floor = _lower_bound(a)
    return -math.inf if floor < 0 else math.sqrt(floor) if node.op_type == "Sqrt" else 0


_RULES: dict[str, Any] = {
    **dict.fromkeys((*_FINITE, "Split"), _Sweep.elementwise),
    **dict.fromkeys(("KeepWhere", "Mul", "Where"), _Sweep.masked),
    **dict.fromkeys(("Div", "Pow", "Reciprocal", "Sqrt"), _Sweep.guarded),
    **dict.fromkeys(RESHAPES, _Sweep.reshape),
    **dict.fromkeys(("Gather", "GatherElements"), _Sweep.gather),
    **dict.fromkeys(("Extremum", "ReduceMean", "ReduceSum"), _Sweep.reduction),
    **dict.fromkeys(("LayerNorm", "LayerNormalization", "RmsNorm"), _Sweep.norm),
    **dict.fromkeys(("LogSoftmax", "Softmax"), _Sweep.softmax),
    **dict.fromkeys(("Gemm", "MatMul"), _Sweep.product),
    "Attend": _Sweep.attention,
    "Concat": _Sweep.concat,
    "LinearCrossEntropy": _Sweep.head,
    "Slice": _Sweep.slice,
    "Transpose": _Sweep.transpose,
}
