"""Trying a generated kernel against its standard body, before its first use on a device."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from onnx_ir import Graph
from torch import Tensor

from ortgrad.capture.modes import outside_capture
from ortgrad.capture.symbolic import TORCH_DTYPES
from ortgrad.errors import OrtgradError
from ortgrad.graph.values import dtype, source
from ortgrad.kernels.fuser.fusion import Fusion
from ortgrad.kernels.launch import Arguments, Launch
from ortgrad.kernels.reference_graphs import Body, Sample, sample_bodies
from ortgrad.kernels.triton.compiler import Binary
from ortgrad.kernels.triton.kernel import Source
from ortgrad.runtime.gpu import Gpu
from ortgrad.store import digest, open_store

# Compiles a graph of standard operators. The function returns None for an index out of range.
Oracle = Callable[[Graph], Callable[[list[Tensor]], list[Tensor] | None]]
# Relative to a result's largest element. These allow for reordered sums and for rounding.
_TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
_NOISE_MARGIN = 8
AGREES = "agrees"
_verdicts: dict[str, str] = {}


class Trials:
    def __init__(self, gpu: Gpu, oracle: Oracle) -> None:
        self._gpu, self._oracle = gpu, oracle

    def admit(
        self, fusion: Fusion, arguments: Arguments, code: Source, describe: Callable[..., Launch]
    ) -> Launch | None:
        """Compile and try a kernel. Warn and return None if it fails on this kind of device."""
        try:
            binary: Binary = self._gpu.compile(code)
            launch = describe(binary)
            verdict = self._verdict(launch, lambda: self._agrees(fusion, arguments, launch))
        except Exception as error:  # Triton's errors have no base class of their own.
            verdict = f"could not be compiled or tried ({type(error).__name__}: {error})"
        if verdict == AGREES:
            return launch
        warnings.warn(
            f"The kernel generated for {source(fusion.lead.node)} {verdict} on {self._gpu.device}. "
            "Standard operators run in its place, which is right but slower.",
            RuntimeWarning,
            stacklevel=1,
        )
        return None

    def _verdict(self, subject: Any, agrees: Callable[[], bool]) -> str:
        key, store = digest("verdict", self._gpu.identity, subject), open_store()
        if key not in _verdicts and store and (known := store.read(key)):
            _verdicts[key] = known.decode()
        if key not in _verdicts:
            here = self._gpu.current_stream()

            def on_this_stream() -> bool:
                with here:
                    return agrees()

            agreed = outside_capture(on_this_stream)
            _verdicts[key] = AGREES if agreed else "differs from its standard operators"
            if store:
                store.write(key, _verdicts[key].encode())
        return _verdicts[key]

    def _agrees(self, fusion: Fusion, arguments: Arguments, launch: Launch) -> bool:
        for body in sample_bodies(fusion, arguments):
            agrees = self._compare(body, len(arguments.inputs), launch)
            if agrees is not None:
                return agrees
        raise OrtgradError("no sample input suits it")

    def _compare(self, body: Body, read: int, launch: Launch) -> bool | None:
        """Whether they agree, or None if no sample is valid. The kernel reads `read` inputs."""
        device, types = self._gpu.device, [TORCH_DTYPES[dtype(y)] for y in body.graph.outputs]
        reference = self._oracle(body.graph)

        def allocate(position: int, shape: list[int]) -> Tensor:
            """Fill with an arbitrary number, so that an unwritten element is noticed."""
            return torch.full(shape, 85, dtype=types[position], device=device)

        for given, is_last in _samples(body, device):
            # The body goes first, since a bad index in the kernel is a fatal device assertion.
            expected = reference(given)
            if expected is None or not (is_last or _are_finite(expected)):
                continue
            expected = [y.to(device) for y in expected]
            derived = dict(zip(body.derived, expected[len(launch.outputs) :], strict=True))
            operands = [derived.get(i, x) for i, x in enumerate(given[:read])]
            found = self._gpu.run(launch, body.variables, operands, allocate)
            if all(map(_is_close, found, expected)):
                return True
            if is_last or _are_finite(found):
                # An ill-conditioned result may differ by as much as nudging the inputs moves it.
                moved = reference([_nudged(x) for x in given]) or expected
                return all(map(_is_close, found, expected, (y.to(device) for y in moved)))
        return None


def _samples(body: Body, device: torch.device) -> Iterator[tuple[list[Tensor], bool]]:
    """Signed numbers, then ones between 0 and 1, which suit roots and logarithms."""
    generator = torch.Generator(device).manual_seed(0)

    def sample(x: Sample, signed: bool, below: int) -> Tensor:
        empty = torch.empty(x.shape, dtype=TORCH_DTYPES[x.dtype], device=device)
        if x.data is not None:
            data = torch.frombuffer(bytearray(x.data.tobytes()), dtype=empty.dtype)
            return empty.copy_(data.view(x.shape))
        if empty.is_floating_point():
            return empty.uniform_(*(-3, 3) if signed else (0.1, 0.9), generator=generator)
        if empty.dtype == torch.bool or x.is_seed:
            return empty.random_(generator=generator)
        return empty.random_(min(below, torch.iinfo(empty.dtype).max), generator=generator)

    for below, signed in itertools.product((body.least_length, 2, 1), (True, False)):
        yield [sample(x, signed, below) for x in body.inputs], not signed


def _nudged(x: Tensor) -> Tensor:
    """A copy in which every second element is one rounding error further from zero."""
    if not x.is_floating_point():
        return x
    x = x.clone()
    x.view(-1)[::2] *= 1 + torch.finfo(x.dtype).eps
    return x


def _are_finite(tensors: Sequence[Tensor]) -> bool:
    return all(bool(x.isfinite().all()) for x in tensors)


def _is_close(found: Tensor, expected: Tensor, moved: Tensor | None = None) -> bool:
    found = found.view(expected.shape)
    if not found.is_floating_point():
        allowed = 0 if moved is None else _NOISE_MARGIN * int((moved != expected).sum())
        return int((found != expected).sum()) <= allowed
    room = _TOLERANCES[found.dtype] * _largest(expected)
    room += 0 if moved is None else _NOISE_MARGIN * _largest(moved - expected)
    return torch.allclose(found, expected, rtol=0, atol=room, equal_nan=True)


def _largest(x: Tensor) -> float:
    return float(x.nan_to_num(0, 0, 0).abs().max()) if math.prod(x.shape) else 0
