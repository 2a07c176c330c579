"""The recurrences of LSTM, GRU and RNN, and their gradients."""

import math

import torch

from ortgrad.ops.recurrent import gru_steps, lstm_steps, rnn_steps
from ortgrad.ops.recurrent_grads import gru_steps_grad, lstm_steps_grad, rnn_steps_grad
from tests.kernels.graphs import F32, F64, Case, Input, compare, crossed, normal, sized

# Steps and batch. A band has 48 rows, a tile up to 8, and a chunk of steps up to 256.
SIZES = sized(
    "tb",
    (5, 53),
    (1, 1),
    (5, 7),
    (3, 131),
    (9, 31),
    *((2, b) for b in (2, 3, 4, 5, 6, 8)),
    (0, 3),
    (3, 0),
)


def weights(shape, sizes):
    """Draw values small enough that rounding errors do not grow from step to step."""
    return normal(shape, sizes) / math.sqrt(shape[-1]) / 2


def flawed(draw, count=2):
    """Draw few enough infinities and NaNs that some results stay finite."""

    def spoilt(shape, sizes):
        x = draw(shape, sizes)
        if x.numel():
            odd = torch.tensor([math.inf, -math.inf, math.nan], dtype=F64)
            x.view(-1)[torch.randint(x.numel(), [count])] = odd[torch.randint(3, [count])]
        return x

    return spoilt


def layer(name, build, inputs, results):
    """`results` maps the inputs to tensors that have the results' shapes."""

    def of_nothing(*given):
        return list(map(torch.zeros_like, results(*given)))

    return Case(build, inputs, SIZES, (name, f"{name}Grad"), eager=of_nothing)


def operands(gates, hidden, features, draw, of_weights=weights):
    """The input, its weights and bias, the recurrent weights, the first state and a cotangent."""
    return [
        Input("t", "b", features, draw=draw),
        Input(gates, features, draw=weights),
        Input(gates),
        Input(gates, hidden, draw=of_weights),
        Input("b", hidden, draw=draw),
        Input("t", "b", hidden, draw=draw),
    ]


def gates_like(dy, count):
    return dy.repeat(1, 1, count)


def lstm(
    width, features=5, projected=0, reverse=0, used=(True, True), draw=normal, of_weights=weights
):
    def build(op, x, w, bias, r, h0, dy, c0, d_cells, projection=None):
        h, c, gates = lstm_steps(op, x, w, bias, r, h0, c0, projection, reverse=reverse)
        given = (d if is_used else None for d, is_used in zip((dy, d_cells), used, strict=True))
        saved = x, r, h0, h, c0, c, gates
        return h, c, gates, *lstm_steps_grad(op, *saved, *given, projection, reverse=reverse)

    def results(x, w, bias, r, h0, dy, c0, d_cells, *projection):
        return (
            dy,
            d_cells,
            *[gates_like(d_cells, 4)] * 2,
            w,
            bias,
            r,
            h0,
            c0,
            *[dy] * len(projection),
        )

    inputs = operands(4 * width, projected or width, features, draw, of_weights)
    inputs += [Input("b", width, draw=draw), Input("t", "b", width, draw=draw)]
    inputs += [Input(projected, width, draw=of_weights)] * bool(projected)
    return layer("Lstm", build, inputs, results)


def gru(width, features=5, reverse=0, draw=normal, of_weights=weights):
    def build(op, x, w, bias, r, h0, dy, r_bias):
        h, gates = gru_steps(op, x, w, bias, r, h0, r_bias, reverse=reverse)
        return h, gates, *gru_steps_grad(op, x, r, h0, h, gates, dy, reverse=reverse)

    def results(x, w, bias, r, h0, dy, r_bias):
        return dy, gates_like(dy, 4), gates_like(dy, 3), w, bias, r, h0, r_bias

    inputs = [*operands(3 * width, width, features, draw, of_weights), Input(3 * width)]
    return layer("Gru", build, inputs, results)


def rnn(width, activation, features=5, reverse=0, draw=normal):
    def build(op, x, w, bias, r, h0, dy):
        h = rnn_steps(op, x, w, bias, r, h0, activation=activation, reverse=reverse)
        return h, *rnn_steps_grad(op, x, r, h0, h, dy, activation=activation, reverse=reverse)

    def results(x, w, bias, r, h0, dy):
        return dy, dy, w, bias, r, h0

    return layer("Rnn", build, operands(width, width, features, draw), results)


def only(case, *positions):
    """A kernel skips the work for outputs that nothing reads."""

    def picked(function):
        return lambda *given: [found[i] for found in [function(*given)] for i in positions]

    return case._replace(build=picked(case.build), eager=picked(case.eager), kinds=())


CASES = {
    "lstm": lstm(19, features=70),
    "projected lstm": lstm(33, projected=7, reverse=1),
    "gru": gru(21, reverse=1),
    "tanh": rnn(70, "Tanh"),
    "relu with flaws": rnn(9, "Relu", reverse=1, draw=flawed(normal)),
    "lstm with flaws": lstm(5, draw=flawed(normal)),
    "gru with flaws": gru(16, draw=flawed(normal)),
}
RARE = {
    "one unit": lstm(1, features=1, reverse=1),
    "whole vectors": lstm(64, features=32, used=(True, False)),
    "only the cells' cotangent": lstm(8, projected=16, used=(False, True)),
    "deep": rnn(300, "Relu", features=270),
    "tanh with flaws": rnn(3, "Tanh", draw=flawed(normal)),
    "projection with flaws": lstm(6, projected=3, draw=flawed(normal)),
    "flawed lstm weights": lstm(18, of_weights=flawed(weights, 1)),
    "flawed gru weights": gru(18, of_weights=flawed(weights, 1)),
    "lstm without gates": only(lstm(10), 0),
    "gru without gates": only(gru(10), 0),
    "lstm without first states": only(lstm(10, projected=4), 3),
    "gru without first state": only(gru(10), 2),
    "only the weights' gradients": only(lstm(10, reverse=1), 4, 5, 6),
}


@crossed(CASES, (F32, F64), count=1)
def test_cells(name, setting):
    compare(CASES[name], setting)


@crossed(RARE, (F32, F64), count=0)
def test_rarer_forms(name, setting):
    compare(RARE[name], setting)
