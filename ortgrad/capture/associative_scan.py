"""Capturing `associative_scan`. PyTorch would unroll it under `vmap`, once for each length."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, cast

import sympy
import torch
from torch import Tensor, fx

from ortgrad import dynamo_internals as dynamo
from ortgrad.capture import nodes as kinds
from ortgrad.torch_internals import ASSOCIATIVE_SCAN, aten, pytree

_ALGEBRA: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "mul": operator.mul,
    "addcmul": lambda c, a, b: c + a * b,
}


@torch.library.custom_op("ortgrad::linear_scan", mutates_args=())
def linear_scan(a: Tensor, b: Tensor, dim: int) -> Tensor:
    """`y[t] = a[t] * y[t - 1] + b[t]`, from `y[0] = b[0]`."""
    y = b.clone()
    for t in range(1, b.shape[dim]):
        y.select(dim, t).addcmul_(a.select(dim, t), y.select(dim, t - 1))
    return y


@linear_scan.register_fake
def _(a: Tensor, b: Tensor, dim: int) -> Tensor:
    return torch.empty_like(b)


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], output)
    ctx.dim = inputs[2]


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
    (a, y), dim = ctx.saved_tensors, ctx.dim
    db = linear_scan(a.roll(-1, dim).flip(dim), dy.flip(dim), dim).flip(dim)
    da = db * y.roll(1, dim)
    return da.index_fill(dim, torch.zeros(1, dtype=torch.int64, device=a.device), 0), db, None


linear_scan.register_autograd(_backward, setup_context=_save)


def call(function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Trace a call of `associative_scan` in a better form, or return None.

    The combining function is first traced on one element of each sequence, to see what it computes.
    """
    if function.fn is ASSOCIATIVE_SCAN:
        nodes = dynamo.nodes_of(dynamo.call_instead(tx, _try_once, args, kwargs))
        count = len(nodes) // 3
        left, right, results = (nodes[i * count : (i + 1) * count] for i in range(3))
        if (gate := _gate(left, right, results)) is not None:
            return dynamo.call_instead(tx, _linear, [dynamo.constant(gate), *args], kwargs)
        if count and all(_is_elementwise(y, {*left, *right}) for y in results):
            return dynamo.call_instead(tx, _by_doubling, args, kwargs)
    return None


def _try_once(
    combine_fn: Any, xs: Any, dim: int, reverse: bool = False, combine_mode: str = ""
) -> Any:
    """Combine one pair of elements. Return the left, right and result tensors, or nothing."""
    leaves, structure = pytree.tree_flatten(xs)
    if not leaves or any(x.dim() != leaves[0].dim() or x.shape[dim] == 0 for x in leaves):
        return []
    if combine_mode != "generic" and leaves[0].device.type == "cpu":  # PyTorch raises for this.
        return []
    left, right = ([x.detach().select(dim, 0) for x in leaves] for _ in range(2))
    results, returned = pytree.tree_flatten(
        combine_fn(pytree.tree_unflatten(left, structure), pytree.tree_unflatten(right, structure))
    )
    alike = all(x.shape == y.shape and x.dtype == y.dtype for x, y in zip(left, results))  # noqa: B905
    return [*left, *right, *results] if returned == structure and alike else []


def _gate(left: list[fx.Node], right: list[fx.Node], results: list[fx.Node]) -> int | None:
    """The index of `a` in the pair, if the scan is the recurrence `y[t] = a[t] * y[t-1] + b[t]`."""
    types = {kinds.example(node).dtype for node in left}
    if len(left) != 2 or len(types) != 1 or not types.pop().is_floating_point:
        return None
    names = {node: sympy.Symbol(node.name) for node in (*left, *right)}

    @functools.cache
    def formula(node: Any) -> Any:
        if not isinstance(node, fx.Node) or node in names:
            return names.get(node, sympy.nan)
        rule = None if node.kwargs else _ALGEBRA.get(kinds.name_of(node))
        return rule(*map(formula, cast(Any, node.args))) if rule else sympy.nan

    for a, b in ((0, 1), (1, 0)):
        a1, b1, a2, b2 = (names[side[i]] for side in (left, right) for i in (a, b))
        if (formula(results[a]), formula(results[b])) == (a1 * a2, a2 * b1 + b2):
            return a
    return None


def _is_elementwise(node: fx.Node, elements: set[fx.Node]) -> bool:
    """Whether the node is pointwise, so it can take whole sequences of elements at once."""
    if node in elements or node.op == "placeholder":
        return node in elements or not any(x.dim() for x in kinds.tensors_of(node))
    name = kinds.name_of(node).replace("truediv", "div")
    packet = getattr(aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    # `max` and `min` have an overload that reduces, too.
    pointwise = name not in ("max", "min") and any(torch.Tag.pointwise in f.tags for f in overloads)
    return pointwise and all(_is_elementwise(other, elements) for other in node.all_input_nodes)


def _linear(
    gate: int, combine_fn: Any, xs: Any, dim: int, reverse: bool = False, combine_mode: str = ""
) -> Any:
    leaves, structure = pytree.tree_flatten(xs)
    leaves = [x.flip(dim) if reverse else x for x in leaves]
    a, b = leaves[gate], leaves[1 - gate]
    # The running product is the same recurrence, with nothing added after the start.
    start = torch.zeros_like(a).slice_scatter(a.narrow(dim, 0, 1), dim, 0, 1)
    scan = torch.ops.ortgrad.linear_scan
    results = [scan(a, start, dim % a.dim()), scan(a.expand_as(b), b, dim % a.dim())]
    results = [y.flip(dim) if reverse else y for y in (results[::-1] if gate else results)]
    return pytree.tree_unflatten(results, structure)


def _by_doubling(
    combine_fn: Any, xs: Any, dim: int, reverse: bool = False, combine_mode: str = ""
) -> Any:
    """A Hillis-Steele scan. One graph serves every length up to the same power of 16."""
    leaves, structure = pytree.tree_flatten(xs)
    leaves = [(x.flip(dim) if reverse else x).movedim(dim, 0) for x in leaves]
    length, distance = leaves[0].shape[0], 1
    positions = torch.arange(length, device=leaves[0].device)
    while distance < length:
        for _ in range(4):
            reaches = (positions >= distance).view(-1, *[1] * (leaves[0].dim() - 1))
            earlier = [x.index_select(0, (positions - distance).clamp(min=0)) for x in leaves]
            sides = (pytree.tree_unflatten(side, structure) for side in (earlier, leaves))
            combined = pytree.tree_leaves(combine_fn(*sides))
            leaves = [torch.where(reaches, y, x) for x, y in zip(leaves, combined, strict=True)]
            distance *= 2
    results = [x.movedim(0, dim).flip(dim) if reverse else x.movedim(0, dim) for x in leaves]
    return pytree.tree_unflatten(results, structure)
