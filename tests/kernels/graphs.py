"""Building a small graph, and holding its kernels to the same graph in standard operators."""

import itertools
import math
import random
from typing import NamedTuple

import onnx_ir as ir
import pytest
import torch
from onnx_ir import DataType

from ortgrad.graph import notes
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import as_tuple
from ortgrad.graph.values import symbolic_value, tensor
from ortgrad.kernels.codegen.processor import host_variants
from ortgrad.kernels.fuser.element_rules import ALIASES
from ortgrad.runtime.lowered import Lowered
from ortgrad.targets.cpu.target import GeneratedCpu, StandardCpu
from tests.cuda.interpreter import InterpretedKernels
from tests.kernels.guarded import guarded

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
FLOATS = F32, F64, F16, BF16
TYPES = {
    F16: DataType.FLOAT16, BF16: DataType.BFLOAT16, F32: DataType.FLOAT, F64: DataType.DOUBLE,
    torch.bool: DataType.BOOL, torch.int8: DataType.INT8, torch.int16: DataType.INT16,
    torch.int32: DataType.INT32, torch.int64: DataType.INT64,
}  # fmt: skip
TRITON = "triton"  # In place of a processor: see tests/cuda/interpreter.py.
_TOLERANCES = {F64: 1e-12, F32: 5e-6, F16: 1e-3, BF16: 8e-3}


class Setting(NamedTuple):
    processor: object
    dtype: torch.dtype = F32
    symbolic: bool = False

    def __str__(self):
        sizes = "symbolic" if self.symbolic else "static"
        where = getattr(self.processor, "vector_bits", self.processor)
        return f"{where}-{str(self.dtype).removeprefix('torch.')}-{sizes}"


def crossed(names, dtypes=FLOATS, symbolic=(False, True), count=2, triton=False):
    """Each name in each `setting`. All are slow but `count`, which a seed picks.

    Triton's interpreter is slow, so there each type has one form of sizes, and few are quick.
    """
    params = []
    for name in names:
        draw = random.Random(str(name))
        forms = itertools.cycle(draw.sample(symbolic, len(symbolic)))
        quick = [
            Setting(draw.choice(host_variants() or [None]), dtype, next(forms))
            for dtype in (dtypes[0], draw.choice(dtypes))[:count]
        ]
        settings = list(
            itertools.starmap(Setting, itertools.product(host_variants(), dtypes, symbolic))
        )
        settings += [Setting(TRITON, dtype, next(forms)) for dtype in dtypes if triton]
        quick += [Setting(TRITON, draw.choice(dtypes), False)] * (draw.random() < 0.4)
        for setting in settings:
            marks = [] if setting in quick else [pytest.mark.slow]
            marks += [pytest.mark.triton] * (setting.processor is TRITON)
            params.append(pytest.param(name, setting, marks=marks, id=f"{name}-{setting}"))
    return pytest.mark.parametrize(("name", "setting"), params)


def normal(shape, sizes):
    return torch.randn(shape, dtype=F64)


def special(shape, sizes):
    """Ordinary numbers, among zeros, infinities and NaN."""
    odd = torch.tensor([0, -0.0, 1, -1, 0.5, 2.5, math.inf, -math.inf, math.nan], dtype=F64)
    picks = odd[torch.randint(len(odd), shape)]
    return torch.where(torch.rand(shape) < 0.4, picks, 3 * normal(shape, sizes))


def whole(shape, sizes):
    """Few distinct numbers, so that ties are common and sums are exact."""
    return torch.randint(-3, 4, shape)


class Input:
    """A name in the shape is a size that varies. With no `dtype`, it has the setting's."""

    def __init__(self, *shape, dtype=None, draw=normal):
        self.shape, self.dtype, self.draw = shape, dtype, draw

    def sized(self, sizes):
        return [sizes.get(size, size) for size in self.shape]

    def sample(self, sizes, dtype):
        return self.draw(self.sized(sizes), sizes).to(self.dtype or dtype)


def flags(*shape, share=0.7):
    return Input(*shape, dtype=torch.bool, draw=lambda shape, _: torch.rand(shape) < share)


def indices(*shape, below, dtype=torch.int64):
    def draw(shape, sizes):
        length = sizes.get(below, below)
        return torch.randint(-length, max(length, 1), shape)

    return Input(*shape, dtype=dtype, draw=draw)


