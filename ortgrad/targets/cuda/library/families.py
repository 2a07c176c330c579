"""Deciding which library calls a device may make. Each family is tested before its first use."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from onnx_ir import Graph, Node, Value
from torch import Tensor
from torch.backends import cudnn

import ortgrad.gradients  # noqa: F401
from ortgrad.autodiff.sweep import backward
from ortgrad.capture.library_calls import Family
from ortgrad.capture.symbolic import TORCH_DTYPES
from ortgrad.graph import walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import dims, dtype, is_float, symbolic_value
from ortgrad.passes.library_operators import expand_library_operators
from ortgrad.passes.simplify import Rule
from ortgrad.passes.split import remove_markers
from ortgrad.runtime.gpu import Gpu
from ortgrad.targets.base import Role
from ortgrad.targets.cuda.library import rules, samples
from ortgrad.targets.cuda.library.samples import Sample
from ortgrad.targets.cuda.trials import AGREES, Oracle, Trials
from ortgrad.targets.devices import DeviceTarget

Build = Callable[[Sample], Sequence[Value]]
# For each family: its sample, and the rules that may be used once the sample has passed.
_FAMILIES: dict[Family, tuple[Build, dict[str, Rule]]] = {
    Family.ATTENTION: (samples.attention, {}),
    Family.CONVOLUTION: (
        samples.convolution,
        dict.fromkeys(("Conv", "ConvTranspose"), rules.convolution)
        | dict.fromkeys(("ConvInputGrad", "ConvWeightGrad"), rules.convolution_gradients),
    ),
    Family.CTC: (samples.ctc, {"Ctc": rules.same_named_call}),
    Family.FOURIER: (
        samples.fourier,
        dict.fromkeys(("Fourier", "RealFourier", "RealFourierAdjoint"), rules.fourier),
    ),
    Family.GRID_SAMPLE: (samples.grid_sample, {"GridSample": rules.grid_sample}),
    Family.GROUPED_PRODUCTS: (
        samples.grouped_matmuls,
        dict.fromkeys(("GroupedOuter", "GroupedProduct"), rules.same_named_call),
    ),
    Family.LINEAR: (samples.linear, {"Gemm": rules.linear}),
    Family.MAX_POOL: (samples.max_pool, {"WindowMax": rules.max_pool}),
    Family.RECURRENCE: (samples.recurrence, {}),
    Family.SCANS: (
        samples.scans,
        {"CumSum": rules.cumulative_sum, "RunningProduct": rules.same_named_call},
    ),
    Family.SCATTER_ADD: (
        samples.scatter_add,
        dict.fromkeys(("ScatterElements", "Spread"), rules.scatter_add),
    ),
    Family.TRIANGLES: (
        samples.triangles,
        dict.fromkeys(("Cholesky", "SolveTriangular"), rules.same_named_call),
    ),
}
# Capture emits these operators only after their family has passed, so they are always lowered.
_ALREADY_TESTED: dict[str, Rule] = {
    **dict.fromkeys(("FusedAttend", "FusedAttendGrad"), rules.attention),
    **dict.fromkeys(("RecurrentSteps", "RecurrentStepsGrad"), rules.recurrence),
}
IN_HALF = frozenset(
    (*_ALREADY_TESTED, *_FAMILIES[Family.CONVOLUTION][1], *_FAMILIES[Family.GROUPED_PRODUCTS][1])
)
# Relative to a result's largest element. A wrong call is far off, and float32 may run as TF32.
_TOLERANCES = {torch.float64: 1e-4, torch.float32: 1e-2, torch.float16: 1e-2, torch.bfloat16: 6e-2}
_BFLOAT16_SINCE = 80  # The compute capability from which cuDNN's recurrent layers take it.


class Library(Trials):
    """The lowering rules for library calls, each enabled once its family has passed its trial."""

    def __init__(
        self, gpu: Gpu, oracle: Oracle, target_with: Callable[[Library], DeviceTarget]
    ) -> None:
        super().__init__(gpu, oracle)
        self._target_with = target_with
        self._offered: dict[tuple[Family, torch.dtype], bool] = {}

    def rules(self) -> dict[str, Rule]:
        return _ALREADY_TESTED | {
            op_type: functools.partial(self._apply, family, rule)
            for family, (_, family_rules) in _FAMILIES.items()
            for op_type, rule in family_rules.items()
        }

    def _apply(self, family: Family, rule: Rule, op: Builder, node: Node) -> Any:
        """Run the rule before the trial, so that only the families in use are tested."""
        values = [x for x in (*node.inputs, *node.outputs) if x is not None]
        if any(x.shape is None or x.dtype not in TORCH_DTYPES or 0 in x.shape for x in values):
            return None
        results = rule(op, node)
        offered = results is not None and self.offers(family, TORCH_DTYPES[dtype(node.outputs[0])])
        return results if offered else None

    def offers(self, family: Family, dtype: torch.dtype) -> bool:
        if (family, dtype) not in self._offered:
            lacks = (family, dtype) == (Family.RECURRENCE, torch.bfloat16) and self._is_old()
            self._offered[family, dtype] = not lacks and self._passes(family, dtype)
        return self._offered[family, dtype]

    def _is_old(self) -> bool:
        return self._gpu.device.type == "cuda" and self._gpu.capability < _BFLOAT16_SINCE

    def _passes(self, family: Family, dtype: torch.dtype) -> bool:
        """Whether the family passes its trial. If it does not, this warns the user."""
        try:
            subject = family, str(dtype), torch.__version__
            verdict = self._verdict(subject, lambda: self._matches(family, dtype))
        except Exception as error:
            verdict = f"could not be tried ({type(error).__name__}: {error})"
        if verdict != AGREES:
            warnings.warn(
                f"The library call for {family} in {dtype} {verdict} on {self._gpu.device}. "
                "Standard operators run in its place, which is right but slower.",
                RuntimeWarning,
                stacklevel=1,
            )
        return verdict == AGREES

    def _matches(self, family: Family, dtype: torch.dtype) -> bool:
        """Whether the sample's results and gradients match those of standard operators."""
        build, device = _FAMILIES[family][0], self._gpu.device
        with contextlib.nullcontext() if cudnn.enabled else _cudnn_enabled():
            actual = self._run(*_with_gradients(build, dtype, device, opened=False))
        # The sample's data is float32 anyway, and the CPU has no convolution in float64.
        narrow = torch.float32 if dtype == torch.float64 else dtype
        body, tensors = _with_gradients(build, narrow, device, opened=True)
        expected = self._oracle(body)(tensors) or ()
        agrees = all(_is_close(a, b, dtype) for a, b in zip(actual, expected, strict=True))
        return agrees and (family is not Family.ATTENTION or self._has_consistent_dropout(dtype))

    def _run(self, graph: Graph, tensors: list[Tensor]) -> list[Tensor]:
        target = self._target_with(_Untried(self._gpu, self._oracle, self._target_with))
        pairs, count = zip(tensors, graph.inputs, strict=True), len(graph.outputs)
        moved = [x if symbolic_value(value) else x.to(target.device) for x, value in pairs]
        session = target.open(target.compile(graph, Role.BACKWARD), [target.device] * count)
        return [y.cpu() for y in session.run(moved)]

    def _has_consistent_dropout(self, dtype: torch.dtype) -> bool:
        """Whether attention uses the same dropout mask in forward and backward.

        Attention is linear in `v`, so with the same mask, `sum(dv * v) == sum(dy * y)`.
        """
        sample = Sample(dtype, self._gpu.device)
        op, ys = sample.op, samples.dropped_attention(sample)
        values = [y.producer().inputs[3] for y in ys]  # type: ignore[union-attr]
        gradients = backward(op, [(y, y) for y in ys], values)  # type: ignore[arg-type]
        op.graph.outputs.extend(map(op.Identity, (*ys, *values, *gradients)))
        actual = [x.double() for x in self._run(op.graph, sample.tensors)]
        triples = (actual[i :: len(ys)] for i in range(len(ys)))
        return all(_is_close((dv * v).sum(), (y * y).sum(), dtype) for y, v, dv in triples)


