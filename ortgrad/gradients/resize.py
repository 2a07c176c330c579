"""The gradient of Resize, which is linear and acts on each axis separately.

The coordinate modes are not reimplemented here. A small probe tensor is resized with the node's own
attributes, which shows the inputs and weights of each output exactly as the kernel rounds them.
"""

from __future__ import annotations

from typing import Any

from onnx_ir import DataType, Node, Value

from ortgrad.autodiff.registry import Gradients, register_differentiable_inputs, register_gradient
from ortgrad.graph.builder import Builder
from ortgrad.graph.resize_shapes import fixed_data
from ortgrad.graph.sizes import Size, maximum, product
from ortgrad.graph.values import attribute, attributes, dims, inputs, rank
from ortgrad.graph.windows import as_sizes, pad_or_crop, with_shape
from ortgrad.ops.indexing import index_add

FLOAT, INT64 = DataType.FLOAT, DataType.INT64
# Up to this axis length, a product with the dense matrix is faster than a scatter of its band.
DENSE_LIMIT = 1024

# ONNX declares `roi` and `scales` not differentiable.
register_differentiable_inputs("Resize", (0,))


class Probe:
    """Resizes rows of numbers as the node resizes one of its axes."""

    def __init__(self, op: Builder, node: Node, dy: Value) -> None:
        self.op, self.settings = op, attributes(node)
        self.x, roi, self.scales, self.sizes = inputs(node, 4)
        if self.sizes is not None and self.sizes.shape == [0]:
            self.sizes = None
        listed = self.settings.pop("axes", None) or range(rank(self.x))
        self.axes = [axis % rank(self.x) for axis in listed]
        self.policy = attribute(node, "keep_aspect_ratio_policy", "stretch")
        crops = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
        self.roi = roi if crops else None
        self.before, self.after = op.sizes(self.x), op.sizes(dy)

    def changes(self, axis: int, y: Value) -> bool:
        i = self.axes.index(axis)
        if self.roi is not None:
            box = fixed_data(self.roi)
            if box is None or (box[i], box[i + len(self.axes)]) != (0, 1):
                return True
        if self.sizes is not None:
            return dims(self.x)[axis] != dims(y)[axis] or self.policy != "stretch"
        scales = fixed_data(self.scales)
        return scales is None or scales[i] != 1

    def __call__(self, rows: Value, axis: int, **overrides: Any) -> Value:
        op, i, count = self.op, self.axes.index(axis), self.op.size(rows, 0)
        height, new_height = self._second_axis()
        image = op.Expand(op.Unsqueeze(op.cast(rows, FLOAT), [1, 2]), [1, 1, height, 1])
        roi = scales = sizes = None
        if self.roi is not None:
            start, end = (op.Gather(self.roi, [j]) for j in (i, i + len(self.axes)))
            roi = op.cast(op.Concat([0] * 3, start, [1] * 3, end, axis=0), FLOAT)
        settings = self.settings | {"extrapolation_value": 0.0} | overrides
        if self.sizes is None:
            scales = op.Concat([1, 1], [new_height], op.Gather(self.scales, [i]), axis=0)
        elif self.policy == "stretch":
            sizes = op.Concat([count, 1, new_height], op.Gather(self.sizes, [i]), axis=0)
        else:
            settings["axes"], roi = [2, 3], roi and op.Gather(roi, [2, 3, 6, 7])
            sizes = op.Concat([new_height], op.Gather(self.sizes, [i]), axis=0)
        first = op.Slice(op.Resize(image, roi, scales, sizes, **settings), [0], [1], [2])
        return op.reshape(first, [count, self.after[axis]])

    def _second_axis(self) -> list[Size]:
        """The old and new length of an extra axis, which represents the node's other axes."""
        op = self.op
        if self.sizes is not None and self.policy != "stretch":  # Use the axis that sets the scale.
            old = op.value([self.before[axis] for axis in self.axes], INT64)
            ratios = op.cast(self.sizes, FLOAT) / op.cast(old, FLOAT)
            chosen = op.ArgMin(ratios) if self.policy == "not_larger" else op.ArgMax(ratios)
            return [as_sizes(op, op.Gather(v, chosen), 1)[0] for v in (old, self.sizes)]
        # If no length changes, the kernel copies its input and ignores the scales. So the extra
        # axis changes length exactly when one of the node's axes does.
        if all(isinstance(size, int) for size in (*self.before, *self.after)):
            return [1, 1 + (self.before != self.after)]
        change = op.Abs(op.value(self.before, INT64) - op.value(self.after, INT64))
        return [1, 1 + as_sizes(op, op.Min(op.ReduceSum(change), 1), 1)[0]]


