"""Planning an optimizer's step: one graph for each kind of parameter, or else one for the whole."""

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
from ortgrad.optim.tracing.environment import StepEnvironment, is_stock
from ortgrad.optim.tracing.places import GRADIENT, GROUP, PARAMETER, SHARED, STATE, Place
from ortgrad.optim.tracing.single_run import Run, is_int, run_step
from ortgrad.optim.tracing.value_numbering import ValueNumbering

_PER_PARAMETER = (PARAMETER, GRADIENT, STATE)
# The paths on which a split by parameter is checked. Each maps a condition's index to its outcome.
_CHECKED_PATHS: list[Callable[[int], bool]] = [
    lambda n: True, lambda n: False, lambda n: n == 0, lambda n: n != 0, lambda n: n % 2 == 0,
]  # fmt: skip


class Part(NamedTuple):
    """A traced step, and what it applies to: one parameter of one group, or all parameters."""

    step: Step
    parameter: int = 0
    group: int = 0

    def place(self, local: Place) -> Place:
        """Convert a place in the traced step to a place in the whole optimizer."""
        kind, number, *keys = local
        return (
            kind,
            number + self.parameter * (kind in _PER_PARAMETER) + self.group * (kind == GROUP),
            *keys,
        )


class Planner:
    """Traces an optimizer's step, and decides which of its Python numbers are graph inputs.

    The learning rate and the numbers in the state always are. Any other becomes one when it
    changes.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._environment = StepEnvironment(optimizer)
        self._counters: set[Hashable] = set()  # The numbers that the step itself changes.
        self._scheduled: set[Hashable] = set()  # The numbers that changed between steps.
        self._numbers: dict[Place, Any] = {}  # The other floats, as they were at the last plan.
        self._steps: dict[Hashable, Step] = {}

    def signature(self, entries: Mapping[Place, Any]) -> Hashable:
        """A key of everything that a plan depends on, for an optimizer with these contents."""
        signature: list[Any] = [*entries, *self._environment.settings().items()]
        first_places: dict[int, Place] = {}  # One tensor in two places is one input.
        for place, x in entries.items():
            if isinstance(x, Tensor):
                signature.append(
                    (x.dtype, x.shape, x.device, first_places.setdefault(id(x), place))
                )
            elif x is None or type(x) is bool:
                signature.append(x)
            elif places.is_number(x) and self._varies(place):
                signature.append((is_int(x), self._is_positive(place, x)))
            else:
                signature.append((type(x), x if places.is_constant(x) else id(x)))
        return tuple(signature)

    def plan(self, optimizer: Optimizer, gradients: Mapping[Tensor, Tensor]) -> list[Part]:
        entries = places.flatten(optimizer, gradients)
        floats = {at: x for at, x in entries.items() if places.is_number(x) and not is_int(x)}
        floats = {at: x for at, x in floats.items() if not _always_varies(at)}
        changed = {_name(place) for place, x in floats.items() if self._numbers.get(place, x) != x}
        self._numbers, known = floats, self._scheduled
        self._scheduled = known | changed
        try:
            return self._plan(optimizer, gradients)
        except UnsupportedError as error:
            # The changed numbers can still be constants, at the cost of a trace for each value.
            if self._scheduled != known:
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
                single = places.copy_optimizer(optimizer, only=(group, p))
                entries = places.flatten(single, gradients)
                if self.signature(entries) not in self._steps:
                    step = self._explore(single, gradients)
                    self._steps[self.signature(entries)] = step
                parts.append(Part(self._steps[self.signature(entries)], i, group))
        return parts

    def _run(
        self,
        optimizer: Optimizer,
        gradients: Mapping[Tensor, Tensor],
        choose: Callable[[int], bool],
    ) -> Run:
        inputs = self._varies, self._is_positive
        return run_step(optimizer, gradients, *inputs, choose, self._environment)

    def _explore(self, optimizer: Optimizer, gradients: Mapping[Tensor, Tensor]) -> Step:
        """Trace every path. If the step changes a number, make that an input and trace again."""
        entries, counters = places.flatten(optimizer, gradients), set[Hashable]()

        def run(choose: Callable[[int], bool]) -> Run:
            result = self._run(optimizer, gradients, choose)
            for place, (value, form) in result.results.items():
                counts = value and form in (int, float) and place[0] not in (STATE, SHARED)
                if counts and (place in entries or constant(value) is None):
                    counters.add(_name(place))
            return result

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
        """Whether the whole step computes exactly what the parts do, each for its own parameter."""
        if any(place[0] not in _PER_PARAMETER for part in parts for place in part.step.results):
            return False
        table = ValueNumbering({})
        options = [[_outcome(run, part.place, table) for run in part.step.runs] for part in parts]
        for path in _CHECKED_PATHS:
            decisions, results = _outcome(self._run(optimizer, gradients, path), tuple, table)
            taken = [[x for x in each if x[0] <= decisions] for each in options]
            if not all(taken) or {x for each in taken for x in each[0][1]} != results:
                return False
            if {x for each in taken for x in each[0][0]} != decisions:
                return False
            if not decisions:
                break
        return True


def _outcome(
    run: Run, placed: Callable[[Place], Place], table: ValueNumbering
) -> tuple[set[Any], set[Any]]:
    """A run's decisions and results, as value numbers that are comparable across runs."""
    number_of = ValueNumbering({x: placed(place) for place, x in run.inputs.items()}, table).of
    decisions = {(number_of(condition), outcome) for condition, outcome in run.decisions}
    results = {(placed(at), x and number_of(x), form) for at, (x, form) in run.results.items()}
    return decisions, results


def _always_varies(place: Place) -> bool:
    return place[0] in (STATE, SHARED) or (place[0] == GROUP and place[2] == "lr")


def _name(place: Place) -> Hashable:
    """The place without its index, so that an option has the same name in every group."""
    return place[0], *place[2:]
