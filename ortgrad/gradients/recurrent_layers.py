"""Bodies for LSTM, GRU and RNN, which replace a node when it needs a gradient.

For each direction, a body has one large product with the input, then a recurrence. The standard
cells use the operators of `ops/recurrent.py`, which have templates. Any other cell becomes a Scan.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from onnx_ir import DataType, Value

from ortgrad.errors import UnsupportedError
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import MICROSOFT, register_body
from ortgrad.graph.loops import scan
from ortgrad.graph.values import dtype
from ortgrad.ops import recurrent
from ortgrad.ops.recurrent import split_gates
from ortgrad.ops.routing import keep_where

Activation = Callable[[Builder, Value], Value]

# Each activation's operator and default parameters. None means that ONNX and ONNX Runtime do not
# agree on a default.
_ACTIVATIONS: dict[str, tuple[str, dict[str, float | None]]] = {
    "affine": ("Affine", {"alpha": None, "beta": None}),
    "elu": ("Elu", {"alpha": 1.0}),
    "hardsigmoid": ("HardSigmoid", {"alpha": 0.2, "beta": 0.5}),
    "leakyrelu": ("LeakyRelu", {"alpha": 0.01}),
    "relu": ("Relu", {}),
    "scaledtanh": ("ScaledTanh", {"alpha": None, "beta": None}),
    "sigmoid": ("Sigmoid", {}),
    "softplus": ("Softplus", {}),
    "softsign": ("Softsign", {}),
    "tanh": ("Tanh", {}),
    "thresholdedrelu": ("ThresholdedRelu", {"alpha": None}),
}


class _Direction:
    """One direction of a layer: its weights, its initial states and its input in step order."""

    def __init__(
        self,
        op: Builder,
        operands: Sequence[Value | None],
        settings: dict[str, Any],
        index: int,
        defaults: list[str],
    ) -> None:
        padded_operands: list[Any] = [*operands, *[None] * (8 - len(operands))]
        x, w, r, bias, lengths, h, c, peepholes = padded_operands
        if settings.get("layout"):
            x, h, c = (v and op.Transpose(v, perm=[1, 0, 2]) for v in (x, h, c))
        self.op, self.clip = op, settings.get("clip")
        self._index, self._count = index, _directions(settings)
        self._reverse = index == 1 or settings.get("direction") == "reverse"
        self.steps, self.batch, features = op.sizes(x)
        self.width = width = settings.get("hidden_size") or op.size(r, 2)
        self._gates = gates = {1: 1, 2: 3, 3: 4}[len(defaults)] * width
        self.w, self.r = self._part(w, gates, features), self._part(r, gates, width)
        self.biases = bias and split_gates(op, self._part(bias, 2 * gates), 2)
        self.peepholes = peepholes and split_gates(op, self._part(peepholes, 3 * width), 3)
        zeros = op.full([self.batch, width], 0, dtype(x))
        self.h, self.c = (self._part(s, self.batch, width) if s else zeros for s in (h, c))
        self._lengths = lengths and op.reshape(op.cast(lengths, DataType.INT64), [self.batch])
        self._running = None
        if lengths is not None:
            times = op.reshape(op.arange(self.steps), [self.steps, 1, 1])
            self._running = op.Less(times, op.reshape(self._lengths, [1, self.batch, 1]))
        self._x = self.in_order(x)
        names = [name.lower() for name in settings.get("activations") or defaults * self._count]
        span = slice(index * len(defaults), (index + 1) * len(defaults))
        self.names = names[span]
        self.activations = list(_activations(names, settings))[span]
        self.is_standard = self.clip is None and self.names == defaults

    def _part(self, x: Value, *sizes: Any) -> Value:
        part = x if self._count == 1 else self.op.Split(x, [1, 1], _outputs=2)[self._index]
        return self.op.reshape(part, sizes)

    def bias(self, position: int | None = None) -> Value:
        """The input's bias (position 0), the state's bias (position 1), or by default their sum."""
        if not self.biases:
            return self.op.full([self._gates], 0, dtype(self.w))
        return self.biases[0] + self.biases[1] if position is None else self.biases[position]

    def operands(self, bias: int | None = None) -> tuple[Value, ...]:
        """The first operands of each standard cell."""
        return self._x, self.w, self.bias(bias), self.r, self.h

    def projected(self, bias: int | None = None) -> Value:
        return recurrent.input_products(
            self.op, self._x, self.w, self.bias(bias) if self.biases else None
        )

    def reorder(self, gates: Sequence[int]) -> None:
        """Put the weights' gates in another order."""

        def moved(x: Value) -> Value:
            parts = self.op.Split(x, [self.width] * len(gates), _outputs=len(gates))
            return self.op.like(self.op.Concat(*(parts[i] for i in gates), axis=0), x)

        self.w, self.r = moved(self.w), moved(self.r)
        self.biases = self.biases and tuple(map(moved, self.biases))

    def in_order(self, x: Value) -> Value:
        """Convert between time order and step order, with zeros beyond each sequence's end."""
        op = self.op
        if self._running is not None:
            x = keep_where(op, x, self._running)
        if not self._reverse:
            return x
        if self._lengths is not None:
            return op.like(op.ReverseSequence(x, self._lengths, batch_axis=1, time_axis=0), x)
        return op.like(op.Slice(x, [-1], [-(2**63)], [0], [-1]), x)

    def last(self, states: Value) -> Value:
        """Each sequence's final state, [1, batch, hidden]. An empty sequence has zeros."""
        op, sizes = self.op, [1, self.batch, self.width]
        if self._lengths is None:
            return op.reshape(op.Slice(states, [-1], [2**63 - 1], [0]), sizes)
        lengths = op.reshape(self._lengths, [1, self.batch, 1])
        final = op.GatherElements(states, op.Expand(lengths - 1, sizes), axis=0)
        return keep_where(op, op.reshape(final, sizes), op.Greater(lengths, 0))

    def gate(self, op: Builder, position: int, x: Value) -> Value:
        clipped = x if self.clip is None else op.Clip(x, -self.clip, self.clip)
        return self.activations[position](op, clipped)

    def run(self, states: list[Value], x: Value, cell: Callable[..., list[Value]]) -> Any:
        """Scan `cell(op, *states, x)` and stack its results, which start with the next states."""

        def step(op: Builder, *values: Value) -> list[Value]:
            after = cell(op, *values[: len(states) + 1])
            if self._running is not None:  # A state could overflow after its sequence has ended.
                after = [keep_where(op, state, values[-1]) for state in after]
            after = [op.like(state, states[0]) for state in after]
            return [*after[: len(states)], *after]

        series = [x] if self._running is None else [x, self._running]
        return scan(self.op, states, series, step)[len(states) :]

    @property
    def padded(self) -> bool:
        return self._lengths is not None


