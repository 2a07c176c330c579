"""The workarounds for old releases of ONNX Runtime, tested on the installed release."""

import onnx
import pytest
import torch
import torch.nn.functional as F

from ortgrad.targets.cpu import target as targets
from ortgrad.targets.workarounds import repairs
from tests.capture.cases import INF, NAN, check_cases
from tests.eager_check import rand

pytestmark = pytest.mark.usefixtures("standard_kernels")


def test_repairs_keep_results(monkeypatch):
    monkeypatch.setattr(targets, "defective_kernels", lambda: repairs.RULES)
    x = torch.cat([torch.randn(2, 64), torch.tensor([[INF, NAN, 0, 4] * 16])]).requires_grad_()
    norm = {"layer_norm": lambda x: F.layer_norm(x, [64], x[0], x[1])}
    check_cases({"sqrt": torch.sqrt, "erf": torch.erf, **norm}, [x])


@pytest.mark.parametrize("symbolic", [False, True])
def test_missing_kernels_are_composed(symbolic, monkeypatch):
    stock, lacking = targets.has_kernel, {"ArgMax", "ArgMin", "Cos", "ReduceL2", "ReduceProd"}

    def has_kernel(device, model):
        (node,) = (graph := onnx.load_from_string(model).graph).node
        single = graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT
        return (single or node.op_type not in lacking) and stock(device, model)

    monkeypatch.setattr(targets, "has_kernel", has_kernel)
    cases = {
        "cos": lambda x: (x * 100).cos(),
        "norm": lambda x: x.norm(dim=1),
        "prod": lambda x: (x.prod(), x.prod(-1), x.prod(0, keepdim=True), x[:0].prod(0)),
        "argmax": lambda x: ((x.long() + 2**60).argmax(1), x.long().argmin(0)),
    }
    check_cases(cases, [rand(3, 5, dtype=torch.float64)], symbolic=symbolic)


def test_average_pool_with_uneven_padding():
    pools = {str(p): lambda x, p=p: F.avg_pool2d(x, 3, 2, p) for p in ((1, 0), (0, 1))}
    check_cases(pools, [rand(2, 2, 7, 5)])
