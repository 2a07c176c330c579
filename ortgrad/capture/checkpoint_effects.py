"""Side effects of a checkpointed function on Python state.

Eager repeats each side effect when it recomputes the function, and a captured graph does not. So
the function is captured only if a repeat would change nothing: it restores the state, overwrites it
without reading it, or fills a collection that this call of the model has created.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from ortgrad import dynamo_internals as dynamo

_Attribute = tuple[Any, str]


def allowing_effects(tx: Any, function: Any, *, reentrant: bool) -> Any:
    """A variable for `function` that returns its result, and then the tensors that it stored."""

    def traced(*args: Any, **kwargs: Any) -> Any:
        changes = _Changes(tx)
        with changes.recorded():
            result = function.call_function(tx, list(args), kwargs)
        stored = dynamo.computed_here(tx, changes.values())
        if torch.is_grad_enabled() or reentrant:
            if name := changes.unrepeatable(reentrant):
                dynamo.break_graph(f"a checkpoint's second run would change {name} again")
            if reentrant and stored:
                dynamo.break_graph("a reentrant checkpoint stores a tensor")
        return dynamo.tuple_of([result, *stored])

    return dynamo.function_of(traced)


class _Changes:
    """Records how the subgraph being traced changes objects from outside it."""

    def __init__(self, tx: Any) -> None:
        self._tx, self._tracer, self._scope = tx, tx.output.current_tracer, dynamo.scope()
        self._read: set[_Attribute] = set()
        self._before: dict[_Attribute, Any] = {}  # Only for attributes read before being written.
        self._after: dict[_Attribute, Any] = {}
        self._collections: dict[Any, None] = {}

    @contextlib.contextmanager
    def recorded(self) -> Iterator[None]:
        """Patch Dynamo for this block. It traces one frame at a time, so this is thread-safe."""
        watchers: dict[str, Callable[..., Any]] = {
            dynamo.READ_ATTRIBUTE: self._on_read,
            dynamo.STORE_ATTRIBUTE: self._on_store,
            dynamo.CHANGE_COLLECTION: self._on_change,
        }
        with contextlib.ExitStack() as stack:
            for path, watcher in watchers.items():
                owner, name = dynamo.locate(path)
                stack.enter_context(mock.patch.object(owner, name, _around(owner, name, watcher)))
            yield

    def values(self) -> list[Any]:
        return [*self._after.values(), *self._collections]

    def unrepeatable(self, reentrant: bool) -> str | None:
        """Describe some state that a second run would change again, or return None."""
        for (owner, name), before in self._before.items():
            if not dynamo.is_same(before, self._after[owner, name]):
                return f"the attribute {name}"
        for collection in self._collections:
            # A reentrant checkpoint is traced twice, which would fill a new collection twice.
            filled = dynamo.is_new(collection) and not reentrant
            if not (filled or dynamo.stays_empty(self._tx, collection)):
                return f"a {collection.python_type().__name__}"
        return None

    def _on_read(self, original: Callable[[], Any], owner: Any, name: str, *_: Any) -> Any:
        self._read.add((owner, name))
        return original()

    def _on_store(
        self, original: Callable[[], Any], owner: Any, name: str, value: Any, *_: Any
    ) -> Any:
        if not (self._is_outer(owner) and dynamo.is_object_or_cell(owner)):
            return original()
        if (owner, name) in self._read and (owner, name) not in self._after:
            self._before[owner, name] = dynamo.attribute(self._tx, owner, name)
        self._after[owner, name] = value
        return self._allowed(original)

    def _on_change(self, original: Callable[[], Any], collection: Any) -> Any:
        if not (self._is_outer(collection) and dynamo.is_collection(collection)):
            return original()
        self._collections[collection] = None
        return self._allowed(original)

    def _is_outer(self, variable: Any) -> bool:
        return variable.mutation_type is not None and variable.mutation_type.scope < self._scope

    def _allowed(self, change: Callable[[], Any]) -> Any:
        """Allow a side effect in this subgraph, but not in a nested one such as a `torch.cond`."""
        with mock.patch.object(self._tracer, "allow_side_effects_in_hop", True):
            return change()


def _around(owner: Any, name: str, watcher: Callable[..., Any]) -> Callable[..., Any]:
    original = getattr(owner, name)

    def method(effects: Any, *args: Any, **kwargs: Any) -> Any:
        return watcher(lambda: original(effects, *args, **kwargs), *args)

    return method
