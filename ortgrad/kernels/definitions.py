"""Each operator that can be fused, as one element of its result in terms of its operands'."""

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
from ortgrad.kernels import pointwise
from ortgrad.kernels.expressions import Apply, Constant, Draw, Expression, Fault, Position
from ortgrad.kernels.indexing import Index, broadcast, combine, flatten, unflatten
from ortgrad.kernels.language import I64, where
from ortgrad.kernels.memory import REGISTERS, converted
from ortgrad.kernels.polynomial import Size, product
from ortgrad.kernels.sizes import Sizes
from ortgrad.passes.simplify import RESHAPES, permutation

ALIASES = (*RESHAPES, "Identity")
Guard = Expression | None
_MOST_PARTS = 8  # Of a Concat. Each element tries them all.


class Reader(Protocol):
    sizes: Sizes

    def at(self, value: Value, index: Index, guard: Guard = None) -> Expression: ...


# From one of the node's outputs, an index into it and a guard, to that element.
Definition = Callable[[Value, Index, Guard], Expression]
Rule = Callable[[Reader, Node], Definition | None]
RULES: dict[str, Rule] = {}


def _defines(*op_types: str) -> Callable[[Rule], Rule]:
    """A rule returns None for a node that it cannot take."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(op_types, rule))
        return rule

    return register


def _mapped(r: Reader, node: Node, formula: Callable[..., Any], *operands: Value) -> Any:
    """A formula of operands that broadcast."""
    shape = r.sizes.shape(node.outputs[0])
    if not all(broadcasts(r.sizes.shape(x), shape) for x in operands):
        return None

    def element(_: Value, index: Index, guard: Guard) -> Expression:
        found = (r.at(x, broadcast(index, shape, r.sizes.shape(x)), guard) for x in operands)
        return Apply(formula, *found)

    return element


def broadcasts(source: Sequence[Size], shape: Sequence[Size]) -> bool:
    """Whether that is certain. Of two different symbols, either may turn out to be 1."""
    pairs = zip(source[::-1], shape[::-1], strict=False)
    return len(source) <= len(shape) and all(own in (1, size) for own, size in pairs)


@_defines(*pointwise.FORMULAS)
def _pointwise(r: Reader, node: Node) -> Definition | None:
    name, kinds = node.op_type, {dtype(x) for x in inputs(node)}
    if name in pointwise.ARITHMETIC:
        fits = kinds <= {
            DataType.FLOAT,
            DataType.DOUBLE,
            DataType.INT32,
            DataType.INT64,
            DataType.INT16,
        }
    elif name in pointwise.REAL:
        fits = kinds <= {DataType.FLOAT, DataType.DOUBLE, DataType.BOOL}
    else:
        fits = name in pointwise.LOGIC or kinds == {DataType.FLOAT}
    formula = functools.partial(pointwise.FORMULAS[name], **attributes(node))
    return _mapped(r, node, formula, *inputs(node)) if fits else None


@_defines("Cast")
def _cast(r: Reader, node: Node) -> Definition | None:
    x, y = inputs(node)[0], node.outputs[0]
    if is_float(x) and not is_float(y) and y.dtype != DataType.BOOL:
        return None  # Out of range, each processor has its own result.
    return _mapped(r, node, functools.partial(converted, dtype=dtype(y)), x)


_POWERS: dict[float, Callable[[Any], Any]] = {
    2: lambda x: x * x, 3: lambda x: x * x * x, -1: lambda x: 1 / x, -2: lambda x: 1 / (x * x),
    -3: lambda x: 1 / (x * x * x),
}  # fmt: skip


@_defines("Pow")
def _power(r: Reader, node: Node) -> Definition | None:
    x, exponent = inputs(node)
    formula = _POWERS.get(scalar(exponent))
    return formula and _mapped(r, node, formula, x) if is_float(x) else None


@_defines("Mod")
def _low_bits(r: Reader, node: Node) -> Definition | None:
    x, divisor = inputs(node)[0], scalar(node.inputs[1])
    if is_float(x) or attribute(node, "fmod") or not divisor or divisor & divisor - 1:
        return None
    return _mapped(r, node, lambda x: x & divisor - 1, x)


@_defines("Clip")
def _clip(r: Reader, node: Node) -> Definition | None:
    x, *bounds = inputs(node, 3)
    steps = [f for f, b in zip((pointwise.maximum, pointwise.minimum), bounds, strict=True) if b]

    def formula(x: Any, *given: Any) -> Any:
        for step, bound in zip(steps, given, strict=True):
            x = step(x, bound)
        return x

    return _mapped(r, node, formula, x, *filter(None, bounds))


@_defines("Expand")
def _expand(r: Reader, node: Node) -> Definition | None:
    source, shape = (r.sizes.shape(v) for v in (inputs(node)[0], node.outputs[0]))
    if not broadcasts(source, shape):
        return None
    return lambda _, index, guard: r.at(inputs(node)[0], broadcast(index, shape, source), guard)


def _keeps_count(r: Reader, node: Node) -> bool:
    """Equal sizes may have different names on the two sides, and then no index carries over."""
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
        found = dict(zip(order, unflatten(index, [shape[axis] for axis in order]), strict=True))
        return r.at(x, flatten([found[axis] for axis in range(len(shape))], shape), guard)

    return element if _keeps_count(r, node) else None


def _around(shape: Sequence[Size], axis: int) -> list[Size]:
    """The shape as three axes, of which this is the middle one."""
    axis %= len(shape)
    return [product(shape[:axis]), shape[axis], product(shape[axis + 1 :])]


@_defines("Slice")
def _slice(r: Reader, node: Node) -> Definition | None:
    x, y = inputs(node)[0], node.outputs[0]
    source, shape = r.sizes.shape(x), r.sizes.shape(y)
    given: list[Any] = [integers(node, "", position) for position in range(1, 5)]
    starts, ends, axes, steps = given
    if any(isinstance(part, Value) for part in (starts, axes, steps)):
        return None
    moves = {}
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
        moves[axis] = start, step

    def element(_: Value, index: Index, guard: Guard) -> Expression:
        found = unflatten(index, shape)
        for axis, (start, step) in moves.items():
            found[axis] = combine([(found[axis], step)]).shifted(start)
        return r.at(x, flatten(found, source), guard)

    return element


@_defines("Split")
def _split(r: Reader, node: Node) -> Definition | None:
    x, axis = inputs(node)[0], attribute(node, "axis", 0)
    source, start = _around(r.sizes.shape(x), axis), 0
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
    outer, length, inner = _around(r.sizes.shape(node.outputs[0]), axis)
    shapes = [_around(r.sizes.shape(x), axis) for x in parts]
    fits = all(shape[::2] == [outer, inner] for shape in shapes)
    if len(parts) > _MOST_PARTS or not fits or sum(shape[1] for shape in shapes) != length:
        return None

    def element(_: Value, index: Index, guard: Guard) -> Expression:
        row, place, column = unflatten(index, [outer, length, inner])
        result: Any = None
        start: Size = 0
        for x, shape in zip(parts, shapes, strict=True):
            inside = _between(Position(place), start, start + shape[1])
            own = flatten([row, place.shifted(-start), column], shape)
            found = r.at(x, own, _both(guard, inside))
            result, start = (
                Apply(where, inside, found, result) if result else found,
                start + shape[1],
            )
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
        found, inside = unflatten(index, shape), None
        for axis in changed:
            start = before[axis]
            inside = _both(inside, _between(Position(found[axis]), start, start + source[axis]))
            found[axis] = found[axis].shifted(-start)
        if inside is None:
            return r.at(x, index, guard)
        border = r.at(fill, Index()) if fill else Constant(0, REGISTERS[dtype(x)])
        return Apply(where, inside, r.at(x, flatten(found, source), _both(guard, inside)), border)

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
    return lambda _, index, guard: Draw(inputs(node)[0], index, guard, kind)


def checked(position: Expression, length: Size, guard: Guard) -> tuple[Expression, Expression]:
    """A position from data, counted from the start, and the guard for a read there."""
    size = Position(Index(offset=length))
    position = Apply(lambda i, n: where(i < 0, i.to(I64) + n, i.to(I64)), position, size)
    valid = _between(position, 0, length)
    return Fault(_both(guard, Apply(operator.invert, valid)), position), _both(guard, valid)


def _picked(
    r: Reader, x: Value, shape: Sequence[Size], place: tuple[Index, Expression, Index], guard: Guard
) -> Expression:
    """The pick is an operand, so that it is checked even where `x` is the same at every one."""
    row, pick, column = place
    index = flatten([row, Index(picks=((pick, shape[1], 1),)), column], shape)
    return Apply(lambda _, element: element, pick, r.at(x, index, guard))


@_defines("Gather")
def _gather(r: Reader, node: Node) -> Definition | None:
    x, indices = inputs(node)
    source = outer, length, inner = _around(r.sizes.shape(x), attribute(node, "axis", 0))
    shape, fixed = [outer, product(r.sizes.shape(indices)), inner], scalar(indices)

    def element(_: Value, index: Index, guard: Guard) -> Expression:
        row, place, column = unflatten(index, shape)
        if fixed is not None and isinstance(length, int) and -length <= fixed < length:
            return r.at(x, flatten([row, Index(offset=fixed % length), column], source), guard)
        pick, guard = checked(r.at(indices, place, guard), length, guard)
        return _picked(r, x, source, (row, pick, column), guard)

    return element if product(shape) == r.sizes.count(node.outputs[0]) else None


def _differ_only_along(a: Sequence[Size], b: Sequence[Size], axis: int) -> bool:
    return [n for i, n in enumerate(a) if i != axis] == [n for i, n in enumerate(b) if i != axis]


@_defines("GatherElements")
def _gather_elements(r: Reader, node: Node) -> Definition | None:
    x, indices = inputs(node)
    axis, shapes = attribute(node, "axis", 0) % rank(x), (r.sizes.shape(x), r.sizes.shape(indices))
    source, shape = (_around(shape, axis) for shape in shapes)

    def element(_: Value, index: Index, guard: Guard) -> Expression:
        row, _place, column = unflatten(index, shape)
        pick, guard = checked(r.at(indices, index, guard), source[1], guard)
        return _picked(r, x, source, (row, pick, column), guard)

    fits = product(shape) == r.sizes.count(node.outputs[0])
    return element if fits and _differ_only_along(*shapes, axis) else None


@_defines("Spread", "ScatterElements")
def _scatter_one(r: Reader, node: Node) -> Definition | None:
    """With one index in each line, no scatter is needed: each element asks if it was picked."""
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
    shape = _around(full, axis)

    def formula(place: Any, pick: Any, update: Any, old: Any) -> Any:
        return where(place.equals(pick), old + update if reduction == "add" else update, old)

    def element(_: Value, index: Index, guard: Guard) -> Expression:
        row, place, column = unflatten(index, shape)
        own = flatten([row, column], shape[::2])
        pick, _valid = checked(r.at(indices, own, guard), shape[1], guard)
        old = r.at(data, index, guard) if data else Constant(0, REGISTERS[dtype(y)])
        return Apply(formula, Position(place), pick, r.at(updates, own, guard), old)

    return element if reduction == "none" or (reduction == "add" and y.dtype in _SUMS) else None


_SUMS = (DataType.FLOAT, DataType.DOUBLE, DataType.INT32, DataType.INT64)
