"""Rules that turn nodes into library calls. Each returns None for a node that it cannot take."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnx_ir import DataType, Node, Value

from ortgrad.errors import UnsupportedError
from ortgrad.graph import walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.notes import Note
from ortgrad.graph.sizes import product
from ortgrad.graph.values import (
    INT64_MAX,
    attribute,
    attributes,
    constant,
    dims,
    dtype,
    inputs,
    is_float,
    look_through,
    produced_by,
    rank,
    scalar,
    source,
    symbolic_value,
)
from ortgrad.graph.windows import as_sizes, declared_window, pad_or_crop
from ortgrad.kernels.fuser.element_rules import ALIASES
from ortgrad.ops.fourier import is_real_bin
from ortgrad.ops.norms import per_channel, widen
from ortgrad.ops.routing import keep_where
from ortgrad.passes.simplify import RESHAPES, permutation
from ortgrad.targets.cuda.library.nodes import Result, View, call, is_used, like, stored_as, view

_GRADIENTS = ("ConvInputGrad", "ConvWeightGrad")
# A gradient node's result, once the call for its partner has computed it.
_COMPUTED = Note[Value | None]("computed", None)


def _call_for_node(
    op: Builder, node: Node, function: str, operands: Sequence[Any], **settings: Any
) -> Any:
    """Replace the node by one call, which computes only the results that are used."""
    results = [like(op, y, inputs(node)) if is_used(y) else None for y in node.outputs]
    if any(is_used(y) and not result for y, result in zip(node.outputs, results, strict=True)):
        return None
    return call(op, [node], function, operands, results, **settings)


def _window(node: Node) -> dict[str, Any] | None:
    """A convolution's settings for PyTorch, or None if PyTorch has no such padding or rank."""
    count = rank(node.outputs[0]) - 2
    window = declared_window(node, [1] * count)
    derived = "output_shape" in node.attributes or attribute(node, "auto_pad", "NOTSET") != "NOTSET"
    if derived or window.before != window.after or not 1 <= count <= 3:
        return None
    return window.settings() | {"pads": window.before, "group": attribute(node, "group", 1)}


def _channels_last(*operands: Value | None) -> list[int] | None:
    """The channels-last order of axes, if an operand is stored so. Eager's results follow it."""
    for transpose in filter(
        None, (produced_by(look_through(x, "Cast"), "Transpose") for x in operands if x)
    ):
        last = rank(transpose.outputs[0]) - 1
        if last > 2 and permutation(transpose) == [0, last, *range(1, last)]:
            return [0, *range(2, last + 1), 1]
    return None


def convolution(op: Builder, node: Node) -> Any:
    """The bias is added outside the call, where it fuses with the next kernel."""
    (x, w, bias), settings = inputs(node, 3), _window(node)
    if settings is None or not (result := like(op, node.outputs[0], [x, w])):
        return None
    if node.op_type == "ConvTranspose":
        settings["output_padding"] = attribute(node, "output_padding") or [0] * (rank(x) - 2)
    order = _channels_last(x, w)
    operands = [stored_as(op, v, order) for v in (x, w)]
    (y,) = call(op, [node], "Conv", operands, [result._replace(order=order)], **settings)
    if bias is None:
        return y
    return op.cast_like(widen(op, y) + per_channel(op, widen(op, bias), y), y)


def convolution_gradients(op: Builder, node: Node) -> Any:
    """One call computes the input's gradient and the weight's, where both are needed."""
    if (computed := _COMPUTED.of(node)) or (settings := _window(node)) is None:
        return computed
    dy = inputs(node)[_GRADIENTS.index(node.op_type)]
    nodes = {n.op_type: n for n in (_partner(node, dy), node) if n}
    of_input, of_weight = map(nodes.get, _GRADIENTS)
    x = inputs(of_weight)[0] if of_weight else None
    w = inputs(of_input)[1] if of_input else None
    order = _channels_last(dy, x, w)
    results = [
        Result(dtype(dy), as_sizes(op, inputs(n)[2], rank(dy)), order) if n else None
        for n in (of_input, of_weight)
    ]
    operands = [v and stored_as(op, v, order) for v in (dy, x, w)]
    gradients = call(op, list(nodes.values()), "ConvGrad", operands, results, **settings)
    for each in nodes.values():
        _COMPUTED.set(each, gradients[_GRADIENTS.index(each.op_type)])
    return _COMPUTED.of(node)


