"""Compiling a Triton kernel's source to a cubin, with a cache. This needs no GPU."""

from __future__ import annotations

import functools
import importlib.metadata
import importlib.util
import json
import linecache
from collections.abc import Callable
from typing import Any, NamedTuple

from ortgrad.kernels.codegen.kernel import ENTRY
from ortgrad.kernels.launch import ALIGNMENT
from ortgrad.kernels.triton.kernel import WARP, Source
from ortgrad.store import digest, open_store

_OLDEST = (3, 6)
# As on the CPU, a * b + c is not fused. `debug` keeps our assertions, but not overflow checks.
_OPTIONS = {"enable_fp_fusion": False, "debug": True, "sanitize_overflow": False, "num_stages": 1}


class Binary(NamedTuple):
    image: bytes
    threads: int
    shared_bytes: int


@functools.cache
def version() -> str:
    """Triton's version, or "" if it is missing. A warm start never imports Triton."""
    names = importlib.metadata.packages_distributions().get("triton") or ()
    found = importlib.util.find_spec("triton") and next(iter(names), None)
    return importlib.metadata.version(found) if found else ""


def obstacle() -> str:
    if not version():
        return "Triton is not installed"
    if tuple(map(int, version().split(".")[:2])) < _OLDEST:
        return f"Triton {version()} is older than {'.'.join(map(str, _OLDEST))}"
    return ""


def python_function(source: Source) -> Callable[..., None]:
    """The kernel as a function. Its source goes into `linecache`, where Triton looks for it."""
    import triton.language

    name = f"<ortgrad kernel {digest(source.text)[:16]}>"
    linecache.cache[name] = len(source.text), None, source.text.splitlines(True), name
    scope: dict[str, Any] = {"tl": triton.language, "__name__": __name__}
    exec(compile(source.text, name, "exec"), scope)
    return scope[ENTRY]


def binary(source: Source, capability: int) -> Binary:
    """Compile for a compute capability, such as 90 for sm_90."""
    key, store = digest(source, capability, version(), _OPTIONS), open_store()
    if key not in _compiled:
        data = store and store.read(key)
        if not data:
            data = _compile(source, capability)
            if store:
                store.write(key, data)
        header, _, image = data.partition(b"\n")
        _compiled[key] = Binary(image, *json.loads(header))
    return _compiled[key]


_compiled: dict[str, Binary] = {}


def _compile(source: Source, capability: int) -> bytes:
    import triton
    from triton.backends.compiler import GPUTarget

    pointers = (i for i, kind in enumerate(source.signature.values()) if kind.startswith("*"))
    hints = {(i,): [["tt.divisibility", ALIGNMENT]] for i in pointers}
    function = triton.JITFunction(python_function(source))
    kernel = triton.compile(
        triton.compiler.ASTSource(function, source.signature, attrs=hints),
        GPUTarget("cuda", capability, WARP),
        {**_OPTIONS, "num_warps": source.warps},
    )
    facts = kernel.metadata
    assert not facts.global_scratch_size and not facts.profile_scratch_size
    return json.dumps([facts.num_warps * WARP, facts.shared]).encode() + b"\n" + kernel.asm["cubin"]
