"""The optimizers' updates."""

import itertools

import pytest
import torch

from ortgrad.graph import inference
from ortgrad.ops.optimizer_update import Rule, update
from tests.kernels.graphs import (
    F64,
    Case,
    Compiled,
    Input,
    assert_close,
    compare,
    crossed,
    normal,
)  # fmt: skip
from tests.kernels.guarded import guarded

NAMES = ["decay", "rate", "momentum", "gain", "beta2", "gain2", "eps"]
ADAM = "exp_avg", "exp_avg_sq", "max_exp_avg_sq"


def rules(slots, adaptive, variants):
    """`variants` are pairs of `decoupled` and `nesterov`."""
    choices = itertools.product((False, True), variants, (False, True))
    return [Rule(slots, adaptive, decays, *pair, maximize) for decays, pair, maximize in choices]


RULES = {
    "sgd": rules((), False, [(False, False)]),
    "momentum": rules(("momentum_buffer",), False, [(False, False), (False, True)]),
    "adam": rules(ADAM[:2], True, [(False, False), (True, False)]),
    "amsgrad": rules(ADAM, True, [(False, False), (True, False)]),
}


def positive(shape, sizes):
    return normal(shape, sizes).abs() + 0.1


def case_for(rule, clips, shapes=((7, 5), (), (3,), (130, 67), (16,))):
    def build(op, coefficients, clip, *tensors):
        settings = {"names": NAMES, "first": 2, **rule._asdict()}
        return update(op, coefficients, clip if clips else None, *tensors, **settings)

    total = sum(torch.Size(shape).numel() for shape in shapes)
    inputs = [Input(9, dtype=F64, draw=positive), Input(dtype=F64, draw=positive)]
    inputs += [Input(*shape) for shape in shapes] * 2
    inputs += [Input(total, draw=positive)] * len(rule.slots)
    return Case(build, inputs, kinds=("Update",), scale=4)


@crossed(RULES, symbolic=[False], triton=True)
@pytest.mark.sampled(5)
def test_each_rule_in_place(name, setting):
    for number, rule in enumerate(RULES[name]):
        case = case_for(rule, clips=number % 3 == 0)
        session = compare(case, setting).open()
        given = [guarded(x, "end") for x in case.samples(setting.dtype, {})]
        expected = Compiled(case.graph(setting.dtype)).open().run(given)
        state = [x.view(-1) for x in given[-len(expected) :]]
        session.run(given, targets=session.hold(state))
        for actual, wanted in zip(state, expected, strict=True):
            assert_close(actual, wanted, case.scale)


@crossed(["adam"], symbolic=[False], triton=True)
def test_an_empty_parameter_among_others(name, setting):
    for shapes in ([(3,), (0, 4), (5,)], [(0,), (5,)]):
        case = case_for(RULES[name][0], False, shapes)
        given, graphs = case.samples(setting.dtype, {}), [case.graph(setting.dtype) for _ in "ab"]
        pair = Compiled(graphs[0], setting.processor), Compiled(graphs[1])
        for actual, wanted in zip(*(x.open().run(given) for x in pair), strict=True):
            assert_close(actual, wanted, case.scale)


def test_a_large_update_names_no_size_for_each_element(monkeypatch):
    unknown, made = inference.unknown, []
    monkeypatch.setattr(inference, "unknown", lambda: made.append(1) or unknown())
    graph = case_for(RULES["adam"][0], True, [(100, 100), (300,)]).graph()
    assert [y.shape[0] for y in graph.outputs] == [10_000, 300, 10_300, 10_300]
    assert len(made) < 100
