"""Templates for our attention operators, and a body for ONNX's Attention.

ONNX's function body is not used: it takes the softmax of a fully masked row, and the resulting NaN
spreads to every gradient.
"""

from __future__ import annotations

import math

from onnx_ir import DataType, Node, Shape, Value

from ortgrad.autodiff.registry import Gradients, register_gradient
from ortgrad.errors import UnsupportedError
from ortgrad.gradients.matmul import transposed
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import register_body
from ortgrad.graph.sizes import Size
from ortgrad.graph.values import DOMAIN, attribute, attributes, dims, dtype, inputs, rank
from ortgrad.ops.attention import attend_grad
from ortgrad.ops.routing import keep_where


@register_body("Attention", "", stock=True)
def attention(
    op: Builder,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    qk_matmul_output_mode: int = 0,
    is_causal: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> tuple[Value, ...]:
    q = split_heads(op, query, q_num_heads)
    k, v = (
        op.Concat(past, split_heads(op, x, kv_num_heads), axis=2)
        if past is not None
        else split_heads(op, x, kv_num_heads)
        for past, x in ((past_key, key), (past_value, value))
    )
    _, _, rows, width = op.sizes(q)
    q = q / op.Sqrt(op.cast_like(width, q)) if scale is None else q * scale
    scores = grouped_product(op, q, transposed(op, k))
    capped = op.Tanh(scores / softcap) * softcap if softcap > 0 else scores

    columns = op.size(k, 2)
    bias = None if mask is None else _additive_mask(op, mask, columns, q)
    past = 0 if past_key is None else op.size(past_key, 2)
    window = left_window_size, 0 if is_causal else right_window_size
    for allowed in _visibility_masks(op, rows, columns, past, lengths, *window):
        bias = op.Where(allowed, op.cast_like(0, q) if bias is None else bias, -math.inf)
    weights = _softmax(op, capped, bias, DataType(softmax_precision or dtype(q)))

    y = grouped_product(op, weights, op.cast_like(v, q))
    if rank(query) == 3:
        y = merge_heads(op, y)
    stages = scores, capped, capped if bias is None else capped + bias, weights
    return y, k, v, stages[qk_matmul_output_mode]


def split_heads(op: Builder, x: Value, count: int) -> Value:
    if rank(x) == 4:
        return x
    batch, rows, width = op.sizes(x)
    return op.Transpose(op.reshape(x, [batch, rows, count, width // count]), perm=[0, 2, 1, 3])


def merge_heads(op: Builder, x: Value) -> Value:
    batch, heads, rows, width = op.sizes(x)
    return op.reshape(op.Transpose(x, perm=[0, 2, 1, 3]), [batch, rows, heads * width])


def grouped_product(op: Builder, a: Value, b: Value) -> Value:
    """MatMul for grouped heads. Heads of `a` that share a head of `b` are stacked as rows."""
    batch, heads, rows, width = op.sizes(a)
    groups = op.size(b, 1)
    stacked = op.reshape(a, [batch, groups, heads // groups * rows, width])
    return op.reshape(op.MatMul(stacked, b), [batch, heads, rows, op.size(b, 3)])


def _additive_mask(op: Builder, mask: Value, columns: Size, like: Value) -> Value:
    """Convert the mask to a bias for the scores. Keys beyond the mask's length are masked."""
    if op.size(mask, -1) == 1 and isinstance(columns, int) and columns > 1:
        raise UnsupportedError(
            "a mask of one key is broadcast in opset 23 but padded in later ones",
            remedy="Expand the mask to the number of keys.",
        )
    if dtype(mask) == DataType.BOOL:
        mask = op.Where(mask, op.cast_like(0, like), -math.inf)
    mask, missing = op.cast_like(mask, like), columns - op.size(mask, -1)
    return mask if missing == 0 else op.Pad(mask, [0, missing], -math.inf, [-1])


def _visibility_masks(
    op: Builder, rows: Size, columns: Size, past: Size, lengths: Value | None, left: int, right: int
) -> list[Value]:
    """Masks that must all hold for a query to see a key. A negative window is unlimited."""
    keys, queries = op.arange(columns), op.Unsqueeze(op.arange(rows), [1])
    masks = []
    if lengths is None:
        queries = queries + past
    else:
        lengths = op.Unsqueeze(lengths, [1, 2, 3])
        queries = queries + (lengths - rows)
        masks.append(op.Less(keys, lengths))
    if left >= 0:
        masks.append(op.GreaterOrEqual(keys, queries - left))
    if right >= 0:
        masks.append(op.LessOrEqual(keys, queries + right))
    return masks


def _softmax(op: Builder, scores: Value, bias: Value | None, precision: DataType) -> Value:
    """The softmax of `scores + bias`, with zeros in a row that is fully masked."""
    if bias is None:
        return op.cast_like(op.Softmax(op.cast(scores, precision), axis=-1), scores)
    has_keys = op.Not(op.Equal(op.ReduceMax(bias, [-1]), -math.inf))
    finite = scores + keep_where(op, bias, has_keys)
    return _softmax(op, finite, None, precision) * op.cast_like(has_keys, scores)


@register_gradient("Attend", DOMAIN)
def attend(op: Builder, node: Node, dy: Value) -> Gradients:
    """An additive mask gets the gradient of the scores."""
    of_scores = op.wants(inputs(node, 4)[3])
    gradients = attend_grad(op, dy, *node.inputs, **attributes(node), of_scores=of_scores)
    return *gradients[:3], op.cast_like(gradients[3], inputs(node)[3]) if of_scores else None


@register_gradient("FusedAttend", DOMAIN)
def fused_attend(op: Builder, node: Node, dy: Value, *_: None) -> Gradients:
    """Emit a node that only a library call can run. Second derivatives use the forward body."""
    (plan, *operands, mask), (y, sums, state) = inputs(node, 5), node.outputs
    arguments = [plan, dy, *operands, mask, y, sums, state if attribute(node, "dropout") else None]
    grad = op.node("FusedAttendGrad", arguments, attributes(node), DOMAIN, outputs=4)
    (batch, rows, heads, _width), keys = dims(operands[0]), dims(operands[1])[1]
    shapes = [*(x.shape for x in operands), Shape([batch, heads, rows, keys])]
    for gradient, shape in zip(grad.outputs, shapes, strict=True):
        gradient.dtype, gradient.shape = dtype(y), shape
    return None, *grad.outputs[: 3 + (mask is not None)]
