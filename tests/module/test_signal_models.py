"""Neural operators and a speech recogniser, wholly in ONNX Runtime."""

import pytest

from benchmarks.signals import NeuralOperator, Recogniser, fields, speech
from tests.eager_check import compare, pair

MODELS = {
    "1-D operator": (lambda: NeuralOperator(1, 8, 3, 1), fields, [(2, 16), (3, 23), (4, 30)]),
    "2-D operator": (
        lambda: NeuralOperator(2, 8, 2, 2),
        fields,
        [(2, 8, 10), (3, 9, 7), (4, 12, 23)],
    ),
    "recogniser": (
        lambda: Recogniser(20, 6, 8, 1, 5),
        speech,
        [(2, 200, 4, 5), (3, 333, 6, 5), (4, 290, 5, 5)],
    ),
}


@pytest.mark.parametrize(
    "name", ["1-D operator", pytest.param("2-D operator", marks=pytest.mark.slow), "recogniser"]
)
def test_three_shapes(name):
    build, batch, shapes = MODELS[name]
    wrapped, eager = pair(build())
    for shape in shapes:
        compare(wrapped, eager, *batch(*shape))
    assert [graph.pieces for graph in wrapped.report().graphs] == [1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_on_standard_kernels(name, standard_kernels):
    test_three_shapes(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_as_lowered_for_cuda(name, cuda_detour):
    test_three_shapes(name)
