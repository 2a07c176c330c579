"""The SGD and Adam updates of `torch.optim`, as a single node so that they take one pass."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from onnx_ir import Value

from ortgrad.graph.arithmetic import formula
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import as_tuple, operator
from ortgrad.ops.norms import widen


class Rule(NamedTuple):
    """The settings that decide an update's formula. Numeric settings are passed as coefficients."""

    slots: tuple[str, ...]  # The names of each parameter's state tensors in `torch.optim`.
    adaptive: bool  # Adam rather than SGD.
    decays: bool
    decoupled: bool
    nesterov: bool
    maximize: bool

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Rule:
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


def step(op: Any, rule: Rule, c: Mapping[str, Any], g: Any, p: Any, *state: Any) -> list[Any]:
    """The next parameter and slots, from the coefficients `c`, gradient `g` and parameter `p`.

    The operands are either graph values or the vectors of a generated kernel.
    """
    slots = list(state)
    g = -g if rule.maximize else g
    if rule.decays and rule.decoupled:
        p = p * c["decay"]
    elif rule.decays:
        g = g + p * c["decay"]
    if rule.adaptive:
        slots[0] = slots[0] + (g - slots[0]) * c["gain"]
        slots[1] = slots[1] * c["beta2"] + g * c["gain2"] * g
        slots[2:] = [op.Max(largest, slots[1]) for largest in slots[2:]]
        g = slots[0] / (op.Sqrt(slots[-1]) + c["eps"])
    elif slots:
        slots[0] = slots[0] * c["momentum"] + g * c["gain"]
        g = g + slots[0] * c["momentum"] if rule.nesterov else slots[0]
    return [p - g * c["rate"], *slots]


@formula
def apply_update(
    op: Builder, rule: Rule, scalars: Mapping[str, Any], gradient: Value, state: Sequence[Value]
) -> list[Value]:
    """The next parameter and slots, from those in `state`. Half precision is rounded only once."""
    g, p, *slots = (widen(op, x) for x in (gradient, *state))
    c = {name: op.cast_like(x, p) for name, x in scalars.items()}
    results = step(op, rule, c, g, p, *slots)
    return [op.cast_like(new, old) for new, old in zip(results, state, strict=True)]


@operator
def update(
    op: Builder,
    coefficients: Value,
    clip: Value | None,
    *tensors: Value,
    names: list[str],
    first: int,
    **settings: Any,
) -> tuple[Value, ...]:
    """Each parameter's next value as a vector, then each slot's next value.

    `tensors` holds the gradients, their parameters, and for each slot one flat vector that covers
    all the parameters. `coefficients` holds the values of `names` from index `first` on. `clip`
    scales the gradients. The other attributes are the fields of a `Rule`.
    """
    rule = rule_of(settings)
    count = (len(tensors) - len(rule.slots)) // 2
    flat = [op.reshape(x, [op.numel(x)]) for x in tensors[: 2 * count]]
    g, p = (op.Concat(*flat[i : i + count], axis=0) for i in (0, count))
    g = g if clip is None else widen(op, g) * op.cast_like(clip, widen(op, g))
    scalars = {name: op.Slice(coefficients, [i], [i + 1]) for i, name in enumerate(names, first)}
    p, *slots = apply_update(op, rule, scalars, g, [p, *tensors[2 * count :]])
    lengths = [op.size(x, 0) for x in flat[count:]]
    return *(as_tuple(op.Split(p, lengths, _outputs=count)) if count > 1 else [p]), *slots


def rule_of(settings: Mapping[str, Any]) -> Rule:
    return Rule(tuple(settings["slots"]), *(bool(settings[name]) for name in Rule._fields[1:]))
