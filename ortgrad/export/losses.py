"""The losses that can be put on an ONNX model's output, each a mean as in `torch.nn.functional`."""

from __future__ import annotations

from collections.abc import Callable

from onnx_ir import DataType, Value

from ortgrad.errors import OrtgradError
from ortgrad.graph.builder import Builder
from ortgrad.graph.checks import require
from ortgrad.graph.values import describe, dims, rank, tensor
from ortgrad.names import unknown
from ortgrad.ops.activations import exact_sigmoid
from ortgrad.ops.flow import keep_where, with_slopes
from ortgrad.ops.losses import binary_cross_entropies
from ortgrad.ops.norms import widen

TARGET = "target"
_IGNORED = -100


def add_loss(op: Builder, name: str, y: Value, class_axis: int | None) -> Value:
    """Add the input `target`, and return its loss against `y`."""
    if name not in LOSSES:
        raise unknown("loss", name, LOSSES, "loss")
    if name == "cross-entropy":
        return _cross_entropy(op, widen(op, y), _class_axis(y, class_axis))
    if class_axis is not None:
        raise OrtgradError(f"`class_axis` is for cross-entropy, not for {name}.")
    op.graph.inputs.append(target := tensor(TARGET, y.dtype, y.shape))
    target = _fitting(op, widen(op, target), op.Shape(y))
    return op.ReduceMean(_ELEMENTWISE[name](op, widen(op, y), target), keepdims=0)


def _fitting(op: Builder, target: Value, shape: Value) -> Value:
    """Targets of another shape would be broadcast without a word."""
    return require(op, target, op.Equal(op.Shape(target), shape), "a target that fits the output")


def _class_axis(y: Value, given: int | None) -> int:
    if given is None and rank(y) > 2:
        raise OrtgradError(
            f"The output has {rank(y)} axes: say which holds the classes with `class_axis`. "
            "That is usually -1 for tokens, and 1 for pixels."
        )
    axis = -1 if given is None else given
    if not -rank(y) <= axis < rank(y):
        raise OrtgradError(f"`class_axis` is {axis}, but the output is {describe(y)}.")
    return axis % rank(y)


def _cross_entropy(op: Builder, logits: Value, axis: int) -> Value:
    others = [i for i in range(rank(logits)) if i != axis]
    labels = tensor(TARGET, DataType.INT64, [dims(logits)[i] for i in others])
    op.graph.inputs.append(labels)
    labels = _fitting(
        op, op.Unsqueeze(labels, [axis]), op.Shape(op.Slice(logits, [0], [1], [axis]))
    )
    counts = op.Not(op.Equal(labels, _IGNORED))
    picks = op.Where(counts, labels, 0)
    known = op.And(op.GreaterOrEqual(picks, 0), op.Less(picks, op.size(logits, axis)))
    picks = require(op, picks, known, "targets among the classes")
    logs = op.GatherElements(op.LogSoftmax(logits, axis=axis), picks, axis=axis)
    total = op.ReduceSum(op.cast_like(counts, logits), keepdims=0)
    return op.Neg(op.Div(op.ReduceSum(keep_where(op, logs, counts), keepdims=0), total))


def _bce(op: Builder, p: Value, target: Value) -> Value:
    valid = op.And(op.GreaterOrEqual(p, 0), op.LessOrEqual(p, 1))
    p = require(op, p, valid, "probabilities for bce: use bce-with-logits")
    return binary_cross_entropies(op, p, target)


def _bce_with_logits(op: Builder, x: Value, target: Value) -> Value:
    soft = op.Log(op.Add(op.Exp(op.Neg(op.Abs(x))), 1))
    loss = op.Add(op.Sub(op.Relu(x), op.Mul(x, target)), soft)
    return with_slopes(op, loss, x, op.Sub(exact_sigmoid(op, x), target))


_ELEMENTWISE: dict[str, Callable[[Builder, Value, Value], Value]] = {
    "mse": lambda op, y, target: op.Mul(error := op.Sub(y, target), error),
    "l1": lambda op, y, target: op.Abs(op.Sub(y, target)),
    "bce": _bce,
    "bce-with-logits": _bce_with_logits,
}
LOSSES = ("cross-entropy", *_ELEMENTWISE)
