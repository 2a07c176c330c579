"""The bodies of the training build's operators against its own kernels. It needs no PyTorch."""

import numpy as np
import onnxruntime
import pytest

from tests.gradients.training_cases import FAKE_QUANT, WITH_CPU_KERNEL
from tests.onnx_check import check_model, gradients, normal, run

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not hasattr(onnxruntime.capi._pybind_state, "TrainingAgent"),
        reason="needs onnxruntime-training or onnxruntime-training-cpu",
    ),
]


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("case", WITH_CPU_KERNEL, ids=str)
def test_values_and_finite_differences(case, symbolic):
    check_model(*case.model(symbolic), order=2)


@pytest.mark.parametrize("zero_point", [3, 2.6])
def test_fake_quant_passes_the_gradient_through_the_kernels_mask(zero_point):
    model, feeds = FAKE_QUANT.model()
    feeds["x2"] = np.float32([zero_point])
    expected, dy = run(model, feeds), normal(*feeds["x0"].shape, seed=1)
    found = gradients(model, feeds, {"y0": dy}, ["x0"])
    assert 0 < expected["y1"].sum() < dy.size
    for name, value in (expected | {"x0.grad": dy * expected["y1"]}).items():
        np.testing.assert_array_equal(found[name], value, err_msg=name)
