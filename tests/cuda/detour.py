"""Sending the graphs of tests that were written for the CPU through the CUDA path.

Each graph is lowered for CUDA, and the test gets the results of that lowering:

- With a GPU, they are the GPU's, so the test holds its kernels to eager on the CPU.
- On the stand-ins, the graph's placement is checked and it runs there, for ONNX Runtime to check
  types and shapes and for the call log. The numbers then come from the same nodes on the CPU.
- With neither, the CPU's kernels stand for CUDA's, which still tests our own rewrites.

With `generated`, the graphs have Triton kernels, which run in the interpreter if not on a GPU.
"""

import functools
import re
from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import torch

from ortgrad.capture.library_calls import Family
from ortgrad.errors import UnsupportedError
from ortgrad.graph import inference, walk
from ortgrad.graph.builder import Builder, schema, type_names
from ortgrad.graph.functions import rewrite
from ortgrad.graph.values import HALF, opset, symbolic_value
from ortgrad.passes import half
from ortgrad.passes.legalize import legalize
from ortgrad.runtime import cuda
from ortgrad.runtime.allocation import Allocator
from ortgrad.runtime.gpu import gpu_of
from ortgrad.runtime.gpu_operators import WithGpuKernels
from ortgrad.runtime.kernel_support import has_kernel
from ortgrad.runtime.python_session import PythonSession
from ortgrad.runtime.session import RunError
from ortgrad.targets import choice
from ortgrad.targets.base import Role
from ortgrad.targets.cuda.generated import GeneratedCuda, GeneratedCudaSession
from ortgrad.targets.cuda.target import Cuda
from tests import onnx_check
from tests.cuda import interpreter, standins
from tests.cuda.checks import CUDA, disturbances, placement, streams

CPU = torch.device("cpu")
# The CUDA provider lacks these. Lowering must refuse them, rather than let the CPU step in.
NO_KERNEL = re.compile(
    r"no (BitCast|Col2Im|CumProd|DFT|Det|(Global)?LpPool|Hardmax|MaxRoiPool|MaxUnpool|Optional\w*"
    r"|STFT|SplitToSequence|Unique) for|no GridSample for double"
    r"|no ConvTranspose for"  # With `output_shape` or `auto_pad`.
    r"|no Pad for int64"  # With axes that are not known until the run.
    r"|no (MatMulInteger|QLinearMatMul) for|no QuantizeLinear for float and uint16"
    # Three kernels take only some of their settings.
    r"|Unsupported quantization type|g_idx|requires quantize_axis to be the last axis"
)
TALLY = Counter()
_sizes = {}  # For each lowered model, which of its inputs are sizes.


def install(monkeypatch, generated=False):
    through = ThroughKernels if generated else Through
    monkeypatch.setattr(choice, "GeneratedCpu", lambda *_: through())
    monkeypatch.setattr(choice, "StandardCpu", Through)
    if standins.are_loaded():
        interpreter.trust_kernels(monkeypatch)
    elif not torch.cuda.is_available():
        monkeypatch.setattr(GeneratedCuda, "_oracle", interpreter.InterpretedKernels._oracle)
    twins = list(HALF) if standins.are_loaded() else []
    run = functools.partial(_run_gradients, onnx_check.run_gradients, through, twins)
    monkeypatch.setattr(onnx_check, "run_gradients", run)
    monkeypatch.setattr(cuda, "assert_indices", _assert_indices)


def _assert_indices(in_range):
    """A failed assertion on the device would end every later test too."""
    if not standins.are_loaded() and not in_range:
        raise RunError("an index is out of range")


class Through(Cuda):
    """Lowers for CUDA, but takes and gives tensors on the CPU."""

    def __init__(self):
        super().__init__(CPU)
        self._cuda = Cuda(CUDA if torch.cuda.is_available() else CPU)

    def key(self):
        return None  # A graph from the cache would be missing from `_sizes`.

    def compile(self, graph, role=Role.FORWARD, after=None):
        sizes = [symbolic_value(x) is not None for x in graph.inputs]
        result = self._cuda.compile(graph, role, after)
        _sizes[result.model] = sizes
        return result

    def open(self, graph, output_devices):
        return Detour(graph, output_devices)


class ThroughKernels(GeneratedCuda):
    key, compile = Through.key, Through.compile

    def __init__(self):
        super().__init__(interpreter.InterpretedGpu())
        self._cuda = GeneratedCuda(gpu_of(CUDA) if torch.cuda.is_available() else self.gpu)
        on_the_cpu = interpreter.InterpretedKernels(self.gpu)
        if not torch.cuda.is_available():
            self._cuda._library = on_the_cpu._library

    def offers(self, family, dtype):
        """On a real GPU, no fused attention: its kernel would be chosen for the CPU's tensors."""
        planned = family is Family.ATTENTION and torch.cuda.is_available()
        return not planned and self._cuda.offers(family, dtype)

    def open(self, graph, output_devices):
        return KernelDetour(self.gpu, graph, output_devices)


def _on_cpu(graph):
    """The same nodes, widened where the CPU lacks a kernel that CUDA has."""
    model = ir.from_proto(onnx.load_from_string(graph.model))
    for node in model.graph.all_nodes():
        node.version = model.opset_imports[node.domain]
    half.widen(model.graph, half.EXACT.union(kernel.kind for kernel in graph.kernels))
    legalize(model.graph, lambda specimen: has_kernel(CPU, specimen))
    return graph._replace(model=ir.to_proto(model).SerializeToString(), needs=None)


