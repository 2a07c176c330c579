"""The disk cache, in the user's cache folder or the one that `ORTMODULE_CACHE_DIR` names.

Everything in it can be made again, so an entry that is stale, damaged or unwritable only costs a
rebuild. Entries hold code, so an entry is read only if no other user could have written it.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import stat
from pathlib import Path
from typing import Any

import platformdirs

from ortgrad.files import write_whole

LIMIT_BYTES = 2**28
LIMIT_ENTRIES = 2048  # Bounded, since eviction scans the whole folder.
_LIBRARIES = ("numpy", "onnx", "onnx-ir", "onnx-shape-inference", "onnxscript")
_EVICTION_BATCH = 64
_SUFFIX = ".ortgrad"


def digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@functools.cache
def source_digest() -> str:
    """A hash of ortgrad's source and of the versions of the libraries that shape its graphs."""
    files = sorted(Path(__file__).parent.rglob("*.py"))
    versions = [importlib.metadata.version(name) for name in _LIBRARIES]
    return digest(versions, *(path.read_bytes() for path in files))


def open_store() -> Store | None:
    """The cache, or None if it is turned off."""
    folder = os.environ.get("ORTMODULE_CACHE_DIR", platformdirs.user_cache_dir("ortgrad"))
    return _store_at(Path(folder).absolute()) if folder else None


class Store:
    """A folder with a file for each key. Each file starts with a checksum of its key and data."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # How much may be written before the next eviction. A model can have hundreds of kernels,
        # and a scan for each would take longer than compiling them.
        self._free_bytes = self._free_entries = 0

    def read(self, key: str) -> bytes | None:
        path = self._folder / f"{key}{_SUFFIX}"
        try:
            with path.open("rb") as file:
                if not _is_private(os.fstat(file.fileno())):
                    return None
                checksum, _, data = file.read().partition(b"\n")
        except OSError:
            return None
        if checksum != _checksum(key, data):
            return None
        with contextlib.suppress(OSError):
            path.touch()  # Eviction goes by last use.
        return data

    def write(self, key: str, data: bytes) -> None:
        with contextlib.suppress(OSError):  # The folder is read-only, or another rank was quicker.
            entry = _checksum(key, data) + b"\n" + data
            write_whole(self._folder / f"{key}{_SUFFIX}", entry, 0o600)
            self._free_bytes -= len(entry)
            self._free_entries -= 1
            if min(self._free_bytes, self._free_entries) < 0:
                self._evict()

    def _evict(self) -> None:
        """Remove the least recently used entries, and leave room for a batch of new ones."""
        with os.scandir(self._folder) as listing:
            entries = [(e.stat(), e.path) for e in listing if e.name.endswith(_SUFFIX)]
        self._free_bytes, self._free_entries, total = LIMIT_BYTES, _EVICTION_BATCH, 0
        for count, (status, path) in enumerate(sorted(entries, key=lambda pair: -pair[0].st_mtime)):
            total += status.st_size
            if total > LIMIT_BYTES or count >= LIMIT_ENTRIES - _EVICTION_BATCH:
                Path(path).unlink(missing_ok=True)
            else:
                self._free_bytes -= status.st_size


_store_at = functools.cache(Store)


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).hexdigest().encode()


def _is_private(status: os.stat_result) -> bool:
    if os.name != "posix":  # Windows has no such bits, and runs no generated code.
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
