"""SGD, Adam and AdamW as graphs, by the formulas of `torch.optim`."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from onnx_ir import DataType, Value

from ortgrad.errors import OrtgradError
from ortgrad.graph.builder import Builder
from ortgrad.names import nearest, unknown
from ortgrad.ops.norms import widen

Settings = Mapping[str, Any]
_ADAM = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "amsgrad": False, "maximize": False}
DEFAULTS: dict[str, Settings] = {
    "sgd": {
        "lr": 1e-3, "momentum": 0.0, "dampening": 0.0, "weight_decay": 0.0, "nesterov": False,
        "maximize": False,
    },
    "adam": {**_ADAM, "weight_decay": 0.0, "decoupled_weight_decay": False},
    "adamw": {**_ADAM, "weight_decay": 0.01, "decoupled_weight_decay": True},
}  # fmt: skip


def checked_settings(options: Settings) -> Settings:
    """The defaults of the optimizer `options["name"]` with the other options, if they are valid."""
    given = dict(options)
    name = str(given.pop("name", "")).lower()
    if name not in DEFAULTS:
        raise unknown("optimizer", options.get("name", ""), DEFAULTS, "optimizer")
    for option in given.keys() - DEFAULTS[name].keys():
        raise OrtgradError(f"{name} has no option {option!r}.{nearest(option, DEFAULTS[name])}")
    for option, value in given.items():
        if option == "betas":
            pair = isinstance(value, Sequence) and len(value) == 2
            valid = pair and all(0 <= beta < 1 for beta in value)
        else:
            valid = isinstance(value, numbers.Real) and 0 <= float(value) < math.inf
        if not valid:
            raise OrtgradError(f"{value!r} is not a valid `{option}` for {name}.")
    settings = {**DEFAULTS[name], **given}
    if settings.get("nesterov") and (not settings["momentum"] or settings["dampening"]):
        raise OrtgradError("`nesterov` needs a momentum, and no dampening.")
    return settings


class Rule(NamedTuple):
    """All that decides which nodes an update has. The numbers are its `coefficients`."""

    slots: tuple[str, ...]  # The state of each parameter, by `torch.optim`'s names.
    adaptive: bool
    decays: bool
    decoupled: bool
    nesterov: bool
    maximize: bool

    @classmethod
    def of(cls, settings: Settings) -> Rule:
        adaptive = "betas" in settings and "dampening" not in settings
        if adaptive:
            slots = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 2 + bool(settings["amsgrad"])]
        else:
            slots = ("momentum_buffer",) * bool(settings["momentum"])
        return cls(
            slots,
            adaptive,
            bool(settings["weight_decay"]),
            adaptive and bool(settings["decoupled_weight_decay"]),
            not adaptive and bool(settings["nesterov"]),
            bool(settings["maximize"]),
        )


def coefficients(rule: Rule, settings: Settings, lr: Any, done: Any) -> dict[str, Any]:
    """The scalars of an update after `done` earlier ones, from floats or from `Number`s."""
    decay = float(settings["weight_decay"])
    found = {"decay": 1 - lr * decay if rule.decoupled else decay}
    if not rule.adaptive:
        # The first step is not dampened: 0 ** 0 is 1.
        dampening = float(settings["dampening"])
        gain = 1 - dampening * (1 - 0.0**done) if dampening else 1.0
        return found | {"rate": lr, "momentum": float(settings["momentum"]), "gain": gain}
    beta1, beta2 = map(float, settings["betas"])
    root = (1 - beta2 ** (done + 1)) ** 0.5
    return found | {
        "rate": lr * root / (1 - beta1 ** (done + 1)),
        "eps": root * float(settings["eps"]),
        "gain": 1 - beta1,
        "beta2": beta2,
        "gain2": 1 - beta2,
    }


def update(
    op: Builder, rule: Rule, scalars: Mapping[str, Any], gradient: Value, state: Sequence[Value]
) -> list[Value]:
    """The next parameter and slots, from the present ones. Half precision is rounded once."""
    g, p, *slots = (widen(op, x) for x in (gradient, *state))
    c = {
        name: op.cast_like(x.value if isinstance(x, Number) else x, p)
        for name, x in scalars.items()
    }
    g = op.Neg(g) if rule.maximize else g
    if rule.decays and rule.decoupled:
        p = op.Mul(p, c["decay"])
    elif rule.decays:
        g = op.Add(g, op.Mul(p, c["decay"]))
    if rule.adaptive:
        slots[0] = op.Add(slots[0], op.Mul(op.Sub(g, slots[0]), c["gain"]))
        slots[1] = op.Add(op.Mul(slots[1], c["beta2"]), op.Mul(op.Mul(g, c["gain2"]), g))
        slots[2:] = [op.Max(largest, slots[1]) for largest in slots[2:]]
        g = op.Div(slots[0], op.Add(op.Sqrt(slots[-1]), c["eps"]))
    elif slots:
        slots[0] = op.Add(op.Mul(slots[0], c["momentum"]), op.Mul(g, c["gain"]))
        g = op.Add(g, op.Mul(slots[0], c["momentum"])) if rule.nesterov else slots[0]
    results = op.Sub(p, op.Mul(g, c["rate"])), *slots
    return [op.cast_like(new, old) for new, old in zip(results, state, strict=True)]


def clipped(op: Builder, gradients: Sequence[Value], max_norm: float | None) -> list[Value]:
    """As `torch.nn.utils.clip_grad_norm_` leaves them."""
    if max_norm is None:
        return list(gradients)
    wide = [widen(op, g) for g in gradients]
    total = op.Sum(*(_sum_of_squares(op, g) for g in wide))
    scale = op.Div(float(max_norm), op.Add(op.Sqrt(total), 1e-6))
    scale = op.Where(op.Greater(scale, 1), 1, scale)  # Unlike Min, it keeps NaN in every runtime.
    return [op.Mul(g, op.cast_like(scale, g)) for g in wide]


def _sum_of_squares(op: Builder, x: Value) -> Value:
    return op.cast(op.ReduceSum(op.Mul(x, x), keepdims=0), DataType.DOUBLE)


def check_max_norm(max_norm: float | None) -> None:
    if max_norm is not None and not (isinstance(max_norm, int | float) and max_norm > 0):
        raise OrtgradError(f"`max_grad_norm` must be a positive number or None, not {max_norm!r}.")


def _arithmetic(op_type: str, reflected: bool = False) -> Any:
    def method(self: Number, other: Any) -> Number:
        operands = self.value, other.value if isinstance(other, Number) else float(other)
        return Number(self.op, self.op.emit(op_type, *operands[:: -1 if reflected else 1]))

    return method


class Number:
    """A float64 scalar of the graph, with Python's arithmetic."""

    def __init__(self, op: Builder, value: Value) -> None:
        self.op, self.value = op, op.cast(value, DataType.DOUBLE)

    __add__, __truediv__, __pow__ = map(_arithmetic, ("Add", "Div", "Pow"))
    __mul__ = __rmul__ = _arithmetic("Mul")
    __rsub__, __rpow__ = _arithmetic("Sub", reflected=True), _arithmetic("Pow", reflected=True)
