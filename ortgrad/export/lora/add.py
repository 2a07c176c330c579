"""`add_lora`, which adds low-rank adapters to an ONNX model.

An adapter adds `scale * B @ A` to a layer's weight. For a plain matrix product, it is a branch
beside the original node. A quantised weight then stays packed, and the backward pass computes no
gradient of the weight's size. Any other layer takes the sum as its weight. In both cases, an Add
node joins the adapter to the original graph.
"""

from __future__ import annotations

import fnmatch
import math
import numbers
import re
import zlib

import numpy as np
from onnx_ir import DataType, Graph, Value

from ortgrad.errors import OrtgradError, warn
from ortgrad.export.lora.editing import Edit, builder_after, initializer, replace, rewire
from ortgrad.export.lora.layers import (
    FloatForm,
    Layer,
    Site,
    adopt,
    by_weight,
    layers,
    sites,
)
from ortgrad.export.onnx_model.gradients import MAX_NAMES
from ortgrad.export.onnx_model.serialization import Model
from ortgrad.export.onnx_model.stored_tensors import stored_tensors
from ortgrad.export.onnx_model.weights import ADAPTERS, is_quantized, is_weight
from ortgrad.graph.values import attribute, dtype, inputs, produced_by
from ortgrad.names import Names, listed, nearest, quoted

PARTS = (*ADAPTERS, ".lora_scale")


def add_lora(
    onnx_model: Model, rank: int = 8, alpha: float | None = None, targets: Names = "*"
) -> Model:
    """Return a copy of the model with LoRA adapters, which computes the same until they train.

    A weight `w` with `n` outputs and `k` inputs gets the initializers `w.lora_A` of shape
    `[rank, k]`, `w.lora_B` of shape `[n, rank]`, which is zero, and `w.lora_scale`. Its layer then
    acts as if `lora_scale * lora_B @ lora_A` were added to `w`. `export_training` trains only the
    adapters of such a model, unless `wrt` says otherwise.

    Args:
        onnx_model: an `onnx.ModelProto` or an `onnx_ir.Model`, quantised or not. It is left
            unchanged, and the result has the same type.
        rank: the rank of each update.
        alpha: the scale is `alpha / rank`. By default, 1.
        targets: names or patterns of the weights, or of their nodes. A name may be one part of a
            path, such as "q_proj". By default, every linear, convolutional and recurrent layer.
    """
    if isinstance(rank, bool) or not isinstance(rank, numbers.Integral) or rank < 1:
        raise OrtgradError(f"`rank` must be a whole number of at least 1, not {rank!r}.")
    if alpha is not None and not (isinstance(alpha, numbers.Real) and 0 < alpha < math.inf):
        raise OrtgradError(f"`alpha` must be a number above 0, not {alpha!r}.")
    edit = Edit(onnx_model)
    chosen, expected = _targeted(edit.graph, targets)
    groups = by_weight(layers(chosen))
    if not groups:
        raise OrtgradError(f"The layers of {quoted(expected)} cannot take an adapter.")
    if rank > (most := max(max(group[0].features) for group in groups.values())):
        raise OrtgradError(f"`rank` is {rank}, but no layer has over {most} features.")
    for name, group in groups.items():
        parts = _new_adapter(edit.graph, name, group[0], int(rank), (alpha or rank) / rank)
        for layer in group:
            _attach(layer, *parts)
    adapted = {layer.site for group in groups.values() for layer in group}
    missed = [name for name in expected if name not in groups]
    missed += [site.name for site in chosen if site not in adapted]
    if missed:
        warn(
            f"`targets` matches {quoted(dict.fromkeys(missed), MAX_NAMES)}, of which a use gets "
            "no adapter. Only the matrix or the kernel of a linear, convolutional or recurrent "
            "layer takes one."
        )
    return edit.result(onnx_model)


def _matches(pattern: str, name: str | None) -> bool:
    part = rf"(^|[./]){re.escape(pattern)}($|[./])"
    return bool(name and (fnmatch.fnmatchcase(name, pattern) or re.search(part, name)))


