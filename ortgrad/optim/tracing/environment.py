"""The functions that an optimizer's step may call, and the settings that they read outside it."""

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

_DEPTH = 3  # How many levels of nested objects are searched for settings.


def is_stock(thing: Any) -> bool:
    """Whether a class or function is defined in `torch.optim`."""
    return str(thing.__module__).startswith("torch.optim.")


class StepEnvironment:
    def __init__(self, optimizer: Optimizer) -> None:
        classes = [kind for kind in type(optimizer).__mro__ if kind not in Optimizer.__mro__]
        methods = [x for kind in classes for name, x in vars(kind).items() if name != "__init__"]
        pending = [*methods, *internals.optimizer_attributes(optimizer).values()]
        functions: dict[Any, set[str]] = {}
        while pending:
            function = _unwrapped(pending.pop())
            if function and function not in functions:
                functions[function] = names = set(_names(function.__code__))
                read = [*map(function.__globals__.get, names), *_closure(function).values()]
                pending += [x for x in map(_unwrapped, read) if _package(x) == _package(function)]
        # Each function's globals, and the names that it may read there.
        self.functions = [(function.__globals__, names) for function, names in functions.items()]
        self._user_functions = {
            function: sorted(functions[function])
            for function in functions
            if not _in_torch(function)
        }
        self._classes = [kind for kind in classes if not is_stock(kind)]
        self._names = set().union(*self._user_functions.values())
        self._attributes = vars(optimizer)

    def settings(self) -> dict[Place, Any]:
        """The constants in class attributes, globals, closures and objects. A graph embeds them."""
        namespaces = [dict(vars(kind)) for kind in self._classes]
        for function, names in self._user_functions.items():
            namespace = function.__globals__
            namespaces += [
                {name: namespace[name] for name in names if name in namespace},
                _closure(function),
            ]
        attributes = self._attributes.items()
        namespaces.append({k: x for k, x in attributes if k in self._names and _has_fields(x)})
        entries: dict[Place, Any] = {}
        for number, namespace in enumerate(namespaces):
            fields = {k: self._fields(x, _DEPTH) for k, x in namespace.items() if k[:2] != "__"}
            collect(entries, (number,), fields)
        return {place: x for place, x in entries.items() if is_constant(x)}

    def _fields(self, x: Any, depth: int) -> Any:
        """An object's fields: all for a namespace or dataclass, or else those named in the code."""
        if not (depth and _has_fields(x)):
            return x
        all_fields = isinstance(x, argparse.Namespace | types.SimpleNamespace)
        all_fields |= dataclasses.is_dataclass(x) and not isinstance(x, type)
        names = vars(x) if all_fields else sorted(self._names & vars(x).keys())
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


def _closure(function: types.FunctionType) -> dict[str, Any]:
    cells = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is empty.
            cells[name] = cell.cell_contents
    return cells


def _has_fields(x: Any) -> bool:
    library = isinstance(x, types.ModuleType) and x.__name__.partition(".")[0] == "torch"
    return hasattr(x, "__dict__") and not (library or isinstance(x, Tensor | Optimizer | dict))
