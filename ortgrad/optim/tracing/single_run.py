"""Tracing one run of an optimizer's step, along one path through its branches."""

from __future__ import annotations

import contextlib
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from onnx_ir import DataType, Value
from torch import Tensor
from torch.optim import Optimizer

from ortgrad import torch_internals as internals
from ortgrad.capture import python_random
from ortgrad.capture.memory import Memory
from ortgrad.capture.modes import Modes, restored
from ortgrad.capture.nodes import user_line
from ortgrad.capture.patches import patches
from ortgrad.capture.recorder import RecordingMode
from ortgrad.errors import Source, UnsupportedError
from ortgrad.graph import walk
from ortgrad.graph.values import tensor
from ortgrad.optim.torch_optimizers import KERNEL_OPTIONS, REMEDY
from ortgrad.optim.tracing import places, scalars
from ortgrad.optim.tracing.environment import StepEnvironment, is_stock
from ortgrad.optim.tracing.places import GRADIENT, PARAMETER, STATE, Place, describe_place
from ortgrad.optim.tracing.recorder import StepRecorder
from ortgrad.optim.tracing.scalars import Scalar
from ortgrad.optim.tracing.value_numbering import ValueNumbering

EDIT = "edit"
_RANDOM = "its step draws random numbers"


class Result(NamedTuple):
    """What a step leaves in a place.

    With a `value`, `form` is `int`, `float`, the device of a new tensor, or `EDIT` if the existing
    tensor is overwritten. Without one, `form` is the constant that is stored.
    """

    value: Value | None
    form: Any


class Run(NamedTuple):
    graph: ir.Graph
    inputs: dict[Place, Value]
    results: dict[Place, Result]
    decisions: list[tuple[Value, bool]]  # Each condition, and the branch that was followed.
    initial: dict[Place, Value]  # The value of each new state tensor when it was first stored.


def run_step(
    optimizer: Optimizer,
    gradients: Mapping[Tensor, Tensor],
    varies: Callable[[Place], bool],
    is_positive: Callable[[Place, Any], bool],
    choose: Callable[[int], bool],
    environment: StepEnvironment,
) -> Run:
    """Trace the step on a copy of the optimizer. Numbers are constants unless their place `varies`.

    The graph may assume that a number that `is_positive` stays so, since zero often turns an option
    off.
    """
    before, names = places.flatten(optimizer, gradients), dict[Value, Place]()
    recorder = StepRecorder(ValueNumbering(names), choose)
    placeholders: dict[Place, Any] = {}
    memories: dict[Place, Memory] = {}
    initial: dict[Place, Value] = {}
    with _errors_as_unsupported(optimizer), _tracing():
        for place, x in before.items():
            if isinstance(x, Tensor):
                if place[0] == GRADIENT:
                    x = recorder.add_placeholder(x, list(x.shape), requires_grad=False)
                    recorder.gradients[id(before[PARAMETER, place[1]])] = x
                memories[place] = recorder.view(recorder.lift(x)).memory
                names.setdefault(memories[place].value, place)
            elif places.is_number(x) and varies(place):
                value = tensor(walk.fresh_name("number"), DataType.DOUBLE, [])
                recorder.op.graph.inputs.append(value)
                names[value], sign = place, is_positive(place, x)
                placeholders[place] = Scalar(recorder, value, is_int=is_int(x), is_positive=sign)
            elif not places.is_constant(x):
                placeholders[place] = places.Opaque(place, type(x))
        clone = places.copy_optimizer(optimizer, lambda place, x: placeholders.get(place, x))
        _watch_state(clone, lambda place, x: initial.setdefault(place, recorder.value(x)))
        if any(map(is_stock, type(optimizer).__mro__[: -len(Optimizer.__mro__)])):
            for group in clone.param_groups:
                group.update({name: False for name in KERNEL_OPTIONS if name in group})
        start = places.flatten(clone, {})
        _step(clone, recorder, environment)
        if recorder.op.draws:
            raise UnsupportedError(_RANDOM)
        if not all(x in names for x in recorder.op.graph.inputs):
            raise UnsupportedError("its step uses a tensor that is not the optimizer's")
        results = _results(recorder, start, places.flatten(clone, {}), memories)
    inputs = {place: value for value, place in names.items()}
    return Run(recorder.op.graph, inputs, results, list(recorder.decisions.values()), initial)


def is_int(x: Any) -> bool:
    return hasattr(x, "__index__")


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    with restored(), torch.inference_mode(False), internals.fake_mode(), patches:
        Modes(True, tuple((kind, False, x) for kind, _, x in Modes.current().autocast)).apply()
        with internals.below_autograd():
            yield


