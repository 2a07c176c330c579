"""An optimizer's parameters and state, laid out so that one graph can update them in place."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from ortgrad import torch_internals as internals
from ortgrad.capture.complexes import as_pairs, from_pairs
from ortgrad.errors import Source, UnsupportedError
from ortgrad.ops.optimizer_update import Rule
from ortgrad.optim.aliasing import overlapping
from ortgrad.optim.torch_optimizers import REMEDY, steps_done
from ortgrad.runtime.cuda import is_aligned
from ortgrad.runtime.session import dense_copy

# Limits on one node of a fused update. A GPU kernel has 4 KB for its arguments, and checking it
# against the standard body needs many copies of its elements.
_MAX_MEMBERS, _MAX_GPU_MEMBERS, _MAX_GPU_ELEMENTS = 256, 128, 2**25
# With standard operators, small parameters are joined up to this many elements, since each node
# costs as much as a few thousand elements.
_MAX_JOINED = 2**14
# On the CPU a longer vector is split, so that the update's temporaries stay in the cache.
_PART_LENGTH = 2**19


class Bucket(NamedTuple):
    """Parameters that are updated as one vector, or one parameter that is updated in parts."""

    cohort: int
    members: tuple[int, ...]  # Positions among the parameters.
    parts: tuple[int, ...]  # The lengths of the parts.


class Cohort:
    """Parameters of one group, dtype and device that have taken the same number of steps."""

    def __init__(self, group: int, rule: Rule, done: int) -> None:
        self.group, self.rule, self.done = group, rule, done


class StepState:
    """The buckets' tensors. `optimizer.state` gets views of them, so the two always agree."""

    def __init__(self, optimizer: Optimizer, parameters: Sequence[Tensor], fused: bool) -> None:
        _check(parameters)
        self.optimizer, self.parameters = optimizer, list(parameters)
        self.cohorts, self.buckets = _arrange(optimizer, parameters, fused)
        # The graph updates a parameter's own memory, or a staging copy if a kernel cannot write to
        # that. As in torch.optim, a complex parameter is updated as pairs of reals.
        self._staged = [i for i, p in enumerate(parameters) if not _is_writable(p)]
        self.dense = [
            as_pairs(p.detach() if _is_writable(p) else dense_copy(p)) for p in parameters
        ]
        self._identity = _identity(parameters)
        old_states = [optimizer.state.get(p, {}) for p in parameters]
        self._steps = torch.tensor(
            [float(state.get("step", 0)) for state in old_states], device="cpu"
        )
        self._counts, self._version = self._steps.numpy(), internals.versions([self._steps])
        self._entries: list[dict[str, Tensor]] = [{} for _ in parameters]
        # The tensors that the graph overwrites, and those among them that it takes as extra inputs.
        self.vectors, self.inputs = list[Tensor](), list[Tensor]()
        for bucket in self.buckets:
            vectors = list(self._vectors(bucket, old_states))
            self.vectors += vectors
            self.inputs += vectors[len(bucket.members) * (len(bucket.parts) == 1) :]
        self._published: list[dict[str, Any]] | None = None

    def _vectors(self, bucket: Bucket, old_states: list[dict[str, Any]]) -> Iterator[Tensor]:
        """The bucket's parameters or its parameter's parts, then the parts of each state slot."""
        rule, members = self.cohorts[bucket.cohort].rule, bucket.members
        flat = [self.dense[i].view(-1) for i in members]
        yield from flat if len(flat) > 1 else flat[0].split(bucket.parts)
        for i in members if rule.adaptive else ():
            self._entries[i]["step"] = self._steps[i]
        for slot in rule.slots:
            vector = flat[0].new_zeros(sum(bucket.parts))
            for i, view in zip(members, vector.split(list(map(len, flat))), strict=True):
                view = from_pairs(view.view(self.dense[i].shape), self.parameters[i])
                self._entries[i][slot] = view
                if old_states[i].get(slot) is not None:
                    view.copy_(old_states[i][slot].detach())
            yield from vector.split(bucket.parts)

    def is_for(self, parameters: Sequence[Tensor]) -> bool:
        return _identity(parameters) == self._identity

    def is_current(self) -> bool:
        """False if a parameter has moved, the state was replaced, or eager has taken a step."""
        if self._published is None or internals.versions([self._steps]) != self._version:
            return False
        states = list(map(self.optimizer.state.get, self._owners))
        return (
            all(map(operator.is_, states, self._published))
            and all(map(operator.is_, map(dict.get, self._dicts, self._keys), self._tensors))
            and list(map(Tensor.data_ptr, self._watched)) == self._addresses
        )

    def before_step(self) -> None:
        if staged := self._staged:
            current = [as_pairs(self.parameters[i].detach()) for i in staged]
            internals.copy_all([self.dense[i] for i in staged], current)

    def next_counts(self) -> tuple[Any, list[int]]:
        return self._counts + 1, [cohort.done + 1 for cohort in self.cohorts]

    def after_step(self, counts: tuple[Any, list[int]]) -> None:
        if staged := self._staged:
            new = [from_pairs(self.dense[i], self.parameters[i]) for i in staged]
            internals.copy_all([self.parameters[i].detach() for i in staged], new)
        torch.autograd.graph.increment_version(self.parameters)
        self._counts[:] = counts[0]
        for cohort, done in zip(self.cohorts, counts[1], strict=True):
            cohort.done = done
        # This comes last, so that a first step that fails leaves no state behind.
        if self._published is None:
            self._publish()

    def _publish(self) -> None:
        """Put the views into `optimizer.state`, and record what `is_current` compares."""
        pairs = [
            (p, entry) for p, entry in zip(self.parameters, self._entries, strict=True) if entry
        ]
        self._owners = [p for p, _ in pairs]
        published = [self.optimizer.state[p] for p in self._owners]
        for state, (_, entry) in zip(published, pairs, strict=True):
            state.update(entry)
        self._dicts = [self.optimizer.state[p] for p, entry in pairs for _ in entry]
        self._keys = [key for _, entry in pairs for key in entry]
        self._tensors = [x for _, entry in pairs for x in entry.values()]
        self._watched = [*self.parameters, *self._tensors]
        self._addresses = list(map(Tensor.data_ptr, self._watched))
        self._published = published


