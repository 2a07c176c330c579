"""The CTC loss, against its standard body."""

import torch

from ortgrad.ops.ctc import ctc
from tests.kernels.graphs import F32, F64, Case, Input, compare, crossed, normal, sized

# Times, samples, classes and labels. 8 labels are 17 states: one more than a vector.
SIZES = sized("tncs", (20, 7, 19, 8), (1, 1, 2, 1), (9, 3, 5, 9), (24, 40, 33, 16))


def up_to(size, *shape):
    def draw(shape, sizes):
        return torch.randint(sizes[size] + (size != "c"), shape)

    return Input(*shape, dtype=torch.int64, draw=draw)


def loss(zero_infinity):
    def build(op, x, targets, durations, lengths):
        starts = op.Mul(op.arange(op.size(targets, 0)), op.size(targets, 1))
        labels = op.reshape(targets, [op.numel(targets)])
        return ctc(op, x, labels, starts, durations, lengths, blank=1, zero_infinity=zero_infinity)

    x = Input("t", "n", "c", draw=lambda *given: normal(*given).log_softmax(2))
    inputs = [x, up_to("c", "n", "s"), up_to("t", "n"), up_to("s", "n")]
    return Case(build, inputs, SIZES, scale=8)  # The gradient rounds like the loss.


CASES = {"infinite": loss(0), "zeroed": loss(1)}


@crossed(CASES, (F32, F64), count=1)
def test_loss_and_gradient(name, setting):
    compare(CASES[name], setting)
