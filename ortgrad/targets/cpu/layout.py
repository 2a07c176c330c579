"""Keeping a channels-last layout through a graph's convolutions and the nodes between them.

Each convolution is put between two Transposes. The second Transpose then sinks through its
consumers, until it meets the next convolution's first and the two cancel. This runs before
differentiation, so gradients and saved values have the same layout.
"""

from __future__ import annotations

import math
from typing import Any

from onnx_ir import AttrInt64, DataType, Graph, Node, Value

from ortgrad.autodiff.registry import has_users_template
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import as_tuple, rewrite
from ortgrad.graph.inference import BROADCASTING
from ortgrad.graph.resize_shapes import fixed_data
from ortgrad.graph.sizes import Size
from ortgrad.graph.values import (
    DOMAIN,
    attribute,
    attributes,
    dims,
    dtype,
    inputs,
    integers,
    is_float,
    produced_by,
    rank,
)
from ortgrad.graph.windows import Window, as_sizes, declared_window, with_shape
from ortgrad.kernels.codegen.pointwise import FORMULAS
from ortgrad.ops.channels_last import channels_last_conv, channels_last_max_pool, to_first, to_last
from ortgrad.ops.norms import inverse_deviation, moments, rescale
from ortgrad.passes.simplify import Rule, simplify

_CONVOLUTIONS = ("Conv", "ConvTranspose")
_TRANSFORMS = ("Fourier", "RealFourier", "RealFourierAdjoint")
_ELEMENTWISE = (
    *FORMULAS, *BROADCASTING, "Cast", "Celu", "Clip", "Cos", "Elu", "Expm1", "HardSigmoid",
    "Identity", "Log1p", "Mish", "Selu", "Sin", "Softplus", "StopGradient", "StraightThrough",
    "DependsOn", "WithSlopes",
)  # fmt: skip
_FEWEST_LANES = 8
_MOST_TAPS = 2**14  # The limit on a window's elements, each of which a kernel's source lists.
_MOST_AVERAGED = 256  # The limit for an average pool, whose elements add up in one register.


def channels_last(graph: Graph) -> None:
    if not any(node.op_type in _CONVOLUTIONS for node in graph):
        return
    op, spectral = Builder(graph), _spectral(graph)
    for node in list(graph):
        rule = _RULES.get(node.op_type) if node.domain in ("", DOMAIN) else None
        values = [x for x in (*node.inputs, *node.outputs) if x is not None]
        known = all(x.shape is not None and 0 not in x.shape for x in values)
        applies = (
            node.op_type in _CONVOLUTIONS or node in spectral or any(map(_last_source, node.inputs))
        )
        if node in spectral and node.op_type in _ELEMENTWISE:
            rule = _elementwise_always
        if rule and known and applies and not has_users_template(node):
            rewrite(op, node, rule)
    simplify(graph)


def _spectral(graph: Graph) -> set[Node]:
    """The Fourier transforms of the convolutions' images, and the nodes that build their inputs.

    A model builds a new spectrum after mixing its modes, so no Transpose would sink that far.
    """
    images = (x for n in graph if n.op_type in _CONVOLUTIONS for x in (inputs(n)[0], *n.outputs))
    kinds = {(rank(x), *dims(x)[:2]) for x in images if x.shape is not None}
    nodes: set[Node] = set()
    for node in reversed(graph):
        y = node.outputs[0]
        if node.op_type in _TRANSFORMS:
            fits = _suits_lanes(node)
        else:
            moves = node.op_type in (*_ELEMENTWISE, "Insert", "Pad", "Slice")
            fits = moves and not nodes.isdisjoint(y.consumers())
        if fits and y.shape is not None and (rank(y), *dims(y)[:2]) in kinds:
            nodes.add(node)
    return nodes


def _suits_lanes(transform: Node) -> bool:
    """Whether a channels-last transform can put one channel in each vector lane."""
    if attribute(transform, "axis") < 2:
        return False
    channels = dims(transform.outputs[0])[1]
    return isinstance(channels, int) and channels >= _FEWEST_LANES


def _last_source(x: Value | None) -> Value | None:
    """The channels-last tensor of which `x` is a Transpose."""
    node = produced_by(x, "Transpose")
    if x is None or node is None or x.shape is None or rank(x) < 3:
        return None
    return node.inputs[0] if attribute(node, "perm") == to_first(rank(x)) else None


