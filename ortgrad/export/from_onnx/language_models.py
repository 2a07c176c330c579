"""Removing and restoring the inputs that a language model needs only to generate text."""

from __future__ import annotations

import json
import re
from typing import Any

import onnx_ir as ir
from onnx_ir import DataType, Graph, Value

from ortgrad.errors import OrtgradError
from ortgrad.export.folder.layout import MASK, NEXT_TOKENS, ROLE, TARGET, TOKENS
from ortgrad.export.onnx_model.stored_tensors import fed_inputs
from ortgrad.graph import walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.notes import Note
from ortgrad.graph.values import (
    attribute,
    describe,
    dims,
    dtype,
    inputs,
    is_float,
    operator_name,
    tensor,
)

_ROLES = {"input_ids": TOKENS, "attention_mask": MASK, TARGET: NEXT_TOKENS}
_CACHE = re.compile(r"past|cache", re.IGNORECASE)
_LENGTH = re.compile(r"seq|past|len", re.IGNORECASE)
# Maps an operator and the position of a cache to the position of the new keys or values.
_CACHED_OPERAND = {
    (name, first + i): 1 + i
    for name, first in (
        ("com.microsoft::GroupQueryAttention", 3),
        ("com.microsoft::MultiHeadAttention", 6),
    )
    for i in range(2)
}
_HEAD_SIZE = Note("head_size", 0)
_DECLARED = "ortgrad.input"  # The metadata key for a replaced input's declared shape, in JSON.


def note_head_sizes(graph: Graph) -> None:
    """Record each cache's head size, which onnxruntime-genai's builder leaves symbolic.

    The size comes from the attention node, so call this before differentiation inlines that node.
    """
    for cache in graph.inputs:
        for node, position in cache.uses():
            if not (operand := _CACHED_OPERAND.get((operator_name(node), position))):
                continue
            heads = attribute(node, "kv_num_heads") or attribute(node, "num_heads")
            x = inputs(node, 3)[operand]
            if x is None:  # The first input packs the queries, the keys and the values.
                x, heads = inputs(node)[0], attribute(node, "num_heads") + 2 * heads
            if x.shape and isinstance(width := x.shape[-1], int):
                _HEAD_SIZE.set(cache, width if len(x.shape) > 3 else width // heads)


def supply_inputs(graph: Graph, weights: set[str]) -> None:
    """Replace the cache and position inputs with the values for the start of a text."""
    fed = [x for x in fed_inputs(graph) if x.name not in weights]
    for x in (x for x in fed if x.name in _ROLES):
        x.metadata_props[ROLE] = _ROLES[str(x.name)]
    supplied = [x for x in fed if x.name == "position_ids" or _CACHE.search(str(x.name))]
    tokens = next((x for x in fed if x.name == "input_ids"), None)
    tokens = tokens or next((x for x in fed if x.name == "inputs_embeds"), None)
    if tokens is None or not supplied:
        return
    op = Builder(graph)
    batch, length = (op.Shape(tokens, start=axis, end=axis + 1) for axis in range(2))
    for x in supplied:
        if x.name == "position_ids" and x.shape is not None and len(x.shape) == 2:
            value = op.Expand(op.Range(0, op.Squeeze(length), 1), op.Concat(batch, length, axis=0))
        elif x.dtype == DataType.BOOL:
            value = op.const([False])
        elif is_float(x):
            value = op.full(op.Concat(*_empty_sizes(x, batch), axis=0), 0, DataType.FLOAT)
        else:
            continue
        value = op.Cast(value, to=dtype(x))
        value.name, value.shape = x.name, None
        value.metadata_props[_DECLARED] = json.dumps([getattr(d, "value", d) for d in dims(x)])
        x.replace_all_uses_with(value, replace_graph_outputs=True)
        graph.inputs.remove(x)
    graph.sort()
    walk.prune(graph)


def _empty_sizes(cache: Value, batch: Value) -> list[Any]:
    """The shape of an empty cache.

    Its length is the symbolic axis whose name says so, or else the second symbolic axis. The other
    symbolic axis is the batch.
    """
    sizes: list[Any] = [[dim] for dim in dims(cache)]
    free = [axis for axis, dim in enumerate(dims(cache)) if not isinstance(dim, int)]
    if 3 in free and (head := _HEAD_SIZE.of(cache)):
        sizes[free.pop(free.index(3))] = [head]
    lengths = [axis for axis in free if _LENGTH.search(str(dims(cache)[axis]))][:1] or free[1:2]
    others = [axis for axis in free if axis not in lengths]
    if len(others) > 1:
        raise OrtgradError(
            f"The cache {cache.name!r} is {describe(cache)}, so the shape of an empty one is "
            "unknown. Declare its heads and their size in the model."
        )
    for axis in free:
        sizes[axis] = [0] if axis in lengths else batch
    return sizes


def restore_inputs(graph: Graph) -> None:
    """Undo `supply_inputs`, so that the model can generate."""
    replaced = [y for node in graph for y in node.outputs if _DECLARED in y.metadata_props]
    for y in replaced:
        x = tensor(str(y.name), y.dtype, ir.Shape(json.loads(y.metadata_props[_DECLARED])))
        y.replace_all_uses_with(x, replace_graph_outputs=True)
        graph.inputs.append(x)
    if replaced:
        walk.prune(graph)