def _targeted(graph: Graph, targets: Names) -> tuple[list[Site], list[str]]:
    """The sites that `targets` selects, and every weight that the user may expect to be adapted."""
    tensors = {name: x for name, x in stored_tensors(graph).items() if not name.endswith(PARTS)}
    candidates = [site for site in sites(graph) if site.name in tensors]
    adapted = [name for name in tensors if name + PARTS[0] in graph.initializers]
    chosen: dict[str, None] = {}
    embeddings: dict[str, None] = {}
    for pattern in listed(targets):
        if not isinstance(pattern, str):
            raise OrtgradError(f"`targets` has {pattern!r}, but it takes names.")
        hits = [
            s.name
            for s in candidates
            if _matches(pattern, s.name) or _matches(pattern, s.node.name)
        ]
        if twice := [name for name in adapted if name in hits or _matches(pattern, name)]:
            raise OrtgradError(f"{quoted(twice)} already has an adapter. Merge it first.")
        if not hits:
            hint = nearest(pattern, dict.fromkeys(site.name for site in candidates))
            raise OrtgradError(
                f"`targets` has {pattern!r}, which matches the weight of no linear, convolutional "
                f"or recurrent layer.{hint}"
            )
        chosen |= dict.fromkeys(hits)
        if pattern != "*":
            embeddings |= {
                n: None for n, x in tensors.items() if _matches(pattern, n) and _is_embedding(x)
            }
    if not chosen:
        raise OrtgradError("`targets` is empty: name a weight, or give a pattern.")
    return [site for site in candidates if site.name in chosen], list(chosen | embeddings)


def _is_embedding(value: Value) -> bool:
    """Whether this is an embedding table, which the user may expect a pattern to cover."""
    read = any(use.idx == 0 and use.node.op_type.startswith("Gather") for use in value.uses())
    return read and (is_weight(value) or is_quantized(value))


def _new_adapter(graph: Graph, name: str, layer: Layer, rank: int, scale: float) -> list[Value]:
    """Create A, B and the scale. A is initialised as in PEFT, seeded by the weight's name."""
    kind = np.float64 if layer.operand.dtype == DataType.DOUBLE else np.float32
    out_features, in_features = layer.features
    a = np.random.default_rng(zlib.crc32(name.encode())).uniform(-1, 1, (rank, in_features))
    arrays = a / math.sqrt(in_features), np.zeros((out_features, rank)), np.array(scale)
    pairs = zip(PARTS, arrays, strict=True)
    return [initializer(graph, name + part, data.astype(kind)) for part, data in pairs]


def _attach(layer: Layer, a: Value, b: Value, scale: Value) -> None:
    form, kind = layer.form, dtype(layer.operand)
    # A quantised node can stay only if the adapter can be added to its result before rounding.
    if produced_by(form.results[0], "QuantizeLinear") or not _is_plain_product(layer):
        adopt(form)
        form = FloatForm(form.node, form.node.outputs, form.node.outputs)
    if _is_plain_product(layer):
        y, x = form.outputs[0], inputs(form.node)[0]
        op = builder_after(form.results[0].producer() or form.node)
        x = x if kind == a.dtype else op.Cast(x, to=dtype(a))
        low = op.Mul(op.MatMul(x, op.Transpose(a, perm=[1, 0])), scale)
        update = op.MatMul(low, op.Transpose(b, perm=[1, 0]))
        joined = op.Add(y, update if kind == a.dtype else op.Cast(update, to=kind))
        replace(y, joined)
        return
    op = builder_after(form.node)
    update = op.MatMul(op.Mul(b, scale), a)
    update = update if layer.rows_are_outputs else op.Transpose(update, perm=[1, 0])
    joined = op.Add(layer.operand, op.cast(op.reshape(update, layer.shape), kind))
    rewire(op, form.node, layer.position, joined)


def _is_plain_product(layer: Layer) -> bool:
    node = layer.form.node
    altered = any(attribute(node, name) for name in ("transA", "transBatchA", "transBatchB"))
    plain = layer.position == 1 and attribute(node, "alpha", 1) == 1 and not altered
    return plain and node.op_type in ("FusedMatMul", "Gemm", "MatMul")