def _partner(node: Node, dy: Value) -> Node | None:
    """The node for the convolution's other gradient, if one call can compute both."""
    for other, position in dy.uses():
        pair = {n.op_type: n for n in (node, other)}
        if other.graph is not node.graph or set(pair) != set(_GRADIENTS):
            continue
        (_, w, _), (x, _, _) = (inputs(pair[name]) for name in _GRADIENTS)
        fits = [x.shape, w.shape] == [pair[name].outputs[0].shape for name in _GRADIENTS]
        same = position == _GRADIENTS.index(other.op_type) and attributes(other) == attributes(node)
        if fits and same and node not in walk.ancestors(inputs(other)):
            return other
    return None


def attention(op: Builder, node: Node) -> Any:
    """Queries, keys and values are read in place from a packed projection."""
    plan, *tensors = inputs(node, 5 if node.op_type == "FusedAttend" else 9)
    function, first = ("Attention", 0) if node.op_type == "FusedAttend" else ("AttentionGrad", 1)
    operands = [view(op, x, ["Split"]) if 0 <= i - first < 3 else x for i, x in enumerate(tensors)]
    results = _call_for_node(
        op, node, function, operands, numbers={"plan": plan}, **attributes(node)
    )
    # The standard body would not save the log-sum-exps that backward's call needs.
    if results is None:
        raise UnsupportedError("its sizes are not known before the graph runs", source(node))
    return results


def linear(op: Builder, node: Node) -> Any:
    """Let cuBLAS add the bias if attention reads the product, since no kernel could fuse it."""
    (a, b, bias), y = inputs(node, 3), node.outputs[0]
    scaled = any(attribute(node, name, 1) != 1 for name in ("alpha", "beta"))
    if bias is None or scaled or not _is_only_attended(y):
        return None
    steps = ([("permute", [1, 0])] * attribute(node, name, 0) for name in ("transA", "transB"))
    return _call_for_node(op, node, "Linear", [*map(View, (a, b), steps), bias])


def _is_only_attended(x: Value) -> bool:
    """Whether only attention consumes `x`. A graph output is taken to be saved for attention."""
    readers = [node for node in x.consumers() if node.op_type != "FusedAttend"]
    views = [y for node in readers if node.op_type in (*ALIASES, "Split") for y in node.outputs]
    if len({y.producer() for y in views}) < len(readers) or not x.uses():
        return False
    return all(_is_only_attended(y) for y in views if y.uses())


def recurrence(op: Builder, node: Node) -> Any:
    if node.op_type == "RecurrentStepsGrad":
        return _call_for_node(op, node, "RecurrenceGrad", inputs(node), **attributes(node))
    *states, reserve = node.outputs
    results = [like(op, y, inputs(node)) if is_used(y) else None for y in states]
    results.append(Result(dtype(reserve), None) if is_used(reserve) else None)
    return call(op, [node], "Recurrence", inputs(node), results, **attributes(node))


def max_pool(op: Builder, node: Node) -> Any:
    x, kernel, wide = inputs(node)[0], attribute(node, "kernel"), node.outputs[0]
    window = declared_window(node, kernel)
    axes: Any = list(zip(window.before, window.strides, kernel, window.dilations, strict=True))
    ceil = window.after != window.before
    overhang = [min(pad + step - 1, (k - 1) * gap) for pad, step, k, gap in axes]
    fits = all(2 * pad <= k for pad, _, k, _ in axes) and (not ceil or window.after == overhang)
    if not fits or not is_float(x) or len(kernel) > 3 or not (result := like(op, wide, [x])):
        return None
    if (cast := produced_by(x, "Cast")) and is_float(narrow := inputs(cast)[0]):
        x = narrow if dtype(narrow).bitwidth < dtype(x).bitwidth else x  # A maximum is exact.
    kinds = zip(node.outputs, (dtype(x), DataType.INT64), strict=False)
    results = [result._replace(dtype=kind) if is_used(y) else None for y, kind in kinds]
    settings = [kernel, window.strides, window.before, window.dilations]
    y, indices = call(op, [node], "MaxPool", [x], [*results, None][:2], window=settings, ceil=ceil)
    if indices is not None:
        batch, channels, *image = op.sizes(x)
        planes = op.reshape(op.arange(batch * channels), [batch, channels, *[1] * len(image)])
        indices = indices + planes * product(image)
    return y and op.cast_like(y, wide), indices


