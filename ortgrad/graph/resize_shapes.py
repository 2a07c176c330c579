"""The shape rule for Resize. onnx_shape_inference's rule rounds differently from the kernel."""

from __future__ import annotations

import math

import numpy as np
from onnx_ir import Node, Shape, Value

from ortgrad.graph.inference import expression, to_dim, unknown
from ortgrad.graph.shape_rules import shape_rule
from ortgrad.graph.values import Dim, attribute, inputs, symbolic_value


def fixed_data(value: Value | None) -> np.ndarray | None:
    """The constant data of an input that is never trained. A float initializer counts too."""
    if value is None or value.const_value is None or value.is_graph_input():
        return None
    return value.const_value.numpy()


@shape_rule("Resize", since=11)
def resize(node: Node) -> None:
    (x, _, scales, sizes), y = inputs(node, 4), node.outputs[0]
    y.type = x.type
    if x.shape is None:
        return
    shape = list(x.shape.dims)
    axes = attribute(node, "axes") or range(len(shape))
    old = [shape[axis] for axis in axes]
    if sizes is not None and sizes.shape != [0]:
        new = _from_sizes(old, sizes, attribute(node, "keep_aspect_ratio_policy", "stretch"))
    else:
        factors = fixed_data(scales)
        new = None if factors is None else list(map(_scaled, old, factors))
    for i, axis in enumerate(axes):
        shape[axis] = new[i] if new else unknown()
    y.shape = Shape(shape)


def _scaled(dim: Dim, factor: np.float32) -> Dim:
    if isinstance(dim, int):
        return int(np.float32(dim) * factor)
    return to_dim(expression(dim) * int(factor)) if float(factor).is_integer() else unknown()


def _from_sizes(old: list[Dim], sizes: Value, policy: str) -> list[Dim] | None:
    data = fixed_data(sizes)
    requested = symbolic_value(sizes) if data is None else data.tolist()
    if policy == "stretch":
        return requested
    if data is None or not all(isinstance(dim, int) and dim for dim in old):
        return None
    lengths = np.array(old, np.float32)
    ratios = data.astype(np.float32) / lengths
    scale = ratios.min() if policy == "not_larger" else ratios.max()
    return [math.floor(float(length) + 0.5) for length in lengths * scale]
