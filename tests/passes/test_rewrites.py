"""Each rewrite keeps results, non-finite ones included, and does what it is there for."""

import functools
import math

import numpy as np
import onnx_ir as ir
import pytest
import torch

from ortgrad.graph import walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import tensor
from ortgrad.ops import activations, extrema, flow, indexing, norms
from ortgrad.passes.lower import lower
from ortgrad.runtime.session import Lowered, Session
from ortgrad.targets.devices import lowered

CPU = torch.device("cpu")
N = 48


def cube(op, x):
    return op.reshape(x, [2, N // 2, N])


def one_hot(op, x):
    indices = op.const(np.arange(N).reshape(N, 1) % 5)
    return indexing.spread(op, op.ReduceSum(x, [1]), indices, op.shape(x), axis=1)


def channel_affine(op, x, y):
    gain, bias = op.Gather(y, 0), op.Gather(y, 3)
    return norms.channel_affine(op, op.reshape(x, [2, N, 4, 6]), gain, bias)


def weight_gradient(op, x, y, across):
    """Small operands keep the sums of so many rows within the tolerance."""
    a, b = (op.Tile(op.Mul(v, 0.1), [11, n]) for v, n in zip((x, y), across, strict=True))
    return op.Reshape(op.Gemm(a, b, transA=1, alpha=0.5), [-1])


def selected(index, op, x, y):
    column = op.Slice(op.Mul(x, y), [5], [6], [1])
    return indexing.index_add(op, column, op.const(np.array(index)), [N, 3], 1)


def picked(op, x, y):
    return activations.log_softmax_grad(op, one_hot(op, x), op.LogSoftmax(y), axis=1)


# A graph of two square inputs, and an operator that must be gone, or appear once for each "+".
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
    "mask": (lambda op, x, y: flow.keep_where(op, x, op.Less(y, 0)), "+If"),
    "relu gradient": (lambda op, x, y: activations.relu_grad(op, x, op.Relu(y)), "+If"),
    "maximum": (lambda op, x, y: extrema.extremum(op, x, kind="Max", axes=[1]), "+If"),
    "position": (lambda op, x, y: extrema.arg_extremum(op, x, kind="Min", axis=0), "+If"),
    "sigmoid": (lambda op, x, y: op.Sigmoid(x), "Sigmoid"),
    "silu": (lambda op, x, y: activations.silu(op, x), "+QuickGelu"),
    "relu": (lambda op, x, y: op.Relu(op.Gemm(x, y)), "+FusedGemm"),
    "gelu": (lambda op, x, y: op.Add(op.Gelu(x), activations.gelu_grad(op, y, x)), "Gelu"),
    "transposed one-hot": (lambda op, x, y: op.Transpose(one_hot(op, x), perm=[1, 0]), "Transpose"),
    "large bias": (lambda op, x, y: op.Gemm(op.Tile(x, [1024, 1]), y, op.Gather(x, 3)), "+Add"),
    "weight gradient": (lambda op, x, y: weight_gradient(op, x, y, (11, 11)), "+Transpose"),
    "tall weight gradient": (lambda op, x, y: weight_gradient(op, x, y, (11, 3)), "++Transpose"),
    "channel affine": (channel_affine, "+BatchNormalization"),
    **{f"selected {i}": (functools.partial(selected, i), "ScatterElements") for i in (0, 1, -1)},
    "column sums": (lambda op, x, y: op.ReduceSum(cube(op, x), [0, 1]), "ReduceSum"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_rewrite_keeps_results(case):
    build, expected = CASES[case]
    given = [tensor(name, ir.DataType.FLOAT, [N, N]) for name in "xy"]
    graph = ir.Graph(given, (), nodes=(), opset_imports={"": 20}, name="test")
    graph.outputs.append(build(Builder(graph), *given))
    plain = walk.extract(graph, graph.inputs, graph.outputs)
    lower(plain)
    sessions = [Session(model, CPU, [CPU]) for model in (lowered(graph, CPU), Lowered.of(plain))]
    kinds = [node.op_type for node in graph]
    assert kinds.count(expected.lstrip("+")) == expected.count("+")
    torch.manual_seed(0)
    for special in (0.0, math.inf, -math.inf, math.nan):
        for target in range(2):
            inputs = [torch.randn(N, N), torch.randn(N, N)]
            inputs[target][3, 5:9] = special
            results = [session(inputs) for session in sessions]
            torch.testing.assert_close(*results, rtol=1e-5, atol=2e-5, equal_nan=True)
