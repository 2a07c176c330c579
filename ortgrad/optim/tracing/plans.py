"""An optimizer's step as few graphs as will do: one for each kind of parameter, where it can be."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from ortgrad.errors import Source, UnsupportedError
from ortgrad.graph.values import constant
from ortgrad.optim.torch_optimizers import REMEDY
from ortgrad.optim.tracing import places
from ortgrad.optim.tracing.branches import Step, explore
from ortgrad.optim.tracing.formulas import Formulas
from ortgrad.optim.tracing.places import GRADIENT, GROUP, PARAMETER, SHARED, STATE, Place
from ortgrad.optim.tracing.runs import Run, is_int, run_step
from ortgrad.optim.tracing.surroundings import Surroundings, is_stock

_OWN = (PARAMETER, GRADIENT, STATE)
# Ways through the branches, by the number of the condition, on which a split is checked.
_WAYS: list[Callable[[int], bool]] = [
    lambda n: True, lambda n: False, lambda n: n == 0, lambda n: n != 0, lambda n: n % 2 == 0,
]  # fmt: skip


class Part(NamedTuple):
    """A traced step, and what it is applied to: one parameter of one group, or else all."""

    step: Step
    parameter: int = 0
    group: int = 0

    def place(self, own: Place) -> Place:
        kind, number, *keys = own
        return kind, number + self.parameter * (kind in _OWN) + self.group * (kind == GROUP), *keys


class Planner:
    """The learning rate and the numbers in the state are inputs. So is any other that changes."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._surroundings = Surroundings(optimizer)
        self._counters: set[Hashable] = set()  # The step changes them.
        self._scheduled: set[Hashable] = set()  # Others have changed them.
        self._numbers: dict[Place, Any] = {}  # As they were at the last plan.
        self._steps: dict[Hashable, Step] = {}

    def signature(self, found: Mapping[Place, Any]) -> Hashable:
        """All that a plan depends on, of an optimizer with these contents."""
        signature: list[Any] = [*found, *self._surroundings.settings().items()]
        firsts: dict[int, Place] = {}  # One tensor in two places is one input.
        for place, x in found.items():
            if isinstance(x, Tensor):
                signature.append((x.dtype, x.shape, x.device, firsts.setdefault(id(x), place)))
            elif x is None or type(x) is bool:
                signature.append(x)
            elif places.is_number(x) and self._varies(place):
                signature.append((is_int(x), self._is_positive(place, x)))
            else:
                signature.append((type(x), x if places.is_constant(x) else id(x)))
        return tuple(signature)

    def plan(self, optimizer: Optimizer, gradients: Mapping[Tensor, Tensor]) -> list[Part]:
        found = places.contents(optimizer, gradients)
        floats = {at: x for at, x in found.items() if places.is_number(x) and not is_int(x)}
        floats = {at: x for at, x in floats.items() if not _always_varies(at)}
        moved = {_name(place) for place, x in floats.items() if self._numbers.get(place, x) != x}
        self._numbers, known = floats, self._scheduled
        self._scheduled = known | moved
        try:
            return self._plan(optimizer, gradients)
        except UnsupportedError as error:
            if self._scheduled != known:  # As constants they still work, at a trace for each value.
                self._scheduled = known
                return self.plan(optimizer, gradients)
            where = error.source or Source(type(optimizer).__name__)
            raise UnsupportedError(error.reason, where, REMEDY) from error.__cause__

    def _varies(self, place: Place) -> bool:
        name = _name(place)
        return _always_varies(place) or name in self._scheduled or name in self._counters

    def _is_positive(self, place: Place, x: Any) -> bool:
        return _name(place) in self._scheduled and _name(place) not in self._counters and x > 0

    def _plan(self, optimizer: Optimizer, gradients: Mapping[Tensor, Tensor]) -> list[Part]:
        if is_stock(type(optimizer)):
            return self._by_parameter(optimizer, gradients)
        try:
            parts = self._by_parameter(optimizer, gradients)
        except UnsupportedError:
            parts = []
        if parts and self._agrees(parts, optimizer, gradients):
            return parts
        return [Part(self._explore(optimizer, gradients))]

    def _by_parameter(self, optimizer: Optimizer, gradients: Mapping[Tensor, Tensor]) -> list[Part]:
        members = [
            (g, p) for g, group in enumerate(optimizer.param_groups) for p in group["params"]
        ]
        parts = []
        for i, (group, p) in enumerate(members):
            if p in gradients:
                alone = places.shadow(optimizer, only=(group, p))
                found = places.contents(alone, gradients)
                if self.signature(found) not in self._steps:
                    step = self._explore(alone, gradients)
                    self._steps[self.signature(found)] = step
                parts.append(Part(self._steps[self.signature(found)], i, group))
        return parts

    def _run(
        self,
        optimizer: Optimizer,
        gradients: Mapping[Tensor, Tensor],
        choose: Callable[[int], bool],
    ) -> Run:
        inputs = self._varies, self._is_positive
        return run_step(optimizer, gradients, *inputs, choose, self._surroundings)

    def _explore(self, optimizer: Optimizer, gradients: Mapping[Tensor, Tensor]) -> Step:
        """A number that the step itself changes becomes an input, and it is traced again."""
        found, counters = places.contents(optimizer, gradients), set[Hashable]()

        def run(choose: Callable[[int], bool]) -> Run:
            done = self._run(optimizer, gradients, choose)
            for place, (value, form) in done.results.items():
                counts = value and form in (int, float) and place[0] not in (STATE, SHARED)
                if counts and (place in found or constant(value) is None):
                    counters.add(_name(place))
            return done

        try:
            step = explore(run)
        except UnsupportedError:
            if counters <= self._counters:
                raise
        else:
            if counters <= self._counters:
                return step
        self._counters |= counters
        return self._explore(optimizer, gradients)

    def _agrees(
        self, parts: list[Part], optimizer: Optimizer, gradients: Mapping[Tensor, Tensor]
    ) -> bool:
        """Whether the whole step computes just what the parts do, each for its own parameter."""
        if any(place[0] not in _OWN for part in parts for place in part.step.results):
            return False
        table = Formulas({})
        options = [[_outcome(run, part.place, table) for run in part.step.runs] for part in parts]
        for way in _WAYS:
            decisions, results = _outcome(self._run(optimizer, gradients, way), tuple, table)
            taken = [[x for x in each if x[0] <= decisions] for each in options]
            if not all(taken) or {x for each in taken for x in each[0][1]} != results:
                return False
            if {x for each in taken for x in each[0][0]} != decisions:
                return False
            if not decisions:
                break
        return True


def _outcome(
    run: Run, placed: Callable[[Place], Place], table: Formulas
) -> tuple[set[Any], set[Any]]:
    """Its decisions and its results, in terms that any run of the same optimizer shares."""
    formula = Formulas({x: placed(place) for place, x in run.inputs.items()}, table).of
    decisions = {(formula(condition), way) for condition, way in run.decisions}
    results = {(placed(at), x and formula(x), form) for at, (x, form) in run.results.items()}
    return decisions, results


def _always_varies(place: Place) -> bool:
    return place[0] in (STATE, SHARED) or (place[0] == GROUP and place[2] == "lr")


def _name(place: Place) -> Hashable:
    """An option goes by the same name in every group."""
    return place[0], *place[2:]