@contextlib.contextmanager
def _errors_as_unsupported(optimizer: Optimizer) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        line = user_line("".join(traceback.format_tb(error.__traceback__)))
        detail = str(error).strip().partition("\n")[0]
        reason = f"its step cannot be traced ({type(error).__name__}: {detail})"
        if isinstance(error, UnsupportedError):
            reason = error.reason
            if error.source:
                reason, line = (
                    f"its step calls {error.source.operator}, and {reason}",
                    error.source.line,
                )
        raise UnsupportedError(reason, Source(type(optimizer).__name__, line), REMEDY) from error


def _step(clone: Optimizer, recorder: StepRecorder, environment: StepEnvironment) -> None:
    settings, parameters = environment.settings(), places.parameters_of(clone)
    with (
        python_random.watched() as drew,
        scalars.patched_builtins(environment.functions),
        recorder,
        RecordingMode(recorder),
    ):
        clone.step()
    if recorder.refusal:
        raise recorder.refusal
    if drew():
        raise UnsupportedError(_RANDOM)
    if changed := dict(environment.settings().items() ^ settings.items()):
        raise UnsupportedError(f"its step changes `{next(iter(changed))[1]}`, which is not its own")
    if list(map(id, places.parameters_of(clone))) != list(map(id, parameters)):
        raise UnsupportedError("its step changes which parameters it has")


def _watch_state(clone: Optimizer, record: Callable[[Place, Tensor], object]) -> None:
    """Call `record` with each tensor when it is first stored in a parameter's state."""
    numbers = {id(p): i for i, p in enumerate(places.parameters_of(clone))}

    class State(dict[Any, Any]):
        number: int

        def __setitem__(self, key: Any, x: Any) -> None:
            if key not in self and isinstance(x, Tensor):
                record((STATE, self.number, key), x)
            super().__setitem__(key, x)

    class States(defaultdict[Any, Any]):
        def __missing__(self, key: Any) -> Any:
            if id(key) not in numbers:
                return self.setdefault(key, {})
            self[key] = state = State()
            state.number = numbers[id(key)]
            return state

    existing, clone.state = clone.state, States(dict)
    for key, x in existing.items():
        if id(key) in numbers:
            clone.state[key].update(x)
        else:
            clone.state[key] = x


def _results(
    recorder: StepRecorder,
    before: dict[Place, Any],
    after: dict[Place, Any],
    memories: dict[Place, Memory],
) -> dict[Place, Result]:
    """What the step has changed, from the optimizer's contents before and after it."""
    for place in before.keys() - after.keys():
        raise UnsupportedError(f"its step deletes {describe_place(place)}")
    results: dict[Place, Result] = {}
    owners: dict[Memory, Place] = {}
    for place, x in after.items():
        old = before.get(place, places.Opaque)
        if place not in before and before.get(place[:-1]) is list:
            raise UnsupportedError(f"its step makes {describe_place(place[:-1])} longer")
        if type(x) is places.Opaque and x is old:
            continue
        if type(x) is not places.Opaque and isinstance(x, Tensor):
            view = recorder.view(fake := recorder.lift(x))
            in_place = view.memory is memories.get(place) and fake.shape == old.shape
            in_place = in_place and all(
                step.func.__name__.startswith(("detach", "alias")) for step in view.steps
            )
            other = owners.setdefault(view.memory, place)
            if other != place and not (in_place and view.memory is memories.get(other)):
                raise UnsupportedError(
                    f"{describe_place(place)} shares memory with {describe_place(other)}"
                )
            if place[0] == PARAMETER and (fake.shape, fake.dtype) != (old.shape, old.dtype):
                raise UnsupportedError("its step changes the shape or the type of a parameter")
            if other == place and (view.memory.edits or not in_place):
                edits = in_place or place[0] == PARAMETER
                results[place] = Result(recorder.value(fake), EDIT if edits else fake.device)
        elif x is old:
            continue
        elif type(x) is Scalar:
            results[place] = Result(x.value, x.__class__)
        elif type(x) is places.Opaque or not places.is_constant(x):
            raise UnsupportedError(
                f"its step keeps a {type(x).__name__} in {describe_place(place)}"
            )
        elif type(x) is type(old) and x == old:
            continue
        elif places.is_number(x):
            value = recorder.op.const(x, DataType.DOUBLE)
            results[place] = Result(value, int if is_int(x) else float)
        else:
            results[place] = Result(None, x)
    return results
