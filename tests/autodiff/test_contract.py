import numpy as np
import pytest

import ortgrad
from tests.onnx_check import gradients, normal
from tests.text_models import text_model

X = normal(2, 3)


def differentiate_with(template):
    ortgrad.register_gradient("Neg")(template)
    return gradients(text_model("[flip] y = Neg(x)", {"x": X}), {"x": X}, {"y": X})["x.grad"]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda op, dy: (dy, dy), "one gradient for each input: expected 1, got 2"),
        (lambda op, dy: 1.0, r"input 0 .* expected float\[2,3\], got 1\.0"),
        (lambda op, dy: op.Cast(dy, to=11), r"expected float\[2,3\], got double\[2,3\]"),
        (lambda op, dy: op.Transpose(dy), r"expected float\[2,3\], got float\[3,2\]"),
        (lambda op, dy: op.Gather(dy, 0), r"expected float\[2,3\], got float\[3\]"),
        (lambda op, dy: op.SequenceConstruct(dy), r"input 0 .* expected float\[2,3\]"),
        (lambda op, dy: op.Mull(dy, 2), "failed on Neg at node 'flip'.*Did you mean Mul"),
        (lambda op, dy: op.Softmax(dy, dim=0), "no attribute 'dim'. It has: axis"),
        (lambda op, dy: 1 / 0, "failed on Neg at node 'flip': division by zero"),
    ],
)
def test_a_broken_contract_names_the_template(result, message):
    def mine(op, node, dy):
        return result(op, dy)

    with pytest.raises(ortgrad.OrtgradError, match=f"template mine for Neg .*{message}"):
        differentiate_with(mine)


def test_a_wrong_signature():
    with pytest.raises(ortgrad.OrtgradError, match="failed on Neg") as caught:
        differentiate_with(lambda op, dy: dy)
    assert isinstance(caught.value.__cause__, TypeError)


def test_a_refusal_is_given_its_node():
    def refuse(op, node, dy):
        raise ortgrad.UnsupportedError("not today", remedy="Try Sub.")

    with pytest.raises(ortgrad.UnsupportedError, match=r"^Neg at node 'flip': not today\. Try Sub"):
        differentiate_with(refuse)


@pytest.mark.parametrize("result", [None, (), [None, None]])
def test_none_is_zero(result):
    np.testing.assert_array_equal(differentiate_with(lambda op, node, dy: result), 0 * X)


def test_extra_axes_are_summed():
    found = differentiate_with(lambda op, node, dy: op.Expand(dy, [4, 2, 3]))
    np.testing.assert_allclose(found, 4 * X)
