"""The result of a check, and how it is displayed."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ortgrad.display import Displayed, Table, plural
from ortgrad.errors import Source

if TYPE_CHECKING:  # That module imports PyTorch, which checking an ONNX file does not need.
    from ortgrad.module.report import KernelReport

_MAX_ROWS = 20
STANDARD_KERNELS_HINT = 'It agrees with kernels="standard", so pass that to the wrapper.'


@dataclass(frozen=True)
class Row:
    """One tensor compared with its reference.

    Attributes:
        kind: "output", "gradient", "buffer", or "state" for another tensor that the call changed.
        name: its name in the module, among the arguments or in the output.
        error: the largest difference, as a fraction of the reference's largest element.
        allowed: the error that rounding explains.
        note: what else differs, such as a shape.
    """

    kind: str
    name: str
    error: float
    allowed: float
    note: str = ""

    @property
    def ok(self) -> bool:
        """Whether the error is allowed."""
        return self.error <= self.allowed

    def __str__(self) -> str:
        return f"{self.kind}{' of' * (self.kind == 'gradient')} {self.name}".rstrip()


@dataclass(frozen=True)
class Culprit:
    """The first operator whose results differ.

    Attributes:
        operator: its name, as the model has it.
        line: the file and line that call it, or the name of its node in an ONNX model.
        module: the submodule that it is in.
        differs: "output" or "gradient".
        error: the size of the difference, as in `Row`.
        templates: the gradient templates that it uses, if the gradient differs. Yours come first.
        kernel: the generated kernel that it is in, if the results agree on standard kernels.
    """

    operator: str
    line: str
    module: str
    differs: str
    error: float
    templates: tuple[str, ...] = ()
    kernel: KernelReport | None = None

    def __str__(self) -> str:
        place = f"{Source(self.operator, self.line)}{f', in {self.module}' * bool(self.module)}"
        by = f" by {self.error:.1e}" if math.isfinite(self.error) else ""
        text = f"The first operator that differs is {place}: "
        text += f"its {self.differs} is off{by}."
        if kernel := self.kernel:
            text += (
                f"\nThe fault is in a generated kernel: the {kernel.kind} kernel of the "
                f"{kernel.graph} graph that takes {' '.join(kernel.nodes)}, from {kernel.source}."
                f"\n{STANDARD_KERNELS_HINT}"
            )
        return "\n".join([text, *(f"It uses {template}." for template in self.templates)])


@dataclass(frozen=True, repr=False)
class CheckResult(Displayed):
    """True if everything agrees. It prints as a table, and shows as one in a notebook.

    Attributes:
        rows: everything that was compared.
        culprit: the first operator that differs, if one was found.
        notes: what else to know, such as the parts that ran in PyTorch on both sides.
        reference: what the rows were compared with.
    """

    rows: tuple[Row, ...]
    culprit: Culprit | None = None
    notes: tuple[str, ...] = ()
    reference: str = "eager PyTorch"

    def __bool__(self) -> bool:
        return self.culprit is None and all(row.ok for row in self.rows)

    def _blocks(self) -> Iterator[str | Table]:
        wrong, count = sum(not row.ok for row in self.rows), plural(len(self.rows), "value")
        if self:
            yield f"Agrees with {self.reference} in {count}."
        else:
            yield f"Differs from {self.reference}" + (f" in {wrong} of {count}." if wrong else ".")
        if self.culprit:
            yield str(self.culprit)
        worst = sorted(self.rows, key=lambda r: (r.ok, r.kind != "output", -r.error))[:_MAX_ROWS]
        cells = [_cells(row) for row in self.rows if row in worst]
        yield Table(["value", "error>", "allowed>", ""], cells)
        if len(self.rows) > _MAX_ROWS:
            yield f"These are the {_MAX_ROWS} that matter most. `rows` has them all."
        if self.notes:
            yield "\n".join(self.notes)


def _cells(row: Row) -> list[str]:
    error, allowed = (f"{x:.1e}" if x else "0" for x in (row.error, row.allowed))
    verdict = "ok" if row.ok else "DIFFERS"
    return [str(row), error, allowed, f"{verdict}: {row.note}" if row.note else verdict]
