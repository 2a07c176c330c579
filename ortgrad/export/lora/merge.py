"""`merge_lora`, which adds trained adapters into their weights."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from onnx_ir import Graph, Value

from ortgrad.errors import OrtgradError, warn
from ortgrad.export.lora.add import PARTS
from ortgrad.export.lora.editing import Edit, builder_after, free_name, initializer, replace, rewire
from ortgrad.export.lora.layers import (
    Layer,
    adopt,
    by_weight,
    evaluate,
    layers,
    sites,
    sources,
)
from ortgrad.export.onnx_model.gradients import MAX_NAMES
from ortgrad.export.onnx_model.serialization import Model
from ortgrad.export.onnx_model.stored_tensors import data_of, overwrite, stored_tensors
from ortgrad.graph import walk
from ortgrad.graph.values import inputs, is_float
from ortgrad.names import quoted

_IN_AN_ADAPTER = ("Cast", "MatMul", "Mul", "Reshape", "Transpose")
_MAX_LOST = 0.1  # Merging warns if rounding loses more than this fraction of an update.


def merge_lora(onnx_model: Model) -> Model:
    """Return a copy of the model with its adapters added into their weights, and removed.

    A quantised weight becomes a float one, since its own grid is coarser than most updates. A
    warning says so, and names any half-precision weight that cannot hold its update.

    Args:
        onnx_model: an `onnx.ModelProto` or an `onnx_ir.Model` from `add_lora`, into which
            `load_state` has put the trained state. It is left unchanged.
    """
    edit = Edit(onnx_model)
    tensors = stored_tensors(edit.graph)
    names = [name.removesuffix(PARTS[1]) for name in tensors if name.endswith(PARTS[1])]
    if not names:
        raise OrtgradError("The model has no adapters to merge. `add_lora` adds them.")
    layer_counts = {name: _detach(name, tensors) for name in names}
    groups = by_weight(layers([site for site in sites(edit.graph) if site.name in layer_counts]))
    widened, lost = [], {}
    for name in names:
        a, b, scale = (data_of(tensors[name + part]).numpy() for part in PARTS)
        group = groups.get(name, [])
        if (
            not group
            or len(group) != layer_counts[name]
            or group[0].features != (len(b), a.shape[-1])
        ):
            raise _altered(name)
        update = scale * b @ a
        if not np.isfinite(update).all():
            raise OrtgradError(f"The adapter of {name!r} is not finite: its training has diverged.")
        if update.any():
            widened += [name] * any(map(_is_quantized, group))
            lost[name] = _merge(edit.graph, group, update)
    result = edit.result(onnx_model)
    if widened:
        warn(
            f"The quantised weights {quoted(widened)} are now floats, since rounding them again "
            "would lose most of a small update. The model with its adapters is smaller, and runs "
            "as it is."
        )
    if imprecise := [name for name, share in lost.items() if share > _MAX_LOST]:
        warn(
            f"Merging has rounded away up to {max(lost.values()):.0%} of the update to "
            f"{quoted(imprecise, MAX_NAMES)}, whose type is too coarse for it. The model with its "
            "adapters keeps all of it."
        )
    return result


def _altered(name: str) -> OrtgradError:
    return OrtgradError(
        f"The adapter of {name!r} is not as `add_lora` made it, so it cannot be merged. Put the "
        "trained state into the model that `add_lora` gave, and merge that."
    )


def _detach(name: str, tensors: Mapping[str, Value]) -> int:
    """Remove an adapter from the graph, and return the number of layers that used it."""
    if not all(name + part in tensors for part in PARTS):
        raise _altered(name)
    branches = tensors[name + PARTS[1]].consumers()
    for node in branches:
        while node.op_type != "Add":
            consumers = node.outputs[0].consumers()
            if len(consumers) != 1 or node.op_type not in _IN_AN_ADAPTER:
                raise _altered(name)
            node = consumers[0]
        base, joined = inputs(node)[0], node.outputs[0]
        if sources(base):  # The adapter was added to the weight, not to the layer's output.
            joined.replace_all_uses_with(base)
        else:
            replace(joined, base)
        walk.remove(node)
    return len(branches)


def _is_quantized(layer: Layer) -> bool:
    steps = walk.ancestors([layer.operand])
    rounded = any(node.op_type == "DequantizeLinear" for node in steps)
    return rounded or not is_float(layer.site.weight)


def _merge(graph: Graph, group: Sequence[Layer], update: np.ndarray) -> float:
    """Add the update to the layers' weight. Returns the fraction of it that is lost to rounding."""
    by_operand = defaultdict[tuple[Value, bool], list[Layer]](list)
    for layer in group:
        adopt(layer.form)
        by_operand[layer.operand, layer.rows_are_outputs].append(layer)
    (_, _, weight), name, lost = group[0].site, group[0].site.name, 0.0
    for (operand, rows_are_outputs), members in by_operand.items():
        old = evaluate(operand)
        exact = old.astype(update.dtype) + (update if rows_are_outputs else update.T).reshape(
            old.shape
        )
        with np.errstate(over="ignore"):
            new = exact.astype(old.dtype)
        error = float(np.linalg.norm(new.astype(update.dtype) - exact) / np.linalg.norm(update))
        if not math.isfinite(error):
            raise OrtgradError(f"With its update, {name!r} is not finite in its type.")
        lost = max(lost, error)
        if operand is weight and len(members) == len(weight.uses()) + weight.is_graph_output():
            overwrite(merged := weight, new)
        else:
            merged = initializer(graph, free_name(graph, f"{name}.merged"), new)
        for layer in members:
            layer.form.node.replace_input_with(layer.position, merged)
            _keep_in_floats(layer)
    return lost


def _keep_in_floats(layer: Layer) -> None:
    """ONNX Runtime 1.32 rounds a float weight to 8 bits at load, if its layer is between QDQ nodes.

    A Sum of one input, after the DequantizeLinear, hides that pattern.
    """
    node = layer.form.node
    x, consumers = inputs(node)[0], [*node.successors()]
    consumers += [n for r in consumers if r.op_type in ("Clip", "Relu") for n in r.successors()]
    rounded = any(consumer.op_type == "QuantizeLinear" for consumer in consumers)
    if rounded and node.op_type in ("Conv", "ConvTranspose", "Gemm"):
        op = builder_after(node)
        rewire(op, node, 0, op.Sum(x))
