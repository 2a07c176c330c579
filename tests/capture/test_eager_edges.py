"""Zeros, non-finite values, empty tensors, overflowing numbers and strides, against eager."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import ortgrad
from ortgrad.capture.translations import norms
from tests.capture.cases import INF, NAN, assert_each_close, check_cases
from tests.eager_check import Lambda, check, rand


def test_a_zero_numerator_has_no_gradient_for_a_tiny_divisor():
    a, b = torch.zeros(2, requires_grad=True), torch.tensor([1e-39, 1.0], requires_grad=True)
    check_cases({"div": torch.div}, [a, b], same=assert_each_close)


def finite_where_eager_is(actual, expected):
    """Where eager's gradient is not finite, its value depends on the order of multiplication."""
    (y, dx), (wanted, slope) = actual, expected
    assert_each_close([y, dx[slope.isfinite()]], [wanted, slope[slope.isfinite()]])


def test_products_beside_zeros_and_non_finite_factors(either_kernels):
    rows = torch.tensor(list(itertools.product([0, INF, -INF, NAN, 1e30, 2], repeat=3)))
    cases = {"prod": lambda x: x.prod(1), "cumprod": lambda x: x.cumprod(1)}
    check_cases(cases, [rows.requires_grad_()], same=finite_where_eager_is)
    calls = [[0, INF, 0], [0, NAN, 2], [1e30, 0, 1e30], [INF, 2, 3], [0, 2, 3]]
    calls = [[torch.tensor(row, dtype=torch.float32, requires_grad=True)] for row in calls]
    check_cases({"all": torch.prod}, *calls, same=assert_each_close)


@pytest.mark.parametrize("symbolic", [False, True])
def test_second_derivatives_of_products_with_zeros(symbolic):
    x = torch.tensor([[2.0, 0, 3, 4], [0, 2, 0, 3], [1, 2, 3, 4]], requires_grad=True)
    cases = {"prod": lambda x: (x.prod(1), x[0].prod()), "cumprod": lambda x: x.cumprod(1)}
    check_cases(cases, [x], [rand(3, 4)], order=2, symbolic=symbolic)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_elu_takes_a_nan_for_positive(dtype):
    x = torch.tensor([NAN, -INF, 0], dtype=dtype, requires_grad=True)
    check_cases({"elu": F.elu, "selu": F.selu, "celu": F.celu}, [x], same=assert_each_close)


def test_products_with_an_empty_operand():
    shapes = [
        (0,),
        (3,),
        (0, 3),
        (3, 0),
        (2, 3),
        (0, 0),
        (2, 0, 3),
        (2, 3, 0),
        (0, 3, 2),
        (1, 3, 2),
    ]
    pairs = [(a, b) for a in shapes for b in shapes if 0 in a + b and _multiply(a, b)]
    cases = {"matmul": lambda *xs: [a @ b for a, b in zip(xs[::2], xs[1::2], strict=True)]}
    check_cases(cases, [rand(*shape) for pair in pairs for shape in pair], order=2)


def _multiply(a, b):
    try:
        return torch.ones(a) @ torch.ones(b) is not None
    except RuntimeError:
        return False


def test_an_empty_tensor_rolls_along_any_axis():
    check(lambda x: [x.roll(1, axis) * 2 for axis in (0, 1, 5)], rand(0, 3))


@pytest.mark.parametrize("valid", [True, False])
def test_eager_decides_an_index_error(valid):
    def fake(x):
        raise IndexError("only while tracing")

    with torch.library._scoped_library("edges", "FRAGMENT") as library:
        library.define("double(Tensor x) -> Tensor")
        library.impl("double", lambda x: x * 2 if valid else x[5], "CPU")
        torch.library.register_fake("edges::double", fake, lib=library)
        wrapped = ortgrad.ORTModule(Lambda(lambda x: torch.ops.edges.double(x)))
        if valid:
            with pytest.warns(ortgrad.FallbackWarning):
                assert wrapped(torch.ones(2)).tolist() == [2, 2]
        else:
            with pytest.raises(IndexError, match="out of bounds"):
                wrapped(torch.ones(2))


