"""Adding an update in place to a graph of gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir
from onnx_ir import DataType, Graph, Value

from ortgrad.graph import walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import as_tuple
from ortgrad.graph.values import tensor
from ortgrad.optim.rules import Rule, clipped, update
from ortgrad.optim.step_state import Bucket


class Outline(NamedTuple):
    """All that the update's nodes depend on."""

    buckets: tuple[Bucket, ...]
    cohorts: tuple[tuple[Rule, tuple[str, ...]], ...]  # Each with its coefficients' names.
    max_grad_norm: float | None
    precision: DataType  # Of the coefficients.


def add_update(
    graph: Graph,
    outline: Outline,
    gradients: Sequence[Value],
    edited: Sequence[Value | None],
    others: Sequence[Value],
) -> list[Value]:
    """End the graph with the new `StepState.vectors`, then `others`.

    Returns its further inputs: a vector of every cohort's coefficients, then `StepState.vectors`.
    A parameter that forward has `edited` is updated from that value.
    """
    op = Builder(graph)
    count = sum(len(names) for _, names in outline.cohorts)
    given = [tensor(walk.fresh_name("coefficients"), outline.precision, [count])]
    flat = [_flat(op, g) for g in gradients]
    joined = [op.Concat(*(flat[i] for i in bucket.members), axis=0) for bucket in outline.buckets]
    # Adding zero makes a copy, where the new value might be another parameter's very memory.
    starts = {i: op.Add(_flat(op, x), 0) for i, x in enumerate(edited) if x is not None}
    ready = _after(op, given[0], [*joined, *starts.values(), *others])
    numbers = iter(_split(op, ready, [1] * count))
    scalars = [{name: next(numbers) for name in names} for _, names in outline.cohorts]

    def declare(like: Value, lengths: Sequence[int]) -> list[Value]:
        given.extend(tensor(walk.fresh_name("state"), like.dtype, [n]) for n in lengths)
        return given[-len(lengths) :]

    results: list[Value] = []
    for bucket, g in zip(outline.buckets, clipped(op, joined, outline.max_grad_norm), strict=True):
        (rule, _), like = outline.cohorts[bucket.cohort], flat[bucket.members[0]]
        lengths = [int(op.numel(flat[i])) for i in bucket.members]  # type: ignore[arg-type]
        if len(lengths) > 1:
            own = zip(bucket.members, declare(like, lengths), strict=True)
            parts = [op.Concat(*(starts.get(i, x) for i, x in own), axis=0)]
        else:
            parts = declare(like, bucket.parts)
            if (start := starts.get(bucket.members[0])) is not None:
                parts = _split(op, start, bucket.parts)
        slots = [declare(like, bucket.parts) for _ in rule.slots]
        work = zip(_split(op, g, bucket.parts), parts, *slots, strict=True)
        new = [update(op, rule, scalars[bucket.cohort], dx, state) for dx, *state in work]
        parts, *slots = map(list, zip(*new, strict=True))
        results += _split(op, parts[0], lengths) if len(lengths) > 1 else parts
        results += [part for slot in slots for part in slot]
    graph.outputs[:] = [*map(op.Identity, results), *others]
    return given


def _flat(op: Builder, x: Value) -> Value:
    return op.reshape(x, [op.numel(x)])


def _split(op: Builder, x: Value, lengths: Sequence[int]) -> list[Value]:
    if len(lengths) == 1:
        return [x]
    return list(as_tuple(op.Split(x, list(lengths), _outputs=len(lengths))))


def _after(op: Builder, x: Value, values: Sequence[Value]) -> Value:
    """`x`, but only once all of `values` have been computed.

    Every write waits for it. So backward reads no new weight, and a run that fails writes nothing.
    """
    # Not inferred, these sizes are not folded into constants either.
    sizes = [op.node("Size", [value], {}).outputs[0] for value in values]
    for size in sizes:
        size.type, size.shape = ir.TensorType(DataType.INT64), ir.Shape([])
    return op.Add(x, op.cast_like(op.Min(*sizes, 0), x))
