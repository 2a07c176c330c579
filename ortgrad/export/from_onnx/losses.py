"""The built-in losses for an ONNX model. Each is a mean, as in `torch.nn.functional`."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from onnx_ir import DataType, Value

from ortgrad.errors import OrtgradError, warn
from ortgrad.export.folder.layout import IGNORED, TARGET
from ortgrad.graph.arithmetic import formula
from ortgrad.graph.builder import Builder
from ortgrad.graph.checks import require
from ortgrad.graph.values import (
    INT64_MAX,
    attribute,
    describe,
    dims,
    inputs,
    look_through,
    opset,
    produced_by,
    rank,
    tensor,
)
from ortgrad.names import unknown
from ortgrad.ops.activations import exact_sigmoid
from ortgrad.ops.losses import binary_cross_entropies
from ortgrad.ops.norms import widen
from ortgrad.ops.routing import keep_where, with_slopes
from ortgrad.passes.simplify import RESHAPES

CAUSAL = "causal-lm"
_ON_PROBABILITIES = "cross-entropy-with-probabilities"
_CLASSIFYING = ("cross-entropy", _ON_PROBABILITIES)
# A probability that was rounded to zero still needs a logarithm, and rounding can exceed 1.
_LEAST_PROBABILITY, _MOST_PROBABILITY = 1e-12, 1.01
_VALUE_PRESERVING = (
    *RESHAPES, "Cast", "DequantizeLinear", "Expand", "Identity", "QuantizeLinear", "Transpose",
)  # fmt: skip


def add_loss(op: Builder, name: str, y: Value, class_axis: int | None) -> Value:
    """Add the input `target`, and return its loss against `y`."""
    if name not in LOSSES:
        raise unknown("loss", name, LOSSES, "loss")
    if name in _CLASSIFYING:
        return _cross_entropy(op, name, y, _class_axis(y, class_axis))
    if class_axis is not None:
        raise OrtgradError(f"`class_axis` is for cross-entropy, not for {name}.")
    if name == CAUSAL:
        if rank(y) != 3:
            raise OrtgradError(
                f"{CAUSAL} takes logits of shape [batch, tokens, vocabulary], but {y.name!r} is "
                f"{describe(y)}."
            )
        return _cross_entropy(op, name, y, 2)
    if name == "bce-with-logits" and produced_by(look_through(y, *_VALUE_PRESERVING), "Sigmoid"):
        warn(f"{y.name!r} comes from a Sigmoid, which {name} applies again. Use bce.")
    op.graph.inputs.append(target := tensor(TARGET, y.dtype, y.shape))
    target = _require_shape(op, widen(op, target), op.Shape(y))
    return op.ReduceMean(_ELEMENTWISE[name](op, widen(op, y), target), keepdims=0)


def _require_shape(op: Builder, target: Value, shape: Value) -> Value:
    """Check the target's shape at run time, since a wrong one could be broadcast silently."""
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


@formula
def _cross_entropy(op: Builder, name: str, y: Value, axis: int) -> Value:
    others = [i for i in range(rank(y)) if i != axis]
    labels = tensor(TARGET, DataType.INT64, [dims(y)[i] for i in others])
    op.graph.inputs.append(labels)
    one_class = op.Concat(op.Shape(y, end=axis), [1], op.Shape(y, start=axis + 1), axis=0)
    labels = _require_shape(op, op.Unsqueeze(labels, [axis]), one_class)
    if name == CAUSAL:
        # Each position predicts the next token. Shifting the labels avoids a copy of the logits.
        shifted = op.Slice(labels, [1], [INT64_MAX], [1])
        labels = op.like(op.Pad(shifted, [0, 0, 0, 0, 1, 0], IGNORED), labels)
    counted = op.Not(op.Equal(labels, IGNORED))
    classes = op.Where(counted, labels, 0)
    in_range = op.And(op.GreaterOrEqual(classes, 0), op.Less(classes, op.size(y, axis)))
    classes = require(op, classes, in_range, "targets among the classes")
    if logits := _logits(name, y, axis):
        logs = op.GatherElements(op.LogSoftmax(widen(op, logits), axis=axis), classes, axis=axis)
    else:
        p = op.GatherElements(widen(op, y), classes, axis=axis)
        valid = op.Not(op.Or(op.Less(p, 0), op.Greater(p, _MOST_PROBABILITY)))
        p = require(op, p, valid, "probabilities: for logits, use cross-entropy")
        logs = op.Log(p + _LEAST_PROBABILITY)
    total = op.ReduceSum(op.cast_like(counted, logs), keepdims=0)
    return -(op.ReduceSum(keep_where(op, logs, counted), keepdims=0) / total)


