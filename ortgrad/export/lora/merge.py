"""`merge_lora`."""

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
from ortgrad.export.onnx_model.gradients import MOST_NAMED
from ortgrad.export.onnx_model.serialization import Model
from ortgrad.export.onnx_model.stored_tensors import data_of, overwrite, stored
from ortgrad.graph import walk
from ortgrad.graph.values import inputs, is_float
from ortgrad.names import quoted

_IN_AN_ADAPTER = ("Cast", "MatMul", "Mul", "Reshape", "Transpose")
_MOST_LOST = 0.1  # The share of an update that merging may round away in silence.


def merge_lora(onnx_model: Model) -> Model:
    """Return a copy of the model with its adapters added into their weights, and removed.

    A quantised weight becomes a float one, since its own grid is coarser than most updates. A
    warning says so, and names any half-precision weight that cannot hold its update.

    Args:
        onnx_model: an `onnx.ModelProto` or an `onnx_ir.Model` from `add_lora`, into which
            `load_state` has put the trained state. It is left unchanged.
    """
    edit = Edit(onnx_model)
    held = stored(edit.graph)
    names = [name.removesuffix(PARTS[1]) for name in held if name.endswith(PARTS[1])]
    if not names:
        raise OrtgradError("The model has no adapters to merge. `add_lora` adds them.")
    joins = {name: _detach(name, held) for name in names}
    groups = by_weight(layers([site for site in sites(edit.graph) if site.name in joins]))
    widened, lost = [], {}
    for name in names:
        a, b, scale = (data_of(held[name + part]).numpy() for part in PARTS)
        group = groups.get(name, [])
        if not group or len(group) != joins[name] or group[0].features != (len(b), a.shape[-1]):
            raise _altered(name)
        update = scale * b @ a
        if not np.isfinite(update).all():
            raise OrtgradError(f"The adapter of {name!r} is not finite: its training has diverged.")
        if update.any():
            widened += [name] * any(map(_is_rounded, group))
            lost[name] = _merge(edit.graph, group, update)
    result = edit.result(onnx_model)
    if widened:
        warn(
            f"The quantised weights {quoted(widened)} are now floats, since rounding them again "
            "would lose most of a small update. The model with its adapters is smaller, and runs "
            "as it is."
        )
    if blurred := [name for name, share in lost.items() if share > _MOST_LOST]:
        warn(
            f"Merging has rounded away up to {max(lost.values()):.0%} of the update to "
            f"{quoted(blurred, MOST_NAMED)}, whose type is too coarse for it. The model with its "
            "adapters keeps all of it."
        )
    return result


def _altered(name: str) -> OrtgradError:
    return OrtgradError(
        f"The adapter of {name!r} is not as `add_lora` made it, so it cannot be merged. Put the "
        "trained state into the model that `add_lora` gave, and merge that."
    )


def _detach(name: str, held: Mapping[str, Value]) -> int:
    """Take an adapter out of the graph, and return the number of layers that had it."""
    if not all(name + part in held for part in PARTS):
        raise _altered(name)
    branches = held[name + PARTS[1]].consumers()
    for node in branches:
        while node.op_type != "Add":
            readers = node.outputs[0].consumers()
            if len(readers) != 1 or node.op_type not in _IN_AN_ADAPTER:
                raise _altered(name)
            node = readers[0]
        base, joined = inputs(node)[0], node.outputs[0]
        if sources(base):  # The sum was a weight.
            joined.replace_all_uses_with(base)
        else:
            replace(joined, base)
        walk.remove(node)
    return len(branches)


def _is_rounded(layer: Layer) -> bool:
    steps = walk.ancestors([layer.operand])
    rounded = any(node.op_type == "DequantizeLinear" for node in steps)
    return rounded or not is_float(layer.site.weight)


def _merge(graph: Graph, group: Sequence[Layer], update: np.ndarray) -> float:
    """Add the update to the layers' weight. Returns the share of it that rounding has lost."""
    alike = defaultdict[tuple[Value, bool], list[Layer]](list)
    for layer in group:
        adopt(layer.form)
        alike[layer.operand, layer.has_a_row_for_each_output].append(layer)
    (_, _, weight), name, lost = group[0].site, group[0].site.name, 0.0
    for (operand, upright), readers in alike.items():
        old = evaluate(operand)
        exact = old.astype(update.dtype) + (update if upright else update.T).reshape(old.shape)
        with np.errstate(over="ignore"):
            new = exact.astype(old.dtype)
        error = float(np.linalg.norm(new.astype(update.dtype) - exact) / np.linalg.norm(update))
        if not math.isfinite(error):
            raise OrtgradError(f"With its update, {name!r} is not finite in its type.")
        lost = max(lost, error)
        if operand is weight and len(readers) == len(weight.uses()) + weight.is_graph_output():
            overwrite(merged := weight, new)
        else:
            merged = initializer(graph, free_name(graph, f"{name}.merged"), new)
        for layer in readers:
            layer.form.node.replace_input_with(layer.position, merged)
            _keep_in_floats(layer)
    return lost


def _keep_in_floats(layer: Layer) -> None:
    """ONNX Runtime 1.32 rounds a float weight to 8 bits at load, if its layer is between QDQ nodes.

    A Sum of one input, after the DequantizeLinear, hides that pattern.
    """
    node = layer.form.node
    x, readers = inputs(node)[0], [*node.successors()]
    readers += [n for r in readers if r.op_type in ("Clip", "Relu") for n in r.successors()]
    rounded = any(reader.op_type == "QuantizeLinear" for reader in readers)
    if rounded and node.op_type in ("Conv", "ConvTranspose", "Gemm"):
        op = builder_after(node)
        rewire(op, node, 0, op.Sum(x))
