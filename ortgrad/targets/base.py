"""The base class of targets: each is an ordered list of named passes."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from onnx_ir import Graph


class Role(enum.StrEnum):
    """What a graph computes."""

    FORWARD = "forward"
    BACKWARD = "backward"
    STEP = "step"  # Forward, backward and the optimizer's update.


class Pass(NamedTuple):
    """A named rewrite of a whole graph, and the roles of the graphs that it applies to."""

    name: str
    run: Callable[[Graph], object]
    roles: Collection[Role] = tuple(Role)


class Target:
    """Where a graph will run, as the passes that lower it for that runtime and device."""

    name: str

    def passes(self) -> Sequence[Pass]:
        raise NotImplementedError

    def lower(
        self,
        graph: Graph,
        role: Role = Role.FORWARD,
        after: Callable[[str, Graph], object] | None = None,
    ) -> None:
        """Rewrite the graph in place. `after` is called with each pass's name and its result."""
        for step in self.passes():
            if role in step.roles:
                step.run(graph)
                if after:
                    after(step.name, graph)
