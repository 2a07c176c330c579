"""The rules that express one output element of a fusible operator in terms of its inputs."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from onnx_ir import DataType, Node, Value

from ortgrad.graph.values import (
    INT64_MAX,
    attribute,
    attributes,
    constant,
    dims,
    dtype,
    inputs,
    integers,
    is_float,
    rank,
    scalar,
    symbolic_value,
)
from ortgrad.kernels.codegen import pointwise
from ortgrad.kernels.codegen.language import I64, where
from ortgrad.kernels.codegen.pointers import REGISTERS, converted
from ortgrad.kernels.symbolic.expressions import (
    Apply,
    Check,
    Constant,
    Expression,
    Position,
    RandomDraw,
)
from ortgrad.kernels.symbolic.indexing import Index, broadcast, combine, flatten, unflatten
from ortgrad.kernels.symbolic.polynomial import Size, product
from ortgrad.kernels.symbolic.sizes import Sizes
from ortgrad.passes.simplify import RESHAPES, permutation

ALIASES = (*RESHAPES, "Identity")
Guard = Expression | None
_SUMMABLE = (DataType.FLOAT, DataType.DOUBLE, DataType.INT32, DataType.INT64)
_MAX_CONCAT_INPUTS = 8  # Each element of a Concat tests all the inputs.


class Reader(Protocol):
    """Gives a rule the expression for any element of its inputs."""

    sizes: Sizes

    def at(self, value: Value, index: Index, guard: Guard = None) -> Expression:
        """Return the expression for one element, which is read only where `guard` holds."""


# Maps one of the node's outputs, an index into it and a guard to that element's expression.
Definition = Callable[[Value, Index, Guard], Expression]
Rule = Callable[[Reader, Node], Definition | None]
RULES: dict[str, Rule] = {}


def _defines(*op_types: str) -> Callable[[Rule], Rule]:
    """Register a rule for these operators. A rule returns None for a node that it cannot fuse."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(op_types, rule))
        return rule

    return register


def _elementwise(r: Reader, node: Node, formula: Callable[..., Any], *operands: Value) -> Any:
    """Define the output as a formula of broadcast operands, or return None if shapes may differ."""
    shape = r.sizes.shape(node.outputs[0])
    if not all(broadcasts(r.sizes.shape(x), shape) for x in operands):
        return None

    def element(_: Value, index: Index, guard: Guard) -> Expression:
        elements = (r.at(x, broadcast(index, shape, r.sizes.shape(x)), guard) for x in operands)
        return Apply(formula, *elements)

    return element


def broadcasts(source: Sequence[Size], shape: Sequence[Size]) -> bool:
    """Return whether `source` certainly broadcasts to `shape`.

    Two different symbols do not qualify, because either may turn out to be 1.
    """
    pairs = zip(source[::-1], shape[::-1], strict=False)
    return len(source) <= len(shape) and all(
        source_size in (1, size) for source_size, size in pairs
    )


@_defines(*pointwise.FORMULAS)
def _pointwise(r: Reader, node: Node) -> Definition | None:
    name, kinds = node.op_type, {dtype(x) for x in inputs(node)}
    if name in pointwise.ARITHMETIC:
        supported = kinds <= {*_SUMMABLE, DataType.INT16}
    elif name in pointwise.REAL:
        supported = kinds <= {DataType.FLOAT, DataType.DOUBLE, DataType.BOOL}
    else:
        supported = name in pointwise.LOGIC or kinds == {DataType.FLOAT}
    formula = functools.partial(pointwise.FORMULAS[name], **attributes(node))
    return _elementwise(r, node, formula, *inputs(node)) if supported else None


@_defines("Cast")
def _cast(r: Reader, node: Node) -> Definition | None:
    x, y = inputs(node)[0], node.outputs[0]
    if is_float(x) and not is_float(y) and y.dtype != DataType.BOOL:
        return None  # The result for an out-of-range float depends on the processor.
    return _elementwise(r, node, functools.partial(converted, dtype=dtype(y)), x)


_POWERS: dict[float, Callable[[Any], Any]] = {
    2: lambda x: x * x, 3: lambda x: x * x * x, -1: lambda x: 1 / x, -2: lambda x: 1 / (x * x),
    -3: lambda x: 1 / (x * x * x),
}  # fmt: skip


