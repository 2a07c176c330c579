"""Each rewrite keeps results, non-finite ones included, and does what it is there for."""

import math

import numpy as np
import onnx_ir as ir
import pytest
import torch

from ortgrad.graph import walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import tensor
from ortgrad.ops import activations, indexing
from ortgrad.passes.lower import lower
from ortgrad.runtime.lowered import Lowered
from ortgrad.targets.base import Role
from ortgrad.targets.cpu.target import StandardCpu

CPU = torch.device("cpu")
N = 48


def cube(op, x):
    return op.reshape(x, [2, N // 2, N])


def one_hot(op, x):
    indices = op.const(np.arange(N).reshape(N, 1) % 5)
    return indexing.spread(op, op.ReduceSum(x, [1]), indices, op.shape(x), axis=1)


def picked(op, x, y):
    return activations.log_softmax_grad(op, one_hot(op, x), op.LogSoftmax(y), axis=1)


# A graph of two square inputs, and an operator that must be gone, or appear once if it has a "+".
CASES = {
    "reshapes": (lambda op, x, y: op.Exp(op.Reshape(op.Unsqueeze(x, [0]), [N, N])), "Reshape"),
    "transposes": (lambda op, x, y: op.Exp(op.Transpose(op.Transpose(x))), "Transpose"),
    "unit axes": (lambda op, x, y: op.Transpose(op.Unsqueeze(x, [0]), perm=[1, 0, 2]), "Transpose"),
    "flipped operand": (lambda op, x, y: op.MatMul(op.Transpose(x), y), "Transpose"),
    "flipped result": (lambda op, x, y: op.Transpose(op.Gemm(x, y, transB=1)), "Transpose"),
    "flipped batch": (
        lambda op, x, y: op.MatMul(cube(op, x), op.Transpose(cube(op, y), perm=[0, 2, 1])),
        "+FusedMatMul",
    ),
    "by one": (lambda op, x, y: op.Exp(op.Mul(1, op.Div(x, 1))), "Mul"),
    "negations": (lambda op, x, y: op.Add(op.Neg(op.Neg(x)), op.Neg(y)), "Neg"),
    "negated condition": (lambda op, x, y: op.Where(op.Not(op.Less(x, y)), x, y), "Not"),
    "bias": (lambda op, x, y: op.Add(y, op.Gemm(x, y, beta=3)), "Add"),
    "expansion": (lambda op, x, y: op.Mul(op.Expand(op.ReduceMean(x, [0]), [N, N]), y), "Expand"),
    "common": (lambda op, x, y: op.Sub(op.Mul(x, y), op.Mul(y, x)), "+Mul"),
    "constants": (lambda op, x, y: op.Mul(x, op.Add(op.const(2.0), 3)), "Add"),
    "cross-entropy": (picked, "ConstantOfShape"),
    "sigmoid": (lambda op, x, y: op.Sigmoid(x), "Sigmoid"),
    "transposed one-hot": (lambda op, x, y: op.Transpose(one_hot(op, x), perm=[1, 0]), "Transpose"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_rewrite_keeps_results(case):
    build, expected = CASES[case]
    given = [tensor(name, ir.DataType.FLOAT, [N, N]) for name in "xy"]
    graph = ir.Graph(given, (), nodes=(), opset_imports={"": 20}, name="test")
    graph.outputs.append(build(Builder(graph), *given))
    plain = walk.extract(graph, graph.inputs, graph.outputs)
    lower(plain)
    cpu = StandardCpu()
    models = cpu.compile(graph, Role.FORWARD), Lowered.of(plain)
    sessions = [cpu.open(model, [CPU]) for model in models]
    kinds = [node.op_type for node in graph]
    assert kinds.count(expected.lstrip("+")) == expected.count("+")
    torch.manual_seed(0)
    for special in (0.0, math.inf, -math.inf, math.nan):
        for target in range(2):
            inputs = [torch.randn(N, N), torch.randn(N, N)]
            inputs[target][3, 5:9] = special
            results = [session.run(inputs) for session in sessions]
            torch.testing.assert_close(*results, rtol=1e-5, atol=2e-5, equal_nan=True)
