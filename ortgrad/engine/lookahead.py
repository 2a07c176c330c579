"""Computing a small model's gradients in the same run as its loss.

On a small graph, a second call into ONNX Runtime and the values passed to it cost as much as the
arithmetic. Once a loop has given a scalar loss the same cotangent a few times, the next forward
pass assumes that it will again. If it does not, backward recomputes what it needs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ortgrad.engine.derivation import Mask
from ortgrad.runtime.session import Session

_REPEATS = 2


class Guess(NamedTuple):
    session: Session  # From all inputs and the cotangent to all outputs, then the gradients.
    positions: list[int]  # The input that each gradient belongs to.
    cotangent: Tensor
    key: tuple[Mask, float]


class Lookahead:
    def __init__(self, fused: Callable[[Mask], tuple[Session, list[int]]]) -> None:
        self._fused = fused
        self._last: tuple[Mask, float] | None = None
        self._repeats = 0
        # A forward pass takes the guess and only a backward pass that fits it puts it back, so
        # forward passes with no backward waste one run at most.
        self.guess: Guess | None = None

    def observe(self, present: Mask, cotangent: Tensor) -> None:
        """Note a backward pass, from one scalar, that had no fitting guess."""
        key = present, cotangent.item()
        self._repeats = self._repeats + 1 if key == self._last else 1
        self._last = key
        if self._repeats >= _REPEATS:
            self._repeats = 0
            self.guess = Guess(*self._fused(present), cotangent.detach().clone(), key)