def test_a_clone_of_an_inference_tensor_can_be_saved():
    def function(x):
        with torch.inference_mode():
            scale = x.exp()
        edited = scale.clone()
        edited += x
        return scale.clone() * x.sin(), edited

    check(function, rand(3))


OVERFLOWS = {
    "masked_fill": lambda x: x.masked_fill(x > 0, -1e9),
    "fill_": lambda x: x.clone().fill_(1e9),
    "full_like": lambda x: torch.full_like(x, 1e9),
    "index_fill": lambda x: x.index_fill(0, torch.tensor([0]), 1e9),
    "scatter": lambda x: x.scatter(0, torch.tensor([0]), 1e9),
    "pad": lambda x: F.pad(x, (1, 1), value=1e9),
    "clamp": lambda x: x.clamp(max=1e9),
    "alpha": lambda x: x.add(x, alpha=1e9),
    "bytes": lambda x: x.to(torch.int8).masked_fill(x > 0, 300),
    "nan": lambda x: x.long().masked_fill(x > 0, NAN),
    "float32": lambda x: x.float().masked_fill(x > 0, 1e300),
}


@pytest.mark.filterwarnings("ignore::ortgrad.FallbackWarning")
@pytest.mark.parametrize("name", OVERFLOWS)
def test_a_number_that_overflows_is_eager_s_error(name):
    for model in (OVERFLOWS[name], ortgrad.ORTModule(Lambda(OVERFLOWS[name]))):
        with pytest.raises(RuntimeError, match="without overflow"):
            model(torch.ones(2).half())


def test_numbers_that_eager_takes_stay_in_the_graph():
    check(lambda x: (x.masked_fill(x > 0, -INF), x * 1e9, x > 1e9), torch.tensor([1, -1]).half())


@pytest.mark.parametrize("kind", [int, float])
def test_a_number_that_varies_is_checked_too(kind):
    wrapped = ortgrad.ORTModule(Lambda(lambda x, n: x.masked_fill(x > 0, n)), fallback="never")
    for number in (2, 3, 4):
        assert wrapped(torch.ones(2).half(), kind(number)).tolist() == [number] * 2
    with pytest.raises(ortgrad.UnsupportedError, match="without overflow"):
        wrapped(torch.ones(2).half(), kind(10**6))


LAYOUTS = {
    "roll": lambda x: x.roll(1, 1),
    "reflect": lambda x: F.pad(x, (1, 1, 1, 1), "reflect"),
    "replicate": lambda x: F.pad(x, (1, 1, 1, 1), "replicate"),
    "shuffle": lambda x: F.channel_shuffle(x, 2),
    "unpool": lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "copysign": lambda x: x.copysign(x[0, 0].contiguous()),
    "xlogy": lambda x: x.xlogy(x[0, 0].contiguous().abs()),
    "floor_divide": lambda x: x.div(x[0, 0].contiguous(), rounding_mode="floor"),
    "bce": lambda x: F.binary_cross_entropy(
        x.sigmoid(), x.contiguous().sigmoid(), reduction="none"
    ),
}


@pytest.mark.parametrize("symbolic", [False, True])
def test_results_have_eager_s_strides(symbolic):
    eager = Lambda(lambda x: {name: case(x) for name, case in LAYOUTS.items()})
    wrapped, x = ortgrad.ORTModule(eager, fallback="never"), torch.randn(2, 4, 6, 8)
    for given in (x.to(memory_format=torch.channels_last), x.mT):
        if symbolic:
            torch._dynamo.maybe_mark_dynamic(given, 0)
        actual, expected = wrapped(given), eager(given)
        torch.testing.assert_close(actual, expected, check_stride=True)


def test_group_norm_s_statistics_follow_a_release_that_gives_them_no_gradient(monkeypatch):
    monkeypatch.setattr(norms, "eager_differentiates_statistics", lambda: False)
    statistics = Lambda(lambda x: torch.native_group_norm(x, None, None, 3, 6, 7, 2, 0.1)[1:])
    results = ortgrad.ORTModule(statistics, fallback="never")(rand(3, 6, 7))
    assert not any(y.requires_grad for y in results)