class _Untried(Library):
    """A library that offers every family, for running the trials themselves."""

    def offers(self, family: Family, dtype: torch.dtype) -> bool:
        return True


def _with_gradients(
    build: Build, dtype: torch.dtype, device: torch.device, *, opened: bool
) -> tuple[Graph, list[Tensor]]:
    """A sample's graph with its gradients, and its inputs. `opened` selects standard bodies."""
    sample = Sample(dtype, device)
    op, graph = sample.op, sample.op.graph
    graph.outputs.extend(map(op.Identity, build(sample)))
    if opened:
        expand_library_operators(graph)
    wrt = list(filter(is_float, graph.inputs))
    seeds = [(y, sample.random(*dims(y))) for y in graph.outputs if is_float(y)]
    gradients = backward(op, seeds, wrt)
    graph.outputs.extend(op.Identity(d) for d in gradients if d is not None)
    remove_markers(graph)
    return walk.extract(graph, graph.inputs, graph.outputs), sample.tensors


def _is_close(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    if not expected.is_floating_point():
        return torch.equal(actual, expected)
    tolerance = _TOLERANCES[dtype] * float(expected.abs().max())
    return torch.allclose(actual.double(), expected.double(), rtol=0, atol=tolerance)


@contextlib.contextmanager
def _cudnn_enabled() -> Iterator[None]:
    """Turn cuDNN on for a trial. `check` turns it off, but the verdict must hold later too."""
    cudnn.enabled = True
    try:
        yield
    finally:
        cudnn.enabled = False
