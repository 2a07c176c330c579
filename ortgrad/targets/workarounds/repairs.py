"""Replacements for wrong CPU kernels. They are slower, so `defects.py` finds which are needed."""

from __future__ import annotations

import math
from typing import Any

from onnx_ir import Node

from ortgrad.graph.builder import Builder
from ortgrad.graph.values import attribute, attributes, inputs, rank
from ortgrad.passes.lower import final
from ortgrad.passes.simplify import Rule


def _layer_normalization(op: Builder, node: Node) -> Any:
    """ONNX Runtime up to 1.26 loses a small variance beside a large mean, so centre first."""
    x, *rest = inputs(node)
    mean = op.ReduceMean(x, list(range(attribute(node, "axis", -1) % rank(x), rank(x))))
    y, residue, inverse = op.LayerNormalization(x - mean, *rest, **attributes(node), _outputs=3)
    return [final(y), op.cast_like(mean, residue) + residue, inverse][: len(node.outputs)]


def _sqrt(op: Builder, node: Node) -> Any:
    """The kernel of ONNX Runtime 1.19.2 gives NaN for infinity."""
    x = inputs(node)[0]
    return op.Where(op.Equal(x, math.inf), x, final(op.Sqrt(x)))


def _erf(op: Builder, node: Node) -> Any:
    """The kernel of ONNX Runtime up to 1.26 gives 1 for NaN."""
    x = inputs(node)[0]
    return op.Where(op.IsNaN(x), x, final(op.Erf(x)))


RULES: dict[str, Rule] = {"LayerNormalization": _layer_normalization, "Sqrt": _sqrt, "Erf": _erf}