def _as_last(op: Builder, x: Value, count: int | None = None) -> Value:
    """`x` with its channels last, as it broadcasts to a tensor of the rank `count`."""
    count = count or rank(x)
    if rank(x) < count:
        if all(dim == 1 for dim in dims(x)):
            return x
        x = op.Unsqueeze(x, list(range(count - rank(x))))
    return _last_source(x) or op.Transpose(x, perm=to_last(count))


def _as_first(op: Builder, new: Value, old: Value) -> Value:
    """The replacement for `old`: a Transpose of `new`, which is its channels-last form."""
    with_shape(new, [dims(old)[axis] for axis in to_last(rank(old))])
    return op.like(op.Transpose(new, perm=to_first(rank(old))), old)


def _axis(x: Value, axis: int) -> int:
    """The position that an axis of `x` has in the channels-last layout."""
    return to_first(rank(x))[axis]


def _result_shape(op: Builder, y: Value, computed: list[Size]) -> Value:
    """The channels-last shape of `y`. Inferred sizes are preferred, since they compare equal."""
    inferred = [op.resolve(dim) for dim in dims(y)]
    sizes = [
        fallback if size is None else size
        for size, fallback in zip(inferred, computed, strict=True)
    ]
    return op.value([sizes[axis] for axis in to_last(rank(y))], DataType.INT64)


