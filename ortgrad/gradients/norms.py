"""Gradients of normalisation layers."""

from __future__ import annotations

from onnx_ir import DataType, Node, Value

from ortgrad.autodiff.registry import Gradients, register_gradient
from ortgrad.errors import UnsupportedError
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import optional_output, register_body
from ortgrad.graph.sizes import product
from ortgrad.graph.values import DOMAIN, attribute, dims, inputs, opset, rank
from ortgrad.ops.norms import (
    GROUP_AXES,
    all_but_channels,
    axes_from,
    channel_affine,
    group_norm_grad,
    grouped,
    inverse_deviation,
    layer_norm_grad,
    normalization_grad,
    normalize,
    per_channel,
    rms_norm_grad,
    widen,
)
from ortgrad.ops.routing import keep_where


def _through_statistics(
    op: Builder,
    dx: Value | None,
    normal: Value,
    inverse: Value,
    axes: list[int],
    d_mean: Value | None,
    d_variance: Value | None,
) -> Value | None:
    """Add to `dx` the gradients that flow through the mean and the biased variance."""
    count = product([op.size(normal, axis) for axis in axes])
    terms = [] if dx is None else [dx]
    if d_mean is not None:
        terms.append(op.expand_like(d_mean / count, normal))
    if d_variance is not None:
        terms.append(normal * (d_variance * 2 / count / inverse))
    return terms[0] if len(terms) == 1 else op.Sum(*terms)


@register_gradient("Normalize", DOMAIN)
def normalize_(
    op: Builder, node: Node, dy: Value | None, d_mean: Value | None, d_variance: Value | None
) -> Gradients:
    normal, _, variance = node.outputs
    axes, inverse = attribute(node, "axes"), inverse_deviation(op, variance, _epsilon(node))
    dx = dy and normalization_grad(op, dy, normal, inverse, axes)
    return _through_statistics(op, dx, normal, inverse, axes, d_mean, d_variance)


@register_gradient("Moments", DOMAIN)
def moments(op: Builder, node: Node, d_mean: Value | None, d_variance: Value | None) -> Gradients:
    x, mean = inputs(node)[0], node.outputs[0]
    count = product([op.size(x, axis) for axis in attribute(node, "axes")])
    dx = d_variance and (x - mean) * (d_variance * 2 / count)
    return _plus(op, dx, d_mean and op.expand_like(d_mean / count, x))


@register_gradient("Rescale", DOMAIN)
def rescale(op: Builder, node: Node, dy: Value) -> Gradients:
    """Two reductions give the gradients of the mean, the gain and the bias."""
    (x, mean, gain, bias), axes = inputs(node, 4), attribute(node, "axes")
    total, overlap = (op.ReduceSum(d, axes) for d in (dy, dy * (x - mean)))
    return dy * gain, -(total * gain), overlap, bias and total


@register_gradient("BatchNorm", DOMAIN)
def batch_norm(
    op: Builder,
    node: Node,
    dy: Value | None,
    d_centred: Value | None,
    d_mean: Value | None,
    d_variance: Value | None,
) -> Gradients:
    """Two reductions give both parameters' gradients, and the input's gradient reuses them."""
    (x, weight, _), (_, centred, _, variance) = inputs(node), node.outputs
    dy, axes = dy or op.zeros_like(x), all_but_channels(x)
    count = product([op.size(x, axis) for axis in axes])
    inverse = inverse_deviation(op, variance, _epsilon(node))
    gain = weight * inverse
    d_bias = op.ReduceSum(dy, axes, keepdims=0)
    d_weight = op.ReduceSum(dy * centred, axes, keepdims=0) * inverse
    slope, offset = -(d_weight * gain * inverse), -(d_bias * gain)
    slope = slope if d_variance is None else slope + d_variance * 2
    offset = offset if d_mean is None else offset + d_mean
    direct = channel_affine(op, dy, gain, offset / count)
    dx = direct + centred * per_channel(op, slope / count, x)
    if d_centred is not None:
        dx = dx + (d_centred - op.ReduceMean(d_centred, axes))
    return dx, d_weight, d_bias


def _through_saved(
    op: Builder,
    x: Value,
    mean: Value,
    inverse: Value,
    axes: list[int],
    d_mean: Value | None,
    d_inverse: Value | None,
) -> Value | None:
    """The gradient of `x` that flows through the saved mean and inverse standard deviation."""
    if d_mean is None and d_inverse is None:
        return None
    normal = (x - mean) * inverse
    d_variance = d_inverse and op.cast_like(d_inverse, x) * (op.Pow(inverse, 3) * -0.5)
    d_mean = d_mean and op.cast_like(d_mean, x)
    return _through_statistics(op, None, normal, inverse, axes, d_mean, d_variance)


