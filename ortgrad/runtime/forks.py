"""Keeping a forked child away from its parent's sessions, whose threads it does not have."""

from __future__ import annotations

import ctypes
import os
import weakref
from typing import Any

_sessions = weakref.WeakSet[Any]()


def watch(session: Any) -> None:
    _sessions.add(session)


def _abandon() -> None:
    """Leak the inherited sessions: freeing one would wait for ever to join missing threads."""
    for session in _sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session.forget()))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon)