def _directions(settings: dict[str, Any]) -> int:
    return 2 if settings.get("direction") == "bidirectional" else 1


def _activations(names: list[str], settings: dict[str, Any]) -> Iterator[Activation]:
    """Yield the activations. Those that take an alpha or a beta consume the next one listed."""
    queues = {key: iter(settings.get(f"activation_{key}") or ()) for key in ("alpha", "beta")}
    for name in names:
        if name not in _ACTIVATIONS:
            raise UnsupportedError(f"{name!r} is not one of ONNX's recurrent activations")
        op_type, defaults = _ACTIVATIONS[name]
        parameters = {key: next(queues[key], default) for key, default in defaults.items()}
        if None in parameters.values():
            raise UnsupportedError(
                f"runtimes differ on the default parameters of {op_type}",
                remedy="Give activation_alpha and activation_beta.",
            )
        yield functools.partial(_activate, op_type, parameters)


def _activate(op_type: str, parameters: dict[str, Any], op: Builder, x: Value) -> Value:
    if op_type == "Affine":
        return x * parameters["alpha"] + parameters["beta"]
    if op_type == "ScaledTanh":
        return op.Tanh(x * parameters["beta"]) * parameters["alpha"]
    return op.emit(op_type, x, **parameters)


def _lstm(layer: _Direction, settings: dict[str, Any], *, gates: bool = False) -> Sequence[Value]:
    coupled = settings.get("input_forget")

    def cell(op: Builder, h: Value, c: Value, x: Value) -> list[Value]:
        def peep(gate: Value, position: int, c: Value) -> Value:
            return gate + layer.peepholes[position] * c if layer.peepholes else gate

        i, o, f, g = split_gates(op, op.Gemm(h, layer.r, x, transB=1), 4)
        i = layer.gate(op, 0, peep(i, 0, c))
        f = 1 - i if coupled else layer.gate(op, 0, peep(f, 2, c))
        g = layer.gate(op, 1, g)
        c = f * c + i * g
        o = layer.gate(op, 0, peep(o, 1, c))
        return [o * layer.activations[2](op, c), c, *([i, o, f, g] if gates else [])]

    if layer.is_standard and not coupled and not layer.peepholes:
        layer.reorder([0, 2, 3, 1])
        h, c, all_gates = recurrent.lstm_steps(layer.op, *layer.operands(), layer.c)
        i, f, g, o = split_gates(layer.op, all_gates, 4)
        return h, c, i, o, f, g
    return layer.run([layer.h, layer.c], layer.projected(), cell)


