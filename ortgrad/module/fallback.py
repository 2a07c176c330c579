"""The fallback policy: warning or raising when part of a model cannot run in ONNX Runtime."""

from __future__ import annotations

import contextlib
import contextvars
import inspect
import os
import re
import traceback
import warnings
from collections.abc import Hashable, Iterator

from ortgrad.capture.nodes import is_user_code, user_line
from ortgrad.engine import progress
from ortgrad.errors import FallbackWarning, Source, UnsupportedError
from ortgrad.module import work_meter

# The warnings that are deferred until the end of the call that is being measured.
_deferred = contextvars.ContextVar[list[UnsupportedError]]("waiting")


class Policy:
    """The `fallback=` option, and the record of what has been left to PyTorch."""

    def __init__(self, fallback: str) -> None:
        disabled = "FALLBACK_DISABLE" in os.environ.get("ORTMODULE_FALLBACK_POLICY", "")
        self.fallback = "never" if disabled else fallback
        self.fallbacks: dict[tuple[str, str], UnsupportedError] = {}
        # The last measurement of each entry point, such as `forward` or another method.
        self._calls: dict[Hashable, work_meter.Work] = {}
        self._failed_work = 0  # The arithmetic of graphs that have failed outside a measured call.

    def fall_back(self, error: UnsupportedError, work: int = 0) -> None:
        """Raise, or warn once for each operator and line.

        `work` is the arithmetic that moves from ONNX Runtime to PyTorch.
        """
        key, error = _key(error), _with_line(error)
        if self.fallback == "never":
            remedy = f'{error.remedy} With fallback="warn" it is left to PyTorch.'.lstrip()
            raise UnsupportedError(error.reason, error.source, remedy) from None
        if key in self.fallbacks:
            return
        self.fallbacks[key] = error
        if call := work_meter.current.get():
            call.pytorch += 0 if call.counting else work
            _deferred.get().append(error)
        else:
            self._failed_work += work
            self._warn([error], self.share(), "the model's")

    def has_reported(self, error: UnsupportedError) -> bool:
        return _key(error) in self.fallbacks

    def share(self) -> float | None:
        """ONNX Runtime's share of the arithmetic, if a call has been measured."""
        return work_meter.share(
            [*self._calls.values(), work_meter.Work(-self._failed_work, self._failed_work)]
        )

    @contextlib.contextmanager
    def measuring(self, entry: Hashable | None, scope: str = "this call's") -> Iterator[None]:
        """Measure the block's arithmetic and record it for `entry`. Warnings wait until then."""
        outer, errors = work_meter.current.get(), list[UnsupportedError]()
        work = work_meter.Work(counting=bool(outer and outer.counting))
        tokens = work_meter.current.set(work), _deferred.set(errors)
        try:
            yield
        except BaseException:
            self._forget(errors)  # The next call that succeeds will report them.
            raise
        finally:
            work_meter.current.reset(tokens[0])
            _deferred.reset(tokens[1])
        if outer:
            outer.runtime += work.runtime
            outer.pytorch += work.pytorch
        if entry is not None and (work.runtime or work.pytorch):
            self._calls[entry] = work
        self._warn(errors, work_meter.share([work]), scope)

    def _warn(self, errors: list[UnsupportedError], share: float | None, scope: str) -> None:
        summary = f" ONNX Runtime does {work_meter.percent(share or 0)} of {scope} arithmetic."
        for count, error in enumerate(errors):
            progress.clear()
            text = f"{error} It runs in PyTorch instead.{summary}"
            try:
                warnings.warn(text, FallbackWarning, stacklevel=_caller()[0])
            # A warnings filter has turned it into an error, which the next call must raise too.
            except FallbackWarning:
                self._forget(errors[count:])
                raise

    def _forget(self, errors: list[UnsupportedError]) -> None:
        self.fallbacks = {
            key: error for key, error in self.fallbacks.items() if error not in errors
        }

    def note(self, error: UnsupportedError) -> None:
        """Record a fallback for the report, without a warning."""
        self.fallbacks.setdefault(_key(error), error)


def _caller() -> tuple[int, str]:
    """The user's innermost frame: its `stacklevel` for our caller, and its file and line."""
    frames = enumerate(traceback.walk_stack(inspect.currentframe()))
    locations = ((level, frame.f_code.co_filename, line) for level, (frame, line) in frames)
    return next(
        ((level, f"{path}:{line}") for level, path, line in locations if is_user_code(path)),
        (1, ""),
    )


def _with_line(error: UnsupportedError) -> UnsupportedError:
    """The error, with the line of the user's call if it has no source line."""
    source = error.source or Source("the model")
    if source.line:
        return error
    return UnsupportedError(error.reason, source._replace(line=_caller()[1]), error.remedy)


def _key(error: UnsupportedError) -> tuple[str, str]:
    return error.source[:2] if error.source else (error.reason, "")


def graph_break(message: str, stack: list[traceback.FrameSummary] | None) -> UnsupportedError:
    """Dynamo's message about a graph break, shortened to one line."""
    title = message.strip().partition("\n")[0].partition(" (unhinted")[0].rstrip(".")
    context = re.search(r"Developer debug context: (.+)", message)
    detail = f"{title}; {context[1][:120].strip()}" if context else title
    line = user_line("".join(traceback.format_list(stack)) if stack else message)
    reason = f"it breaks the captured graph ({detail})"
    return UnsupportedError(reason, Source("the Python code", line))