@_defines("Pow")
def _power(r: Reader, node: Node) -> Definition | None:
    x, exponent = inputs(node)
    formula = _POWERS.get(scalar(exponent))
    return formula and _elementwise(r, node, formula, x) if is_float(x) else None


@_defines("Mod")
def _low_bits(r: Reader, node: Node) -> Definition | None:
    """Define a remainder by a power of two as a bit mask."""
    x, divisor = inputs(node)[0], scalar(node.inputs[1])
    if is_float(x) or attribute(node, "fmod") or not divisor or divisor & divisor - 1:
        return None
    return _elementwise(r, node, lambda x: x & divisor - 1, x)


@_defines("Clip")
def _clip(r: Reader, node: Node) -> Definition | None:
    x, *bounds = inputs(node, 3)
    steps = [f for f, b in zip((pointwise.maximum, pointwise.minimum), bounds, strict=True) if b]

    def formula(x: Any, *limits: Any) -> Any:
        for step, bound in zip(steps, limits, strict=True):
            x = step(x, bound)
        return x

    return _elementwise(r, node, formula, x, *filter(None, bounds))


@_defines("Expand")
def _expand(r: Reader, node: Node) -> Definition | None:
    source, shape = (r.sizes.shape(v) for v in (inputs(node)[0], node.outputs[0]))
    if not broadcasts(source, shape):
        return None
    return lambda _, index, guard: r.at(inputs(node)[0], broadcast(index, shape, source), guard)


def _keeps_count(r: Reader, node: Node) -> bool:
    """Return whether the input and the outputs provably have equally many elements.

    Equal sizes may have different symbols on the two sides, and then an index cannot carry over.
    """
    return r.sizes.count(inputs(node)[0]) == sum(product(r.sizes.shape(y)) for y in node.outputs)


@_defines(*ALIASES)
def _alias(r: Reader, node: Node) -> Definition | None:
    x = inputs(node)[0]
    if not _keeps_count(r, node):
        return None
    return lambda _, index, guard: r.at(x, index, guard)


@_defines("Transpose")
def _transpose(r: Reader, node: Node) -> Definition | None:
    x, order = inputs(node)[0], permutation(node) or []
    shape = r.sizes.shape(x)

    def element(_: Value, index: Index, guard: Guard) -> Expression:
        at = dict(zip(order, unflatten(index, [shape[axis] for axis in order]), strict=True))
        return r.at(x, flatten([at[axis] for axis in range(len(shape))], shape), guard)

    return element if _keeps_count(r, node) else None


def _around_axis(shape: Sequence[Size], axis: int) -> list[Size]:
    """Collapse the shape to three axes, with `axis` in the middle."""
    axis %= len(shape)
    return [product(shape[:axis]), shape[axis], product(shape[axis + 1 :])]


@_defines("Slice")
def _slice(r: Reader, node: Node) -> Definition | None:
    x, y = inputs(node)[0], node.outputs[0]
    source, shape = r.sizes.shape(x), r.sizes.shape(y)
    arguments: list[Any] = [integers(node, "", position) for position in range(1, 5)]
    starts, ends, axes, steps = arguments
    if any(isinstance(part, Value) for part in (starts, axes, steps)):
        return None
    sliced = {}
    for i, axis in enumerate(axis % len(shape) for axis in axes or range(len(starts))):
        start, step, size = starts[i], steps[i] if steps else 1, source[axis]
        if isinstance(size, int):
            start = min(max(start + size * (start < 0), 0), size - (step < 0))
        elif (start, step) == (-1, -1):
            start = size - 1
        elif start < 0 and step == 1 and isinstance(ends, list) and ends[i] == INT64_MAX:
            start = size - shape[axis]
        elif start < 0 or step < 0:
            return None
        sliced[axis] = start, step

    def element(_: Value, index: Index, guard: Guard) -> Expression:
        at = unflatten(index, shape)
        for axis, (start, step) in sliced.items():
            at[axis] = combine([(at[axis], step)]).shifted(start)
        return r.at(x, flatten(at, source), guard)

    return element


@_defines("Split")
def _split(r: Reader, node: Node) -> Definition | None:
    x, axis = inputs(node)[0], attribute(node, "axis", 0)
    source, start = _around_axis(r.sizes.shape(x), axis), 0
    starts: dict[Value, Any] = {}
    for y in node.outputs:
        starts[y], start = start, start + r.sizes.shape(y)[axis]

    def element(y: Value, index: Index, guard: Guard) -> Expression:
        outer, rest = unflatten(index, [source[0], r.sizes.shape(y)[axis] * source[2]])
        inside = rest.shifted(starts[y] * source[2])
        return r.at(x, flatten([outer, inside], [source[0], source[1] * source[2]]), guard)

    return element if start == source[1] and _keeps_count(r, node) else None