class Case(NamedTuple):
    build: object  # From a builder and the inputs to the outputs.
    inputs: list
    sizes: tuple = ({},)
    kinds: tuple = ()  # The kinds of its kernels, if they matter.
    scale: float | None = None  # What errors are measured against, if not the largest element.
    eager: object = None  # The reference for empty inputs, which stock kernels refuse or mistake.
    exact: object = None  # The reference for all, where a stock kernel differs from PyTorch's.
    stock_types: tuple = ()  # If stock kernels have only these, `eager` is the others' reference.

    def in_type(self, dtype):
        stock = not self.stock_types or dtype in self.stock_types
        return self if stock else self._replace(exact=self.eager)

    def graph(self, dtype=F32, sizes=None):
        given = [
            tensor(f"x{i}", TYPES[x.dtype or dtype], x.sized(sizes or {}))
            for i, x in enumerate(self.inputs)
        ]
        graph = ir.Graph(given, (), nodes=(), opset_imports={"": 20}, name="case")
        graph.outputs.extend(as_tuple(self.build(Builder(graph), *given)))
        return graph

    def samples(self, dtype, sizes):
        torch.manual_seed(0)
        return [x.sample(sizes, dtype) for x in self.inputs]


class Compiled:
    def __init__(self, graph, processor=None):
        """With no processor, it has standard operators."""
        if processor is TRITON:
            self.target = InterpretedKernels()
        else:
            self.target = GeneratedCpu(processor) if processor else StandardCpu()
        self.target.lower(graph)
        self.stock = [node.op_type for node in graph if _is_stock_work(node)]
        self.lowered = Lowered.of(graph)
        self.kinds = sorted(kernel.kind for kernel in self.lowered.kernels)
        self.took = {name for kernel in self.lowered.kernels for name, _ in kernel.took}

    def open(self, threads=1):
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            return self.target.open(self.lowered, [self.target.device] * len(self.lowered.outputs))
        finally:
            torch.set_num_threads(before)


def _is_stock_work(node):
    y = node.outputs[0]
    few = y.shape is not None and y.shape.is_static() and math.prod(y.shape) <= 8
    on_sizes = symbolic_value(y) is not None or (y.dtype == DataType.INT64 and few)
    return not (notes.GENERATED.of(node) or on_sizes or node.op_type in ("Constant", *ALIASES))


def generated(case, setting, sizes=None):
    """The case in kernels, which must have taken all of its work."""
    compiled = Compiled(case.graph(setting.dtype, sizes), setting.processor)
    assert compiled.kinds and not compiled.stock, compiled.stock
    return compiled


def compare(case, setting):
    """Symbolic sizes compile once for all of the case's. Static ones take the first two."""
    case = case.in_type(setting.dtype)
    compiled = None
    for sizes in case.sizes if setting.symbolic else case.sizes[:2]:
        if compiled is None or not setting.symbolic:
            fixed = None if setting.symbolic else sizes
            compiled = generated(case, setting, fixed)
            assert not case.kinds or compiled.kinds == sorted(case.kinds), compiled.kinds
            sessions = compiled.open(), compiled.open(3)
            standard = None if case.exact else Compiled(case.graph(setting.dtype, fixed)).open()
        given = case.samples(setting.dtype, sizes)
        reference = case.exact or (0 in sizes.values() and case.eager)
        expected = as_tuple(reference(*given)) if reference else standard.run(given)
        first = run_guarded(sessions[0], given, expected, "end")
        large = setting.processor is TRITON and math.prod(sizes.values()) > 500
        second = first if large else run_guarded(sessions[1], given, expected, "start")
        for i, (actual, wanted) in enumerate(zip(first, expected, strict=True)):
            assert_close(actual, wanted, case.scale, f"output {i} at {sizes}")
        assert_same_bits(first, second)
    return compiled


def run_guarded(session, given, like, side):
    outputs = [guarded(y, side, copies=False) for y in like]
    session.run([guarded(x, side) for x in given], targets=session.hold(outputs))
    return outputs


def assert_close(actual, expected, scale=None, label=""):
    tolerance = _TOLERANCES.get(expected.dtype, 0)
    if scale is None:
        scale = expected.double().nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0
    limits = {"rtol": tolerance, "atol": tolerance * scale, "equal_nan": True}
    torch.testing.assert_close(actual, expected, **limits, msg=lambda text: f"{label}: {text}")


def assert_same_bits(first, second):
    for a, b in zip(first, second, strict=True):
        assert a.shape == b.shape
        assert not a.numel() or torch.equal(*(x.reshape(-1).view(torch.uint8) for x in (a, b)))


def sized(names, *rows):
    return tuple(dict(zip(names, row, strict=True)) for row in rows)