def _window_counts(op: Builder, x: Value, window: Window) -> list[Size]:
    """The number of windows along each spatial axis."""
    extents = window.covered([1] * len(window.kernel))
    axes = zip(op.sizes(x)[2:], window.before, window.after, extents, window.strides, strict=True)
    return [(n + before + after - extent) // step + 1 for n, before, after, extent, step in axes]


def _conv(op: Builder, node: Node) -> Any:
    (x, w, bias), y, group = inputs(node, 3), node.outputs[0], attribute(node, "group", 1)
    explicit = attribute(node, "auto_pad", "NOTSET") == "NOTSET"
    if not explicit or "output_shape" in node.attributes or not w.shape.is_static():
        return None
    if not is_float(x) or math.prod(w.shape[2:]) > _MOST_TAPS or dims(x)[1] != _channels(node):
        return None
    window, transposed = declared_window(node, w.shape[2:]), node.op_type == "ConvTranspose"
    if transposed:
        extra = attribute(node, "output_padding") or [0] * len(window.kernel)
        axes = zip(window.covered(op.sizes(x)[2:]), extra, window.before, window.after, strict=True)
        sizes = [w.shape[1] * group, *(n + e - before - after for n, e, before, after in axes)]
    else:
        sizes = [w.shape[0], *_window_counts(op, x, window)]
    shape = _result_shape(op, y, [op.size(x, 0), *sizes])
    settings = {"transposed": transposed, "group": group, **window.settings()}
    return _as_first(op, channels_last_conv(op, _as_last(op, x), w, shape, bias, **settings), y)


def _channels(node: Node) -> int:
    """The number of input channels that a convolution's weight expects."""
    filters, depth = inputs(node)[1].shape[:2]
    return depth * attribute(node, "group", 1) if node.op_type == "Conv" else filters


def _elementwise(op: Builder, node: Node) -> Any:
    y = node.outputs[0]
    if not any(_last_source(x) and rank(x) == rank(y) for x in inputs(node)):
        return None
    return _elementwise_always(op, node)


def _elementwise_always(op: Builder, node: Node) -> Any:
    y = node.outputs[0]
    (new,) = op.copy([node], {x: _as_last(op, x, rank(y)) for x in inputs(node) if x is not None})
    return _as_first(op, new.outputs[0], y)


def _along_axis(op: Builder, node: Node) -> Any:
    """For Concat, Split and the softmaxes."""
    x, *rest = inputs(node)
    axis = attribute(node, "axis", -1 if node.op_type.endswith("Softmax") else 0)
    rest = [_as_last(op, part) for part in rest] if node.op_type == "Concat" else rest
    settings: dict[str, Any] = attributes(node) | {
        "axis": _axis(x, axis),
        "_outputs": len(node.outputs),
    }
    results = as_tuple(op.emit(node.op_type, _as_last(op, x), *rest, **settings))
    return [_as_first(op, *pair) for pair in zip(results, node.outputs, strict=True)]


def _transform(op: Builder, node: Node) -> Any:
    return _with_axis(op, node) if _suits_lanes(node) else None


def _with_axis(op: Builder, node: Node) -> Any:
    """For a Fourier transform or an Insert, whose operands of rank 0 or 1 are sizes."""
    (new,) = op.copy([node], {x: _as_last(op, x) for x in inputs(node) if rank(x) > 1})
    new.attributes["axis"] = AttrInt64("axis", _axis(node.outputs[0], attribute(node, "axis")))
    return [_as_first(op, *pair) for pair in zip(new.outputs, node.outputs, strict=True)]


def _slice(op: Builder, node: Node) -> Any:
    (x, starts, ends, _, steps), axes = inputs(node, 5), integers(node, "axes", 3)
    if not isinstance(axes, list):
        return None
    y = op.Slice(_as_last(op, x), starts, ends, [_axis(x, axis) for axis in axes], steps)
    return _as_first(op, y, node.outputs[0])


def _pad(op: Builder, node: Node) -> Any:
    (x, pads, fill), axes = inputs(node, 3), integers(node, "axes", 3)
    if isinstance(axes, Value):
        return None
    if axes:
        axes = [_axis(x, axis) for axis in axes]
    else:
        amounts = as_sizes(op, pads, 2 * rank(x))
        pads = [amounts[side + axis] for side in (0, rank(x)) for axis in to_last(rank(x))]
    return _as_first(
        op, op.Pad(_as_last(op, x), pads, fill, axes, **attributes(node)), node.outputs[0]
    )


def _reduction(op: Builder, node: Node) -> Any:
    x, axes = inputs(node)[0], integers(node, "axes", 1)
    if not isinstance(axes, list) or not axes:
        return None
    reduced = op.emit(node.op_type, _as_last(op, x), sorted(_axis(x, axis) for axis in axes))
    return op.reshape_like(op.Transpose(reduced, perm=to_first(rank(x))), node.outputs[0])


def _batch_norm(op: Builder, node: Node) -> Any:
    (operand, weight, bias), (y, centred, *_) = inputs(node), node.outputs
    if centred.uses() or centred.is_graph_output():
        return None
    x, axes = _as_last(op, operand), list(range(rank(operand) - 1))
    mean, variance = moments(op, x, axes=axes)
    gain = weight * inverse_deviation(op, variance, attribute(node, "epsilon"))
    vectors = (op.reshape_like(value, weight) for value in (mean, variance))
    return _as_first(op, rescale(op, x, mean, gain, bias, axes=axes), y), None, *vectors


def _normalize(op: Builder, node: Node) -> Any:
    operand = inputs(node)[0]
    x, axes = (
        _as_last(op, operand),
        sorted(_axis(operand, axis) for axis in attribute(node, "axes")),
    )
    mean, variance = moments(op, x, axes=axes)
    gain = inverse_deviation(op, variance, attribute(node, "epsilon"))
    results = rescale(op, x, mean, gain, axes=axes), mean, variance
    return [_as_first(op, *pair) for pair in zip(results, node.outputs, strict=True)]


def _group_norm(op: Builder, node: Node) -> Any:
    """Combine per-channel moments, since one group has too few channels to fill a vector."""
    (operand, scale, bias), groups = inputs(node, 3), attribute(node, "groups")
    x, axes = _as_last(op, operand), list(range(1, rank(operand) - 1))
    batch, *_, channels = op.sizes(x)
    grouped = [batch, groups, channels // groups, 1]
    means, variances = (op.reshape(value, grouped) for value in moments(op, x, axes=axes))
    mean = op.ReduceMean(means, [2])
    offsets = means - mean
    variance = op.ReduceMean(variances + offsets * offsets, [2])
    inverse = inverse_deviation(op, variance, attribute(node, "epsilon"))
    centre, gain = (
        op.reshape(op.Expand(value, grouped), [batch, *[1] * len(axes), channels])
        for value in (mean, inverse)
    )
    y = rescale(op, x, centre, gain * scale, bias, axes=axes)
    return _as_first(op, y, node.outputs[0]), mean, inverse


def _max_pool(op: Builder, node: Node) -> Any:
    x, y, kernel = inputs(node)[0], node.outputs[0], attribute(node, "kernel")
    if len(node.outputs) > 1 or not is_float(x) or math.prod(kernel) > _MOST_TAPS:
        return None
    window = declared_window(node, kernel)
    shape = _result_shape(op, y, [*op.sizes(x)[:2], *_window_counts(op, x, window)])
    maxima, _ = channels_last_max_pool(
        op, _as_last(op, x), shape, kernel=kernel, **window.settings()
    )
    return _as_first(op, maxima, y)


def _average_pool(op: Builder, node: Node) -> Any:
    """AveragePool as a depthwise convolution with a filter of ones."""
    x, y, kernel = inputs(node)[0], node.outputs[0], attribute(node, "kernel_shape")
    window, channels = declared_window(node, kernel), dims(x)[1]
    if attribute(node, "ceil_mode") or attribute(node, "auto_pad", "NOTSET") != "NOTSET":
        return None
    if list(dims(x)[2:]) == kernel and not any(window.pads):
        return _as_first(op, op.ReduceMean(_as_last(op, x), list(range(1, rank(x) - 1))), y)
    if not isinstance(channels, int) or math.prod(kernel) > _MOST_AVERAGED:
        return None
    sizes = as_sizes(
        op, _result_shape(op, y, [*op.sizes(x)[:2], *_window_counts(op, x, window)]), rank(y)
    )

    def sums(image: Value, batch: Size, group: int) -> Value:
        ones = op.full([group, 1, *kernel], 1, dtype(x))
        shape = op.value([batch, *sizes[1:-1], group], DataType.INT64)
        settings = window.settings()
        return channels_last_conv(op, image, ones, shape, transposed=0, group=group, **settings)

    divisor: Any = math.prod(kernel)
    if any(window.pads) and not attribute(node, "count_include_pad"):
        divisor = sums(op.full([1, *op.sizes(x)[2:], 1], 1, dtype(x)), 1, 1)
    return _as_first(op, sums(_as_last(op, x), sizes[0], channels) / divisor, y)


def _resize(op: Builder, node: Node) -> Any:
    (x, _, scales, sizes), y = inputs(node, 4), node.outputs[0]
    mode, factors = attribute(node, "mode", "nearest"), scales and fixed_data(scales)
    if "axes" in node.attributes or attribute(node, "antialias") or dims(x)[:2] != dims(y)[:2]:
        return None
    if mode == "linear" and rank(x) == 4 and sizes is not None:
        moved = [as_sizes(op, sizes, 4)[axis] for axis in to_last(4)]
        return _as_first(op, op.Resize(_as_last(op, x), None, None, moved, **attributes(node)), y)
    rounding = attribute(node, "coordinate_transformation_mode"), attribute(node, "nearest_mode")
    if (mode, *rounding) != ("nearest", "asymmetric", "floor") or factors is None:
        return None
    if not all(float(factor).is_integer() for factor in factors):
        return None
    # Repeat each pixel with an Expand, which a kernel reads without a copy.
    batch, channels, *image = op.sizes(x)
    pairs = [(size, int(factor)) for size, factor in zip(image, factors[2:], strict=True)]
    single = [batch, *(n for size, _ in pairs for n in (size, 1)), channels]
    repeated = [batch, *(n for pair in pairs for n in pair), channels]
    expanded = with_shape(op.Expand(op.reshape(_as_last(op, x), single), repeated), repeated)
    return _as_first(
        op, op.reshape(expanded, [batch, *(size * n for size, n in pairs), channels]), y
    )


_RULES: dict[str, Rule] = {
    **dict.fromkeys(_CONVOLUTIONS, _conv),
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    **dict.fromkeys(("Concat", "LogSoftmax", "Softmax", "Split"), _along_axis),
    **dict.fromkeys(("ReduceMean", "ReduceSum"), _reduction),
    **dict.fromkeys(_TRANSFORMS, _transform),
    "AveragePool": _average_pool,
    "BatchNorm": _batch_norm,
    "GroupNorm": _group_norm,
    "Insert": _with_axis,
    "Normalize": _normalize,
    "Pad": _pad,
    "Resize": _resize,
    "Slice": _slice,
    "WindowMax": _max_pool,
}