def cumulative_sum(op: Builder, node: Node) -> Any:
    (x, axis), y = inputs(node), node.outputs[0]
    if scalar(axis) is None or constant(x) is not None or symbolic_value(x) is not None:
        return None
    axis, sizes = scalar(axis) % rank(x), op.sizes(x)

    def ordered(x: Value) -> Value:
        reverse = attribute(node, "reverse", 0)
        return op.like(op.Slice(x, [-1], [-INT64_MAX], [axis], [-1]), y) if reverse else x

    (sums,) = call(op, [node], "CumSum", [ordered(x)], [Result(dtype(x), sizes)], axis=axis)
    if attribute(node, "exclusive", 0):
        sums = pad_or_crop(op, sums, [-1, *[0] * len(sizes[axis + 1 :])], sizes[axis:])
    return ordered(sums)


def scatter_add(op: Builder, node: Node) -> Any:
    """With one update along the axis, a generated kernel needs no scatter, so it gets no call."""
    first, indices, last = inputs(node)
    data, updates = (None, first) if node.op_type == "Spread" else (first, last)
    axis = attribute(node, "axis", 0) % rank(updates)
    adds = data is None or attribute(node, "reduction") == "add"
    if not adds or not is_float(updates) or dims(updates)[axis] == 1:
        return None
    sizes = op.sizes(data) if data else as_sizes(op, last, rank(updates))
    base, steps = view(op, indices, ["Expand"])
    base = op.cast(base, DataType.INT64)
    if not _is_unsigned(base):  # PyTorch's scatter takes no negative index.
        base = op.like(op.Where(op.Less(base, 0), base + sizes[axis], base), base)
    operands = [data, View(base, steps), updates]
    return call(op, [node], "ScatterAdd", operands, [Result(dtype(updates), sizes)], axis=axis)


def _is_unsigned(indices: Value) -> bool:
    """Whether the indices are remainders of a positive divisor, and so never negative."""
    node = produced_by(look_through(indices, *RESHAPES), "Mod")
    return node is not None and not attribute(node, "fmod") and (scalar(node.inputs[1]) or 0) > 0


def fourier(op: Builder, node: Node) -> Any:
    real, axis = inputs(node)[0], attribute(node, "axis")
    imaginary, sizes = None if node.op_type == "RealFourier" else inputs(node)[1], op.sizes(real)
    bins = sizes[axis]
    if node.op_type != "Fourier":
        (sizes[axis],) = as_sizes(op, inputs(node)[-1], 1)
    # A real bin's imaginary part is ignored, and may be inf or NaN.
    if imaginary and node.op_type != "Fourier":
        paired = op.Not(is_real_bin(op, sizes[axis], bins, rank(real) - axis))
        imaginary = op.like(keep_where(op, imaginary, paired), real)
    results = [Result(dtype(y), sizes) if is_used(y) else None for y in node.outputs]
    return call(op, [node], "Fourier", [real, imaginary], results, axis=axis)


def grid_sample(op: Builder, node: Node) -> Any:
    """A call for float64 alone, since ONNX Runtime 1.32 has a CUDA kernel for float32."""
    if {x.dtype for x in inputs(node)} != {DataType.DOUBLE}:
        return None
    settings = [
        ("linear", "nearest", "cubic").index(attribute(node, "mode", "linear")),
        ("zeros", "border", "reflection").index(attribute(node, "padding_mode", "zeros")),
        bool(attribute(node, "align_corners", 0)),
    ]
    return _call_for_node(op, node, "GridSample", inputs(node), settings=settings)


def same_named_call(op: Builder, node: Node) -> Any:
    """For an `ortgrad` operator whose library function has the same name and arguments."""
    return _call_for_node(op, node, node.op_type, inputs(node), **attributes(node))
