"""Deciding which of a model's stored tensors are trained."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable, Iterator, Mapping

from onnx_ir import Graph, Node, Value

from ortgrad.autodiff.registry import differentiable_inputs, find_template, is_table, zero
from ortgrad.autodiff.sweep import may_be_float
from ortgrad.errors import OrtgradError, warn
from ortgrad.export.onnx_model.gradients import (
    MAX_NAMES,
    choose_values,
    refuse_nondifferentiable,
    warn_of_zero_gradients,
)
from ortgrad.export.onnx_model.stored_tensors import data_of, hoist, stored_tensors
from ortgrad.graph import walk
from ortgrad.graph.values import attribute, is_float, look_through, produced_by
from ortgrad.names import Names, listed, nearest, quoted

ADAPTERS = (".lora_A", ".lora_B")
_LAYERS = {"Conv", "ConvTranspose", "GRU", "Gemm", "LSTM", "MatMul", "RNN"}
# The positions at which each operator takes a quantised weight.
_QUANTIZED = {
    "ConvInteger": (1,), "DequantizeLinear": (0,), "DynamicQuantizeLSTM": (1, 2),
    "DynamicQuantizeMatMul": (1,), "GatherBlockQuantized": (0,), "MatMulBnb4": (1,),
    "MatMulInteger": (0, 1), "MatMulIntegerToFloat": (0, 1), "MatMulNBits": (1,),
    "QAttention": (1,), "QEmbedLayerNormalization": (2, 3, 4, 5, 6), "QGemm": (0, 3, 6),
    "QLinearAdd": (0, 3), "QLinearConv": (3, 8), "QLinearMatMul": (0, 3), "QLinearMul": (0, 3),
}  # fmt: skip
_REARRANGING = ("Cast", "Gather", "Identity", "Reshape", "Transpose")


def select_weights(graph: Graph, wrt: Names) -> list[str]:
    """The weights that `wrt` selects in a prepared graph whose first output is the loss.

    They become initializers of the main graph. A warning names the matches that are not trained.
    """
    tensors = stored_tensors(graph)
    adapters = [name for name in tensors if name.endswith(ADAPTERS)]
    patterns = (adapters or ["*"]) if wrt is None else listed(wrt)
    selected: dict[str, None] = {}
    missed: dict[str, None] = {}
    for pattern in patterns:
        if isinstance(pattern, str) and pattern in tensors:
            _refuse_quantized(pattern, {pattern: tensors[pattern]})
            choose_values("wrt", pattern, tensors, [])
            selected[pattern] = None
        else:
            hits = fnmatch.filter(tensors, pattern) if isinstance(pattern, str) else []
            selected |= dict.fromkeys(
                _matched(pattern, {name: tensors[name] for name in hits}, tensors)
            )
            missed |= dict.fromkeys(name for name in hits if _is_notable(tensors[name], pattern))
    if not selected:
        raise OrtgradError("There is nothing to train: name an initializer in `wrt`.")
    _warn_of_missed({name: tensors[name] for name in missed if name not in selected})
    hoist(graph, selected)
    if outputs := [name for name in selected if name not in graph.initializers]:
        raise OrtgradError(f"{quoted(outputs)} cannot be trained, since it is a constant output.")
    refuse_nondifferentiable([graph.initializers[name] for name in selected])
    reached = _reached(graph, graph.outputs[:1])
    warn_of_zero_gradients([name for name in selected if graph.initializers[name] not in reached])
    return list(selected)


def is_weight(value: Value) -> bool:
    """Whether a stored tensor looks trainable: not a scalar, a setting, a scale or a statistic."""
    if not value.shape or 0 in value.shape:
        return False
    # An exporter may write a literal, such as an exponent, as a Constant of shape [1].
    return _is_operand(value) and not (value.producer() and set(value.shape) == {1})


def _matched(pattern: str, hits: Mapping[str, Value], tensors: Mapping[str, Value]) -> list[str]:
    selected = [name for name, value in hits.items() if is_weight(value)]
    if pattern == "*" and not _keeps_weights_in_constants([hits[name] for name in selected]):
        selected = [name for name in selected if hits[name].is_initializer()]
    elif pattern != "*" and not selected:
        selected = [name for name, x in hits.items() if any(_is_scale(*use) for use in x.uses())]
    if not selected:
        _refuse_quantized(pattern, hits)
        hint = nearest(pattern, [name for name, value in tensors.items() if is_weight(value)])
        raise OrtgradError(f"`wrt` has {pattern!r}, which matches no weight.{hint}")
    return selected


def _keeps_weights_in_constants(weights: list[Value]) -> bool:
    """Whether the layers' weights are mostly Constant nodes.

    If they are initializers, the Constant nodes hold masks and fixed tables.
    """
    sizes = {True: 0, False: 0}
    for value in weights:
        if any(node.op_type in _LAYERS for node, _ in _uses(value, ("Cast", "Identity"))):
            sizes[value.is_initializer()] += data_of(value).size
    return sizes[False] > sizes[True] or not any(value.is_initializer() for value in weights)


def _uses(value: Value, through: tuple[str, ...]) -> Iterator[tuple[Node, int]]:
    """The value's uses, looking through these operators.

    Exporters put Identity nodes after an initializer that replaces several equal ones.
    """
    pending = list(value.uses())
    while pending:
        node, position = pending.pop()
        if node.op_type in through and position == 0 and node.outputs[0].uses():
            pending += node.outputs[0].uses()
        else:
            yield node, position


def _is_operand(value: Value) -> bool:
    """Whether the value is a float that a node computes with, and no node takes as a setting."""
    computed = False
    for node, position in _uses(value, ("Cast", "Identity")) if is_float(value) else ():
        statistic = node.op_type == "BatchNormalization" and position > 2
        if statistic or _is_scale(node, position) or is_table(node, position):
            return False
        if node.inputs[position] in differentiable_inputs(node):
            computed = True
        elif find_template(node) is not zero and node.op_type != "CastLike":
            return False
    return computed or (is_float(value) and value.is_graph_output())


def _is_scale(node: Node, position: int) -> bool:
    """Whether this input is the quantisation scale of a whole tensor or channel.

    Such a scale is so small that an update of the usual size would destroy it.
    """
    if node.op_type == "DequantizeLinear":
        return position == 1 and not attribute(node, "block_size")
    if node.op_type != "Mul":
        return False
    other = node.inputs[1 - position]
    cast = produced_by(other, "Cast")
    integers = cast and produced_by(cast.inputs[0], "ConvInteger", "MatMulInteger")
    return bool(
        integers
        or (other and produced_by(look_through(other, "StopGradient"), "DynamicQuantizeLinear"))
    )


def is_quantized(value: Value) -> bool:
    return bool(value.shape) and any(
        position in _QUANTIZED.get(node.op_type, ())
        for node, position in _uses(value, _REARRANGING)
        if not (is_float(value) and value.dtype and value.dtype.bitwidth > 8)
    )


def _is_notable(value: Value, pattern: str) -> bool:
    """Whether the user who wrote the pattern may expect this match to be trained."""
    if is_weight(value) or is_quantized(value):
        return True
    if not value.uses():
        return is_float(value) and bool(value.shape)
    return pattern != "*" and _is_operand(value)


def _refuse_quantized(pattern: str, hits: Mapping[str, Value]) -> None:
    if names := [name for name, value in hits.items() if is_quantized(value)]:
        raise OrtgradError(
            f"`wrt` has {pattern!r}, but quantised weights cannot be trained: {quoted(names)}. "
            "Give their layers adapters with `add_lora`, and train those."
        )


def _warn_of_missed(missed: Mapping[str, Value]) -> None:
    reasons: dict[str, list[str]] = {}
    for name, value in missed.items():
        if is_quantized(value):
            reason = "they are quantised. `add_lora` gives their layers adapters to train"
        elif not value.uses():
            reason = "the loss does not depend on them"
        else:
            reason = "they look like constants of the code. Name in `wrt` those that are weights"
        reasons.setdefault(reason, []).append(name)
    for reason, names in reasons.items():
        warn(f"`wrt` matches {quoted(names, MAX_NAMES)}, which are not trained, since {reason}.")


def _reached(graph: Graph, outputs: Iterable[Value]) -> set[Value]:
    """The values to which a gradient can flow back."""
    reached = set(outputs)
    for node in reversed(graph):
        live = any(y in reached and may_be_float(y) for y in node.outputs)
        if not live or find_template(node) is zero:
            continue
        if bodies := walk.subgraphs(node):
            reached.update(x for body in bodies for x in _reached(body, body.outputs))
            reached.update(x for x in node.inputs if x is not None)
        else:
            reached.update(differentiable_inputs(node))
    return reached
