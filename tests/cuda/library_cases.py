"""Models that make library calls: each with its inputs' shapes, and the calls that it makes."""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from tests.eager_check import Lambda

attend = F.scaled_dot_product_attention


class Case(NamedTuple):
    make: object  # A module's constructor, or else a function of the inputs.
    shapes: list
    calls: str

    def model(self):
        return self.make() if isinstance(self.make, functools.partial) else Lambda(self.make)

    def inputs(self, dtype=torch.float32, device="cpu"):
        return [torch.randn(s).to(device, dtype).requires_grad_() for s in self.shapes]


def layer(kind, *args, **kwargs):
    return functools.partial(kind, *args, **kwargs)


def channels_last():
    convolutions = nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 5, 3, 2)
    return nn.Sequential(*convolutions).to(memory_format=torch.channels_last)


def frozen(make, *names):
    model = make()
    for name in names:
        model.get_parameter(name).requires_grad_(False)
    return model


class PackedAttention(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.project, self.dropout = nn.Linear(8, 48), dropout

    def forward(self, x):
        q, k, v = (t.unflatten(2, (2, 8)).transpose(1, 2) for t in self.project(x).chunk(3, 2))
        return attend(q, k, v, dropout_p=self.dropout, is_causal=True).transpose(1, 2).flatten(2)


class WithStates(nn.Module):
    def __init__(self, recurrent):
        super().__init__()
        self.recurrent = recurrent

    def forward(self, x, *states):
        return self.recurrent(x, states if len(states) > 1 else states[0])


def _numbers(like, *values):
    return torch.tensor(values, device=like.device)


def _padded_keys(q, k, v):
    """The second sample attends to nothing."""
    return attend(
        q, k, v, (torch.arange(7, device=q.device) < _numbers(q, 4, 0)[:, None])[:, None, None]
    )


def _ctc(x):
    targets, lengths = _numbers(x, [1, 2, 2], [3, 1, 0], [1, 1, 1]), _numbers(x, 3, 2, 3)
    return F.ctc_loss(x.log_softmax(2), targets, _numbers(x, 8, 6, 4), lengths, zero_infinity=True)


def _definite(a):
    return a @ a.mT + 40 * torch.eye(a.shape[-1], device=a.device, dtype=a.dtype)


def _sampled(x, grid):
    return F.grid_sample(x.double(), grid.double(), padding_mode="border", align_corners=False)


_CONV, _ATTENTION, _STEPS = "Conv ConvGrad", "Attention AttentionGrad", "Recurrence RecurrenceGrad"
_QKV = [(2, 2, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8)]
CONVOLUTIONS = {
    "conv": Case(layer(nn.Conv2d, 4, 6, (3, 2), (2, 1), (1, 0), (1, 2), 2), [(2, 4, 8, 7)], _CONV),
    "conv 1d": Case(layer(nn.Conv1d, 3, 4, 3, 2, 1), [(2, 3, 9)], _CONV),
    "conv 3d": Case(layer(nn.Conv3d, 2, 3, 2, bias=False), [(2, 2, 3, 4, 3)], _CONV),
    "depthwise": Case(layer(nn.Conv2d, 4, 4, 3, 2, 1, groups=4), [(2, 4, 6, 6)], _CONV),
    "same padding": Case(layer(nn.Conv2d, 2, 3, 3, padding="same"), [(2, 5, 5)], _CONV),
    "transposed": Case(layer(nn.ConvTranspose2d, 4, 6, 3, 2, 1, 1, 2), [(2, 4, 4, 3)], _CONV),
    "transposed 1d": Case(layer(nn.ConvTranspose1d, 3, 2, 4, 2, 1), [(2, 3, 5)], _CONV),
    "frozen conv": Case(layer(frozen, layer(nn.Conv2d, 2, 3, 3), "weight"), [(2, 2, 5, 5)], _CONV),
    "channels last": Case(layer(channels_last), [(2, 3, 7, 7)], _CONV),
}
ATTENTION = {
    "packed": Case(layer(PackedAttention), [(2, 5, 8)], f"{_ATTENTION} Linear"),
    "cross": Case(lambda q, k, v: attend(q, k, v, scale=0.7), _QKV, _ATTENTION),
    "causal cross": Case(lambda q, k, v: attend(q, k, v, is_causal=True), _QKV, _ATTENTION),
    "padded keys": Case(_padded_keys, _QKV, _ATTENTION),
    "learned bias": Case(attend, [*_QKV, (2, 5, 7)], _ATTENTION),
    "wide values": Case(attend, [*_QKV[:2], (2, 2, 7, 16)], _ATTENTION),
    "odd width": Case(attend, [(2, 2, 5, 6)] * 3, _ATTENTION),
    "grouped heads": Case(
        lambda q, k, v: attend(q, k, v, enable_gqa=True), [(2, 4, 5, 8), *_QKV[1:]], _ATTENTION
    ),
    "encoder layer": Case(
        layer(nn.TransformerEncoderLayer, 16, 2, 8, 0.0), [(5, 2, 16)], _ATTENTION
    ),
}
RECURRENT = {
    "lstm": Case(layer(nn.LSTM, 3, 4, batch_first=True), [(2, 5, 3)], _STEPS),
    "deep lstm": Case(
        layer(lambda: WithStates(nn.LSTM(3, 5, 2, bidirectional=True, proj_size=2))),
        [(4, 2, 3), (4, 2, 2), (4, 2, 5)],
        _STEPS,
    ),
    "gru": Case(layer(lambda: WithStates(nn.GRU(3, 4, 2))), [(4, 2, 3), (2, 2, 4)], _STEPS),
    "tanh without biases": Case(layer(nn.RNN, 3, 4, bias=False), [(4, 3)], _STEPS),
    "relu": Case(layer(nn.RNN, 3, 4, 1, "relu", bidirectional=True), [(4, 2, 3)], _STEPS),
    "frozen gru": Case(layer(frozen, layer(nn.GRU, 3, 4), "weight_hh_l0"), [(4, 2, 3)], _STEPS),
}
_POOL = "MaxPool ScatterAdd"
OTHERS = {
    "max pool": Case(layer(nn.MaxPool2d, 3, 2, 1, return_indices=True), [(2, 3, 7, 6)], _POOL),
    "max pool 1d": Case(layer(nn.MaxPool1d, 3, 2, ceil_mode=True), [(2, 3, 8)], _POOL),
    "max pool 3d": Case(layer(nn.MaxPool3d, 2, 1, 1, 2), [(1, 2, 4, 4, 5)], _POOL),
    "cumsum": Case(lambda x: (x.cumsum(0), (x > 0).cumsum(-1)), [(5, 6)], "CumSum"),
    "cumprod": Case(lambda x: (x * (x < 1)).cumprod(1), [(5, 6)], "RunningProduct CumSum"),
    "remainders": Case(lambda x: x[_numbers(x, -4, 2, -1).fmod(3)], [(3, 5)], "ScatterAdd"),
    "embedding": Case(lambda w: F.embedding(_numbers(w, 3, 0, 3, 1), w), [(5, 4)], "ScatterAdd"),
    "negative indices": Case(lambda x: x[:, _numbers(x, -1, 2, -1, 4)], [(3, 5)], "ScatterAdd"),
    "index_add": Case(
        lambda x, rows: x.index_add(0, _numbers(x, 2, 0, 2), rows), [(4, 3), (3, 3)], "ScatterAdd"
    ),
    "rfft": Case(lambda x: torch.fft.rfft(x.float(), dim=0).abs(), [(10, 3)], "Fourier"),
    "irfft": Case(
        lambda a, b: torch.fft.irfft(torch.complex(a.float(), b.float()), 9),
        [(2, 5)] * 2,
        "Fourier",
    ),
    "fft": Case(
        lambda a, b: torch.fft.fft2(torch.complex(a.float(), b.float())).imag,
        [(4, 5)] * 2,
        "Fourier",
    ),
    "grid_sample": Case(_sampled, [(2, 2, 4, 5), (2, 3, 3, 2)], "GridSample"),
}
# The host waits in these, for a check or for lengths.
WAITING = {
    "cholesky": Case(
        lambda a: torch.linalg.cholesky(_definite(a)), [(2, 40, 40)], "Cholesky SolveTriangular"
    ),
    "triangular": Case(
        lambda a, b: torch.linalg.solve_triangular(_definite(a), b, upper=False),
        [(4, 4), (2, 4, 3)],
        "SolveTriangular",
    ),
    "ctc": Case(_ctc, [(8, 3, 4)], "Ctc"),
    "grouped": Case(
        lambda x, w: torch._grouped_mm(x, w, _numbers(x, 4, 4, 12).int()),
        [(12, 8), (3, 8, 8)],
        "GroupedProduct GroupedOuter",
    ),
}
CASES = CONVOLUTIONS | ATTENTION | RECURRENT | OTHERS | WAITING


def calls_of(wrapped):
    return {call.kind for graph in wrapped.report().graphs for call in graph.library_calls}
