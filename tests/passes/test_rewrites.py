"""Each rewrite saves work and keeps results, including infinities and NaN."""

import math

import numpy as np
import onnx_ir as ir
import pytest
import torch

from ortgrad.graph.builder import Builder
from ortgrad.graph.values import tensor
from ortgrad.ops import activations, indexing
from ortgrad.passes.lower import lower
from ortgrad.passes.simplify import RESHAPES
from ortgrad.runtime.lowered import Lowered
from ortgrad.targets.cpu.target import StandardCpu

CPU = torch.device("cpu")
N = 48


def cube(op, x):
    return op.reshape(x, [2, N // 2, N])


def one_hot(op, x):
    indices = op.const(np.arange(N).reshape(N, 1) % 5)
    return indexing.spread(op, op.ReduceSum(x, [1]), indices, op.shape(x), axis=1)


def cross_entropy_gradient(op, x, y):
    return activations.log_softmax_grad(op, one_hot(op, x), op.LogSoftmax(y), axis=1)


# A graph of two square inputs, and the most tensors of their size that it may write.
CASES = {
    "reshapes": (lambda op, x, y: op.Exp(op.Reshape(op.Unsqueeze(x, [0]), [N, N])), 1),
    "transposes": (lambda op, x, y: op.Exp(op.Transpose(op.Transpose(x))), 1),
    "unit axes": (lambda op, x, y: op.Transpose(op.Unsqueeze(x, [0]), perm=[1, 0, 2]), 0),
    "transposed operand": (lambda op, x, y: op.MatMul(op.Transpose(x), y), 1),
    "transposed result": (lambda op, x, y: op.Transpose(op.Gemm(x, y, transB=1)), 1),
    "transposed batch": (
        lambda op, x, y: op.MatMul(op.Transpose(cube(op, x), perm=[0, 2, 1]), cube(op, y)),
        1,
    ),
    "by one": (lambda op, x, y: op.Exp(op.Mul(1, op.Div(x, 1))), 1),
    "negations": (lambda op, x, y: op.Add(op.Neg(op.Neg(x)), op.Neg(y)), 1),
    "negated condition": (lambda op, x, y: op.Where(op.Not(op.Less(x, y)), x, y), 2),
    "bias": (lambda op, x, y: op.Add(y, op.Gemm(x, y, beta=3)), 1),
    "expansion": (lambda op, x, y: op.Mul(op.Expand(op.ReduceMean(x, [0]), [N, N]), y), 1),
    "equal nodes": (lambda op, x, y: op.Sub(op.Mul(x, y), op.Mul(y, x)), 2),
    "constants": (lambda op, x, y: op.Mul(x, op.Add(op.const(2.0), 3)), 1),
    "cross-entropy": (cross_entropy_gradient, 4),
    "transposed one-hot": (lambda op, x, y: op.Transpose(one_hot(op, x), perm=[1, 0]), 2),
}


def graph_of(build):
    inputs = [tensor(name, ir.DataType.FLOAT, [N, N]) for name in "xy"]
    graph = ir.Graph(inputs, (), nodes=(), opset_imports={"": 20}, name="test")
    graph.outputs.append(build(Builder(graph), *inputs))
    return graph


def optimized_and_plain(case):
    """The case's graph as the CPU runs it, and with only its operators' bodies expanded."""
    optimized, plain = (graph_of(CASES[case][0]) for _ in range(2))
    StandardCpu().lower(optimized)
    lower(plain)
    return optimized, plain


def session_of(graph):
    return StandardCpu().open(Lowered.of(graph), [CPU])


def work(graph):
    """How many large tensors a run writes, and how many kernels it calls. A reshape writes none."""
    calls = [node for node in graph if node.op_type != "Constant"]
    written = [y for node in calls if node.op_type not in RESHAPES for y in node.outputs]
    return sum(math.prod(y.shape.numpy()) >= N * N for y in written), len(calls)


@pytest.mark.parametrize("case", CASES)
def test_a_rewrite_keeps_results(case):
    sessions = list(map(session_of, optimized_and_plain(case)))
    for special in (0.0, math.inf, -math.inf, math.nan):
        for target in range(2):
            inputs = [torch.randn(N, N), torch.randn(N, N)]
            inputs[target][3, 5:9] = special
            results = [session.run(inputs) for session in sessions]
            torch.testing.assert_close(*results, rtol=1e-5, atol=2e-5, equal_nan=True)


@pytest.mark.parametrize("case", CASES)
def test_a_rewrite_saves_work(case):
    optimized, plain = map(work, optimized_and_plain(case))
    assert optimized < plain
    assert optimized[0] <= CASES[case][1]


def test_sigmoid_is_accurate_near_zero():
    """ONNX Runtime's own kernel has only absolute accuracy, which a logarithm would expose."""
    graph = graph_of(lambda op, x, y: op.Sigmoid(x))
    StandardCpu().lower(graph)
    x = torch.linspace(-80, 80, N * N).view(N, N)
    x[3, 5:8] = torch.tensor([math.inf, -math.inf, math.nan])
    (y,) = session_of(graph).run([x, x])
    torch.testing.assert_close(y, x.sigmoid(), rtol=1e-5, atol=0, equal_nan=True)
