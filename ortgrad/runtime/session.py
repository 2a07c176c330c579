"""One ONNX graph, run on PyTorch tensors without copying them."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import json
import sys
import tempfile
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from ortgrad.errors import OrtgradError, Source, UnsupportedError
from ortgrad.runtime import forks
from ortgrad.runtime.lowered import Lowered

_NO_TARGETS: list[Any] = []


class RunError(OrtgradError):
    """ONNX Runtime failed while it ran a graph."""


# A tensor with this bit stores the negatives of its values. Only complex ones have the conj bit.
has_neg_bit = torch.Tensor.is_neg


def dense_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous copy of a tensor that is strided, sparse, lazily negated or has no storage."""
    return tensor.detach().to_dense().clone(memory_format=torch.contiguous_format)


class RunRecord:
    """Records a run's result, so that a caller knows if it finished, even after an interrupt."""

    def __init__(self) -> None:
        self._results: list[Any] = []

    def __bool__(self) -> bool:
        return bool(self._results)

    def call(self, run: Any, arguments: tuple[Any, ...], outputs: Callable[[Any], Any]) -> Any:
        """`outputs` makes the list of outputs from what `run`, a C function, returns."""
        self._outputs = outputs
        self._results.extend(itertools.starmap(run, [arguments]))  # No bytecode runs in between.
        return self.outputs()

    def outputs(self) -> list[Any]:
        return self._outputs(self._results[0])


class Session:
    def __init__(self, graph: Lowered, device: torch.device) -> None:
        self.graph, self.device = graph, device
        self.threads = 1 if graph.small or graph.needs else torch.get_num_threads()
        self._opened: dict[Hashable, Any] = {}
        # Counts of the generated kernels' multiplications: all of them, and those skipped.
        self.tally = (ctypes.c_int64 * 2)()
        self._profile_prefix = ""
        self._open(self._settings())
        forks.watch(self)

    def run(
        self,
        values: list[Any],
        count: int = sys.maxsize,
        targets: list[Any] = _NO_TARGETS,
        receipt: RunRecord | None = None,
    ) -> list[Any]:
        """Run on a list of tensors and OrtValues.

        The first outputs are written into `targets`, which come from `hold`. The others are
        returned: `count` of them as tensors, and the rest as OrtValues, which is cheaper.
        """
        try:
            return self._run(values, count, targets, receipt)
        except RunError as error:
            where = f" in {culprit}" if (culprit := self._blame(error)) else ""
            raise RunError(f"ONNX Runtime failed{where}: {error}") from None

    def hold(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        """OrtValues that share the memory of contiguous tensors. The caller keeps those alive."""
        raise NotImplementedError

    def as_tensor(self, value: Any) -> torch.Tensor:
        """Convert an output that `run` returned as an OrtValue."""
        raise NotImplementedError

    def forget(self) -> Any:
        """Return the open sessions and drop them, so that the next run opens a new one."""
        opened, self._opened = self._opened, {}
        return opened

    @contextlib.contextmanager
    def profiled(self, label: str) -> Iterator[list[dict[str, Any]]]:
        """Run under ONNX Runtime's profiler, whose events fill the list when the block ends.

        PyTorch's profiler sees each run as `label`.
        """
        run, usual = self.run, self._opened
        events: list[dict[str, Any]] = []

        def labelled(*args: Any, **kwargs: Any) -> Any:
            with torch.profiler.record_function(label):
                return run(*args, **kwargs)

        with tempfile.TemporaryDirectory() as folder:
            self._opened, self._profile_prefix = {}, str(Path(folder, "profile"))
            vars(self)["run"] = labelled
            try:
                yield events
            finally:
                files = [session.end_profiling() for session in self._opened.values()]
                self._opened, self._profile_prefix = usual, ""
                del vars(self)["run"]
            events += [event for file in files for event in json.loads(Path(file).read_bytes())]

    def _settings(self) -> Any:
        """The settings that the present call needs. A session is opened for each distinct value."""
        return None

    def _open(self, settings: Any) -> Any:
        try:
            self._opened[settings] = self._load(settings)
        except OrtgradError:
            raise
        except Exception as error:
            raise UnsupportedError(
                f"ONNX Runtime refuses it ({error})", self._blame(error)
            ) from None
        return self._opened[settings]

    def _load(self, settings: Any) -> Any:
        raise NotImplementedError

    def _run(self, values: list[Any], count: int, targets: list[Any], receipt: Any) -> list[Any]:
        raise NotImplementedError

    def _blame(self, error: Exception) -> Source | None:
        """The source of the node that ONNX Runtime's message names."""
        named = [name for name in self.graph.sources if name in str(error)]
        return self.graph.sources[max(named, key=len)] if named else None
