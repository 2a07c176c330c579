"""The recurrences of LSTM, GRU and RNN, and their gradients."""

import math

import torch

from ortgrad.graph.functions import as_tuple
from ortgrad.ops.recurrent import gru_steps, lstm_steps, rnn_steps
from ortgrad.ops.recurrent_grads import gru_steps_grad, lstm_steps_grad, rnn_steps_grad
from tests.kernels.graphs import F32, F64, Case, Input, compare, crossed, normal, sized

# Steps and batch. A band has 48 rows, and a tile up to 8.
SIZES = sized("tb", (5, 7), (1, 1), (3, 53), *((2, b) for b in (2, 3, 4, 5, 6, 8)), (0, 3), (3, 0))


def weights(shape, sizes):
    """Small enough that rounding does not grow from step to step."""
    return normal(shape, sizes) / math.sqrt(shape[-1]) / 2


def flawed(draw, count=2):
    """So few infinities and NaN that some results stay finite."""

    def spoilt(shape, sizes):
        x = draw(shape, sizes)
        if x.numel():
            odd = torch.tensor([math.inf, -math.inf, math.nan], dtype=F64)
            x.view(-1)[torch.randint(x.numel(), [count])] = odd[torch.randint(3, [count])]
        return x

    return spoilt


def lstm(width, projected=0, reverse=0, cotangents=(True, True), draw=normal, of_weights=weights):
    hidden = projected or width

    def build(op, x, r, h0, c0, dy, d_cells, projection=None):
        h, c, gates = lstm_steps(op, x, r, h0, c0, projection, reverse=reverse)
        given = (d if is_given else None for d, is_given in zip((dy, d_cells), cotangents, strict=True))
        return h, c, gates, *lstm_steps_grad(op, r, c0, c, gates, *given, projection, reverse=reverse)

    def of_nothing(x, r, h0, c0, dy, d_cells, *projection):
        return list(map(torch.zeros_like, (dy, d_cells, x, x, h0, c0, *[dy] * len(projection))))

    shapes = [("t", "b", 4 * width), ("b", hidden), ("b", width)]
    shapes += [("t", "b", hidden), ("t", "b", width)]
    x, *rest = (Input(*shape, draw=draw) for shape in shapes)
    inputs = [x, Input(4 * width, hidden, draw=of_weights), *rest]
    inputs += [Input(projected, width, draw=of_weights)] * bool(projected)
    return Case(build, inputs, SIZES, ("Lstm", "LstmGrad"), eager=of_nothing)


def gru(width, reverse=0, draw=normal, of_weights=weights):
    def build(op, x, r, h0, bias, dy):
        h, gates = gru_steps(op, x, r, h0, bias, reverse=reverse)
        return h, gates, *gru_steps_grad(op, r, h0, h, gates, dy, reverse=reverse)

    def of_nothing(x, r, h0, bias, dy):
        return list(map(torch.zeros_like, (dy, dy.repeat(1, 1, 4), x, h0, x)))

    inputs = [Input("t", "b", 3 * width, draw=draw), Input(3 * width, width, draw=of_weights)]
    inputs += [Input("b", width, draw=draw), Input(3 * width), Input("t", "b", width, draw=draw)]
    return Case(build, inputs, SIZES, ("Gru", "GruGrad"), eager=of_nothing)


def rnn(width, activation, reverse=0, draw=normal):
    def build(op, x, r, h0, dy):
        h = rnn_steps(op, x, r, h0, activation=activation, reverse=reverse)
        return h, *rnn_steps_grad(op, r, h, dy, activation=activation, reverse=reverse)

    def of_nothing(x, r, h0, dy):
        return list(map(torch.zeros_like, (x, x, h0)))

    series = Input("t", "b", width, draw=draw)
    inputs = [series, Input(width, width, draw=weights), Input("b", width, draw=draw), series]
    return Case(build, inputs, SIZES, ("Rnn", "RnnGrad"), eager=of_nothing)


def only(case, *positions):
    """A kernel leaves out the gates, and the product for the first state, if nothing reads them."""

    def picked(function):
        return lambda *given: [found[i] for found in [as_tuple(function(*given))] for i in positions]

    return case._replace(build=picked(case.build), eager=picked(case.eager), kinds=())


CASES = {
    "lstm": lstm(19),
    "projected lstm": lstm(33, projected=7, reverse=1),
    "gru": gru(21, reverse=1),
    "tanh": rnn(70, "Tanh"),
    "relu with flaws": rnn(9, "Relu", reverse=1, draw=flawed(normal)),
    "lstm with flaws": lstm(5, draw=flawed(normal)),
    "gru with flaws": gru(16, draw=flawed(normal)),
}
RARE = {
    "one unit": lstm(1, reverse=1),
    "whole vectors": lstm(64, cotangents=(True, False)),
    "only the cells' cotangent": lstm(8, projected=16, cotangents=(False, True)),
    "deep": rnn(300, "Relu"),
    "tanh with flaws": rnn(3, "Tanh", draw=flawed(normal)),
    "projection with flaws": lstm(6, projected=3, draw=flawed(normal)),
    "flawed lstm weights": lstm(18, of_weights=flawed(weights, 1)),
    "flawed gru weights": gru(18, of_weights=flawed(weights, 1)),
    "lstm without gates": only(lstm(10), 0),
    "gru without gates": only(gru(10), 0),
    "lstm without first states": only(lstm(10, projected=4), 3),
    "gru without first state": only(gru(10), 2),
}


@crossed(CASES, (F32, F64), count=1)
def test_cells(name, setting):
    compare(CASES[name], setting)


@crossed(RARE, (F32, F64), count=0)
def test_rarer_forms(name, setting):
    compare(RARE[name], setting)
