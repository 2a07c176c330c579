import pytest

import ortgrad
from tests.onnx_check import node_model, normal


def test_a_value_for_each_feature_is_refused_on_three_axes():
    """The kernel would use the first value everywhere, where broadcasting would use all three."""
    settings = {"domain": "ai.onnx.ml", "imputed_value_floats": [1.0, 2.0, 3.0]}
    model, _ = node_model("Imputer", normal(1, 2, 3), **settings)
    with pytest.raises(ortgrad.UnsupportedError, match=r"Imputer.*over two axes"):
        ortgrad.differentiate(model)
