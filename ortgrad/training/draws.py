"""Making a graph's random draws a function of a seed that it takes, so that they can be resumed.

ONNX Runtime's own generators live in the session, where no checkpoint can reach them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx_ir import DataType, Graph, Node, Value

from ortgrad.graph import inference, walk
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
    """Add the input `KEYS`, and return how many keys it holds. Draws in loops stay as they are."""
    keys, numbers = (
        tensor(KEYS, DataType.INT32, [inference.unknown(), SEED_WORDS]),
        itertools.count(),
    )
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
            rewrite(op, node, lambda op, node: _drawn(op, node, keys, numbers))


def _drawn(op: Builder, node: Node, keys: Value, numbers: Iterator[int]) -> Any:
    y = node.outputs[0]
    shape = (
        op.Shape(node.inputs[0])
        if node.inputs
        else op.const(attribute(node, "shape"), DataType.INT64)
    )

    def unit() -> Value:
        """The middles of equal parts of (0, 1), each of which float32 holds exactly."""
        bits = op.like(random_bits(op, op.Gather(keys, next(numbers)), shape, to=DataType.INT32), y)
        part = op.Floor(op.Mul(op.cast(bits, DataType.DOUBLE), 2**-9))
        return op.cast(op.Mul(op.Add(part, 2**22 + 0.5), 2**-23), DataType.FLOAT)

    if "Uniform" in node.op_type:
        start = attribute(node, "low", 0.0)
        x, spread = unit(), attribute(node, "high", 1.0) - start
    else:  # By Box and Muller's method.
        x = op.Mul(op.Sqrt(op.Mul(op.Log(unit()), -2)), op.Cos(op.Mul(unit(), 2 * math.pi)))
        start, spread = attribute(node, "mean", 0.0), attribute(node, "scale", 1.0)
    return op.cast(x if (start, spread) == (0, 1) else op.Add(op.Mul(x, spread), start), dtype(y))


def _in_32_bits(op: Builder, node: Node) -> Value:
    """The same numbers as the operator's body, without its divisions of int64."""
    (key, shape), word, signed = inputs(node), DataType.UINT32, DataType.INT32
    x = op.cast(op.Range(0, op.ReduceProd(shape, keepdims=0), 1), word)
    for part in op.Split(op.cast(key, word), [1] * SEED_WORDS, _outputs=SEED_WORDS):
        x = op.BitwiseXor(x, part)
        for shift, factor in MIXING:
            x = op.BitwiseXor(x, op.BitShift(x, shift, direction="RIGHT"))
            if factor != 1:  # onnxruntime-training 1.19.2 multiplies no uint32.
                x = op.cast(op.Mul(op.cast(x, signed), np.uint32(factor).view(np.int32)), word)
    return op.Reshape(op.cast(op.BitwiseXor(x, 2**31), signed), shape, allowzero=1)


CPU_RULES = {"RandomBits": _in_32_bits}
