"""Making a graph's random draws depend on a seed input, so that training can be resumed exactly.

The state of ONNX Runtime's own generators is inside the session, where a checkpoint cannot save it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx_ir import DataType, Graph, Node, Value

from ortgrad.graph import inference, walk
from ortgrad.graph.arithmetic import formula
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import rewrite
from ortgrad.graph.values import attribute, dtype, inputs, scalar, tensor
from ortgrad.ops.dropout import MIXING, SEED_WORDS, random_bits
from ortgrad.passes.simplify import RANDOM

KEYS = "ortgrad.random_keys"
_REPLACED = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")


def is_random(node: Node) -> bool:
    if node.op_type == "Dropout":
        mode = inputs(node, 3)[2]
        return mode is not None and scalar(mode) is not False
    return node.op_type in RANDOM and not node.domain


def seed_draws(graph: Graph) -> int:
    """Add the input `KEYS`, and return its number of keys. Draws inside loops are not changed."""
    keys = tensor(KEYS, DataType.INT32, [inference.unknown(), SEED_WORDS])
    numbers = itertools.count()
    _replace(Builder(graph), keys, numbers)
    if count := next(numbers):
        keys.shape = tensor(KEYS, DataType.INT32, [count, SEED_WORDS]).shape
        graph.inputs.append(keys)
    return count


def random_keys(count: int, *seed: int) -> np.ndarray:
    return np.random.default_rng(seed).integers(-(2**31), 2**31, (count, SEED_WORDS), np.int32)


def _replace(op: Builder, keys: Value, numbers: Iterator[int]) -> None:
    for node in list(op.graph):
        for body in walk.subgraphs(node) if node.op_type == "If" else ():
            _replace(Builder(body, op), keys, numbers)
        if node.op_type in _REPLACED and not node.domain:
            rewrite(op, node, lambda op, node: _seeded_draw(op, node, keys, numbers))


@formula
def _seeded_draw(op: Builder, node: Node, keys: Value, numbers: Iterator[int]) -> Any:
    y = node.outputs[0]
    shape = (
        op.Shape(node.inputs[0])
        if node.inputs
        else op.const(attribute(node, "shape"), DataType.INT64)
    )

    def unit() -> Value:
        """Uniform values in (0, 1): the midpoints of 2**23 equal parts, exact in float32."""
        bits = op.like(random_bits(op, op.Gather(keys, next(numbers)), shape, to=DataType.INT32), y)
        part = op.Floor(op.cast(bits, DataType.DOUBLE) * 2**-9)
        return op.cast((part + (2**22 + 0.5)) * 2**-23, DataType.FLOAT)

    if "Uniform" in node.op_type:
        start = attribute(node, "low", 0.0)
        x, spread = unit(), attribute(node, "high", 1.0) - start
    else:  # This is the Box-Muller transform.
        x = op.Sqrt(op.Log(unit()) * -2) * op.Cos(unit() * (2 * math.pi))
        start, spread = attribute(node, "mean", 0.0), attribute(node, "scale", 1.0)
    return op.cast(x if (start, spread) == (0, 1) else x * spread + start, dtype(y))


def _in_32_bits(op: Builder, node: Node) -> Value:
    """RandomBits in uint32. It gives the same numbers as its body, without dividing int64."""
    (key, shape), word, signed = inputs(node), DataType.UINT32, DataType.INT32
    x = op.cast(op.Range(0, op.ReduceProd(shape, keepdims=0), 1), word)
    for part in op.Split(op.cast(key, word), [1] * SEED_WORDS, _outputs=SEED_WORDS):
        x = op.BitwiseXor(x, part)
        for shift, factor in MIXING:
            x = op.BitwiseXor(x, op.BitShift(x, shift, direction="RIGHT"))
            if factor != 1:  # onnxruntime-training 1.19.2 has no Mul for uint32.
                x = op.cast(op.Mul(op.cast(x, signed), np.uint32(factor).view(np.int32)), word)
    return op.Reshape(op.cast(op.BitwiseXor(x, 2**31), signed), shape, allowzero=1)


CPU_RULES = {"RandomBits": _in_32_bits}
