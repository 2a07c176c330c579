"""One line on a terminal while a long compilation runs. Logs and pipes get nothing."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator

PATIENCE = 2.0  # Seconds before anything shows.
_ERASE = "\r\x1b[K"
_lock = threading.Lock()
_stages: list[str] = []
_drawn = threading.Event()


@contextlib.contextmanager
def showing(stage: str) -> Iterator[None]:
    """Name what is being done. Of nested stages, the innermost shows."""
    if not _on_terminal():
        yield
        return
    done = threading.Event()
    with _lock:
        _stages.append(stage)
        if len(_stages) == 1:
            threading.Thread(target=_draw, args=(done,), daemon=True).start()
    try:
        yield
    finally:
        with _lock:
            _stages.remove(stage)
            done.set()
        if not _stages:
            clear()


def clear() -> None:
    """Make way for other output."""
    with _lock:
        if _drawn.is_set():
            _drawn.clear()
            print(_ERASE, end="", file=sys.stderr, flush=True)


def _draw(done: threading.Event) -> None:
    start, wait = time.monotonic(), PATIENCE
    while not done.wait(wait):
        with _lock:
            if not done.is_set():
                line = f"ortgrad: {_stages[-1]} ({time.monotonic() - start:.0f} s)"
                print(_ERASE + line, end="\r", file=sys.stderr, flush=True)
                _drawn.set()
        wait = 0.25


def _on_terminal() -> bool:
    if os.environ.get("TERM") == "dumb" or os.environ.get("LOCAL_RANK", "0") != "0":
        return False
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # It is missing or closed.
        return False
