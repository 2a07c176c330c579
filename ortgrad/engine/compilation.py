"""The context of one captured graph's compilation: its target, log, progress and statistics."""

from __future__ import annotations

import contextlib
import sys
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import torch

from ortgrad.capture.library_calls import Family
from ortgrad.capture.piece import Piece
from ortgrad.engine import progress
from ortgrad.engine.options import LogLevel, Options
from ortgrad.errors import OrtgradError
from ortgrad.files import write_whole
from ortgrad.runtime.session import Session
from ortgrad.targets.base import Role
from ortgrad.targets.devices import DeviceTarget


class Compilation:
    """Shared by all pieces of one captured graph. The report is made from what it records."""

    def __init__(
        self, options: Options, files: Counter[str], choose: Callable[..., DeviceTarget]
    ) -> None:
        """`files` counts the saved ONNX files of each kind. `choose` picks a device's target."""
        self.options, self.recompute = options.debug, options.recompute
        self._files, self._choose, self._kernels = files, choose, options.kernels
        self.obstacle = ""  # Why generated kernels are unavailable, if they are.
        # The keys are weak, so that a piece that fails to compile leaves no session behind.
        self.sessions = weakref.WeakKeyDictionary[Session, Role]()
        self.pieces: list[Piece] = []
        self.reason = ""  # Why Dynamo could not reuse an earlier graph.
        self.seconds, self._depth = 0.0, 0
        self.saved_bytes = 0
        self._offers: dict[tuple[Family, torch.dtype, torch.device], bool] = {}

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Count the block as compile time, and show `name` on the terminal if it takes long."""
        start = time.perf_counter()
        self._depth += 1
        try:
            with progress.showing(name):
                yield
        finally:
            self._depth -= 1
            self.seconds += 0 if self._depth else time.perf_counter() - start

    def target(self, devices: Iterable[torch.device]) -> DeviceTarget:
        """The target for a graph whose inputs and outputs are on these devices."""
        device = next((d for d in devices if d.type != "cpu"), torch.device("cpu"))
        target = self._choose(device, self._kernels)
        self.obstacle = self.obstacle or target.obstacle
        return target

    def offer(self, family: Family, dtype: torch.dtype, device: torch.device) -> bool:
        """Whether the device's target can make these library calls."""
        if (family, dtype, device) not in self._offers:
            self._offers[family, dtype, device] = self.target([device]).offers(family, dtype)
        return self._offers[family, dtype, device]

    def count_saved(self, tensors: Sequence[torch.Tensor]) -> None:
        """Add the tensors that a forward pass saved, parameters aside, to `saved_bytes`."""
        sizes = {x.data_ptr(): x.nbytes for x in tensors if not isinstance(x, torch.nn.Parameter)}
        self.saved_bytes += sum(sizes.values())

    def log(self, level: LogLevel, message: str) -> None:
        if level >= self.options.log_level:
            progress.clear()
            print(f"ortgrad: {message}", file=sys.stderr)

    def save(self, kind: str, model: bytes) -> None:
        """Write `<prefix>_<kind>.onnx`. Later graphs of the same kind are numbered."""
        self._files[kind] += 1
        number = f"_{self._files[kind]}" if self._files[kind] > 1 else ""
        path = Path(self.options.save_path, f"{self.options.onnx_prefix}_{kind}{number}.onnx")
        try:
            write_whole(path, model)
        except OSError as error:
            raise OrtgradError(f"Cannot save {path}: {error.strerror}. Check save_path.") from error
