"""Saving the state of Python objects, tensors and random generators, and restoring it.

State is restored in place. Working on a deep copy would miss closures, and a wrapper's compiled
graphs would not apply to the copy.
"""

from __future__ import annotations

import functools
import operator
import random
import types
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ortgrad import torch_internals as internals
from ortgrad.capture.object_walk import Attributes, named_parts

Undo = Callable[[], object]


class Snapshot:
    """The state of all that `named_parts` reaches from `root`.

    Without `tensor_data`, it restores which tensor each attribute holds, but copies no tensor.
    """

    def __init__(self, root: Any, *, tensor_data: bool = True) -> None:
        parts = {id(part): part for _, part in named_parts(root)}.values()
        self.tensors = {id(x): SavedTensor(x) for x in parts if tensor_data and is_dense(x)}
        self._undo = [undo for part in parts if (undo := _restorer(part))]

    def restore(self) -> None:
        for saved in self.tensors.values():
            saved.restore()
        for undo in self._undo:
            undo()


def global_generators() -> list[Any]:
    """The default random generators of PyTorch, Python and NumPy, for a `Snapshot` to save."""
    return [torch.default_generator, *torch.cuda.default_generators, random, np.random]


def is_dense(obj: Any) -> bool:
    if not isinstance(obj, Tensor):
        return False
    return obj.layout == torch.strided and not (obj.is_nested or obj.is_meta)


class SavedTensor:
    """A tensor's storage, values, version counter and gradient."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.memory, self.value = tensor, tensor.data, tensor.detach().clone()
        self._version = internals.versions([tensor])[0]
        self._leaf, self._requires_grad = tensor.is_leaf, tensor.requires_grad
        self._grad = tensor.grad if tensor.is_leaf else None

    def restore(self) -> None:
        tensor = self.tensor
        if type(self.memory) is Tensor and _address(tensor) != _address(self.memory):
            tensor.data = self.memory
        if not identical(tensor, self.value):
            with torch.inference_mode(tensor.is_inference()):
                self.memory.copy_(self.value)
        # A pending backward pass checks the version.
        if internals.versions([tensor]) != [self._version]:
            internals.set_versions((tensor,), (self._version,))
        if self._leaf:
            if not tensor.is_leaf:
                tensor.detach_()
            tensor.requires_grad, tensor.grad = self._requires_grad, self._grad


def _address(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def identical(a: Tensor, b: Tensor) -> bool:
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return False
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())


def _restorer(obj: Any) -> Undo | None:
    """A function that restores the object's present state, or None if it has none to restore."""
    obj = obj.table if isinstance(obj, Attributes) else obj
    if isinstance(obj, dict):
        return functools.partial(_refill_dict, obj, dict(obj))
    if isinstance(obj, list | deque | set):
        return functools.partial(_refill, obj, list(obj))
    if isinstance(obj, types.CellType) and obj != types.CellType():
        return functools.partial(setattr, obj, "cell_contents", obj.cell_contents)
    if isinstance(obj, np.ndarray) and obj.flags.writeable and not isinstance(obj, np.memmap):
        return functools.partial(np.copyto, obj, obj.copy())
    if type(obj) in (torch.Generator, np.random.RandomState) or obj is np.random:
        return functools.partial(obj.set_state, obj.get_state())
    if isinstance(obj, np.random.Generator):
        return functools.partial(setattr, obj.bit_generator, "state", obj.bit_generator.state)
    if type(obj) is random.Random or obj is random:
        return functools.partial(obj.setstate, obj.getstate())
    return None


def _same(now: Iterable[Any], then: Iterable[Any]) -> bool:
    now, then = list(now), list(then)
    return len(now) == len(then) and all(map(operator.is_, now, then))


def _refill_dict(table: dict[Any, Any], saved: dict[Any, Any]) -> None:
    if not (_same(table, saved) and _same(table.values(), saved.values())):
        table.clear()
        for key, value in saved.items():
            table[key] = value


def _refill(items: Any, saved: list[Any]) -> None:
    if not _same(items, saved):
        items.clear()
        (items.update if isinstance(items, set) else items.extend)(saved)
