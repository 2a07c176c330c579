"""The global modes that a captured graph switches as it runs: grad mode and autocast."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import fx

from ortgrad.torch_internals import ENTER_AUTOCAST, EXIT_AUTOCAST, SET_GRAD_ENABLED

T = TypeVar("T")
SWITCHES = (SET_GRAD_ENABLED, ENTER_AUTOCAST, EXIT_AUTOCAST)
_DEVICE_TYPES = ("cpu", "cuda")


@dataclass(frozen=True)
class Modes:
    grad: bool
    autocast: tuple[tuple[str, bool, torch.dtype], ...]

    @classmethod
    def current(cls) -> Modes:
        autocast = (
            (kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind))
            for kind in _DEVICE_TYPES
        )
        return cls(torch.is_grad_enabled(), tuple(autocast))

    def apply(self) -> None:
        torch.set_grad_enabled(self.grad)
        for kind, enabled, dtype in self.autocast:
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)


@contextlib.contextmanager
def restored() -> Iterator[None]:
    """Restore the current modes when the block ends."""
    before = Modes.current()
    try:
        yield
    finally:
        before.apply()


def outside_capture(function: Callable[[], T]) -> T:
    """Call `function` in a new thread, where none of the capture's thread-local modes is on."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def modes_by_node(nodes: Iterable[fx.Node]) -> dict[fx.Node, Modes]:
    """The modes in force when each node starts."""
    modes = {}
    entered: dict[Any, Any] = {}
    with restored():
        for node in nodes:
            modes[node] = Modes.current()
            if node.target is SET_GRAD_ENABLED:
                torch.set_grad_enabled(bool(node.args[0]))
            elif node.target is ENTER_AUTOCAST:
                entered[node] = ENTER_AUTOCAST(*node.args)
            elif node.target is EXIT_AUTOCAST and node.args[0] in entered:
                EXIT_AUTOCAST(entered.pop(node.args[0]))
        for context in reversed(entered.values()):
            EXIT_AUTOCAST(context)
    return modes
