"""Helpers for names that the user passes, and errors that suggest the closest match."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from typing import Any

from ortgrad.errors import OrtgradError

Names = str | Iterable[str] | None


def listed(names: Any) -> list[Any]:
    """One name or several, as a list without duplicates."""
    several = isinstance(names, Iterable) and not isinstance(names, str)
    return list(dict.fromkeys(names)) if several else [names]


def nearest(name: Any, known: Iterable[str]) -> str:
    """A sentence for the end of an error, with the closest known names or else all of them."""
    known, text = list(known), str(name)
    near = difflib.get_close_matches(text, known) + [other for other in known if text in other]
    if near and isinstance(name, str):
        return f" The nearest are {quoted(dict.fromkeys(near))}."
    return f" The choices are {quoted(known)}." if known else ""


def unknown(role: str, name: Any, known: Iterable[str], kind: str = "value") -> OrtgradError:
    """The error for a name in the argument `role` that is not among the known names."""
    fault = f"no {kind} has that name" if isinstance(name, str) else "it takes names"
    return OrtgradError(f"`{role}` has {name!r}, but {fault}.{nearest(name, known)}")


def quoted(names: Iterable[Any], limit: int = 5) -> str:
    names = list(names)
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(map(repr, names[:limit])) + more
