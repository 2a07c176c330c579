"""Listing what an object holds, with a name for each part."""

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
# Enough for a cache of layers that hold tensors. More would reach a trainer's data set.
_HOPS = 2


def named_parts(root: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """`root` and its parts, through modules, containers, closures and a few other objects.

    A tensor or a plain value is listed under each of its names, and anything else once.
    """
    seen: dict[int, tuple[int, Any]] = {}

    def visit(path: str, thing: Any, hops: int) -> Iterator[tuple[str, Any]]:
        if isinstance(thing, (Tensor, *PLAIN)):
            yield path.lstrip("."), thing
            return
        if id(thing) not in seen:
            yield path.lstrip("."), thing
        elif seen[id(thing)][0] >= hops:
            return
        seen[id(thing)] = hops, thing
        for suffix, part, cost in _parts(thing):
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
    """A dictionary whose keys are named as attributes."""

    def __init__(self, table: dict[str, Any]) -> None:
        self.table = table


def _parts(thing: Any) -> Iterator[tuple[str, Any, int]]:
    """Each part, with the suffix of its name and the hops that it takes to get there."""
    if isinstance(thing, Attributes):
        for key, part in list(thing.table.items()):
            yield (
                ("", Attributes(part), 0)
                if key in MODULE_REGISTRIES and isinstance(part, dict)
                else (f".{key}", part, 0)
            )
    elif isinstance(thing, dict):
        yield from ((f"[{key!r}]", part, 0) for key, part in list(thing.items()))
    elif isinstance(thing, list | tuple | deque):
        yield from ((f"[{index}]", part, 0) for index, part in enumerate(thing))
    elif isinstance(thing, nn.Module):
        yield "", Attributes(vars(thing)), 0
        yield from _globals(type(thing).forward)
    elif isinstance(thing, types.FunctionType) and _is_foreign(thing):
        cells = zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True)
        yield from ((f".{variable}", cell, 1) for variable, cell in cells)
        yield from _globals(thing)
    elif isinstance(thing, types.CellType):
        with contextlib.suppress(ValueError):  # It is empty.
            yield "", thing.cell_contents, 0
    elif isinstance(thing, types.MethodType):
        yield "", thing.__self__, 0
    elif isinstance(thing, functools.partial):
        yield "", (thing.func, thing.args, thing.keywords), 0
    elif isinstance(thing, types.SimpleNamespace) or (
        _is_foreign(type(thing)) and not isinstance(thing, type | types.ModuleType)
    ):
        yield "", Attributes(getattr(thing, "__dict__", {})), 1
        slots = (s for s in dir(type(thing)) if _is_slot(thing, s))
        yield from ((f".{slot}", getattr(thing, slot, None), 1) for slot in slots)


def _globals(function: Any) -> Iterator[tuple[str, Any, int]]:
    """The global tensors and modules that a function names."""
    function = inspect.unwrap(function)
    for name in _global_names(function.__code__) if inspect.isfunction(function) else ():
        if isinstance(found := function.__globals__.get(name), Tensor | nn.Module):
            yield f".{name}", found, 1


@functools.lru_cache(1024)
def _global_names(code: types.CodeType) -> tuple[str, ...]:
    own = [i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL"]
    inner = (const for const in code.co_consts if isinstance(const, types.CodeType))
    return tuple(dict.fromkeys([*own, *(name for part in inner for name in _global_names(part))]))


def _is_slot(thing: Any, name: str) -> bool:
    return isinstance(getattr(type(thing), name, None), types.MemberDescriptorType)


def _is_foreign(definition: Any) -> bool:
    """Queues, loggers and our own compiled graphs are no part of a model's state."""
    package = str(definition.__module__).partition(".")[0]
    return package == "__main__" or package not in (*sys.stdlib_module_names, "ortgrad")