def _logits(name: str, y: Value, axis: int) -> Value | None:
    """The logits: `y` itself, or the input of the Softmax that produces it.

    Returns None if `y` holds probabilities whose logits cannot be found.
    """
    softmax = produced_by(look_through(y, "Cast", "Identity"), "Softmax")
    if softmax:
        is_old = opset(softmax) < 13  # Before opset 13, Softmax covers all axes from `axis` on.
        softmax_axis = attribute(softmax, "axis", 1 if is_old else -1) % rank(y)
        if softmax_axis == axis and not (is_old and any(size != 1 for size in dims(y)[axis + 1 :])):
            return inputs(softmax)[0]
    if name == _ON_PROBABILITIES:
        return None
    if softmax:
        warn(f"{y.name!r} comes from a Softmax over other axes than the classes' axis, {axis}.")
    elif _is_normalized(source := look_through(y, *_VALUE_PRESERVING)):
        warn(f"{y.name!r} holds probabilities, so the loss is {_ON_PROBABILITIES}.")
        return None
    elif produced_by(source, "Sigmoid"):
        warn(f"{y.name!r} comes from a Sigmoid, but {name} takes it for logits. Consider bce.")
    return y


def _is_normalized(y: Value) -> bool:
    """Whether `y` comes from a softmax, which may be quantised, fused or written out."""
    node = y.producer()
    if node is None:
        return False
    if node.op_type in ("Softmax", "QLinearSoftmax", "BiasSoftmax"):
        return True
    if node.op_type == "Normalizer":
        return attribute(node, "norm") == "L1"
    if node.op_type == "LinearClassifier":
        return attribute(node, "post_transform", "NONE").startswith("SOFTMAX")
    if produced_by(y, "Where"):  # `guard_softmax` puts a Where after the Softmax.
        return any(produced_by(x, "Softmax") for x in inputs(node)[1:])
    for terms, divisor in (
        itertools.permutations(inputs(node)) if produced_by(y, "Div", "Mul") else ()
    ):
        inverse = produced_by(look_through(divisor, *_VALUE_PRESERVING), "Reciprocal")
        total = produced_by(
            look_through(inputs(inverse)[0] if inverse else divisor, *_VALUE_PRESERVING),
            "ReduceSum",
        )
        if total and produced_by(terms, "Exp") and bool(inverse) == (node.op_type == "Mul"):
            return look_through(inputs(total)[0], *_VALUE_PRESERVING) is terms
    return False


def _bce(op: Builder, p: Value, target: Value) -> Value:
    valid = op.And(op.GreaterOrEqual(p, 0), op.LessOrEqual(p, 1))
    p = require(op, p, valid, "probabilities for bce: use bce-with-logits")
    return binary_cross_entropies(op, p, target)


@formula
def _bce_with_logits(op: Builder, x: Value, target: Value) -> Value:
    soft = op.Log(op.Exp(-op.Abs(x)) + 1)
    loss = op.Relu(x) - x * target + soft
    return with_slopes(op, loss, x, exact_sigmoid(op, x) - target)


@formula
def _squared_error(op: Builder, y: Value, target: Value) -> Value:
    error = y - target
    return error * error


_ELEMENTWISE: dict[str, Callable[[Builder, Value, Value], Value]] = {
    "mse": _squared_error,
    "l1": lambda op, y, target: op.Abs(op.Sub(y, target)),
    "bce": _bce,
    "bce-with-logits": _bce_with_logits,
}
LOSSES = (*_CLASSIFYING, CAUSAL, *_ELEMENTWISE)