def _plus(op: Builder, a: Value | None, b: Value | None) -> Value | None:
    return a + b if a and b else a or b


@register_gradient("LayerNorm", DOMAIN)
@register_gradient("LayerNormalization")
def layer_normalization(
    op: Builder,
    node: Node,
    dy: Value | None,
    d_mean: Value | None = None,
    d_inverse: Value | None = None,
) -> Gradients:
    raw_x, scale, bias = inputs(node, 3)
    x = widen(op, raw_x)
    axes = axes_from(x, attribute(node, "axis", -1))
    mean, inverse = optional_output(node, 1), optional_output(node, 2)
    if mean.dtype != x.dtype:  # The saved statistics have too little precision for this input.
        _, mean, variance = normalize(op, x, axes=axes, epsilon=_epsilon(node))
        inverse = inverse_deviation(op, variance, _epsilon(node))
    dx = d_scale = None
    if dy is not None:
        wide, gain = widen(op, dy), widen(op, scale)
        if scale.shape is not None and dims(scale) == dims(x)[axes[0] :]:
            dx, d_scale = layer_norm_grad(op, wide, x, gain, mean, inverse, axis=axes[0])
        else:  # ONNX lets the scale broadcast in any way.
            normal = (x - mean) * inverse
            dx = normalization_grad(op, wide * gain, normal, inverse, axes)
            d_scale = wide * normal
    dx = _plus(op, dx, _through_saved(op, x, mean, inverse, axes, d_mean, d_inverse))
    return dx and op.cast_like(dx, raw_x), d_scale and op.cast_like(d_scale, scale), bias and dy


@register_gradient("RmsNorm", DOMAIN)
def rms_norm(op: Builder, node: Node, dy: Value | None, d_inverse: Value | None) -> Gradients:
    (x, scale), inverse, axis = inputs(node), node.outputs[1], attribute(node, "axis")
    dx, d_scale = rms_norm_grad(op, dy, x, scale, inverse, axis=axis) if dy else (None, None)
    if d_inverse is not None:
        slope = d_inverse * op.Pow(inverse, 3) / product(op.sizes(x)[axis:])
        dx = _plus(op, dx, x * -slope)
    return dx, d_scale


@register_gradient("GroupNorm", DOMAIN)
def group_norm(
    op: Builder, node: Node, dy: Value | None, d_mean: Value | None, d_inverse: Value | None
) -> Gradients:
    (x, scale, bias), (_, mean, inverse) = inputs(node, 3), node.outputs
    groups = attribute(node, "groups")
    dx = d_scale = d_bias = None
    if dy is not None:
        dx, d_scale = group_norm_grad(op, dy, x, scale, mean, inverse, groups=groups)
        d_bias = bias and op.ReduceSum(dy, all_but_channels(x), keepdims=0)
    rest = _through_saved(op, grouped(op, x, groups), mean, inverse, GROUP_AXES, d_mean, d_inverse)
    return _plus(op, dx, rest and op.reshape_like(rest, x)), d_scale, d_bias


@register_body("SimplifiedLayerNormalization", "", stock=True)
def _root_mean_square_norm(
    op: Builder,
    raw_x: Value,
    scale: Value,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = DataType.FLOAT,
) -> tuple[Value, Value]:
    x = widen(op, raw_x)
    _, inverse = _inverse_root_mean_square(op, x, axis, epsilon)
    y = op.cast_like(x * inverse, scale) * scale
    return y, op.cast(inverse, DataType(stash_type))


@register_gradient("SimplifiedLayerNormalization")
def simplified_layer_normalization(
    op: Builder, node: Node, dy: Value | None, d_inverse: Value | None = None
) -> Gradients:
    raw_x, scale = inputs(node)
    x = widen(op, raw_x)
    axes, inverse = _inverse_root_mean_square(op, x, attribute(node, "axis", -1), _epsilon(node))
    normal = x * inverse
    dy = op.zeros_like(x) if dy is None else op.cast_like(dy, x)
    d_normal = dy * op.cast_like(scale, x)
    overlap = op.ReduceMean(d_normal * normal, axes)
    if d_inverse is not None:
        count = product([op.size(x, axis) for axis in axes])
        overlap = overlap + op.cast_like(d_inverse, x) * inverse / count
    dx = (d_normal - normal * overlap) * inverse
    return op.cast_like(dx, raw_x), op.cast_like(dy * normal, scale)


