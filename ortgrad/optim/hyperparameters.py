"""The hyperparameters of SGD, Adam and AdamW, their updates' coefficients, and clipping."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from onnx_ir import DataType, Value

from ortgrad.errors import OrtgradError
from ortgrad.graph.arithmetic import formula
from ortgrad.graph.builder import Builder
from ortgrad.names import nearest, unknown
from ortgrad.ops.norms import widen
from ortgrad.ops.optimizer_update import Rule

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
# The other dense optimizers of `torch.optim`. Their `step` is traced.
TRACED = (
    "adadelta", "adafactor", "adagrad", "adamax", "asgd", "muon", "nadam", "radam", "rmsprop",
    "rprop",
)  # fmt: skip


def checked_settings(options: Settings) -> Settings:
    """Validate the options of the optimizer `options["name"]`, and fill in its defaults."""
    given = dict(options)
    name = str(given.pop("name", "")).lower()
    if name not in DEFAULTS:
        raise unknown("optimizer", options.get("name", ""), [*DEFAULTS, *TRACED], "optimizer")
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


def coefficients(rule: Rule, settings: Settings, lr: Any, done: Any) -> dict[str, Any]:
    """The scalars of the update after `done` steps. `lr` and `done` may be `Number`s."""
    decay = float(settings["weight_decay"])
    common = {"decay": 1 - lr * decay if rule.decoupled else decay}
    if not rule.adaptive:
        # The first step is not dampened: 0 ** 0 is 1.
        dampening = float(settings["dampening"])
        gain = 1 - dampening * (1 - 0.0**done) if dampening else 1.0
        return common | {"rate": lr, "momentum": float(settings["momentum"]), "gain": gain}
    beta1, beta2 = map(float, settings["betas"])
    root = (1 - beta2 ** (done + 1)) ** 0.5
    return common | {
        "rate": lr * root / (1 - beta1 ** (done + 1)),
        "eps": root * float(settings["eps"]),
        "gain": 1 - beta1,
        "beta2": beta2,
        "gain2": 1 - beta2,
    }


def idle_coefficients(rule: Rule) -> dict[str, float]:
    """Coefficients with which an update changes neither a parameter nor its state."""
    zeros = dict.fromkeys(("rate", "gain", "gain2"), 0.0)
    return zeros | {"decay": float(rule.decoupled), "momentum": 1.0, "beta2": 1.0, "eps": 1.0}


@formula
def clipping_factor(
    op: Builder, gradients: Sequence[Value], max_norm: float | None
) -> Value | None:
    """The factor by which `torch.nn.utils.clip_grad_norm_` scales the gradients, in float64."""
    if max_norm is None:
        return None
    total = op.Sum(*(_sum_of_squares(op, widen(op, g)) for g in gradients))
    scale = float(max_norm) / (op.Sqrt(total) + 1e-6)
    # Unlike Min, Where keeps a NaN in every runtime.
    return op.Where(op.Greater(scale, 1), 1, scale)


def _sum_of_squares(op: Builder, x: Value) -> Value:
    return op.cast(op.ReduceSum(x * x, keepdims=0), DataType.DOUBLE)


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