def _gru(layer: _Direction, settings: dict[str, Any]) -> Sequence[Value]:
    op, linear_first = layer.op, settings.get("linear_before_reset")
    if layer.is_standard and linear_first:
        layer.reorder([1, 0, 2])
        h, all_gates = recurrent.gru_steps(op, *layer.operands(0), layer.bias(1))
        reset, update, new, _ = split_gates(op, all_gates, 4)
        return h, update, reset, new
    x, bias = (layer.projected(0), layer.bias(1)) if linear_first else (layer.projected(), None)
    r_new = split_gates(op, op.Transpose(layer.r), 3)[2]

    def cell(op: Builder, h: Value, x: Value) -> list[Value]:
        x_update, x_reset, x_new = split_gates(op, x, 3)
        update, reset, linear = split_gates(op, op.Gemm(h, layer.r, bias, transB=1), 3)
        update = layer.gate(op, 0, x_update + update)
        reset = layer.gate(op, 0, x_reset + reset)
        kept = reset * linear if linear_first else op.Gemm(reset * h, r_new)
        new = layer.gate(op, 1, x_new + kept)
        return [new + update * (h - new)]

    if not layer.is_standard:
        return layer.run([layer.h], x, cell)
    return recurrent.reset_first_gru_steps(op, x, layer.r, layer.h)


def _rnn(layer: _Direction, settings: dict[str, Any]) -> Sequence[Value]:
    def cell(op: Builder, h: Value, x: Value) -> list[Value]:
        return [layer.gate(op, 0, op.Gemm(h, layer.r, x, transB=1))]

    activation = layer.names[0].title()
    if layer.is_standard or (activation == "Relu" and layer.clip is None and not layer.padded):
        return [recurrent.rnn_steps(layer.op, *layer.operands(), activation=activation)]
    return layer.run([layer.h], layer.projected(), cell)


_KINDS: dict[str, tuple[Callable[..., Sequence[Value]], list[str]]] = {
    "LSTM": (_lstm, ["sigmoid", "tanh", "tanh"]),
    "GRU": (_gru, ["sigmoid", "tanh"]),
    "RNN": (_rnn, ["tanh"]),
}


def _layer(kind: str, op: Builder, *operands: Value | None, **settings: Any) -> list[Value]:
    recur, defaults = _KINDS[kind]
    results = []
    for index in range(_directions(settings)):
        layer = _Direction(op, operands, settings, index, defaults)
        states = recur(layer, settings)[: 2 if kind == "LSTM" else 1]
        results.append([op.Unsqueeze(layer.in_order(states[0]), [1]), *map(layer.last, states)])
    y, *finals = (
        op.Concat(*parts, axis=int(position == 0)) if len(parts) > 1 else parts[0]
        for position, parts in enumerate(zip(*results, strict=True))
    )
    if settings.get("layout"):
        y = op.Transpose(y, perm=[2, 0, 1, 3])
        finals = [op.Transpose(state, perm=[1, 0, 2]) for state in finals]
    return [y, *finals]


for _kind in _KINDS:
    register_body(_kind, "", stock=True)(functools.partial(_layer, _kind))


def _training_layer(
    kind: str, op: Builder, operands: Sequence[Value | None], settings: dict[str, Any]
) -> _Direction:
    layer = _Direction(op, operands, settings, 0, _KINDS[kind][1])
    forward = settings.get("direction", "forward") == "forward"
    if layer.padded or not layer.is_standard or not forward or settings.get("input_forget"):
        raise UnsupportedError(
            f"{kind}Training is defined only forwards, without lengths, clipping or coupled gates, "
            "and with the default activations",
            remedy=f"Use ONNX's {kind}.",
        )
    return layer


@register_body("LSTMTraining", MICROSOFT)
def lstm_training(op: Builder, *operands: Value | None, **settings: Any) -> list[Value]:
    """LSTM's results, then every cell state and the activated gates."""
    layer = _training_layer("LSTM", op, operands, settings)
    h, c, *gates = _lstm(layer, settings, gates=True)
    y, cells, iofc = (op.Unsqueeze(x, [1]) for x in (h, c, op.Concat(*gates, axis=2)))
    return [y, layer.last(h), layer.last(c), cells, iofc]


@register_body("GRUTraining", MICROSOFT)
def gru_training(op: Builder, *operands: Value | None, **settings: Any) -> list[Value]:
    """GRU's results, then the activated gates."""
    layer = _training_layer("GRU", op, operands, settings)
    h, *gates = _gru(layer, settings)
    return [op.Unsqueeze(h, [1]), layer.last(h), op.Unsqueeze(op.Concat(*gates[:3], axis=2), [1])]
