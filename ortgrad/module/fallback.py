"""What happens when part of a model cannot run in ONNX Runtime."""

from __future__ import annotations

import contextlib
import contextvars
import inspect
import os
import re
import traceback
import warnings
from collections.abc import Hashable, Iterator

from ortgrad.capture.nodes import is_users, user_line
from ortgrad.engine import progress
from ortgrad.errors import FallbackWarning, Source, UnsupportedError
from ortgrad.module import meter

# The warnings that wait for the end of the call that is being measured.
_waiting = contextvars.ContextVar[list[UnsupportedError]]("waiting")


class Policy:
    """The `fallback=` option, and the record of what has been left to PyTorch."""

    def __init__(self, fallback: str) -> None:
        disabled = "FALLBACK_DISABLE" in os.environ.get("ORTMODULE_FALLBACK_POLICY", "")
        self.fallback = "never" if disabled else fallback
        self.left: dict[tuple[str, str], UnsupportedError] = {}
        self._calls: dict[Hashable, meter.Work] = {}  # The last measurement of each way in.
        self._moved = 0  # The arithmetic of the graphs that have failed since.

    def fall_back(self, error: UnsupportedError, work: int = 0) -> None:
        """Raise, or warn once for each operator and line. `work` was meant for ONNX Runtime."""
        key, error = _key(error), _with_line(error)
        if self.fallback == "never":
            remedy = f'{error.remedy} With fallback="warn" it is left to PyTorch.'.lstrip()
            raise UnsupportedError(error.reason, error.source, remedy) from None
        if key in self.left:
            return
        self.left[key] = error
        if call := meter.current.get():
            call.pytorch += 0 if call.counting else work
            _waiting.get().append(error)
        else:
            self._moved += work
            self._warn([error], self.share(), "the model's")

    def has_told(self, error: UnsupportedError) -> bool:
        return _key(error) in self.left

    def share(self) -> float | None:
        """ONNX Runtime's part of the arithmetic, if a call has been measured."""
        return meter.share([*self._calls.values(), meter.Work(-self._moved, self._moved)])

    @contextlib.contextmanager
    def measuring(self, entry: Hashable | None, scope: str = "this call's") -> Iterator[None]:
        """Hold warnings back until the block's arithmetic is known, and keep that for `entry`."""
        outer, errors = meter.current.get(), list[UnsupportedError]()
        work = meter.Work(counting=bool(outer and outer.counting))
        tokens = meter.current.set(work), _waiting.set(errors)
        try:
            yield
        except BaseException:
            self._forget(errors)  # The next call that returns will tell.
            raise
        finally:
            meter.current.reset(tokens[0])
            _waiting.reset(tokens[1])
        if outer:
            outer.runtime += work.runtime
            outer.pytorch += work.pytorch
        if entry is not None and (work.runtime or work.pytorch):
            self._calls[entry] = work
        self._warn(errors, meter.share([work]), scope)

    def _warn(self, errors: list[UnsupportedError], share: float | None, scope: str) -> None:
        told = f" ONNX Runtime does {meter.percent(share or 0)} of {scope} arithmetic."
        for count, error in enumerate(errors):
            progress.clear()
            text = f"{error} It runs in PyTorch instead.{told}"
            try:
                warnings.warn(text, FallbackWarning, stacklevel=_caller()[0])
            except FallbackWarning:  # A filter has made it an error, as it must at the next call.
                self._forget(errors[count:])
                raise

    def _forget(self, errors: list[UnsupportedError]) -> None:
        self.left = {key: error for key, error in self.left.items() if error not in errors}

    def note(self, error: UnsupportedError) -> None:
        """Record it for the report, without a warning."""
        self.left.setdefault(_key(error), error)


def _caller() -> tuple[int, str]:
    """The user's innermost frame: its `stacklevel` for our caller, and its file and line."""
    frames = enumerate(traceback.walk_stack(inspect.currentframe()))
    places = ((level, frame.f_code.co_filename, line) for level, (frame, line) in frames)
    return next(
        ((level, f"{path}:{line}") for level, path, line in places if is_users(path)), (1, "")
    )


def _with_line(error: UnsupportedError) -> UnsupportedError:
    """What has no line of its own gets that of the call."""
    source = error.source or Source("the model")
    if source.line:
        return error
    return UnsupportedError(error.reason, source._replace(line=_caller()[1]), error.remedy)


def _key(error: UnsupportedError) -> tuple[str, str]:
    return error.source[:2] if error.source else (error.reason, "")


def graph_break(message: str, stack: list[traceback.FrameSummary] | None) -> UnsupportedError:
    """Dynamo's account of a break, cut down to one line."""
    title = message.strip().partition("\n")[0].partition(" (unhinted")[0].rstrip(".")
    context = re.search(r"Developer debug context: (.+)", message)
    detail = f"{title}; {context[1][:120].strip()}" if context else title
    line = user_line("".join(traceback.format_list(stack)) if stack else message)
    reason = f"it breaks the captured graph ({detail})"
    return UnsupportedError(reason, Source("the Python code", line))
