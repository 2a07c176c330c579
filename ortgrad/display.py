"""Results that print as text, and show as HTML in a notebook."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Table(NamedTuple):
    """Rows of text. A heading that ends in ">" has its column aligned to the right."""

    headings: Sequence[str]
    rows: Sequence[Sequence[str]]

    def text(self) -> str:
        lines = self._lines()
        widths = [max(len(line[i][0]) for line in lines) for i in range(len(self.headings))]
        return "\n".join(
            "  ".join(
                cell.rjust(width) if right else cell.ljust(width)
                for (cell, right), width in zip(line, widths, strict=True)
            ).rstrip()
            for line in lines
        )

    def html(self) -> str:
        def row(tag: str, line: list[tuple[str, bool]]) -> str:
            cells = (
                f'<{tag} style="text-align:{"right" if right else "left"}">'
                f"{html.escape(cell)}</{tag}>"
                for cell, right in line
            )
            return f"<tr>{''.join(cells)}</tr>"

        head, *rest = self._lines()
        body = "".join(row("td", line) for line in rest)
        return f"<table><thead>{row('th', head)}</thead><tbody>{body}</tbody></table>"

    def _lines(self) -> list[list[tuple[str, bool]]]:
        right = [heading.endswith(">") for heading in self.headings]
        headings = [heading.removesuffix(">") for heading in self.headings]
        return [list(zip(line, right, strict=True)) for line in (headings, *self.rows)]


class Displayed:
    """A result made of paragraphs and tables. A dataclass needs `repr=False` to keep its `repr`."""

    def _blocks(self) -> Iterable[str | Table]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n\n".join(b if isinstance(b, str) else b.text() for b in self._blocks())

    def _repr_html_(self) -> str:
        return "".join(
            "<p>" + html.escape(b).replace("\n", "<br>") + "</p>"
            if isinstance(b, str)
            else b.html()
            for b in self._blocks()
        )


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
