"""Adding gradients to an ONNX model."""

from __future__ import annotations

from ortgrad.export.onnx_model import finishing, preparation
from ortgrad.export.onnx_model.gradients import (
    add_gradients,
    choose,
    refuse_settings,
    warn_of_zeros,
)
from ortgrad.export.onnx_model.serialization import Model, in_type_of
from ortgrad.export.onnx_model.stored_tensors import fed_inputs, hoist, own_values
from ortgrad.export.onnx_model.validation import valid_copy
from ortgrad.names import Names, listed
from ortgrad.passes.simplify import simplify


def differentiate(onnx_model: Model, *, of: Names = None, wrt: Names = None) -> Model:
    """Return a model that also computes gradients. The argument is left unchanged.

    The result keeps the model's inputs and outputs. It takes one more input `<name>.grad`, the
    cotangent, for each name in `of`, and gives one more output `<name>.grad` for each name in
    `wrt`. It is written in opset 20, or in the model's own if that is newer. A model older than
    opset 11 goes through ONNX's version converter first.

    Args:
        onnx_model: an `onnx.ModelProto` or an `onnx_ir.Model`. The result has the same type.
        of: names of the values to differentiate. By default, every float output.
        wrt: names of inputs, weights or inner values. By default, every float input.
    """
    model = valid_copy(onnx_model)
    declared = finishing.interface_shapes(model.graph)
    model = preparation.prepared(model)
    graph = model.graph
    wrt = None if wrt is None else listed(wrt)
    hoist(graph, wrt or ())
    values = {str(value.name): value for value in own_values(graph)}
    fed = fed_inputs(graph)
    outputs = choose("of", of, values, list(graph.outputs))
    variables = choose("wrt", wrt, values, fed)
    refuse_settings(variables)
    for value in (*outputs, *variables):
        declared[f"{value.name}.grad"] = declared.get(
            value.name, finishing.static_shape(value.shape)
        )
    forward = set(graph)
    unreached = add_gradients(graph, outputs, {str(x.name): x for x in variables})
    if wrt is not None:
        warn_of_zeros(unreached)
    simplify(graph, frozen=forward)
    finishing.standardize(model)
    finishing.tidy(model, declared)
    return in_type_of(onnx_model, model)