def _both(guard: Guard, condition: Expression) -> Expression:
    return condition if guard is None else Apply(operator.and_, guard, condition)


def _between(position: Expression, start: Size, stop: Size) -> Expression:
    bounds = (Position(Index(offset=bound)) for bound in (start, stop))
    return Apply(lambda i, start, stop: (i >= start) & (i < stop), position, *bounds)


@_defines("Concat")
def _concat(r: Reader, node: Node) -> Definition | None:
    parts, axis = inputs(node), attribute(node, "axis")
    outer, length, inner = _around_axis(r.sizes.shape(node.outputs[0]), axis)
    shapes = [_around_axis(r.sizes.shape(x), axis) for x in parts]
    fits = all(shape[::2] == [outer, inner] for shape in shapes)
    if len(parts) > _MAX_CONCAT_INPUTS or not fits or sum(shape[1] for shape in shapes) != length:
        return None

    def element(_: Value, index: Index, guard: Guard) -> Expression:
        row, position, column = unflatten(index, [outer, length, inner])
        result: Any = None
        start: Size = 0
        for x, shape in zip(parts, shapes, strict=True):
            inside = _between(Position(position), start, start + shape[1])
            part_index = flatten([row, position.shifted(-start), column], shape)
            element_of_part = r.at(x, part_index, _both(guard, inside))
            result = Apply(where, inside, element_of_part, result) if result else element_of_part
            start += shape[1]
        return result

    return element


@_defines("Pad")
def _pad(r: Reader, node: Node) -> Definition | None:
    (x, pads, fill, axes), y = inputs(node, 4), node.outputs[0]
    known = constant(pads)
    amounts = symbolic_value(pads) if known is None else known.tolist()
    if axes is not None or amounts is None or attribute(node, "mode", "constant") != "constant":
        return None
    before: list[Any] = [r.sizes.size(amount) for amount in amounts[: rank(x)]]
    source, shape = r.sizes.shape(x), r.sizes.shape(y)
    changed = [axis for axis, size in enumerate(shape) if size != source[axis] or before[axis] != 0]

    def element(_: Value, index: Index, guard: Guard) -> Expression:
        at, inside = unflatten(index, shape), None
        for axis in changed:
            start = before[axis]
            inside = _both(inside, _between(Position(at[axis]), start, start + source[axis]))
            at[axis] = at[axis].shifted(-start)
        if inside is None:
            return r.at(x, index, guard)
        border = r.at(fill, Index()) if fill else Constant(0, REGISTERS[dtype(x)])
        return Apply(where, inside, r.at(x, flatten(at, source), _both(guard, inside)), border)

    return None if None in before else element


@_defines("Trilu")
def _triangle(r: Reader, node: Node) -> Definition | None:
    x, diagonal = inputs(node, 2)
    shape, offset = r.sizes.shape(x), 0 if diagonal is None else scalar(diagonal)
    keeps = operator.ge if attribute(node, "upper", 1) else operator.le

    def element(_: Value, index: Index, guard: Guard) -> Expression:
        _batch, row, column = unflatten(index, [product(shape[:-2]), *shape[-2:]])
        operands = Position(row), Position(column), r.at(x, index, guard)
        return Apply(lambda i, j, x: where(keeps(j - i, offset), x, 0), *operands)

    return element if offset is not None and _keeps_count(r, node) else None


@_defines("ConstantOfShape")
def _full(r: Reader, node: Node) -> Definition | None:
    fill = attribute(node, "value")
    number = Constant(0 if fill is None else fill.numpy().item(), REGISTERS[dtype(node.outputs[0])])
    return lambda *_: number


@_defines("Range")
def _range(r: Reader, node: Node) -> Definition | None:
    start, _, step = map(scalar, node.inputs)
    if node.outputs[0].dtype != DataType.INT64 or None in (start, step):
        return None
    return lambda _, index, guard: Position(combine([(index, step)]).shifted(start))


