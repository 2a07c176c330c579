"""Reading, copying and writing an optimizer's contents, each item of which has a `Place`."""

from __future__ import annotations

import enum
import numbers
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ortgrad import torch_internals as internals
from ortgrad.errors import UnsupportedError

# The path to an item: a kind, the index of a parameter or group, and then any keys. An example is
# (STATE, 3, "exp_avg").
Place = tuple[Any, ...]
PARAMETER, GRADIENT, STATE, GROUP = "parameter", "gradient", "state", "group"
# SHARED is for entries of `optimizer.state` whose key is not a parameter.
ATTRIBUTE, SHARED = "attribute", "shared"
CONTAINERS = (dict, OrderedDict, list, tuple)
_CONSTANTS = (
    type(None), numbers.Number, str, bytes, type, enum.Enum, frozenset, torch.Size, torch.dtype,
    torch.device, types.FunctionType, types.BuiltinFunctionType,
)  # fmt: skip


def is_number(x: Any) -> bool:
    return isinstance(x, numbers.Real) and not isinstance(x, bool)


def is_constant(x: Any) -> bool:
    return isinstance(x, _CONSTANTS)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def flatten(optimizer: Optimizer, gradients: Mapping[Tensor, Tensor]) -> dict[Place, Any]:
    """Every item of the optimizer, by place. A container appears as its type, before its items."""
    entries: dict[Place, Any] = {}
    parameters, state = parameters_of(optimizer), optimizer.state
    for i, p in enumerate(parameters):
        entries[PARAMETER, i], entries[GRADIENT, i] = p, gradients.get(p)
        if not isinstance(entry := state.get(p, {}), dict):
            raise UnsupportedError(
                f"its state for a parameter is a {type(entry).__name__}, not a dict"
            )
        collect(entries, (STATE, i), entry)
    for i, group in enumerate(optimizer.param_groups):
        collect(entries, (GROUP, i), {**group, "params": len(group["params"])})
    collect(entries, (ATTRIBUTE, 0), internals.optimizer_attributes(optimizer))
    collect(entries, (SHARED, 0), _shared(optimizer))
    return entries


def collect(entries: dict[Place, Any], place: Place, container: Any) -> None:
    """Add the items of a nested container to `entries`, under `place`."""
    for key, x in _items(container):
        if type(x) in CONTAINERS:
            entries[*place, key] = type(x)
            collect(entries, (*place, key), x)
        else:
            entries[*place, key] = x


def _items(container: Any) -> Any:
    return container.items() if isinstance(container, dict) else enumerate(container)


def _shared(optimizer: Optimizer) -> dict[Any, Any]:
    return {key: x for key, x in optimizer.state.items() if not isinstance(key, Tensor)}


def copy_optimizer(
    optimizer: Optimizer,
    replace: Callable[[Place, Any], Any] = lambda _, x: x,
    only: tuple[int, Tensor] | None = None,
) -> Optimizer:
    """A copy of the optimizer with new containers, whose items have passed through `replace`.

    `only` is the index of a group and one of its parameters. The copy then has no others.
    """

    def copied(place: Place, container: Any) -> Any:
        items = [
            (key, (copied if type(x) in CONTAINERS else replace)((*place, key), x))
            for key, x in _items(container)
        ]
        return type(container)(items if isinstance(container, dict) else [x for _, x in items])

    clone, groups = internals.blank_optimizer(type(optimizer)), optimizer.param_groups
    vars(clone).update(copied((ATTRIBUTE, 0), internals.optimizer_attributes(optimizer)))
    groups = [{**groups[only[0]], "params": [only[1]]}] if only else groups
    clone.param_groups = [
        copied((GROUP, i), {**group, "params": None}) | {"params": list(group["params"])}
        for i, group in enumerate(groups)
    ]
    clone.state = defaultdict(dict, copied((SHARED, 0), _shared(optimizer)))
    for i, p in enumerate(parameters_of(clone)):
        if p in optimizer.state:
            clone.state[p] = copied((STATE, i), dict(optimizer.state[p]))
    return clone


def write(optimizer: Optimizer, entries: Mapping[Place, Any], place: Place, value: Any) -> None:
    """Store a value, or an empty container for a container's type. `entries` is from `flatten`."""
    kind, number, *keys = place
    if kind == STATE:
        owner = optimizer.state.setdefault(entries[PARAMETER, number], {})
    elif kind == GROUP:
        owner = optimizer.param_groups[number]
    else:
        owner = optimizer.state if kind == SHARED else vars(optimizer)
    _assign(owner, keys, value() if any(value is x for x in CONTAINERS) else value)


def _assign(container: Any, keys: list[Any], value: Any) -> Any:
    key, *rest = keys
    value = _assign(container[key], rest, value) if rest else value
    if isinstance(container, tuple):
        return (*container[:key], value, *container[key + 1 :])
    if isinstance(container, list):
        container[key : key + 1] = [value]
    else:
        container[key] = value
    return container


def describe_place(place: Place) -> str:
    """The place as an error message names it."""
    kind, _, *keys = place
    path = "".join(f"[{key!r}]" for key in keys[1:] if not isinstance(key, Tensor))
    if kind == ATTRIBUTE:
        return f"`self.{keys[0]}{path}`"
    return f"`{GROUP if kind == GROUP else STATE}[{keys[0]!r}]{path}`" if keys else f"a {kind}"


class Opaque:
    """A placeholder for an object whose changes cannot be traced. Any use of it raises."""

    def __init__(self, place: Place, kind: type) -> None:
        vars(self)["reason"] = f"its step uses {describe_place(place)}, which is a {kind.__name__}"

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise UnsupportedError(vars(self)["reason"])

    __getattr__ = __setattr__ = __call__ = __bool__ = __len__ = __iter__ = _refuse
    __getitem__ = __setitem__ = __contains__ = __eq__ = __hash__ = _refuse
    __class__ = property(_refuse)
