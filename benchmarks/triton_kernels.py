"""Tests and times the Triton kernels on a GPU, beside eager and torch.compile.

    python -m benchmarks.triton_kernels [names] [--dtype bfloat16] [--no-compile]

It needs no GPU build of ONNX Runtime. Each case is captured and differentiated as under the
wrapper, and compared with eager at three shapes. Times are the device's own, forward and backward.
"""

import argparse
import functools
import math
import statistics
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.direct import Direct
from ortgrad.capture.translations.random import eager_masks
from ortgrad.engine.compilation import Compilation
from ortgrad.engine.options import Options
from ortgrad.module.backend import Backend
from ortgrad.module.compiled_call import CompiledCall
from ortgrad.module.fused_update import FusedUpdate
from ortgrad.runtime.gpu import Gpu, gpu_of

TESTED = (64, 1024), (37, 1031), (5, 4500)  # The second shape makes the sizes symbolic.
TIMED = 2**14, 2**12  # Each tensor is several times as large as a GPU's cache.
# Limits on the norm of the error, relative to the norm of the result.
_TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
_HEAD_START = 2 * 10**8  # Cycles that the device idles, while the host queues the work.


class Case(NamedTuple):
    function: Callable[..., Tensor]
    inputs: str  # A letter for each input: a matrix, a vector of its width, or a label per row.


def _batch_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.batch_norm(x, None, None, weight, bias, training=True).relu()


CASES = {
    "bias_gelu": Case(lambda x, bias: F.gelu(x + bias), "mv"),
    "swiglu": Case(lambda gate, x: F.silu(gate) * x, "mm"),
    "transpose": Case(lambda x, y: (x * y).T.contiguous(), "mm"),
    "softmax": Case(lambda x: x.softmax(1), "m"),
    "layer_norm": Case(lambda x, w, b: F.layer_norm(x, w.shape, w, b), "mvv"),
    "rms_norm": Case(lambda x, w: F.rms_norm(x, w.shape, w, 1e-6), "mv"),
    "dropout_add_norm": Case(
        lambda x, y, w, b: F.layer_norm(y + F.dropout(x, 0.1), w.shape, w, b), "mmvv"
    ),
    "batch_norm_relu": Case(_batch_norm, "mvv"),
    "cross_entropy": Case(F.cross_entropy, "ml"),
    # Near 1, eager's half-precision sigmoid has lost the digits that its gradient needs.
    "max": Case(lambda x: (x - 4).sigmoid().max(1).values, "m"),
}
UPDATE = "adamw"


