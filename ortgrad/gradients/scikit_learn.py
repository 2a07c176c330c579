"""Bodies for the `ai.onnx.ml` operators that scikit-learn's linear pipelines are converted to.

Where the schema leaves something unspecified, a body does what ONNX Runtime's kernel does.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType, Value

from ortgrad.autodiff.registry import register_zero
from ortgrad.gradients.contrib.bodies import fused, refuse
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import ML
from ortgrad.graph.values import rank

register_zero("Binarizer", "LabelEncoder", "OneHotEncoder", domain=ML)

Numbers = Sequence[float] | Value  # An attribute, or the weight that replaces it in training.


def _as_rows(op: Builder, x: Value) -> Value:
    """Turn a vector into a matrix of one row."""
    return op.Unsqueeze(x, [0]) if rank(x) == 1 else x


def _scores(op: Builder, x: Value, count: int, coefficients: Numbers, intercepts: Numbers) -> Value:
    weights = op.value(coefficients, DataType.FLOAT)
    weights = op.reshape(weights, [count, op.numel(weights) // count])
    bias = op.value(intercepts, DataType.FLOAT)
    rows = op.cast(_as_rows(op, x), DataType.FLOAT)
    return op.Gemm(rows, weights, bias if op.numel(bias) == count else None, transB=1)


def _transformed(op: Builder, scores: Value, post_transform: str) -> Value:
    known = post_transform in ("NONE", "LOGISTIC", "SOFTMAX")
    refuse(**{f"post_transform {post_transform}": not known})
    if post_transform == "NONE" or op.size(scores, 1) == 1:
        return scores
    return op.Sigmoid(scores) if post_transform == "LOGISTIC" else op.Softmax(scores, axis=1)


@fused("LinearRegressor", domain=ML)
def linear_regressor(
    op: Builder,
    x: Value,
    *,
    coefficients: Numbers,
    intercepts: Numbers = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Value:
    return _transformed(op, _scores(op, x, targets, coefficients, intercepts), post_transform)


@fused("LinearClassifier", domain=ML)
def linear_classifier(
    op: Builder,
    x: Value,
    *,
    coefficients: Numbers,
    intercepts: Numbers = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    multi_class: int = 0,  # The kernel does not read it.
    post_transform: str = "NONE",
) -> tuple[Value, Value]:
    """Return the best class's label, and the scores. A binary model may have only one score."""
    count = op.numel(op.value(intercepts, DataType.FLOAT))
    refuse(**{"lack of intercepts": not count})
    assert isinstance(count, int)
    scores = _scores(op, x, count, coefficients, intercepts)
    transformed = _transformed(op, scores, post_transform)
    if count > 1:
        best = op.ArgMax(scores, axis=1, keepdims=0)
    else:
        best = op.cast(op.Greater(op.Squeeze(scores, [1]), 0), DataType.INT64)
        second = op.Sigmoid(scores) if post_transform == "LOGISTIC" else scores
        transformed = op.Concat(1 - second, second, axis=1)
    if not classlabels_strings:
        return op.Gather(op.const(classlabels_ints, DataType.INT64), best), transformed
    names = np.array([name.encode() for name in classlabels_strings], object)
    return op.Gather(op.Constant(value=ir.StringTensor(names)), best), transformed


@fused("Scaler", domain=ML)
def scaler(op: Builder, x: Value, *, offset: list[float], scale: list[float]) -> Value:
    wide = x if x.dtype == DataType.DOUBLE else op.cast(x, DataType.FLOAT)
    y = (wide - offset) * scale
    return op.like(op.cast(y, DataType.FLOAT), x)


@fused("Normalizer", domain=ML)
def normalizer(op: Builder, x: Value, *, norm: str = "MAX") -> Value:
    """A row with a norm of zero is unchanged. MAX means the largest signed entry."""
    x = op.cast(x, DataType.FLOAT)
    if norm == "MAX":
        total = op.ReduceMax(x, [-1])
    else:
        total = op.ReduceSum(op.Abs(x) if norm == "L1" else x * x, [-1])
    total = op.Where(op.Equal(total, 0), 1, total)
    return x / (op.Sqrt(total) if norm == "L2" else total)


@fused("Imputer", domain=ML)
def imputer(
    op: Builder,
    x: Value,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    # The kernel counts features on axis 1, but applies the values along the flattened input.
    per_feature = len(imputed_value_floats or imputed_value_int64s) > 1
    refuse(**{"input of over two axes": per_feature and len(x.shape or ()) > 2})
    replaced = replaced_value_float if imputed_value_floats else replaced_value_int64
    missing = op.IsNaN(x) if math.isnan(replaced) else op.Equal(x, replaced)
    return op.like(op.Where(missing, imputed_value_floats or imputed_value_int64s, x), x)


@fused("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(op: Builder, x: Value, indices: Value) -> Value:
    return op.Gather(_as_rows(op, x), op.reshape(indices, [op.numel(indices)]), axis=-1)
