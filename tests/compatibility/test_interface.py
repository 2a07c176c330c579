"""Code that was written for the release still works. The interface may only grow."""

import json
from pathlib import Path

import pytest
import torch

import ortgrad
from ortgrad.autodiff import registry
from tests.compatibility.interface import describe
from tests.compatibility.model import batch, start
from tests.eager_check import check, rand

RELEASE = json.loads((Path(__file__).parent / "release/interface.json").read_text())


@pytest.fixture(scope="module")
def today():
    return describe()


def test_no_name_is_gone(today):
    assert set(RELEASE["names"]) <= set(today["names"])


@pytest.mark.parametrize("name", RELEASE["signatures"])
def test_old_calls_mean_the_same(name, today):
    old, new = RELEASE["signatures"][name], today["signatures"][name]
    positional = [p for p in old if "POSITIONAL" in p[1]]
    assert new[: len(positional)] == positional
    assert [p for p in old if p not in new] == []
    added = [p for p in new if p not in old]
    assert all(default is not None or kind.startswith("VAR") for _, kind, default in added)


@pytest.mark.parametrize("name", RELEASE["bases"])
def test_errors_are_caught_as_before(name, today):
    assert set(RELEASE["bases"][name]) <= set(today["bases"][name])


@pytest.mark.parametrize("name", RELEASE["commands"])
def test_commands_keep_their_flags(name, today):
    old, new = RELEASE["commands"][name], today["commands"][name]
    assert new["arguments"][: len(old["arguments"])] == old["arguments"]
    assert set(old["flags"]) <= set(new["flags"])
    assert set(new["required"]) <= set(old["required"])


def test_a_report_fills_its_fields():
    wrapper = ortgrad.ORTModule(start()[0])
    report = wrapper.report(profile=lambda: wrapper(*batch(0)).backward())
    (graph,) = report.graphs
    assert (report.fallbacks, graph.pieces, graph.reason) == ((), 1, "")
    assert min(sum(graph.forward.values()), sum(graph.backward.values())) > 0
    assert min(graph.compile_seconds, graph.saved_bytes) > 0
    assert report.profile is not None


def test_a_check_fills_its_fields():
    result = ortgrad.check(start()[0], *batch(0))
    assert result and result.culprit is None
    assert ("gradient", "head.weight") in [(row.kind, row.name) for row in result.rows]


def test_a_template_in_the_release_s_style_is_used(monkeypatch):
    monkeypatch.setitem(registry._templates, ("", "Sin"), {})
    called = []

    @ortgrad.register_gradient("Sin")
    def sin(op, node, dy):
        x = node.inputs[0]
        called.append(op.wants(x))
        flat = op.reshape(op.Cos(x), [op.numel(x)])
        one = op.Add(op.zeros_like(x), op.cast_like(1, x))
        return op.Mul(op.Mul(dy, op.reshape_like(flat, x)), op.expand_like(one, x))

    check(torch.sin, rand(3, 5))
    assert called == [True]
