"""Tracing the setup that libraries run at a model's first call: locks, hooks and flags."""

from __future__ import annotations

import _thread
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from ortgrad import dynamo_internals as dynamo

_TABLES = {
    nn.Module.register_forward_hook: (
        "_forward_hooks",
        "_forward_hooks_with_kwargs",
        "_forward_hooks_always_called",
    ),
    nn.Module.register_forward_pre_hook: ("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs"),
}
_NAMES = {name for names in _TABLES.values() for name in names}


class _Handle(RemovableHandle):
    """A traceable handle. PyTorch's counts ids in a class attribute, which Dynamo cannot follow."""

    def __init__(self, key: int, tables: tuple[dict[int, Any], ...]) -> None:
        self.id, self.tables = key, tables

    def remove(self) -> None:
        for table in self.tables:
            table.pop(self.id, None)

    def __reduce__(self) -> Any:
        return type(self), (self.id, self.tables)


def _register(
    key: int,
    tables: tuple[dict[int, Any], ...],
    hook: Callable[..., Any],
    *,
    prepend: bool = False,
    with_kwargs: bool = False,
    always_call: bool = False,
) -> _Handle:
    hooks = tables[0]
    later = list(hooks.items()) if prepend else []
    if later:
        hooks.clear()
    hooks[key] = hook
    hooks.update(later)
    for table, wanted in zip(tables[1:], (with_kwargs, always_call), strict=False):
        if wanted:
            table[key] = True
    return _Handle(key, tables)


def register_hook(function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Trace a call that registers a forward hook or pre-hook. Return None for any other call."""
    arguments = [*function.self_args(), *args]
    if function.fn not in _TABLES or not arguments or arguments[0].source is None:
        return None
    module, *rest = arguments
    tables = [dynamo.track_attribute(tx, module, name) for name in _TABLES[function.fn]]
    key = dynamo.constant(RemovableHandle(type("Table", (dict,), {})()).id)
    return dynamo.call_instead(tx, _register, [key, dynamo.tuple_of(tables), *rest], kwargs)


def read_hooks(original: Callable[..., Any], module: Any, tx: Any, name: str) -> Any:
    """Read a table of hooks. Dynamo assumes that it is fixed, and would miss a new hook."""
    if name in _NAMES and (table := dynamo.tracked(tx, vars(module.value).get(name))) is not None:
        return table
    return original(module, tx, name)


def enter_lock(tx: Any) -> None:
    """Skip a lock if its block sets a flag, and so runs only once. A graph cannot hold a lock."""
    if type(getattr(tx.stack[-1], "value", None)) not in (_thread.LockType, _thread.RLock):
        return
    before = dynamo.stored_attributes(tx)

    def leave() -> None:
        stored = dynamo.stored_attributes(tx).items()
        changed = [place for place, value in stored if before.get(place) is not value]
        if not any(dynamo.sets_flag(tx, *place) for place in changed):
            dynamo.break_graph("a lock that is taken at every call")

    tx.stack[-1] = dynamo.context_of(leave)
