"""The training build's operators, lowered to run on the stock build, against PyTorch."""

import onnx_ir as ir
import pytest
import torch
from onnx import helper
from torch.nn import functional

import ortgrad
from tests.gradients.training_cases import FAKE_QUANT, WITH_CPU_KERNEL, WITH_CUDA_KERNEL_ONLY, X
from tests.onnx_check import check_against, run


def dense_loss(x, labels, reduction):
    rows = (value.flatten(0, -2) for value in (x, labels))
    return functional.cross_entropy(*rows, reduction=reduction), x.log_softmax(-1)


def sparse_loss(x, labels, weights=None, *, reduction):
    losses = functional.cross_entropy(x.movedim(-1, 1), labels, reduction="none")
    weights = torch.ones_like(losses) if weights is None else weights
    return (losses * weights).sum() / (1 if reduction == "sum" else weights.sum()), x.log_softmax(
        -1
    )


def internal_loss(x, labels, weights=None, ignored=-1, *, reduction):
    # cross_entropy has no gradient for its class weights.
    losses = functional.cross_entropy(x, labels, ignore_index=int(ignored), reduction="none")
    weights = (labels != ignored) * (1 if weights is None else weights[labels])
    losses = losses * weights
    totals = {"none": losses, "sum": losses.sum(), "mean": losses.sum() / weights.sum()}
    return totals[reduction], x.log_softmax(1)


def batch_norm(x, scale, bias, mean, variance, epsilon, momentum):
    y = functional.batch_norm(x, None, None, scale, bias, training=True, eps=epsilon)
    batch = x.mean((0, 2)), x.var((0, 2))
    running = (new.lerp(old, momentum) for old, new in zip((mean, variance), batch, strict=True))
    return y, *running, batch[0], (x.var((0, 2), correction=0) + epsilon).rsqrt()


def fake_quant(x, scale, zero, quant_min, quant_max):
    return torch.ops.aten.fake_quantize_per_tensor_affine_cachemask(
        x, scale.item(), int(zero.item()), quant_min, quant_max
    )


REFERENCES = {
    "ConcatTraining": lambda *xs, axis: (
        torch.cat(xs, axis),
        torch.tensor([x.shape[axis] for x in xs]),
    ),
    "ShrunkenGather": lambda x, indices, axis: x.index_select(axis, indices),
    "FlattenAndUnpad": lambda x, indices: (x.flatten(0, 1)[indices], torch.tensor(x.shape[:2])),
    "PadAndUnflatten": lambda x, indices, sizes: (
        x.new_zeros(sizes.prod(), *x.shape[1:]).index_copy(0, indices, x).unflatten(0, [*sizes])
    ),
    "ScaledSum": lambda *xs, **scales: sum(x * s for x, s in zip(xs, scales.values(), strict=True)),
    "SoftmaxCrossEntropy": dense_loss,
    "SparseSoftmaxCrossEntropy": sparse_loss,
    "SoftmaxCrossEntropyLossInternal": internal_loss,
    "BatchNormInternal": batch_norm,
    "FakeQuant": fake_quant,
}


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("case", [*WITH_CPU_KERNEL, *WITH_CUDA_KERNEL_ONLY, FAKE_QUANT], ids=str)
@pytest.mark.sampled(15)
def test_matches_pytorch(case, symbolic):
    def reference(*tensors):
        given = iter(tensors)
        inputs = [None if x is None else next(given) for x in case.inputs]
        return REFERENCES[case.op_type](*inputs, **case.attributes)

    check_against(reference, *case.model(symbolic), wrt=["x0"] if case is FAKE_QUANT else None)


def test_a_node_that_needs_no_gradient_is_lowered_too():
    model, feeds = WITH_CUDA_KERNEL_ONLY[2].model()
    model.graph.node.append(helper.make_node("Relu", ["x0"], ["z"]))
    model.graph.output.append(helper.make_empty_tensor_value_info("z"))
    result = ortgrad.differentiate(model, of="z")
    assert ir.from_proto(result).graph.outputs[0].shape == X.shape
    assert run(result, feeds | {"z.grad": X})["y0"] == pytest.approx(2 * X - X * X / 2)


def test_an_unknown_reduction_is_refused():
    model, _ = WITH_CPU_KERNEL[2]._replace(attributes={"reduction": "none"}).model()
    with pytest.raises(ortgrad.UnsupportedError, match=r"SoftmaxCrossEntropy.*'none'"):
        ortgrad.differentiate(model, of="y0")