def sample(
    case: Case, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> list[Tensor]:
    def one(kind: str) -> Tensor:
        if kind == "l":
            return torch.randint(shape[1], shape[:1], device=device)
        return torch.randn(shape[kind == "v" :], dtype=dtype, device=device, requires_grad=True)

    return list(map(one, case.inputs))


def on_kernels(function: Callable[..., Tensor], gpu: Gpu) -> Callable[..., Tensor]:
    backend = Backend(Options(fallback="never"), lambda *_: Direct(gpu))
    call = CompiledCall(backend.policy, backend)
    return lambda *inputs: call(function, inputs, {})


def both_passes(function: Callable[..., Tensor], inputs: list[Tensor], dy: Tensor) -> list[Tensor]:
    y = function(*inputs)
    return [y, *torch.autograd.grad(y, [x for x in inputs if x.requires_grad], dy)]


def update_on_kernels(parameters: list[Tensor], gpu: Gpu) -> Callable[[], None]:
    update = FusedUpdate(torch.optim.AdamW(parameters), None)
    compilation = Compilation(Options(), Counter(), lambda *_: Direct(gpu))
    return lambda: update.apply({p: p.grad for p in parameters}, compilation)


def weights(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """Matrices and vectors, with gradients."""
    torch.manual_seed(0)
    shapes = [(shape[0] // 4, shape[1]), shape[1:]] * 4
    made = [torch.randn(each, dtype=dtype, device=device, requires_grad=True) for each in shapes]
    for p in made:
        p.grad = torch.randn_like(p)
    return made


def error_of(name: str, gpu: Gpu, dtype: torch.dtype, shapes: Sequence[Any] = TESTED) -> float:
    """The largest error over the case's results and the shapes, as a share of the tolerance.

    Each result is compared with eager in its own type and in float64, and the closer one counts.
    In half precision eager rounds more often than a fused kernel, so it can be the less exact.
    """
    worst, ours = 0.0, on_kernels(CASES[name].function, gpu) if name != UPDATE else None
    for shape in shapes:
        if ours is None:
            found, eager = (weights(shape, dtype, gpu.device) for _ in range(2))
            exact = list(map(_in_float64, eager))
            steps = (
                update_on_kernels(found, gpu),
                *(torch.optim.AdamW(w).step for w in (eager, exact)),
            )
            for step in steps * 3:
                step()
        else:
            function, inputs = CASES[name].function, sample(CASES[name], shape, dtype, gpu.device)
            dy = torch.randn_like(function(*inputs))
            with eager_masks():
                found, eager = (_seeded(both_passes, f, inputs, dy) for f in (ours, function))
            exact = _seeded(both_passes, function, list(map(_in_float64, inputs)), dy.double())
        for result, *references in zip(found, eager, exact, strict=True):
            worst = max(worst, min(_distance(result, x) for x in references) / _TOLERANCES[dtype])
    return worst


def _in_float64(x: Tensor) -> Tensor:
    if not x.is_floating_point():
        return x
    wide = x.detach().double().requires_grad_()
    wide.grad = None if x.grad is None else x.grad.double()
    return wide


def _distance(result: Tensor, reference: Tensor) -> float:
    a, b = result.detach().double(), reference.detach().double()
    return float(((a - b).norm() / b.norm()).nan_to_num(math.inf))


def _seeded(function: Callable[..., Any], *arguments: Any) -> Any:
    torch.manual_seed(1)
    return function(*arguments)


def device_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(8):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(_HEAD_START)
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3)
    return statistics.median(times[3:])


def engines(
    name: str, gpu: Gpu, dtype: torch.dtype, shape: Sequence[int]
) -> list[Callable[[], Any]]:
    """Ours, eager's and torch.compile's. Eager updates with its fused AdamW."""
    if name == UPDATE:
        own = weights(shape, dtype, gpu.device)
        fused, plain = torch.optim.AdamW(own, fused=True), torch.optim.AdamW(own)
        return [update_on_kernels(own, gpu), fused.step, torch.compile(plain.step)]
    function, inputs = CASES[name].function, sample(CASES[name], shape, dtype, gpu.device)
    dy = torch.randn_like(function(*inputs))
    forms = on_kernels(function, gpu), function, torch.compile(function, dynamic=False)
    return [functools.partial(both_passes, form, inputs, dy) for form in forms]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", help=", ".join([*CASES, UPDATE]))
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], action="append")
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - {*CASES, UPDATE}:
        parser.error(f"no case is called {unknown.pop()}")
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no CUDA device")
    gpu = gpu_of(torch.device("cuda", torch.cuda.current_device()))
    if obstacle := gpu.obstacle():
        parser.error(f"no kernels can be generated: {obstacle}")
    source, target = torch.empty(2, *TIMED, device=gpu.device)
    bandwidth = 2 * source.nbytes / device_seconds(lambda: target.copy_(source))
    print(f"{gpu.identity[0]}, Triton {gpu.identity[-1]}: it copies {bandwidth / 1e9:.0f} GB/s")
    print("| case | type | equals eager | ours, µs | of bandwidth | x eager | x torch.compile |")
    print("| --- " * 7 + "|")
    passed = True
    for name in arguments.names or [*CASES, UPDATE]:
        for kind in arguments.dtype or ["float32", "bfloat16"]:
            dtype = getattr(torch, kind)
            torch.compiler.reset()
            error = max(error_of(name, gpu, dtype), error_of(name, gpu, dtype, [TIMED]))
            passed &= error <= 1
            ours, *others = engines(name, gpu, dtype, TIMED)[: 3 - arguments.no_compile]
            seconds, Direct.moved = device_seconds(ours), 0
            ours()
            cells = [name, kind, "yes" if error <= 1 else f"NO, by {error:.1f} times the tolerance"]
            cells += [f"{seconds * 1e6:.0f}", f"{Direct.moved / seconds / bandwidth:.0%}"]
            cells += [f"{device_seconds(other) / seconds:.2f}" for other in others]
            print(f"| {' | '.join(cells)} |", flush=True)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
