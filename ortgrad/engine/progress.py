"""A progress line on the terminal during a long compilation. Logs and pipes get nothing."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator

DELAY = 2.0  # The seconds before the line appears.
_ERASE = "\r\x1b[K"
_lock = threading.Lock()
_stages: list[str] = []
_drawn = threading.Event()


@contextlib.contextmanager
def showing(stage: str) -> Iterator[None]:
    """Show `stage` while the block runs. If blocks are nested, the innermost one is shown."""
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
    """Erase the line, so that other output can be printed."""
    with _lock:
        if _drawn.is_set():
            _drawn.clear()
            print(_ERASE, end="", file=sys.stderr, flush=True)


def _draw(done: threading.Event) -> None:
    start, wait = time.monotonic(), DELAY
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
    except (AttributeError, ValueError):  # stderr is missing or closed.
        return False
