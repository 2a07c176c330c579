"""The elementary functions' errors, in units in the last place, over all numbers."""

import math

import numpy as np
import pytest
import torch

from ortgrad.kernels.codegen.processor import host_variants
from tests.kernels.graphs import F32, F64, TRITON, Case, Input, Setting, generated

# Each function's reference and allowed error. The references for float64 have 11 more bits.
FUNCTIONS = {
    "Exp": (np.exp, 2),
    "Log": (np.log, 2),
    "Tanh": (np.tanh, 4),
    "Sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 4),
    "Sqrt": (np.sqrt, 0.501),
    "Erf": (lambda x: torch.from_numpy(x).erf().numpy(), 4),
}


def everywhere(kind):
    """Random bit patterns cover all exponents. Other samples cluster where the functions vary."""
    random, limits = np.random.default_rng(0), np.finfo(kind)
    parts = [np.frombuffer(random.bytes(100_000 * limits.bits // 8), kind)]
    reach = -math.log(limits.smallest_subnormal) + 2
    parts += [random.uniform(-bound, bound, 50_000) for bound in (2, 10, reach)]
    parts += [1 + random.uniform(-1e-3, 1e-3, 5000), random.uniform(0, 1, 5000) * limits.tiny]
    edges = np.array([0, 1, limits.tiny, limits.smallest_subnormal, limits.max, np.inf, np.nan])
    with np.errstate(invalid="ignore"):
        return np.concatenate([part.astype(kind) for part in (*parts, edges, -edges)])


@pytest.mark.parametrize(
    "processor",
    [*host_variants(), pytest.param(TRITON, marks=[pytest.mark.triton, pytest.mark.slow])],
    ids=lambda p: str(getattr(p, "vector_bits", p)),
)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, dtype) for name in FUNCTIONS for dtype in (F32, F64)[: 1 + (name != "Erf")]],
    ids=str,
)
def test_accuracy(name, dtype, processor):
    kind, wider = (np.float32, np.float64) if dtype == F32 else (np.float64, np.longdouble)
    if np.finfo(wider).eps == np.finfo(kind).eps:
        pytest.skip("this platform has no type wider than float64")
    (reference, allowed), x = FUNCTIONS[name], everywhere(kind)
    if processor is TRITON and dtype == F32 and name in ("Exp", "Sigmoid"):
        allowed += 2  # It squares the result of the GPU's own exp2.
    case = Case(lambda op, x: op.emit(name, x), [Input("n")])
    ours = generated(case, Setting(processor, dtype)).open().run([torch.from_numpy(x)])[0].numpy()
    with np.errstate(all="ignore"):
        exact = reference(x.astype(wider))
        rounded = exact.astype(kind)
        errors = np.abs(ours - exact) / np.spacing(np.abs(rounded))
    finite, zero = np.isfinite(rounded), exact == 0
    np.testing.assert_array_equal(ours[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(ours[zero]), np.signbit(exact[zero]))
    assert errors[finite].max() <= allowed, x[finite][errors[finite].argmax()]


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_is_right_to_the_last_places_of_its_argument(approximate):
    case = Case(lambda op, x: op.Gelu(x, approximate=approximate), [Input("n")])
    x = torch.from_numpy(everywhere(np.float32))
    (ours,) = generated(case, Setting(host_variants()[0])).open().run([x])
    exact, finite = torch.nn.functional.gelu(x.double(), approximate=approximate), x.isfinite()
    units = x.double().abs().clamp(min=torch.finfo().tiny) * torch.finfo().eps
    assert ((ours - exact).abs() / units)[finite].max() <= 3
    torch.testing.assert_close(ours[~finite], exact[~finite].float(), equal_nan=True)
