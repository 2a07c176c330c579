"""Packed sequences stay in ONNX Runtime, whether they are given or are packed in `forward`."""

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

from tests.eager_check import assert_same, check, compare, pair, rand, step
from tests.sweeps.op_db import SameMasks


class Packs(nn.Module):
    def __init__(self, layer, enforce_sorted=False, **padding):
        super().__init__()
        self.layer, self.enforce_sorted, self.padding = layer, enforce_sorted, padding

    def forward(self, x, lengths, *states):
        first = self.layer.batch_first
        packed = rnn.pack_padded_sequence(x, lengths, first, enforce_sorted=self.enforce_sorted)
        y, last = self.layer(packed, states if len(states) > 1 else next(iter(states), None))
        return rnn.pad_packed_sequence(y, first, **self.padding), last


class IsGiven(nn.Module):
    """Packs the sequences outside the wrapped layer."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, lengths):
        ordered = lengths == sorted(lengths, reverse=True)
        return self.layer(rnn.pack_padded_sequence(x, lengths, enforce_sorted=ordered))


def test_one_graph_serves_any_lengths():
    wrapped, eager = pair(Packs(nn.LSTM(3, 4, 2, bidirectional=True, batch_first=True)))
    for lengths in ([2, 5, 3, 5], [1, 1, 1, 1], [5, 5, 5, 5], [1, 2, 4, 2]):
        compare(wrapped, eager, rand(4, 5, 3), torch.tensor(lengths))
    assert len(wrapped.report().graphs) == 1


def test_sorted_lengths_with_states_and_padding():
    model = Packs(nn.LSTM(3, 4, proj_size=2), True, padding_value=-2.0, total_length=7)
    check(model, rand(5, 3, 3), [4, 2, 1], rand(1, 3, 2), rand(1, 3, 4))


@pytest.mark.usefixtures("either_kernels")
def test_dropout_and_states_in_the_order_given():
    wrapped, eager = pair(Packs(nn.GRU(3, 4, 2, dropout=0.4, bidirectional=True)))
    given = rand(5, 3, 3), torch.tensor([2, 5, 3]), rand(4, 3, 4)
    with SameMasks():
        expected = step(eager, given, {})
    assert_same(step(wrapped, given, {}), expected)


@pytest.mark.parametrize("batches", [([4, 2, 2], [6, 6, 3, 1], [3, 2]), ([1, 4, 2], [5, 2, 6, 6])])
def test_a_sequence_that_is_given(batches):
    wrapped, eager = map(IsGiven, pair(nn.GRU(3, 4)))
    for lengths in batches:
        compare(wrapped, eager, rand(6, len(lengths), 3), lengths)


def test_nothing_past_an_end_reaches_a_result():
    layer = nn.RNN(1, 1, nonlinearity="relu", bias=False)
    nn.init.constant_(layer.weight_ih_l0, 1), nn.init.constant_(layer.weight_hh_l0, 1e10)
    x = torch.tensor([[1.0, -1], *[[torch.nan, -1]] * 7]).unsqueeze(2).requires_grad_()
    check(Packs(layer), x, torch.tensor([1, 8]))


def test_bad_lengths_and_states_raise_as_in_eager():
    wrapped, eager = pair(Packs(nn.GRU(3, 4), enforce_sorted=True))
    for lengths, rows, text in (([1, 2], 2, "sorted"), ([2, 0], 2, "greater"), ([2, 1], 3, "size")):
        for model in (eager, wrapped):
            with pytest.raises(RuntimeError, match=text):
                model(rand(2, 2, 3), torch.tensor(lengths), rand(1, rows, 4))