@_defines("RandomBits")
def _random_bits(r: Reader, node: Node) -> Definition | None:
    kind = REGISTERS[dtype(node.outputs[0])]
    return lambda _, index, guard: RandomDraw(inputs(node)[0], index, guard, kind)


def bounds_checked(
    position: Expression, length: Size, guard: Guard
) -> tuple[Expression, Expression]:
    """Check an index that is read from data, and wrap it if it is negative.

    Return the wrapped index, and the guard that a load at that index needs.
    """
    size = Position(Index(offset=length))
    position = Apply(lambda i, n: where(i < 0, i.to(I64) + n, i.to(I64)), position, size)
    valid = _between(position, 0, length)
    return Check(_both(guard, Apply(operator.invert, valid)), position), _both(guard, valid)


def _gathered(
    r: Reader,
    x: Value,
    shape: Sequence[Size],
    coordinates: tuple[Index, Expression, Index],
    guard: Guard,
) -> Expression:
    """Return the element of `x` whose middle coordinate is read from data.

    The pick is made an operand so that it is bounds-checked even if `x` does not vary with it.
    """
    row, pick, column = coordinates
    index = flatten([row, Index(picks=((pick, shape[1], 1),)), column], shape)
    return Apply(lambda _, element: element, pick, r.at(x, index, guard))


@_defines("Gather")
def _gather(r: Reader, node: Node) -> Definition | None:
    x, indices = inputs(node)
    source = outer, length, inner = _around_axis(r.sizes.shape(x), attribute(node, "axis", 0))
    shape, fixed = [outer, product(r.sizes.shape(indices)), inner], scalar(indices)

    def element(_: Value, index: Index, guard: Guard) -> Expression:
        row, position, column = unflatten(index, shape)
        if fixed is not None and isinstance(length, int) and -length <= fixed < length:
            return r.at(x, flatten([row, Index(offset=fixed % length), column], source), guard)
        pick, guard = bounds_checked(r.at(indices, position, guard), length, guard)
        return _gathered(r, x, source, (row, pick, column), guard)

    return element if product(shape) == r.sizes.count(node.outputs[0]) else None


def _differ_only_along(a: Sequence[Size], b: Sequence[Size], axis: int) -> bool:
    return [n for i, n in enumerate(a) if i != axis] == [n for i, n in enumerate(b) if i != axis]


@_defines("GatherElements")
def _gather_elements(r: Reader, node: Node) -> Definition | None:
    x, indices = inputs(node)
    axis, shapes = attribute(node, "axis", 0) % rank(x), (r.sizes.shape(x), r.sizes.shape(indices))
    source, shape = (_around_axis(shape, axis) for shape in shapes)

    def element(_: Value, index: Index, guard: Guard) -> Expression:
        row, _position, column = unflatten(index, shape)
        pick, guard = bounds_checked(r.at(indices, index, guard), source[1], guard)
        return _gathered(r, x, source, (row, pick, column), guard)

    fits = product(shape) == r.sizes.count(node.outputs[0])
    return element if fits and _differ_only_along(*shapes, axis) else None


@_defines("Spread", "ScatterElements")
def _scatter_one(r: Reader, node: Node) -> Definition | None:
    """Define a scatter with one index per line: each element tests whether the index selects it."""
    first, indices, last = inputs(node)
    data, updates = (None, first) if node.op_type == "Spread" else (first, last)
    y, reduction = node.outputs[0], attribute(node, "reduction", "none")
    axis = attribute(node, "axis", 0) % rank(y)
    full, line = r.sizes.shape(y), r.sizes.shape(updates)
    if (
        line[axis] != 1
        or not _differ_only_along(full, line, axis)
        or dims(indices) != dims(updates)
    ):
        return None
    shape = _around_axis(full, axis)

    def formula(position: Any, pick: Any, update: Any, old: Any) -> Any:
        return where(position.equals(pick), old + update if reduction == "add" else update, old)

    def element(_: Value, index: Index, guard: Guard) -> Expression:
        row, position, column = unflatten(index, shape)
        line_index = flatten([row, column], shape[::2])
        pick, _valid = bounds_checked(r.at(indices, line_index, guard), shape[1], guard)
        old = r.at(data, index, guard) if data else Constant(0, REGISTERS[dtype(y)])
        return Apply(formula, Position(position), pick, r.at(updates, line_index, guard), old)

    return element if reduction == "none" or (reduction == "add" and y.dtype in _SUMMABLE) else None
