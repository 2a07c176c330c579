"""Value numbering: finding values, in one graph or several, that are computed in the same way."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import onnx_ir as ir
from onnx_ir import Value

from ortgrad.graph.values import attributes, produced_by

_TRANSPARENT = ("Identity", "StopGradient", "StraightThrough")


class ValueNumbering:
    """Gives the same number to values that are the same function of the same named inputs."""

    def __init__(self, names: Mapping[Value, Hashable], like: ValueNumbering | None = None) -> None:
        """With `like`, the two share a table, so that their numbers can be compared."""
        self.names = names
        self._numbers: dict[Hashable, int] = like._numbers if like else {}
        self._known: dict[Value | None, int] = {None: -1}

    def of(self, value: Value) -> int:
        pending, known = [value], self._known
        while pending:
            node = (x := pending[-1]).producer()
            operands = node.inputs[: 1 if produced_by(x, *_TRANSPARENT) else None] if node else ()
            if missing := [other for other in operands if other is not None and other not in known]:
                pending += missing
                continue
            pending.pop()
            if produced_by(x, *_TRANSPARENT):
                known[x] = known[operands[0]]
                continue
            formula: Hashable = "input", self.names.get(x, x)
            if node:
                attribute_keys = (
                    (name, _attribute_key(y)) for name, y in sorted(attributes(node).items())
                )
                formula = node.op_type, x.index(), *attribute_keys, *map(known.get, operands)
            known[x] = self._numbers.setdefault(formula, len(self._numbers))
        return known[value]


def _attribute_key(x: Any) -> Hashable:
    if isinstance(x, ir.TensorProtocol):
        return x.dtype, x.shape.dims, x.tobytes()
    return object() if isinstance(x, ir.Graph) else repr(x)
