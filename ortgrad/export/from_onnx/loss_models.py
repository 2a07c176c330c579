"""The user's own loss, given as a second ONNX model."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir
from onnx_ir import Value

from ortgrad.errors import OrtgradError
from ortgrad.export.onnx_model import preparation
from ortgrad.export.onnx_model.stored_tensors import all_values, fed_inputs
from ortgrad.graph import notes
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import Dim, describe, is_float, tensor


def add_loss_model(model: ir.Model, loss: ir.Model, wired: Mapping[str, Value]) -> Value:
    """Copy the loss's graph into the model, and return its result.

    `wired` maps inputs of the loss to values of the model. Its other inputs join the batch.
    """
    graph = model.graph
    sizes: dict[Dim, Dim] = {}
    for x in (x for x in fed_inputs(loss.graph) if x.name in wired):
        y = wired[str(x.name)]
        _check_fit(x, y)
        sizes |= dict(zip(x.shape or (), y.shape or (), strict=False))
        x.shape = x.shape if y.shape is None else y.shape
    for x in (x for x in fed_inputs(loss.graph) if x.name not in wired and x.shape is not None):
        x.shape = ir.Shape([_renamed(dim, sizes) for dim in x.shape or ()])
    loss = preparation.prepare(loss)
    result, *others = loss.graph.outputs
    if others or not is_float(result) or any(size != 1 for size in result.shape or ()):
        described = ", ".join(map(describe, loss.graph.outputs))
        raise OrtgradError(f"The loss model must give one float scalar, but it gives {described}.")
    for domain, version in loss.opset_imports.items():
        model.opset_imports[domain] = max(version, model.opset_imports.get(domain, 0))
    model.functions.update(loss.functions)
    op, copies = Builder(graph), dict[Value, Value]()
    for x in fed_inputs(loss.graph):
        if x.name in wired:
            copies[x] = op.cast_like(wired[str(x.name)], x)
        else:
            copies[x] = tensor(str(x.name), x.dtype, x.shape)
            graph.inputs.append(copies[x])
    for x in loss.graph.initializers.values():  # As constants, they are never trained.
        copies[x] = op.const(x.const_value.numpy())  # type: ignore[union-attr]
    for value in all_values(loss.graph):  # `wrt` finds only the values that have this note.
        notes.NAME.set(value, None)
    op.copy(loss.graph, copies)
    return op.Reshape(copies[result], op.const([], ir.DataType.INT64))


def _renamed(dim: Dim, sizes: Mapping[Dim, Dim]) -> Dim:
    """The model's name for a dimension of the loss, or else a name that cannot clash with one."""
    if isinstance(dim, int) or dim.value is None:
        return dim
    return sizes.get(dim, ir.SymbolicDim(f"loss_{dim.value}"))


def _check_fit(x: Value, y: Value) -> None:
    fits = x.dtype == y.dtype or (is_float(x) and is_float(y))
    if x.shape is not None and y.shape is not None:
        pairs = zip(x.shape, y.shape, strict=False)
        clash = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)
        fits = fits and len(x.shape) == len(y.shape) and not clash
    if not fits:
        raise OrtgradError(
            f"The loss model takes {x.name!r} as {describe(x)}, but the model's "
            f"{y.name!r} is {describe(y)}."
        )
