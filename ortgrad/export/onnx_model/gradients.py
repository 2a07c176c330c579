"""Choosing the values to differentiate, and adding their gradients to a graph."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir
from onnx_ir import Value

from ortgrad.autodiff.registry import differentiable_inputs, find_template, zero
from ortgrad.autodiff.sweep import backward, may_be_float
from ortgrad.errors import OrtgradError, UnsupportedError, warn
from ortgrad.export.onnx_model.stored_tensors import defined_values
from ortgrad.gradients.quantization import straight_through
from ortgrad.graph import notes, walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import describe, is_float, source, tensor
from ortgrad.names import Names, listed, nearest, quoted, unknown

MAX_NAMES = 12  # The most names that a warning lists.


def add_gradients(graph: ir.Graph, outputs: list[Value], wrt: Mapping[str, Value]) -> list[str]:
    """Add an input `<name>.grad` for each of `outputs`, and such an output for each of `wrt`.

    Returns the names in `wrt` that no gradient reaches.
    """
    names = [f"{name}.grad" for name in (*(y.name for y in outputs), *wrt)]
    variables = list(wrt.values())
    _refuse_clashes(names, graph)
    op = Builder(graph)
    seeds = [(y, tensor(f"{y.name}.grad", y.dtype, y.shape)) for y in outputs]
    graph.inputs.extend(cotangent for _, cotangent in seeds)
    zeros = [op.zeros_like(x) for x in variables]
    gradients = backward(op, seeds, variables)
    for name, gradient, default in zip(names[len(outputs) :], gradients, zeros, strict=True):
        graph.outputs.append(op.Identity(gradient or default))
        graph.outputs[-1].name = name
    return [name for name, gradient in zip(wrt, gradients, strict=True) if gradient is None]


def warn_of_zero_gradients(names: list[str]) -> None:
    if names:
        warn(
            f"No gradient reaches {quoted(names, MAX_NAMES)}: the result does not depend on "
            "it, or only through an operator that is flat, such as Round or ArgMax."
        )


def choose_values(
    role: str, names: Names, values: Mapping[str, Value], default: list[Value]
) -> list[Value]:
    """The float values that `names` lists, or else those in `default`.

    `role` is the name of the user's argument, for error messages.
    """
    known = [name for name in values if not name.startswith(walk.PREFIX)]
    known = [name for name in known if notes.NAME.of(values[name])] or known
    floats = [name for name in known if may_be_float(values[name])]
    chosen = [value for value in default if is_float(value)] if names is None else []
    for name in () if names is None else listed(names):
        if name not in values:
            raise unknown(role, name, known)
        if not may_be_float(values[name]):
            raise OrtgradError(
                f"`{role}` has {name!r}, which is {describe(values[name])}. "
                f"Only floating-point values have gradients.{nearest(name, floats)}"
            )
        chosen.append(values[name])
    if not chosen:
        raise OrtgradError(
            f"There is nothing to differentiate: name a float value in `{role}`."
            + nearest(None, floats)
        )
    return list(dict.fromkeys(chosen))


def _refuse_clashes(names: list[str], graph: ir.Graph) -> None:
    taken = {value.name for body in walk.all_graphs(graph) for value in defined_values(body)}
    for name in names:
        if name in taken:
            raise OrtgradError(
                f"The name {name!r} would stand for two values. Rename the value that has it, "
                f"or leave {name.removesuffix('.grad')!r} out of `of` or `wrt`."
            )
        taken.add(name)


def refuse_nondifferentiable(variables: list[Value]) -> None:
    """Refuse a variable that a node takes as a non-differentiable input, such as a box or a scale.

    Such an input does affect the node's output, so a gradient of zero would be wrong.
    """
    for x in variables:
        for node, position in x.uses():
            flat = find_template(node) in (zero, straight_through) or node.op_type == "CastLike"
            if x not in differentiable_inputs(node) and not flat and x.shape != [0]:
                raise UnsupportedError(
                    f"its input {position} has no gradient",
                    source(node),
                    f"Leave {x.name!r} out of `wrt`.",
                )
