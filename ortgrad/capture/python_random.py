"""Detecting that a call draws from one of Python's or NumPy's random generators."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import functools
import inspect
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from ortgrad.capture.patches import Patches

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator)
# These have generators of their own, whose draws never reach a model's result.
_LIBRARIES = {"torch", "numpy", "sympy", "ortgrad", *sys.stdlib_module_names}
_ATOMS = (str, bytes, int, float, type(None))
_entropy = contextvars.ContextVar[list[None] | None]("entropy", default=None)


@contextlib.contextmanager
def watched(*roots: Any) -> Iterator[Callable[[], bool]]:
    """Yield a function that says whether a generator reachable from `roots` has been used.

    The global generators always count, and so does any that the operating system seeds in the
    block.
    """
    generators = [random, np.random, *_reachable(roots)]
    before, reads = list(map(_state, generators)), list[None]()
    token = _entropy.set(reads)
    try:
        with _patches:
            yield lambda: bool(reads) or list(map(_state, generators)) != before
    finally:
        _entropy.reset(token)


def _state(generator: Any) -> Any:
    if generator is np.random:
        return pickle.dumps(np.random.get_state(legacy=False))
    if isinstance(generator, random.SystemRandom):
        return None
    is_stdlib = generator is random or isinstance(generator, random.Random)
    return generator.getstate() if is_stdlib else pickle.dumps(generator)


def _reachable(roots: Iterable[Any]) -> Iterator[Any]:
    seen, pending = dict[int, Any](), list(roots)
    while pending:
        value = pending.pop()
        if type(value) not in _ATOMS and id(value) not in seen:
            seen[id(value)] = value
            if issubclass(type(value), _GENERATORS):
                yield value
            else:
                pending += _parts(value)


def _parts(value: Any) -> list[Any]:
    """The objects that a value refers to, found without running any of its code."""
    kind = type(value)
    if issubclass(kind, types.ModuleType):
        return []  # Only the names that a function uses are followed.
    if kind is types.FunctionType:
        return _parts_of_function(value)
    if issubclass(kind, type):
        return [] if _in_library(value.__module__) else [*vars(value).values(), *value.__bases__]
    parts: list[Any] = [kind]
    if issubclass(kind, dict):
        parts += dict.values(value)
    elif issubclass(kind, list | tuple | set | frozenset | collections.deque):
        parts += value
    elif kind is functools.partial:
        parts += value.func, value.args, value.keywords
    elif kind is property:
        parts.append(value.fget)
    elif inspect.isroutine(value) or kind in (staticmethod, classmethod):
        parts += getattr(value, "__self__", None), getattr(value, "__func__", None)
    if not _in_library(kind.__module__) or kind.__module__.startswith(("torch.nn", "types")):
        with contextlib.suppress(AttributeError):
            parts.append(object.__getattribute__(value, "__dict__"))
    return parts


def _parts_of_function(function: types.FunctionType) -> list[Any]:
    parts: list[Any] = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It is empty.
            parts.append(cell.cell_contents)
    if not _in_library(function.__globals__.get("__name__")):
        names = set(_names(function.__code__))
        parts += map(function.__globals__.get, names)
        modules = [x for x in parts if type(x) is types.ModuleType and not _in_library(x.__name__)]
        parts += [vars(module).get(name) for module in modules for name in names]
    return parts


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names(inner)


def _in_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _note_entropy() -> None:
    """Record a read of system entropy, unless a library or an import made it for its own use."""
    reads, frame = _entropy.get(), inspect.currentframe()
    callers = []
    while reads is not None and frame is not None:
        callers.append(str(frame.f_globals.get("__name__")).partition(".")[0])
        frame = frame.f_back
    first = next((name for name in callers[2:] if name not in ("random", "secrets", "numpy")), None)
    inner = callers[2 : callers.index("ortgrad", 2)] if "ortgrad" in callers[2:] else callers
    if reads is not None and not _in_library(first) and "importlib" not in inner:
        reads.append(None)


def _install(undo: contextlib.ExitStack) -> None:
    """Watch both sources of entropy: `Random.seed(None)`, and `_urandom` (NumPy, SystemRandom)."""
    seed, urandom = random.Random.seed, vars(random)["_urandom"]

    def seeding(self: Any, a: Any = None, *args: Any, **kwargs: Any) -> None:
        if a is None:
            _note_entropy()
        seed(self, a, *args, **kwargs)

    def reading(size: int) -> bytes:
        _note_entropy()
        return urandom(size)

    for owner, name, function in ((random.Random, "seed", seeding), (random, "_urandom", reading)):
        undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, function)


_patches = Patches(_install)
