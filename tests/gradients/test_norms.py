"""Normalisations and losses. Those with no template are differentiated through their bodies."""

import numpy as np
import pytest

from tests.onnx_check import check_against, check_node, ints, node_model, normal

X = normal(3, 4, 5)
SCALE, BIAS = normal(4), normal(4, seed=1)


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("axis", [-1, 1])
@pytest.mark.sampled(1)
def test_layer_normalization(outputs, axis):
    shape = X.shape[axis:]
    check_node("LayerNormalization", X, normal(*shape), normal(*shape), axis=axis, outputs=outputs)


def test_layer_normalization_in_float64():
    x, scale = normal(3, 4, dtype=np.float64), normal(4, dtype=np.float64)
    check_node("LayerNormalization", x, scale)


@pytest.mark.parametrize("training", [0, 1])
def test_batch_normalization(training):
    inputs = X, SCALE, BIAS, normal(4, seed=2), np.abs(normal(4)) + 0.5
    check_node("BatchNormalization", *inputs, training_mode=training, outputs=1 + 2 * training)


def test_instance_normalization():
    check_node("InstanceNormalization", X, SCALE, BIAS, epsilon=0.1)


def test_group_normalization():
    check_node("GroupNormalization", X, SCALE, BIAS, num_groups=2, opset=21)


def test_rms_normalization():
    check_node("RMSNormalization", X, normal(5), opset=23)


def test_mean_variance_normalization():
    check_node("MeanVarianceNormalization", X, axes=[0, 2])


@pytest.mark.parametrize("p", [1, 2])
def test_lp_normalization(p):
    check_node("LpNormalization", X, p=p, axis=1)


@pytest.mark.parametrize("op_type", ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("ignored", [{}, {"ignore_index": 1}])
@pytest.mark.sampled(6)
def test_losses(op_type, reduction, weighted, ignored):
    weights = [np.abs(SCALE)] if weighted else []
    labels = ints(*range(15)).reshape(3, 5) % 4
    check_node(op_type, X, labels, *weights, reduction=reduction, forms=["symbolic"], **ignored)


@pytest.mark.parametrize(("axis", "outputs"), [(-1, 1), (1, 2)])
def test_simplified_layer_normalization(axis, outputs):
    inputs = X, normal(*X.shape[axis:])
    check_node("SimplifiedLayerNormalization", *inputs, axis=axis, epsilon=0.1, outputs=outputs)


def test_mean_variance_normalization_far_from_zero():
    model, feeds = node_model("MeanVarianceNormalization", X + 100, axes=[0, 2])

    def reference(x):
        return (x - x.mean((0, 2), True)) / x.std((0, 2), correction=0, keepdim=True)

    check_against(reference, model, feeds, tolerance=1e-4)
