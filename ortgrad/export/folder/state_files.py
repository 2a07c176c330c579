"""Reading and writing a training state as safetensors, and backing up a trained one."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from ortgrad.errors import OrtgradError
from ortgrad.export.folder.layout import STEP, State, check_format
from ortgrad.export.onnx_model.files import StrPath

EXPORTED = "ortgrad.exported"  # The metadata key for the state's digest at the time of export.


def read_state(path: StrPath) -> tuple[State, dict[str, str]]:
    """Return the file's arrays and its metadata."""
    with _opened(path) as file:
        return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118


def read_names(path: StrPath) -> list[str]:
    with _opened(path) as file:
        return file.keys()


def read_metadata(path: StrPath) -> dict[str, str]:
    with _opened(path) as file:
        return file.metadata() or {}


@contextlib.contextmanager
def _opened(path: StrPath) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            check_format(file.metadata() or {}, os.fspath(path))
            yield file
    except (OSError, safetensors.SafetensorError) as error:
        raise OrtgradError(f"Cannot read {os.fspath(path)} as safetensors: {error}.") from error


def write_state(path: Path, state: State, metadata: dict[str, str]) -> None:
    """Write a new file and flush it to the disk."""
    path.touch()
    mode = path.stat().st_mode
    arrays = {name: np.require(data, requirements="C") for name, data in state.items()}
    try:
        safetensors.numpy.save_file(arrays, path, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(mode)  # safetensors 0.8 lets only the owner read the file, whatever the umask.
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def digest(arrays: Mapping[str, np.ndarray]) -> str:
    total = hashlib.sha256()
    for name, data in sorted(arrays.items()):
        total.update(repr((name, data.dtype.name, data.shape)).encode())
        total.update(np.ascontiguousarray(data).reshape(-1).view(np.uint8).data)
    return total.hexdigest()


def is_worth_keeping(path: Path, successor: str) -> bool:
    """Whether overwriting the file would lose something.

    Nothing is lost if the file is unchanged since its export, or has the digest `successor`.
    """
    try:
        state, metadata = read_state(path)
    except OrtgradError:
        return path.is_file()
    return digest(state) not in (successor, metadata.get(EXPORTED))


def backup_name(path: Path) -> Path:
    """An unused name in the same folder, such as `state.step-1000.safetensors`."""
    label = "earlier"
    with contextlib.suppress(OrtgradError, TypeError), _opened(path) as file:
        label = f"step-{int(file.get_tensor(STEP))}"
    labels = itertools.chain([label], (f"{label}.{n}" for n in itertools.count(2)))
    names = (path.with_name(f"{path.stem}.{text}{path.suffix}") for text in labels)
    return next(name for name in names if not os.path.lexists(name))
