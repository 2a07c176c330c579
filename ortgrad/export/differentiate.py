"""Adding gradients to an ONNX model."""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Sequence
from typing import TypeVar

import onnx
import onnx_ir as ir
from onnx_ir import Value
from onnx_ir.passes.common import InlinePass

import ortgrad.gradients  # noqa: F401
from ortgrad.autodiff.registry import carriers, find_template, has_template, zero
from ortgrad.autodiff.sweep import backward, may_be_float
from ortgrad.errors import OrtgradError, UnsupportedError
from ortgrad.graph import inference, walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import IR_VERSION, describe, is_float, source, tensor
from ortgrad.passes.convert import converted
from ortgrad.passes.guard import guard_softmax
from ortgrad.passes.lower import lower
from ortgrad.passes.narrow_floats import narrow_operators, widen_others
from ortgrad.passes.simplify import simplify

Model = TypeVar("Model", onnx.ModelProto, ir.Model)
Names = str | Sequence[str] | None


def differentiate(onnx_model: Model, *, of: Names = None, wrt: Names = None) -> Model:
    """Return a model that also computes gradients. The argument is left unchanged.

    The result keeps the model's inputs and outputs. It takes one more input `<name>.grad`, the
    cotangent, for each name in `of`, and gives one more output `<name>.grad` for each name in
    `wrt`. It is written in opset 20, or in the model's own if that is newer. A model older than
    opset 11 goes through ONNX's version converter first.

    Args:
        onnx_model: an `onnx.ModelProto` or an `onnx_ir.Model`. The result has the same type.
        of: names of the values to differentiate. By default, every float output.
        wrt: names of inputs, initializers or inner values. By default, every float input.
    """
    if isinstance(onnx_model, onnx.ModelProto):
        return ir.to_proto(_differentiate(ir.from_proto(onnx_model), of, wrt))
    if isinstance(onnx_model, ir.Model):
        return _differentiate(onnx_model.clone(), of, wrt)
    raise TypeError(
        "differentiate takes an onnx.ModelProto or an onnx_ir.Model, not "
        f"{type(onnx_model).__name__}. Read a file with onnx.load first."
    )


def _differentiate(model: ir.Model, of: Names, wrt: Names) -> ir.Model:
    declared = {value.name: value.shape for value in (*model.graph.inputs, *model.graph.outputs)}
    model = _readable(model)
    _prepare(model)
    graph = model.graph
    native = narrow_operators(graph)
    guard_softmax(Builder(graph))
    values = {str(value.name): value for value in _own_values(graph)}
    fed = [value for value in graph.inputs if not value.is_initializer()]
    outputs = _choose("of", of, values, list(graph.outputs))
    variables = _choose("wrt", wrt, values, fed)
    names = [f"{value.name}.grad" for value in (*outputs, *variables)]
    _refuse_clashes(names, graph)
    _refuse_settings(variables)
    for value, name in zip((*outputs, *variables), names, strict=True):
        declared[name] = declared.get(value.name, _public(value.shape))

    forward = set(graph)
    op = Builder(graph)
    seeds = [(y, tensor(f"{y.name}.grad", y.dtype, y.shape)) for y in outputs]
    graph.inputs.extend(cotangent for _, cotangent in seeds)
    zeros = [op.zeros_like(x) for x in variables]
    gradients = backward(op, seeds, variables)
    for name, gradient, default in zip(names[len(outputs) :], gradients, zeros, strict=True):
        graph.outputs.append(op.Identity(gradient or default))
        graph.outputs[-1].name = name
    simplify(graph, frozen=forward)
    InlinePass()(model)
    lower(graph)
    if native:
        widen_others(Builder(graph), native)
    _tidy(model, declared)
    return model


def _readable(model: ir.Model) -> ir.Model:
    """The model with its nodes in order, in an opset that the templates know."""
    imports = model.opset_imports
    if "ai.onnx" in imports:
        imports[""] = imports.pop("ai.onnx")
    try:
        model.graph.sort()
    except ValueError as error:
        raise OrtgradError("The model's graph has a cycle, so it is not valid ONNX.") from error
    return converted(model)


def _prepare(model: ir.Model) -> None:
    """Inline the local functions that have no template, and infer shapes."""
    for body in (model.graph, *(function.graph for function in model.functions.values())):
        for node in body.all_nodes():
            node.version = body.opset_imports.get(node.domain)
    if model.functions:
        InlinePass(lambda function: not has_template(function.domain, function.name))(model)
    if model.functions:
        inference.declare_function_results(model)
    inference.infer_graph(model.graph)


def _own_values(graph: ir.Graph) -> list[Value]:
    made = (value for node in graph for value in node.outputs if value.name)
    return [*graph.inputs, *graph.initializers.values(), *made]


def _choose(role: str, names: Names, values: dict[str, Value], default: list[Value]) -> list[Value]:
    chosen = [value for value in default if is_float(value)] if names is None else []
    for name in [names] if isinstance(names, str) else names or ():
        if name not in values:
            near = difflib.get_close_matches(str(name), values)
            hint = f" The nearest are {', '.join(map(repr, near))}." if near else ""
            raise OrtgradError(f"`{role}` has {name!r}, but no value has that name.{hint}")
        if not may_be_float(values[name]):
            raise OrtgradError(
                f"`{role}` has {name!r}, which is {describe(values[name])}. "
                "Only floating-point values have gradients."
            )
        chosen.append(values[name])
    if not chosen:
        raise OrtgradError(f"There is nothing to differentiate: name a float value in `{role}`.")
    return list(dict.fromkeys(chosen))


def _refuse_clashes(names: list[str], graph: ir.Graph) -> None:
    taken = {value.name for body in walk.all_graphs(graph) for value in _own_values(body)}
    for name in names:
        if name in taken:
            raise OrtgradError(
                f"The name {name!r} would stand for two values. Rename the value that has it, "
                f"or leave {name.removesuffix('.grad')!r} out of `of` or `wrt`."
            )
        taken.add(name)


def _refuse_settings(variables: list[Value]) -> None:
    """A box or a scale moves its node's output, so the zeros that it would get are untrue."""
    for x in variables:
        for node, position in x.uses():
            flat = find_template(node) is zero or node.op_type == "CastLike" or x.shape == [0]
            if x not in carriers(node) and not flat:
                raise UnsupportedError(
                    f"its input {position} has no gradient",
                    source(node),
                    f"Leave {x.name!r} out of `wrt`.",
                )


def _public(shape: ir.Shape | None) -> ir.Shape | None:
    return None if shape is None else ir.Shape([d if isinstance(d, int) else None for d in shape])


def _tidy(model: ir.Model, declared: dict[str | None, ir.Shape | None]) -> None:
    """Give the interface its declared shapes, and what is new repeatable names."""
    interface = {*model.graph.inputs, *model.graph.outputs}
    graphs = list(walk.all_graphs(model.graph))
    values = [value for graph in graphs for value in dict.fromkeys(_own_values(graph))]
    numbers = itertools.count()
    for value in values:
        shape = declared.get(value.name) if value in interface else None
        value.shape = _public(value.shape) if shape is None else shape
        if value.type is None:  # ONNX has no way to write a shape without a type.
            value.shape = None
        if str(value.name).startswith(walk.PREFIX) and not value.is_initializer():
            value.name = f"{walk.PREFIX}{next(numbers)}"
    for node in (node for graph in graphs for node in graph):
        if not node.name or node.name.startswith(walk.PREFIX):
            node.name = f"{walk.PREFIX}{node.op_type}.{next(numbers)}"
    model.ir_version = max(model.ir_version, IR_VERSION)