@register_gradient("Resize", since=11)
def resize(op: Builder, node: Node, dy: Value) -> Gradients:
    probe, y = Probe(op, node, dy), node.outputs[0]
    nearest = attribute(node, "mode", "nearest") == "nearest"
    changed = [axis for axis in sorted(probe.axes) if probe.changes(axis, y)]
    # Inference may not know that the other axes keep their lengths.
    kept = [(probe.after if a in changed else probe.before)[a] for a in range(rank(dy))]
    dy = op.reshape(dy, kept)
    for axis in changed:
        length = probe.before[axis]
        if nearest and (factor := _integer_factor(node, probe, axis)):
            dy = _sum_repeats(op, dy, axis, length, factor)
        elif nearest:
            dy = _nearest(op, probe, dy, axis)
        elif isinstance(length, int) and length <= DENSE_LIMIT:
            dy = _dense(op, probe, dy, axis)
        else:
            dy = _banded(op, node, probe, dy, axis)
    return dy


def _sizes_with(op: Builder, x: Value, axis: int, length: Size) -> list[Size]:
    return [length if i == axis else size for i, size in enumerate(op.sizes(x))]


def _integer_factor(node: Node, probe: Probe, axis: int) -> int | None:
    """The number of times that a nearest Resize repeats each element, if it does only that."""
    mode = attribute(node, "coordinate_transformation_mode"), attribute(node, "nearest_mode")
    if mode != ("asymmetric", "floor") or probe.policy != "stretch":
        return None
    old, new = probe.before[axis], probe.after[axis]
    if probe.sizes is None and (scales := fixed_data(probe.scales)) is not None:
        factor = float(scales[probe.axes.index(axis)])
    elif probe.sizes is not None and isinstance(old, int) and isinstance(new, int) and old:
        factor = new / old
    else:
        return None
    return int(factor) if factor.is_integer() else None


def _sum_repeats(op: Builder, dy: Value, axis: int, length: Size, factor: int) -> Value:
    sizes = op.sizes(dy)
    count, inner = product(sizes[:axis]) * length, product(sizes[axis + 1 :])
    if inner == 1:  # ReduceSum is very slow over short rows.
        sums = op.MatMul(op.reshape(dy, [count, factor]), [[1]] * factor)
    else:
        sums = op.ReduceSum(op.reshape(dy, [count, factor, inner]), [1])
    return op.reshape(sums, _sizes_with(op, dy, axis, length))


def _sources(op: Builder, probe: Probe, axis: int, **overrides: Any) -> Value:
    """The input position nearest to each output, counted from 1, or 0 if it is extrapolated."""
    numbers = op.Unsqueeze(op.arange(probe.before[axis]) + 1, [0])
    return op.cast(op.Squeeze(probe(numbers, axis, **overrides), [0]), INT64)


def _nearest(op: Builder, probe: Probe, dy: Value, axis: int) -> Value:
    sizes = _sizes_with(op, dy, axis, probe.before[axis])
    slots = _sizes_with(op, dy, axis, sizes[axis] + 1)
    summed = with_shape(index_add(op, dy, _sources(op, probe, axis), slots, axis), slots)
    return pad_or_crop(op, summed, [1, *[0] * (len(sizes) - axis - 1)], sizes[axis:])


def _dense(op: Builder, probe: Probe, dy: Value, axis: int) -> Value:
    """Multiply by the dense matrix. Its zeros spread a non-finite cotangent along the axis."""
    sizes, length = op.sizes(dy), probe.before[axis]
    identity = op.EyeLike(op.full([length, length], 0, FLOAT))
    matrix = op.cast_like(probe(identity, axis), dy)
    if axis == rank(dy) - 1:
        return op.MatMul(dy, op.Transpose(matrix, perm=[1, 0]))
    columns = op.reshape(dy, [product(sizes[:axis]), sizes[axis], product(sizes[axis + 1 :])])
    return op.reshape(op.MatMul(matrix, columns), _sizes_with(op, dy, axis, length))


def _banded(op: Builder, node: Node, probe: Probe, dy: Value, axis: int) -> Value:
    """Scatter with the band of the matrix.

    An output reads at most `width` adjacent inputs. So `width` probes, each with a 1 at every
    `width`-th position, reveal all the weights.
    """
    old, new = probe.before[axis], probe.after[axis]
    reach: Size = 2 if attribute(node, "mode") == "cubic" else 1
    if attribute(node, "antialias", 0):
        reach = reach * (2 * old // maximum(2 * new - 1, 1) + 1) + 1
    width = 2 * reach + 1
    phases = op.Unsqueeze(op.arange(width), [1])
    responses = probe(op.Equal(op.Mod(op.arange(old), width), phases), axis)
    nearest = {"mode": "nearest", "nearest_mode": "round_prefer_floor", "antialias": 0}
    taps = phases - (reach + 1) + _sources(op, probe, axis, **nearest, exclude_outside=0)
    weights = op.cast_like(op.GatherElements(responses, op.Mod(taps, width), axis=0), dy)
    weights = op.reshape(weights, [width, new, *[1] * (rank(dy) - axis - 1)])
    terms = op.Unsqueeze(dy, [axis]) * weights
    inside = op.Max(op.Min(taps, old - 1), 0)  # The positions that this clamps have a weight of 0.
    sizes = _sizes_with(op, dy, axis, old)
    return with_shape(index_add(op, terms, inside, sizes, axis), sizes)
