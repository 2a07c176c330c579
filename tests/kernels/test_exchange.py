"""Tensors whose memory is not simply their values in order."""

import pytest
import torch

from ortgrad.kernels.codegen.processor import host_variants
from ortgrad.runtime.python_session import PythonSession
from tests.kernels.graphs import Case, Compiled, Input

TENSORS = {
    "strided": lambda: torch.arange(12.0)[1::3],
    "repeated": lambda: torch.tensor(2.0).expand(5),
    "one negated": lambda: torch.tensor([1 + 2j]).conj().imag,
    "many negated": lambda: torch.tensor([1 + 2j, 3 + 4j]).conj().imag,
}


@pytest.mark.parametrize("name", TENSORS)
def test_a_tensor_crosses_with_its_values(name):
    case, x = Case(lambda op, x: op.Add(x, 1), [Input("n")]), TENSORS[name]()
    native = Compiled(case.graph(), host_variants()[0]).open()
    in_python = PythonSession(Compiled(case.graph()).lowered, x.device, [x.device])
    for session in (native, in_python):
        assert session.run([x])[0].tolist() == (x + 1).tolist()
