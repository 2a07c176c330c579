"""The code that an optimizer's step may run, and what that reads from outside the optimizer."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import inspect
import types
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ortgrad import torch_internals as internals
from ortgrad.optim.tracing.places import Place, collect, is_constant

_DEPTH = 3  # How many objects deep a setting is looked for.


def is_stock(thing: Any) -> bool:
    return str(thing.__module__).startswith("torch.optim.")


class Surroundings:
    def __init__(self, optimizer: Optimizer) -> None:
        classes = [kind for kind in type(optimizer).__mro__ if kind not in Optimizer.__mro__]
        methods = [x for kind in classes for name, x in vars(kind).items() if name != "__init__"]
        pending = [*methods, *internals.optimizer_attributes(optimizer).values()]
        found: dict[Any, set[str]] = {}
        while pending:
            function = _unwrapped(pending.pop())
            if function and function not in found:
                found[function] = names = set(_names(function.__code__))
                read = [*map(function.__globals__.get, names), *_enclosed(function).values()]
                pending += [x for x in map(_unwrapped, read) if _package(x) == _package(function)]
        # Each function's globals, and the names that it may read there.
        self.functions = [(function.__globals__, names) for function, names in found.items()]
        self._own = {
            function: sorted(found[function]) for function in found if not _in_torch(function)
        }
        self._classes = [kind for kind in classes if not is_stock(kind)]
        self._names = set().union(*self._own.values())
        self._attributes = vars(optimizer)

    def settings(self) -> dict[Place, Any]:
        """The constants in class attributes, globals, closures and objects. A graph fixes them."""
        spaces = [dict(vars(kind)) for kind in self._classes]
        for function, names in self._own.items():
            space = function.__globals__
            spaces += [{name: space[name] for name in names if name in space}, _enclosed(function)]
        held = self._attributes.items()
        spaces.append({k: x for k, x in held if k in self._names and _has_fields(x)})
        found: dict[Place, Any] = {}
        for number, space in enumerate(spaces):
            fields = {k: self._fields(x, _DEPTH) for k, x in space.items() if k[:2] != "__"}
            collect(found, (number,), fields)
        return {place: x for place, x in found.items() if is_constant(x)}

    def _fields(self, x: Any, depth: int) -> Any:
        """An object as a dict: all of a namespace or a dataclass, and of another what is named."""
        if not (depth and _has_fields(x)):
            return x
        whole = isinstance(x, argparse.Namespace | types.SimpleNamespace)
        whole |= dataclasses.is_dataclass(x) and not isinstance(x, type)
        names = vars(x) if whole else sorted(self._names & vars(x).keys())
        return {name: self._fields(vars(x)[name], depth - 1) for name in names}


def _unwrapped(x: Any) -> types.FunctionType | None:
    if type(x) in (staticmethod, classmethod):
        x = x.__func__
    x = inspect.unwrap(x) if type(x) is types.FunctionType else None
    return x if type(x) is types.FunctionType else None


def _package(function: Any) -> str | None:
    if function is None:
        return None
    module = str(function.__module__)
    return module if _in_torch(function) else module.partition(".")[0]


def _in_torch(function: Any) -> bool:
    return str(function.__module__).startswith("torch.")


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names(inner)


def _enclosed(function: types.FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is empty.
            found[name] = cell.cell_contents
    return found


def _has_fields(x: Any) -> bool:
    library = isinstance(x, types.ModuleType) and x.__name__.partition(".")[0] == "torch"
    return hasattr(x, "__dict__") and not (library or isinstance(x, Tensor | Optimizer | dict))
