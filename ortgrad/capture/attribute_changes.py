"""What a call changes in a module's Python attributes, and undoing it."""

from __future__ import annotations

import collections
import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from torch import nn

_CONTAINERS = (dict, list, set, collections.deque)


def attributes(module: nn.Module) -> dict[str, Any]:
    """Every attribute by its path, and every item of one that is a container."""
    found: dict[str, Any] = {}
    for prefix, layer in module.named_modules():
        for name, value in vars(layer).items():
            path = f"{prefix}.{name}".lstrip(".")
            if isinstance(value, _CONTAINERS):
                items = value.items() if isinstance(value, dict) else enumerate(value)
                found |= {f"{path}[{key!r}]": item for key, item in items}
            else:
                found[path] = value
    return found


def changed(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    """The new values of the attributes that differ."""

    def same(a: Any, b: Any) -> bool:
        return a is b or (type(a) is type(b) and isinstance(a, int | float | str) and a == b)

    return {k: value for k, value in after.items() if k not in before or not same(before[k], value)}


@contextlib.contextmanager
def undone(module: nn.Module) -> Iterator[None]:
    """Put back the module's attributes, which tracing may fill with tensors that have no data."""
    layers = [vars(layer) for layer in module.modules()]
    held = [value for layer in layers for value in layer.values() if isinstance(value, _CONTAINERS)]
    saved = [(container, copy.copy(container)) for container in (*layers, *held)]
    try:
        yield
    finally:
        for container, content in saved:
            if list(map(id, _items(container))) != list(map(id, _items(content))):
                container.clear()
                refill = getattr(container, "update", None) or container.extend  # type: ignore[union-attr]
                refill(content)


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)
