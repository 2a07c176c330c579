"""Lowered graphs on disk, in the user's cache folder or the one that `ORTMODULE_CACHE_DIR` names.

Nothing here is the user's data: an entry that is stale, damaged or unwritable costs a rebuild.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.metadata
import io
import json
import os
from pathlib import Path
from typing import Any

import onnx_ir as ir
import platformdirs
import torch

from ortgrad.autodiff.registry import templates
from ortgrad.errors import Source
from ortgrad.files import write_whole
from ortgrad.graph import notes
from ortgrad.graph.values import content
from ortgrad.runtime.ort import ort
from ortgrad.runtime.session import Lowered
from ortgrad.targets.cpu.nchwc import block_size

LIMIT_BYTES = 2**28
LIMIT_ENTRIES = 1024  # Each new entry lists them all.
_SUFFIX = ".ortgrad"
_LIBRARIES = ("onnx", "onnx-ir", "onnx-shape-inference", "numpy")


class Shelf:
    """The entries of one captured graph. Each is a checksum, a line of JSON, and ONNX models."""

    def __init__(self, folder: Path, identity: str) -> None:
        self._folder, self._identity = folder, identity

    def load(self, key: Any) -> tuple[list[Lowered], Any] | None:
        path = self._path(key)
        try:
            checksum, _, rest = path.read_bytes().partition(b"\n")
        except OSError:
            return None
        if checksum != _digest(path.name, rest).encode():
            return None
        with contextlib.suppress(OSError):
            path.touch()  # Eviction goes by last use.
        models = io.BytesIO(rest)
        wiring, described = json.loads(models.readline())
        for fields in described:
            fields["sources"] = {name: Source(*entry) for name, entry in fields["sources"].items()}
            fields["model"] = models.read(fields["model"])
        return [Lowered(**fields) for fields in described], wiring

    def store(self, key: Any, graphs: list[Lowered], wiring: Any) -> None:
        described = [graph._asdict() | {"model": len(graph.model)} for graph in graphs]
        header = json.dumps([wiring, described]).encode() + b"\n"
        path, rest = self._path(key), header + b"".join(graph.model for graph in graphs)
        with contextlib.suppress(OSError):  # The folder is read-only, or another rank was quicker.
            write_whole(path, _digest(path.name, rest).encode() + b"\n" + rest)
            _evict(self._folder)

    def _path(self, key: Any) -> Path:
        return self._folder / f"{_digest(self._identity, key)}{_SUFFIX}"


def _evict(folder: Path) -> None:
    """Remove the entries that were used longest ago."""
    with os.scandir(folder) as listing:
        entries = [(entry.stat(), entry.path) for entry in listing if entry.name.endswith(_SUFFIX)]
    total = 0
    for count, (status, path) in enumerate(sorted(entries, key=lambda pair: -pair[0].st_mtime)):
        total += status.st_size
        if total > LIMIT_BYTES or count >= LIMIT_ENTRIES:
            Path(path).unlink(missing_ok=True)


def shelf(graph: ir.Graph, device: torch.device, *options: Any) -> Shelf | None:
    folder = os.environ.get("ORTMODULE_CACHE_DIR", platformdirs.user_cache_dir("ortgrad"))
    rules = [(*key, rule.__module__, getattr(rule, "__name__", "")) for *key, rule in templates()]
    # A template from outside may depend on anything, so no key can stand for it.
    if not folder or not all(str(rule[3]).startswith("ortgrad.") for rule in rules):
        return None
    return Shelf(
        Path(folder), _digest(_environment(), device.type, options, rules, _outline(graph, {}))
    )


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@functools.cache
def _environment() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    versions = [importlib.metadata.version(name) for name in _LIBRARIES]
    runtime = ort().__version__, ort().get_build_info(), ort().get_available_providers()
    return _digest(versions, runtime, block_size(), *(path.read_bytes() for path in files))


def _outline(graph: ir.Graph, numbers: dict[Any, int]) -> list[Any]:
    """All that a graph computes, with numbers for the names that differ from run to run."""

    def number(thing: Any) -> int:
        return numbers.setdefault(thing, len(numbers))

    def describe(value: ir.Value) -> Any:
        shape = value.shape and [d if isinstance(d, int) else [number(d)] for d in value.shape]
        held = [d if isinstance(d, int) else [number(d)] for d in content(value) or ()]
        return number(value), value.dtype, shape, held

    def setting(attribute: ir.Attr) -> Any:
        data = attribute.value
        if isinstance(data, ir.TensorProtocol):
            return data.dtype, data.shape, data.tobytes()
        return _outline(data, numbers) if isinstance(data, ir.Graph) else data

    outline: list[Any] = [list(map(describe, graph.inputs))]
    for node in graph:
        settings = [(name, setting(attribute)) for name, attribute in node.attributes.items()]
        source = notes.SOURCE.of(node)  # Errors and profiles name the user's lines.
        wires = list(map(number, node.inputs)), list(map(describe, node.outputs))
        outline.append((node.domain, node.op_type, node.version, settings, wires, source))
    return [*outline, list(map(number, graph.outputs))]
