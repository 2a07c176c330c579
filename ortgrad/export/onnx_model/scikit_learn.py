"""Support for models from skl2onnx, which keep weights in attributes and return maps."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType, Graph, Node

from ortgrad.errors import UnsupportedError
from ortgrad.gradients.scikit_learn import linear_classifier, linear_regressor
from ortgrad.graph import notes
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import ML, as_tuple, rewrite
from ortgrad.graph.values import attribute, attributes, inputs, produced_by, source, tensor

_KEYS = ("coefficients", "intercepts")
_LINEAR: dict[str, Any] = {
    "LinearClassifier": linear_classifier,
    "LinearRegressor": linear_regressor,
}


def remove_zip_maps(graph: Graph) -> None:
    """Replace each ZipMap with Identity, so that the probabilities stay in a tensor."""
    for node in graph:
        if (node.domain, node.op_type) == (ML, "ZipMap"):
            node.domain, node.op_type = "", "Identity"
            node.attributes.clear()


def expand_linear_models(graph: Graph) -> None:
    """Rewrite linear models in standard operators, with their weights as initializers."""
    op = Builder(graph)
    for node in [node for node in graph if node.domain == ML]:
        if _normalizes_a_softmax(node):
            rewrite(op, node, lambda op, node: _named(node, op.Identity(*node.inputs)))
        elif node.op_type in _LINEAR:
            rewrite(op, node, _with_initializers)


def _normalizes_a_softmax(node: Node) -> bool:
    """Whether this is an L1 Normalizer after a Softmax, a no-op that hides the logits."""
    softmax = produced_by(inputs(node)[0], "Softmax")
    by_rows = softmax is not None and attribute(softmax, "axis") == 1
    return by_rows and node.op_type == "Normalizer" and attribute(node, "norm") == "L1"


def linear_weights(graph: Graph) -> dict[str, tuple[tuple[int, ...], Any]]:
    """For each weight in an attribute, by name, its shape and a function that overwrites it."""
    return {
        name: (data.shape, functools.partial(_overwrite, node, key, _is_mirrored(node)))
        for node in graph
        if node.domain == ML and node.op_type in _LINEAR
        for key, name, data in _weights(node)
    }


def _overwrite(node: Node, key: str, mirrored: bool, data: np.ndarray) -> None:
    node.attributes[key] = ir.AttrFloat32s(key, (np.r_[-data, data] if mirrored else data).tolist())


def _is_mirrored(node: Node) -> bool:
    """Whether this is a binary classifier whose weights are stored twice, as `[-w, w]`."""
    if node.op_type != "LinearClassifier" or len(attribute(node, "intercepts", ())) != 2:
        return False
    halves = (np.array_split(attribute(node, key, []), 2) for key in _KEYS)
    return all(np.array_equal(-first, second) for first, second in halves)


def _weights(node: Node) -> Iterator[tuple[str, str, np.ndarray]]:
    """Yield each weight's attribute name, its name in the state, and its data."""
    for key in _KEYS:
        if numbers := attribute(node, key):
            name = f"{node.name or node.outputs[-1].name}.{key}"
            yield key, name, np.array(numbers[len(numbers) // 2 * _is_mirrored(node) :], np.float32)


def _with_initializers(op: Builder, node: Node) -> Any:
    settings = attributes(node)
    for key, name, data in _weights(node):
        settings[key] = weight = tensor(name, DataType.FLOAT, data.shape)
        weight.const_value = ir.tensor(data)
        notes.NAME.set(weight, name)
        op.graph.register_initializer(weight)
    if _is_mirrored(node):
        # [sigmoid(-s), sigmoid(s)] equals softmax([-s/2, s/2]), whose logits a loss can use.
        logistic = settings.get("post_transform") == "LOGISTIC"
        for key in _KEYS:
            score = op.Mul(settings[key], 0.5) if logistic else settings[key]
            settings[key] = op.Concat(op.Neg(score), score, axis=0)
        settings |= {"post_transform": "SOFTMAX"} if logistic else {}
    try:
        return _named(node, _LINEAR[node.op_type](op, inputs(node)[0], **settings))
    except UnsupportedError as error:
        error.source = source(node)
        raise


def _named(node: Node, results: Any) -> Any:
    """Give the results the names of the node's outputs, which `of` or `wrt` may refer to."""
    for old, new in zip(node.outputs, as_tuple(results), strict=False):
        new.name = old.name
    return results
