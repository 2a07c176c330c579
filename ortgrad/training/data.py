"""Reading a file of examples, and splitting it into batches."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ortgrad.errors import OrtgradError
from ortgrad.export.folder.layout import TARGET, State
from ortgrad.export.folder.state_files import read_state
from ortgrad.names import quoted
from ortgrad.training.batches import BatchSpec


def read_arrays(path: Path) -> State:
    """Read an npz or a safetensors file. The format is recognised by the contents, not the name."""
    try:
        with path.open("rb") as file:
            if file.read(9)[8:] == b"{":
                return read_state(path)[0]
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                arrays = dict(archive)
    except OSError as error:
        raise OrtgradError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        arrays = {}
    if not arrays or not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise OrtgradError(
            f"{path} must hold named arrays of numbers, as numpy.savez or safetensors writes them. "
            "It is cut short, of another kind, or has objects, such as rows of unequal length."
        )
    return arrays


class Examples:
    """Arrays with a row for each example."""

    def __init__(self, path: Path, spec: BatchSpec, batch_size: int | None) -> None:
        self.spec, file_arrays = spec, read_arrays(path)
        self.arrays = {name: data for name, data in file_arrays.items() if spec.takes(name)}
        self.unused = [name for name in file_arrays if name not in self.arrays]
        self._axes = _example_axes(self.arrays, spec)
        lengths = {name: self.arrays[name].shape[axis] for name, axis in self._axes.items()}
        if len(set(lengths.values())) > 1:
            rows = ", ".join(f"{name!r} has {length}" for name, length in lengths.items())
            raise OrtgradError(f"Each array of {path} needs a row for each example, but {rows}.")
        declared = (_declared(spec, name, self.arrays[name])[i] for name, i in self._axes.items())
        fixed = next((size for size in declared if isinstance(size, int)), None)
        if fixed and batch_size not in (None, fixed):
            raise OrtgradError(f"The model takes only batches of {fixed}, not of {batch_size}.")
        self.size, self.count = fixed or batch_size or 32, max(lengths.values(), default=0)
        # A model with a fixed batch size cannot take a last, smaller batch.
        self.batches = self.count // self.size if fixed else -(-self.count // self.size)
        try:
            for batch in self.in_order() if self.batches else [self.arrays]:
                spec.arrays(batch)
        except OrtgradError as error:
            hint = f" It also has {quoted(self.unused)}." if self.unused else ""
            raise OrtgradError(f"{path} does not fit. {error}{hint}") from None
        if not self.batches:
            raise OrtgradError(f"{path} has no examples.")

    def batch(self, rows: np.ndarray | slice) -> State:
        picks = {name: (*[slice(None)] * axis, rows) for name, axis in self._axes.items()}
        return self.arrays | {name: self.arrays[name][pick] for name, pick in picks.items()}

    def in_order(self) -> Iterator[State]:
        return (self.batch(slice(i * self.size, (i + 1) * self.size)) for i in range(self.batches))


def _example_axes(arrays: State, spec: BatchSpec) -> dict[str, int]:
    """The axis of each array that indexes the examples. An array with none is in every batch.

    If any input has a dynamic first axis, each array uses its first dynamic axis, as in a recurrent
    state of shape [layers, batch, width]. Otherwise the batch size is fixed, and the axis is 0.
    """
    shapes = {name: _declared(spec, name, data) for name, data in arrays.items() if data.ndim}
    free = {n: [i for i, d in enumerate(x) if not isinstance(d, int)] for n, x in shapes.items()}
    if any(0 in axes for axes in free.values()):
        return {name: axes[0] for name, axes in free.items() if axes}
    return dict.fromkeys(shapes, 0)


def _declared(spec: BatchSpec, name: str, data: np.ndarray) -> tuple[int | str | None, ...]:
    """The input's declared shape. A wrong rank is ignored here, and reported for the batch."""
    shape = spec.inputs[name if name in spec.inputs else TARGET].shape
    return shape if shape is not None and len(shape) == data.ndim else (None,) * data.ndim