class Detour(PythonSession):
    """A session that runs the CUDA lowering, and takes and returns only tensors on the CPU."""

    def __init__(self, graph, outputs):
        outputs = outputs[: len(graph.outputs) - graph.needs.checked]
        self._needs, self._count, self._sizes = graph.needs, len(outputs), _sizes[graph.model]
        self._is_real = torch.cuda.is_available() and not standins.are_loaded()
        self._on_gpu, self._runs_on_gpu = None, self._is_real
        if torch.cuda.is_available():
            places = [CUDA if i in graph.needs.computed else CPU for i in range(len(outputs))]
            self._on_gpu = GeneratedCudaSession(gpu_of(CUDA), graph, CUDA, places)
        if standins.are_loaded():
            found = placement(graph)
            assert not found.faults()
            # The stand-ins compute nothing, so they cannot run where data decides a size or branch.
            self._runs_on_gpu = not found.data_fetched
            TALLY["run without a wait" if self._runs_on_gpu else "loaded, with waits for data"] += 1
        super().__init__(_on_cpu(graph), CPU, [CPU] * len(graph.outputs))
        self._allocate = Allocator(graph.needs.plan, [CPU] * len(graph.outputs))

    def hold(self, tensors):
        return list(tensors)

    def held_bytes(self, value):
        return value.nbytes

    def _run(self, values, count, targets, receipt):
        tensors = [x.detach() for x in values]
        results = None if self._is_real else self._run_on_cpu(tensors)
        if self._runs_on_gpu:
            moved = [
                x if size else x.to(CUDA) for x, size in zip(tensors, self._sizes, strict=True)
            ]
            found = self._on_gpu.run(moved) if self._is_real else self._run_on_standins(moved)
            results = [y.cpu() for y in found] if self._is_real else results
        for target, y in zip(targets, results, strict=False):
            target.detach().copy_(y)
        return results[len(targets) :]

    def _run_on_cpu(self, tensors):
        results = super()._run(tensors, len(self.graph.outputs), [], None)
        for planned, y in zip(self._allocate(self._as_vector(tensors)), results, strict=True):
            assert planned is None or (planned.shape, planned.dtype) == (y.shape, y.dtype)
        assert all(results[self._count :]), "indices that are in range were taken for faults"
        return results[: self._count]

    def _run_on_standins(self, tensors):
        with standins.logged() as calls:
            self._on_gpu.run(tensors)
        # Kernels and allocators set themselves up in a first run.
        if disturbances(calls):
            with standins.logged() as calls:
                self._on_gpu.run(tensors)
        assert not disturbances(calls)
        assert streams(calls) <= {(0, 0)}


class KernelDetour(WithGpuKernels, Detour):
    def _load(self, settings):
        return None if self._is_real else super()._load(settings)


def _run_gradients(on_cpu, through, twins, model, feeds):
    """A differentiated model's outputs. A test's first is also loaded in each of `twins`."""
    target = through()
    try:
        while twins:
            twin = target.compile(_in_half(_graph(model), twins.pop()))
            assert not placement(twin).faults()
        graph = _graph(model)
        given, names = [x.name for x in graph.inputs], [y.name for y in graph.outputs]
        session = target.open(target.compile(graph), [CPU] * len(names))
        results = session.run([torch.from_numpy(np.array(feeds[x], order="C")) for x in given])
    except (UnsupportedError, RunError) as error:
        # Resize's inference and its kernel round a scale differently.
        resizes = any(node.op_type == "Resize" for node in model.graph.node)
        rounded = resizes and "invalid dimensions for output" in str(error)
        if not (rounded or NO_KERNEL.search(str(error))):
            raise
        TALLY["refused, for want of a kernel"] += 1
        return on_cpu(model, feeds)
    return {name: y.numpy() for name, y in zip(names, results, strict=True)}


def _graph(model):
    """The model's graph as the wrapper's are: inferred, and with constants as nodes."""
    graph = ir.from_proto(model).graph
    for body in walk.all_graphs(graph):
        op = Builder(body)
        for value in list(body.initializers.values()):
            if not value.is_graph_input():
                value.replace_all_uses_with(op.const(value.const_value.numpy()))
                del body.initializers[value.name]
        for node in body:
            node.version = graph.opset_imports.get(node.domain, 1)
    inference.infer_graph(graph)
    return graph


def _in_half(graph, dtype):
    """Every node that ONNX allows in float16 works in `dtype`, between casts."""

    def narrowed(op, node):
        formal = schema(node.op_type, opset(node))
        allowed = {
            c.type_param_str for c in formal.type_constraints if _FP16 in c.allowed_type_strs
        }
        names = type_names(node.op_type, opset(node), len(node.inputs))
        pairs = zip(names, node.inputs, strict=True)
        chosen = {x: name for name, x in pairs if name in allowed and _is_single(x)}
        if not chosen or any(x in chosen and n not in allowed for n, x in zip(names, node.inputs)):  # noqa: B905
            return None
        (copy,) = op.copy([node], {x: op.cast(x, dtype) for x in chosen})
        names = type_names(node.op_type, opset(node), len(node.outputs), "outputs")
        for name, y in zip(names, copy.outputs, strict=True):
            y.dtype = dtype if name in chosen.values() else y.dtype
        return [op.cast_like(new, old) for new, old in zip(copy.outputs, node.outputs, strict=True)]

    op = Builder(graph)
    for node in list(graph):
        tensors = all(type(y.type) is ir.TensorType for y in node.outputs)
        if tensors and schema(node.op_type, opset(node), node.domain) and not walk.subgraphs(node):
            rewrite(op, node, narrowed)
    return graph


_FP16 = "tensor(float16)"


def _is_single(x):
    return x is not None and x.type == ir.TensorType(ir.DataType.FLOAT)