def _inverse_root_mean_square(
    op: Builder, x: Value, axis: int, epsilon: float
) -> tuple[list[int], Value]:
    axes = axes_from(x, axis)
    return axes, inverse_deviation(op, op.ReduceMean(x * x, axes), epsilon)


@register_gradient("InstanceNormalization")
def instance_normalization(op: Builder, node: Node, dy: Value) -> Gradients:
    return _affine(op, node, dy, list(range(2, rank(dy))))


@register_gradient("BatchNormalization", since=9)
def batch_normalization(
    op: Builder, node: Node, dy: Value | None, *rest: Value | None
) -> Gradients:
    raw_x, scale, _, mean, variance = inputs(node)
    if opset(node) < 14 and len(node.outputs) > 1:
        raise UnsupportedError("training-mode BatchNormalization needs opset 14 or later")
    dy = dy or op.zeros_like(raw_x)
    if attribute(node, "training_mode", 0):
        return _batch_training(op, node, dy, *rest)
    x, dy, axes = widen(op, raw_x), widen(op, dy), all_but_channels(raw_x)
    inverse = inverse_deviation(op, op.cast_like(variance, x), _epsilon(node))
    gain = op.cast_like(scale, x) * inverse
    centred = x - per_channel(op, op.cast_like(mean, x), x)
    d_bias = op.ReduceSum(dy, axes, keepdims=0)
    d_scale = op.ReduceSum(dy * centred, axes, keepdims=0) * inverse
    d_variance = d_scale * (gain * inverse * -0.5)
    dx = dy * per_channel(op, gain, x)
    results = dx, d_scale, d_bias, -(d_bias * gain), d_variance
    return [op.cast_like(d, value) for d, value in zip(results, inputs(node), strict=True)]


def _batch_training(op: Builder, node: Node, dy: Value, *d_running: Value | None) -> Gradients:
    x, momentum = inputs(node)[0], attribute(node, "momentum", 0.9)
    d_batch = [
        d and per_channel(op, op.cast_like(d, widen(op, x)), x) * (1 - momentum) for d in d_running
    ]
    d_old = [d and d * momentum for d in d_running]
    return [*_affine(op, node, dy, all_but_channels(x), *d_batch), *d_old]


def _affine(
    op: Builder,
    node: Node,
    dy: Value,
    axes: list[int],
    d_mean: Value | None = None,
    d_variance: Value | None = None,
) -> list[Value]:
    """Gradients of a normalisation over `axes` that has a scale and a bias for each channel."""
    raw_x, scale, bias = inputs(node, 3)
    x, dy = widen(op, raw_x), widen(op, dy)
    normal, _, variance = normalize(op, x, axes=axes, epsilon=_epsilon(node))
    inverse = inverse_deviation(op, variance, _epsilon(node))
    gain = inverse * per_channel(op, op.cast_like(scale, x), x)
    direct = normalization_grad(op, dy, normal, gain, axes)
    dx = _through_statistics(op, direct, normal, inverse, axes, d_mean, d_variance)
    sums = [op.ReduceSum(d, all_but_channels(x), keepdims=0) for d in (dy * normal, dy)]
    return [op.cast_like(dx, raw_x), op.cast_like(sums[0], scale), op.cast_like(sums[1], bias)]


@register_gradient("MeanVarianceNormalization")
def mean_variance_normalization(op: Builder, node: Node, raw_dy: Value) -> Gradients:
    """ONNX's function body is not used: its difference of squares loses a small variance."""
    x, y, dy = (widen(op, value) for value in (inputs(node)[0], node.outputs[0], raw_dy))
    axes = attribute(node, "axes", [0, 2, 3])
    centred = x - op.ReduceMean(x, axes)
    deviation = op.Sqrt(op.ReduceMean(centred * centred, axes))
    unit = centred / op.Where(op.Equal(deviation, 0), 1, deviation)
    radial = unit * op.ReduceMean(dy * y, axes)
    dx = dy - op.ReduceMean(dy, axes) - radial
    return op.cast_like(dx / (deviation + attribute(node, "epsilon", 1e-9)), raw_dy)


@register_gradient("LpNormalization")
def lp_normalization(op: Builder, node: Node, dy: Value) -> Gradients:
    x, y, axes = node.inputs[0], node.outputs[0], [attribute(node, "axis", -1)]
    l1 = attribute(node, "p", 2) == 1
    norm = op.ReduceL1(x, axes) if l1 else op.ReduceL2(x, axes)
    radial = (op.Sign(x) if l1 else y) * op.ReduceSum(dy * y, axes)
    return keep_where(op, (dy - radial) / norm, op.Greater(norm, 0))


def _epsilon(node: Node) -> float:
    return attribute(node, "epsilon", 1e-5)
