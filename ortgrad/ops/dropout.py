"""Dropout's random integers. The generator is counter-based, so any one can be recomputed alone."""

from __future__ import annotations

from onnx_ir import DataType, Node, Shape, TensorType, Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import operator
from ortgrad.graph.shape_rules import shape_rule
from ortgrad.graph.values import DOMAIN, attribute, inputs, symbolic_value

SEED_WORDS = 2
# Wellons's lowbias32, a bijection in which each input bit flips each output bit half the time.
MIXING = ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1))
_WORD = 2**32


@operator
def random_bits(op: Builder, key: Value, shape: Value, *, to: int) -> Value:
    """Uniform int16 or int32 values. `key` is a seed of two int32.

    A longer key lists the results explicitly after the seed. `check` uses that to feed eager's
    dropout masks to the unchanged kernels.
    """
    key, kind = op.cast(key, DataType.INT64), DataType(to)
    counter = op.Range(0, op.ReduceProd(shape, keepdims=0), 1)
    x = counter
    for word in range(SEED_WORDS):
        x = op.Mod(op.BitwiseXor(x, op.Gather(key, word)), _WORD)
        for shift, factor in MIXING:
            x = op.Mod(op.BitwiseXor(x, x / 2**shift) * factor, _WORD)
    drawn = x / 2 ** (32 - kind.bitwidth) - 2 ** (kind.bitwidth - 1)
    is_explicit = op.Greater(op.Size(key), SEED_WORDS)
    listed = op.Gather(key, op.Where(is_explicit, counter + SEED_WORDS, 0))
    return op.Reshape(op.cast(op.Where(is_explicit, listed, drawn), kind), shape, allowzero=1)


@shape_rule("RandomBits", DOMAIN)
def _random_bits_shape(node: Node) -> None:
    """Needed where a graph's shapes are inferred from scratch, as when a loaded file is fused."""
    y, sizes = node.outputs[0], symbolic_value(inputs(node)[1])
    y.type = TensorType(DataType(attribute(node, "to")))
    y.shape = None if sizes is None else Shape(sizes)
