"""Appending an in-place optimizer update to a graph that computes gradients."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir
from onnx_ir import DataType, Graph, Value

from ortgrad.graph import notes, walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import as_tuple
from ortgrad.graph.values import tensor
from ortgrad.ops.optimizer_update import Rule, update
from ortgrad.optim.hyperparameters import clipping_factor
from ortgrad.optim.step_state import Bucket


class UpdateSpec(NamedTuple):
    """Everything that the update's nodes depend on."""

    buckets: tuple[Bucket, ...]
    cohorts: tuple[tuple[Rule, tuple[str, ...]], ...]  # Each rule, and its coefficients' names.
    max_grad_norm: float | None
    precision: DataType  # The type of the coefficients.


def add_update(
    graph: Graph,
    spec: UpdateSpec,
    gradients: Sequence[Value],
    parameters: Sequence[Value],
    others: Sequence[Value],
) -> list[Value]:
    """Make the graph return the new values of `StepState.vectors`, then `others`.

    Returns the inputs to add: a vector of every cohort's coefficients, then `StepState.inputs`.
    Each of `parameters` is an input of the graph, or its new value if forward has edited it.
    """
    op = Builder(graph)
    offsets = list(itertools.accumulate((len(names) for _, names in spec.cohorts), initial=0))
    inputs = [tensor(walk.fresh_name("coefficients"), spec.precision, offsets[-1:])]
    # Adding zero makes a copy, since an edited value may share another parameter's memory.
    starts = [x if x.is_graph_input() else op.Add(x, 0) for x in parameters]
    # A single update node reads every gradient, and so waits for them anyway.
    single = len(spec.buckets) == 1 and len(spec.buckets[0].parts) == 1
    ready = _after(op, inputs[0], others if single else [*gradients, *starts, *others])
    clip = clipping_factor(op, gradients, spec.max_grad_norm)

    def declare(like: Value, lengths: Sequence[int]) -> list[Value]:
        inputs.extend(tensor(walk.fresh_name("state"), like.dtype, [n]) for n in lengths)
        return inputs[-len(lengths) :]

    results: list[Value] = []
    for bucket in spec.buckets:
        (rule, names), like = spec.cohorts[bucket.cohort], starts[bucket.members[0]]
        work = [[[x[i] for i in bucket.members]] for x in (gradients, starts)]
        if len(bucket.parts) > 1:
            declared = declare(like, bucket.parts)
            parts = declared if like.is_graph_input() else _split(op, like, bucket.parts)
            work = [[[x] for x in xs] for xs in (_split(op, work[0][0][0], bucket.parts), parts)]
        slots = [declare(like, bucket.parts) for _ in rule.slots]
        settings = {"names": list(names), "first": offsets[bucket.cohort], **rule._asdict()}
        new = [
            as_tuple(update(op, ready, clip, *g, *p, *state, **settings))
            for g, p, *state in zip(*work, *slots, strict=True)
        ]
        results += [y for same in zip(*new, strict=True) for y in same]
    graph.outputs[:] = [*map(op.Identity, results), *others]
    return inputs


def _split(op: Builder, x: Value, lengths: Sequence[int]) -> list[Value]:
    return list(op.Split(op.reshape(x, [op.numel(x)]), list(lengths), _outputs=len(lengths)))


def _after(op: Builder, x: Value, values: Sequence[Value]) -> Value:
    """`x`, with a dependency on all of `values`.

    Every write waits for it, so backward reads no new weight, and a run that fails writes nothing.
    """
    # `op.node` skips inference, so these sizes are not folded into constants.
    nodes = [op.node("Size", [value], {}) for value in values]
    sizes = [node.outputs[0] for node in nodes]
    for node, size in zip(nodes, sizes, strict=True):
        size.type, size.shape = ir.TensorType(DataType.INT64), ir.Shape([])
        notes.BARRIER.set(node, True)
    return op.Add(x, op.cast_like(op.Min(*sizes, 0), x))
