"""Walking the Python objects that a module or an argument holds, with a path for each."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import sys
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ortgrad.torch_internals import MODULE_REGISTRIES

PLAIN = (bool, int, float, complex, str, type(None))
# How many ordinary objects or closures a path may pass through. Two reach a key-value cache whose
# layers hold tensors. More would reach a trainer's data set.
_HOPS = 2


def named_parts(root: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield `root` and its parts with their paths, through modules, containers and closures.

    A tensor or a plain value is listed under each of its paths, and anything else only once.
    """
    seen: dict[int, tuple[int, Any]] = {}

    def visit(path: str, obj: Any, hops: int) -> Iterator[tuple[str, Any]]:
        if isinstance(obj, (Tensor, *PLAIN)):
            yield path.lstrip("."), obj
            return
        if id(obj) not in seen:
            yield path.lstrip("."), obj
        elif seen[id(obj)][0] >= hops:
            return
        seen[id(obj)] = hops, obj
        for suffix, part, cost in _parts(obj):
            if cost <= hops:
                yield from visit(path + suffix, part, hops - cost)

    return visit(name, root, _HOPS)


def named_leaves(root: Any) -> dict[str, Any]:
    """The tensors and plain values that `root` holds, by their paths."""
    return {path: x for path, x in named_parts(root) if isinstance(x, (Tensor, *PLAIN))}


def changed_leaves(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    """Of two results of `named_leaves`, the entries of `after` that are new or were replaced."""

    def same(a: Any, b: Any) -> bool:
        return a is b or (type(a) is type(b) and isinstance(a, PLAIN) and a == b)

    return {path: x for path, x in after.items() if path not in before or not same(before[path], x)}


class Attributes:
    """An object's `__dict__`, whose keys are written as `.key` in a path."""

    def __init__(self, table: dict[str, Any]) -> None:
        self.table = table


def _parts(obj: Any) -> Iterator[tuple[str, Any, int]]:
    """Yield each direct part, with the suffix of its path and the hops that it costs to reach."""
    if isinstance(obj, Attributes):
        for key, part in list(obj.table.items()):
            yield (
                ("", Attributes(part), 0)
                if key in MODULE_REGISTRIES and isinstance(part, dict)
                else (f".{key}", part, 0)
            )
    elif isinstance(obj, dict):
        yield from ((f"[{key!r}]", part, 0) for key, part in list(obj.items()))
    elif isinstance(obj, list | tuple | deque):
        yield from ((f"[{index}]", part, 0) for index, part in enumerate(obj))
    elif isinstance(obj, nn.Module):
        yield "", Attributes(vars(obj)), 0
        yield from _globals(type(obj).forward)
    elif isinstance(obj, types.FunctionType) and _is_user_code(obj):
        cells = zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True)
        yield from ((f".{variable}", cell, 1) for variable, cell in cells)
        yield from _globals(obj)
    elif isinstance(obj, types.CellType):
        with contextlib.suppress(ValueError):  # The cell is empty.
            yield "", obj.cell_contents, 0
    elif isinstance(obj, types.MethodType):
        yield "", obj.__self__, 0
    elif isinstance(obj, functools.partial):
        yield "", (obj.func, obj.args, obj.keywords), 0
    elif isinstance(obj, types.SimpleNamespace) or (
        _is_user_code(type(obj)) and not isinstance(obj, type | types.ModuleType)
    ):
        yield "", Attributes(getattr(obj, "__dict__", {})), 1
        slots = (s for s in dir(type(obj)) if _is_slot(obj, s))
        yield from ((f".{slot}", getattr(obj, slot, None), 1) for slot in slots)


def _globals(function: Any) -> Iterator[tuple[str, Any, int]]:
    """The global tensors and modules that a function refers to."""
    function = inspect.unwrap(function)
    for name in _global_names(function.__code__) if inspect.isfunction(function) else ():
        if isinstance(value := function.__globals__.get(name), Tensor | nn.Module):
            yield f".{name}", value, 1


@functools.lru_cache(1024)
def _global_names(code: types.CodeType) -> tuple[str, ...]:
    direct = [i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL"]
    inner = (const for const in code.co_consts if isinstance(const, types.CodeType))
    return tuple(
        dict.fromkeys([*direct, *(name for part in inner for name in _global_names(part))])
    )


def _is_slot(obj: Any, name: str) -> bool:
    return isinstance(getattr(type(obj), name, None), types.MemberDescriptorType)


def _is_user_code(definition: Any) -> bool:
    """Whether this class or function is from neither the standard library nor ortgrad.

    Queues, loggers and compiled graphs are not part of a model's state.
    """
    package = str(definition.__module__).partition(".")[0]
    return package == "__main__" or package not in (*sys.stdlib_module_names, "ortgrad")
