"""One-node models of the operators that only ONNX Runtime's training build has."""

from typing import NamedTuple

import numpy as np
from onnx import helper

from tests.onnx_check import declare, ints, normal


class Case(NamedTuple):
    op_type: str
    inputs: list
    attributes: dict
    outputs: int = 1

    def __str__(self):
        return "-".join(map(str, [self.op_type, len(self.inputs), *self.attributes.values()]))

    def model(self, symbolic=False):
        """The model and its feeds. Its outputs have no declared type or shape."""
        names = ["" if x is None else f"x{i}" for i, x in enumerate(self.inputs)]
        feeds = {name: np.asarray(x) for name, x in zip(names, self.inputs, strict=True) if name}
        results = [f"y{i}" for i in range(self.outputs)]
        domain = "" if self.op_type == "SparseSoftmaxCrossEntropy" else "com.microsoft"
        graph = helper.make_graph(
            [helper.make_node(self.op_type, names, results, domain=domain, **self.attributes)],
            "test",
            [declare(name, x, symbolic) for name, x in feeds.items()],
            [helper.make_empty_tensor_value_info(name) for name in results],
        )
        imports = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=imports, ir_version=10), feeds


X = normal(3, 4, 2)
LABELS = ints(0, 1, 1, 0, 3, 2).reshape(3, 2)
INTERNAL = "SoftmaxCrossEntropyLossInternal"
MEAN, SUM = {"reduction": "mean"}, {"reduction": "sum"}

WITH_CPU_KERNEL = [
    Case("ConcatTraining", [X, normal(3, 1, 2)], {"axis": -2}, 2),
    Case("ShrunkenGather", [X, ints(3, 0, 3)], {"axis": 1}),
    Case("SoftmaxCrossEntropy", [X, np.abs(normal(3, 4, 2, seed=1))], MEAN, 2),
    Case("SoftmaxCrossEntropy", [X, np.abs(normal(3, 4, 2, seed=1))], SUM, 2),
    Case("SparseSoftmaxCrossEntropy", [normal(3, 2, 4), LABELS], MEAN, 2),
    Case("SparseSoftmaxCrossEntropy", [normal(3, 2, 4), LABELS, np.abs(normal(3, 2))], MEAN, 2),
    Case("SparseSoftmaxCrossEntropy", [normal(3, 2, 4), LABELS, np.abs(normal(3, 2))], SUM, 2),
    Case(INTERNAL, [X, LABELS - 1], MEAN, 2),
    Case(INTERNAL, [X, LABELS, np.abs(normal(4)), np.int64(1)], MEAN, 2),
    Case(INTERNAL, [X, LABELS, np.abs(normal(4))], SUM, 2),
    Case(INTERNAL, [X, LABELS, None, np.int64(3)], {"reduction": "none"}, 2),
]
FAKE_QUANT = Case(
    "FakeQuant", [X, np.float32([0.25]), np.float32([3])], {"quant_min": -1, "quant_max": 7}, 2
)
WITH_CUDA_KERNEL_ONLY = [
    Case("FlattenAndUnpad", [X, ints(0, 1, 5, 11)], {}, 2),
    Case("PadAndUnflatten", [X, ints(0, 2, 5), ints(2, 3)], {}),
    Case("ScaledSum", [X, X * X], {"scale_0": 2.0, "scale_1": -0.5}),
    Case("ScaledSum", [X, X * X, X + 1], {"scale_0": 2.0, "scale_1": -0.5, "scale_2": 3.0}),
    Case(
        "BatchNormInternal",
        [X, *(np.abs(normal(4, seed=seed)) for seed in range(4))],
        {"epsilon": 0.125, "momentum": 0.75},
        5,
    ),
]
