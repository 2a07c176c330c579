"""Bodies for the operators that only ONNX Runtime's training build has.

The bodies are differentiated, and they also replace the nodes so that the standard build runs them.
"""

from __future__ import annotations

from onnx_ir import DataType, Value

from ortgrad.errors import UnsupportedError
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import MICROSOFT, register_body
from ortgrad.graph.sizes import product
from ortgrad.graph.values import dtype
from ortgrad.graph.windows import as_sizes
from ortgrad.ops.indexing import index_add
from ortgrad.ops.norms import (
    all_but_channels,
    inverse_deviation,
    normalize,
    per_channel,
    widen,
)
from ortgrad.ops.routing import keep_where


@register_body("ConcatTraining", MICROSOFT)
def concat_training(op: Builder, *parts: Value, axis: int) -> tuple[Value, Value]:
    lengths = op.value([op.size(part, axis) for part in parts], DataType.INT64)
    return op.Concat(*parts, axis=axis), lengths


@register_body("ShrunkenGather", MICROSOFT)
def shrunken_gather(op: Builder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return op.Gather(x, indices, axis=axis)


@register_body("FlattenAndUnpad", MICROSOFT)
def flatten_and_unpad(op: Builder, x: Value, indices: Value) -> tuple[Value, Value]:
    batch, length, *rest = op.sizes(x)
    rows = op.Gather(op.reshape(x, [batch * length, *rest]), indices)
    return rows, op.value([batch, length], DataType.INT64)


@register_body("PadAndUnflatten", MICROSOFT)
def pad_and_unflatten(op: Builder, rows: Value, indices: Value, sizes: Value) -> Value:
    leading, rest = as_sizes(op, sizes, 2), op.sizes(rows)[1:]
    return op.reshape(index_add(op, rows, indices, [product(leading), *rest], 0), [*leading, *rest])


@register_body("ScaledSum", MICROSOFT)
def scaled_sum(op: Builder, *terms: Value | None, **scales: float) -> Value:
    present = [(x, scales.get(f"scale_{i}", 1.0)) for i, x in enumerate(terms) if x is not None]
    return op.Sum(*(x * scale for x, scale in present))


@register_body("SoftmaxCrossEntropy", MICROSOFT)
def softmax_cross_entropy(
    op: Builder, logits: Value, labels: Value, *, reduction: str = "mean"
) -> tuple[Value, Value]:
    log_probabilities = op.LogSoftmax(logits, axis=-1)
    losses = -op.ReduceSum(labels * log_probabilities, [-1], keepdims=0)
    return _total(op, losses, None, reduction, ("mean", "sum")), log_probabilities


@register_body("SparseSoftmaxCrossEntropy", "")
def sparse_softmax_cross_entropy(
    op: Builder,
    logits: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    reduction: str = "mean",
) -> tuple[Value, Value]:
    """The weights are per sample, not per class."""
    log_probabilities = op.LogSoftmax(logits, axis=-1)
    losses = _losses(op, log_probabilities, labels, -1)
    return _total(op, losses, weights, reduction, ("mean", "sum")), log_probabilities


@register_body("SoftmaxCrossEntropyLossInternal", MICROSOFT)
def softmax_cross_entropy_loss_internal(
    op: Builder,
    scores: Value,
    labels: Value,
    class_weights: Value | None = None,
    ignore_index: Value | None = None,
    *,
    reduction: str = "mean",
    output_type: int = 0,
) -> tuple[Value, Value]:
    labels = op.cast(labels, DataType.INT64)
    counted = op.Not(op.Equal(labels, -1 if ignore_index is None else op.reshape(ignore_index, [])))
    labels = op.Where(counted, labels, 0)
    log_probabilities = op.LogSoftmax(widen(op, scores), axis=1)
    losses = keep_where(op, _losses(op, log_probabilities, labels, 1), counted)
    weights = op.cast_like(counted, losses)
    if class_weights is not None:
        weights = weights * op.Gather(op.cast_like(class_weights, losses), labels)
    loss = _total(op, losses, weights, reduction, ("mean", "sum", "none"))
    result = DataType(output_type or dtype(scores))
    return op.cast(loss, result), op.cast(log_probabilities, result)


def _losses(op: Builder, log_probabilities: Value, labels: Value, axis: int) -> Value:
    picked = op.GatherElements(log_probabilities, op.Unsqueeze(labels, [axis]), axis=axis)
    return -op.Squeeze(picked, [axis])


def _total(
    op: Builder, losses: Value, weights: Value | None, reduction: str, offered: tuple[str, ...]
) -> Value:
    if reduction not in offered:
        raise UnsupportedError(f"its reduction is {reduction!r}, not one of {', '.join(offered)}")
    weighted = losses if weights is None else losses * weights
    if reduction == "none":
        return weighted
    total = op.ReduceSum(weighted, keepdims=0)
    if reduction == "sum":
        return total
    return total / (op.numel(losses) if weights is None else op.ReduceSum(weights, keepdims=0))


@register_body("BatchNormInternal", MICROSOFT)
def batch_norm_internal(
    op: Builder,
    raw_x: Value,
    scale: Value,
    bias: Value,
    *running: Value,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 1,
) -> list[Value]:
    """Follow cuDNN, whose running variance is unbiased, unlike BatchNormalization's."""
    if not training_mode:
        raise UnsupportedError("it only has a training mode", remedy="Use BatchNormalization.")
    x, axes = widen(op, raw_x), all_but_channels(raw_x)
    normal, mean, variance = normalize(op, x, axes=axes, epsilon=epsilon)
    scale, bias = (per_channel(op, op.cast_like(vector, x), x) for vector in (scale, bias))
    count = product([op.size(x, axis) for axis in axes])
    unbiased = variance * count / (count - 1)
    statistics = [
        op.cast_like(op.reshape_like(value, running[0]), running[0])
        for value in (mean, unbiased, mean, inverse_deviation(op, variance, epsilon))
    ]
    for i, old in enumerate(running):
        statistics[i] = old * momentum + statistics[i] * (1 - momentum)
    return [op.cast_like(normal * scale + bias, raw_x), *statistics]
