import numpy as np
import pytest
import torch
from onnx import helper

from tests.onnx_check import check_against, check_model, check_node, make_model, normal


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,jk->ik", [(2, 3), (3, 4)]),
        ("kj, ji", [(2, 3), (3, 4)]),
        ("ba", [(2, 3)]),
        ("aB,Bb->ba", [(2, 3), (3, 2)]),
        ("i,i", [(3,), (3,)]),
        ("ij->", [(2, 3)]),
        ("ij,kl->i", [(2, 3), (4, 2)]),
        (",i->i", [(), (3,)]),
        ("ii", [(3, 3)]),
        ("iji,j->ij", [(3, 2, 3), (2,)]),
        ("iii->i", [(2, 2, 2)]),
        ("...ii->...i", [(2, 3, 3)]),
        ("...ij,...jk", [(2, 1, 2, 3), (1, 3, 3, 2)]),
        ("i...j,j->...i", [(2, 3, 2, 4), (4,)]),
        ("ij,ij->i", [(1, 3), (2, 1)]),
        ("ab,bc,cd,d->a", [(2, 3), (3, 4), (4, 2), (2,)]),
    ],
    ids=str,
)
@pytest.mark.sampled(8)
def test_einsum(equation, shapes):
    operands = [normal(*shape, dtype=np.float64, seed=i) for i, shape in enumerate(shapes)]
    check_node("Einsum", *operands, equation=equation, forms=["static", "symbolic"])


@pytest.mark.parametrize("symbolic", [False, True])
def test_a_broadcast_letter_has_its_full_length_downstream(symbolic):
    nodes = [
        helper.make_node("Einsum", ["a", "b"], ["c"], equation="ij,ij->ij"),
        helper.make_node("Mul", ["c", "b"], ["y"]),
    ]
    feeds = {"a": normal(1, 3), "b": normal(2, 3)}
    check_model(make_model(nodes, feeds, ["y"], symbolic=symbolic), feeds)


def test_a_value_used_twice_matches_pytorch():
    feeds = {"a": normal(3, 3)}
    node = helper.make_node("Einsum", ["a", "a"], ["y"], equation="ii,jk->kj")
    check_against(
        lambda a: torch.einsum("ii,jk->kj", a, a), make_model([node], feeds, ["y"]), feeds
    )
