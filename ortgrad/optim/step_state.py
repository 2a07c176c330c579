"""An optimizer's tensors, laid out so that one graph can update them where they lie."""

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
from ortgrad.ops.updates import Rule
from ortgrad.optim.aliasing import overlapping
from ortgrad.optim.torch_optimizers import REMEDY, steps_done
from ortgrad.runtime.cuda import is_aligned
from ortgrad.runtime.session import make_plain

# For an update in one pass: how many parameters one node takes. A GPU's kernel has 4 KB for its
# arguments, and its trial against the standard body needs many copies of its elements.
_MOST_MEMBERS, _MOST_ON_A_GPU, _MOST_ELEMENTS_ON_A_GPU = 256, 128, 2**25
# For an update of standard operators. Small parameters share their nodes, each of which costs as
# much as a few thousand elements.
_JOINED = 2**14
# On the CPU a larger one is cut, so that the update's temporaries stay in the cache.
_CUT = 2**19


class Bucket(NamedTuple):
    """Parameters that are updated as one vector, or one that is updated in parts."""

    cohort: int
    members: tuple[int, ...]  # Positions among the parameters.
    parts: tuple[int, ...]  # The lengths of the parts.


class Cohort:
    """The parameters of one group that have had equally many steps."""

    def __init__(self, group: int, rule: Rule, done: int) -> None:
        self.group, self.rule, self.done = group, rule, done


class StepState:
    """The optimizer's own state becomes views of the buckets, so both always see the same."""

    def __init__(self, optimizer: Optimizer, parameters: Sequence[Tensor], fused: bool) -> None:
        _check(parameters)
        self.optimizer, self.parameters = optimizer, list(parameters)
        self.cohorts, self.buckets = _arrange(optimizer, parameters, fused)
        # The graph's memory for each parameter: its own, unless a kernel cannot take that. As in
        # torch.optim, a complex one is updated as pairs of reals.
        self._staged = [i for i, p in enumerate(parameters) if not _is_writable(p)]
        self.dense = [
            as_pairs(p.detach() if _is_writable(p) else make_plain(p)) for p in parameters
        ]
        self._identity = _identity(parameters)
        known = [optimizer.state.get(p, {}) for p in parameters]
        self._steps = torch.tensor([float(state.get("step", 0)) for state in known], device="cpu")
        self._counts, self._version = self._steps.numpy(), internals.versions([self._steps])
        self._entries: list[dict[str, Tensor]] = [{} for _ in parameters]
        # What the graph overwrites, and which of those it reads besides the parameters.
        self.vectors, self.inputs = list[Tensor](), list[Tensor]()
        for bucket in self.buckets:
            vectors = list(self._vectors(bucket, known))
            self.vectors += vectors
            self.inputs += vectors[len(bucket.members) * (len(bucket.parts) == 1) :]
        self._published: list[dict[str, Any]] | None = None

    def _vectors(self, bucket: Bucket, known: list[dict[str, Any]]) -> Iterator[Tensor]:
        """The parameters or parts, then each slot's parts."""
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
                if known[i].get(slot) is not None:
                    view.copy_(known[i][slot].detach())
            yield from vector.split(bucket.parts)

    def is_for(self, parameters: Sequence[Tensor]) -> bool:
        return _identity(parameters) == self._identity

    def is_current(self) -> bool:
        """Whether nobody has moved a parameter, replaced the state or stepped the optimizer."""
        if self._published is None or internals.versions([self._steps]) != self._version:
            return False
        held = list(map(self.optimizer.state.get, self._owners))
        return (
            all(map(operator.is_, held, self._published))
            and all(map(operator.is_, map(dict.get, self._dicts, self._keys), self._tensors))
            and list(map(Tensor.data_ptr, self._watched)) == self._addresses
        )

    def before_step(self) -> None:
        if staged := self._staged:
            present = [as_pairs(self.parameters[i].detach()) for i in staged]
            internals.copy_all([self.dense[i] for i in staged], present)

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
        if self._published is None:  # Only now, so that a first step that fails leaves no trace.
            self._publish()

    def _publish(self) -> None:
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
    homes = {id(p): number for number, group in enumerate(groups) for p in group["params"]}
    alike: dict[tuple[Any, ...], list[int]] = {}
    for i, p in enumerate(parameters):
        done = steps_done(optimizer.state.get(p, {}))
        alike.setdefault((homes[id(p)], done, p.dtype, p.device), []).append(i)
    cohorts = [Cohort(group, Rule.of(groups[group]), done) for group, done, *_ in alike]
    buckets = []
    for cohort, members in enumerate(alike.values()):
        sizes = {i: as_pairs(parameters[i]).numel() for i in members}
        for run in _fused_runs(sizes, parameters[members[0]].is_cpu) if fused else ():
            buckets.append(Bucket(cohort, tuple(run), (sum(run.values()),)))
        for run in () if fused else _runs(sizes):
            size = sum(run.values())
            whole, rest = divmod(size, _CUT) if parameters[members[0]].is_cpu else (0, size)
            parts = (_CUT,) * whole + (rest,) * bool(rest or not whole)
            buckets.append(Bucket(cohort, tuple(run), parts))
    return cohorts, buckets


def _fused_runs(sizes: dict[int, int], on_cpu: bool) -> list[dict[int, int]]:
    most, room = (_MOST_MEMBERS, math.inf) if on_cpu else (_MOST_ON_A_GPU, _MOST_ELEMENTS_ON_A_GPU)
    runs: list[dict[int, int]] = []
    for i, size in sizes.items():
        if not runs or len(runs[-1]) == most or sum(runs[-1].values()) + size > room:
            runs.append({})
        runs[-1][i] = size
    return runs


def _runs(sizes: dict[int, int]) -> list[dict[int, int]]:
    joined: list[dict[int, int]] = []
    alone = []
    for i, size in sizes.items():
        if size > _JOINED // 4:
            alone.append({i: size})
        elif joined and sum(joined[-1].values()) + size <= _JOINED:
            joined[-1][i] = size
        else:
            joined.append({i: size})
    return joined + alone