def _is_writable(p: Tensor) -> bool:
    return p.is_contiguous() and is_aligned(p) and not (p.is_conj() or p.is_neg())


def _identity(parameters: Sequence[Tensor]) -> list[Any]:
    return [(id(p), p.dtype, p.shape, p.stride()) for p in parameters]


def _check(parameters: Sequence[Tensor]) -> None:
    if pair := overlapping({f"{list(p.shape)} ({i})": p for i, p in enumerate(parameters)}):
        reason = f"the parameters of shapes {pair[0]} and {pair[1]} share memory"
        raise UnsupportedError(reason, Source("TrainStep"), REMEDY)


def _arrange(
    optimizer: Optimizer, parameters: Sequence[Tensor], fused: bool
) -> tuple[list[Cohort], list[Bucket]]:
    groups = optimizer.param_groups
    group_of = {id(p): number for number, group in enumerate(groups) for p in group["params"]}
    alike: dict[tuple[Any, ...], list[int]] = {}
    for i, p in enumerate(parameters):
        done = steps_done(optimizer.state.get(p, {}))
        alike.setdefault((group_of[id(p)], done, p.dtype, p.device), []).append(i)
    cohorts = [Cohort(group, Rule.of(groups[group]), done) for group, done, *_ in alike]
    buckets = []
    for cohort, members in enumerate(alike.values()):
        sizes = {i: as_pairs(parameters[i]).numel() for i in members}
        for bucket in _fused_buckets(sizes, parameters[members[0]].is_cpu) if fused else ():
            buckets.append(Bucket(cohort, tuple(bucket), (sum(bucket.values()),)))
        for bucket in () if fused else _standard_buckets(sizes):
            size = sum(bucket.values())
            whole, rest = divmod(size, _PART_LENGTH) if parameters[members[0]].is_cpu else (0, size)
            parts = (_PART_LENGTH,) * whole + (rest,) * bool(rest or not whole)
            buckets.append(Bucket(cohort, tuple(bucket), parts))
    return cohorts, buckets


def _fused_buckets(sizes: dict[int, int], on_cpu: bool) -> list[dict[int, int]]:
    max_members, max_elements = (
        (_MAX_MEMBERS, math.inf) if on_cpu else (_MAX_GPU_MEMBERS, _MAX_GPU_ELEMENTS)
    )
    buckets: list[dict[int, int]] = []
    for i, size in sizes.items():
        if (
            not buckets
            or len(buckets[-1]) == max_members
            or sum(buckets[-1].values()) + size > max_elements
        ):
            buckets.append({})
        buckets[-1][i] = size
    return buckets


def _standard_buckets(sizes: dict[int, int]) -> list[dict[int, int]]:
    joined: list[dict[int, int]] = []
    alone = []
    for i, size in sizes.items():
        if size > _MAX_JOINED // 4:
            alone.append({i: size})
        elif joined and sum(joined[-1].values()) + size <= _MAX_JOINED:
            joined[-1][i] = size
        else:
            joined.append({i: size})
    return joined + alone
