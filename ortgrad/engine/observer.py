"""Following one captured graph's compilation: for the log, the terminal and the report."""

from __future__ import annotations

import contextlib
import math
import sys
import time
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from ortgrad.capture.piece import Piece
from ortgrad.engine import progress
from ortgrad.engine.options import LogLevel, Options
from ortgrad.errors import OrtgradError
from ortgrad.files import write_whole
from ortgrad.runtime.session import Session


class Observer:
    def __init__(self, options: Options, files: Counter[str] | None = None) -> None:
        """`files` counts the graphs of each kind that the wrapper has saved."""
        self.options, self.recompute = options.debug, options.recompute
        self._files = Counter[str]() if files is None else files
        # Weak, since a piece that fails to compile drops the sessions that it had opened.
        self.sessions = weakref.WeakKeyDictionary[Session, str]()
        self.pieces: list[Piece] = []
        self.reason = ""  # Why no earlier graph would do.
        self.seconds, self._depth = 0.0, 0
        self._saved: dict[int, int] = {}

    @contextlib.contextmanager
    def compiling(self, stage: str) -> Iterator[None]:
        """Count the block as compile time, and show `stage` if it drags on."""
        start = time.perf_counter()
        self._depth += 1
        try:
            with progress.showing(stage):
                yield
        finally:
            self._depth -= 1
            self.seconds += 0 if self._depth else time.perf_counter() - start

    def opened(self, kind: str, session: Session) -> None:
        """Note a session of the kind "forward", "backward" or "fused"."""
        self.sessions[session] = kind

    def kept(self, tensors: Iterable[torch.Tensor], held: Iterable[Any]) -> None:
        """Note what a forward pass saved in PyTorch, and what it held in ONNX Runtime."""
        for tensor in tensors:
            if not isinstance(tensor, torch.nn.Parameter):
                self._saved[tensor.data_ptr()] = tensor.nbytes
        for value in held:
            width = ir.DataType(value.element_type()).bitwidth
            self._saved[value.data_ptr()] = math.prod(value.shape()) * width // 8

    @property
    def saved_bytes(self) -> int:
        return sum(self._saved.values())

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
