"""Each element-wise formula, on ordinary numbers, zeros, infinities and NaN."""

import torch

from ortgrad.kernels.codegen import pointwise
from ortgrad.ops import activations, routing
from tests.kernels.graphs import (
    BF16,
    F16,
    F32,
    FLOATS,
    TYPES,
    Case,
    Input,
    compare,
    crossed,
    flags,
    sized,
    special,
    whole,
)  # fmt: skip

SIZES = sized("mn", (7, 67), (1, 3), (1, 1), (0, 5), (5, 0), (3, 16), (2, 4099))
OURS = {
    "Gate": lambda op, x, y, a, b: activations.gate(op, x),
    "KeepWhere": lambda op, x, y, a, b: routing.keep_where(op, x, a),
    "ReluGrad": lambda op, x, y, a, b: activations.relu_grad(op, x, y),
    "ScaleWhere": lambda op, x, y, a, b: routing.scale_where(op, x, a, scale=1.25),
    "SigmoidGrad": lambda op, x, y, a, b: activations.sigmoid_grad(op, x, y),
    "Silu": lambda op, x, y, a, b: activations.silu(op, x),
    "SiluGrad": lambda op, x, y, a, b: activations.silu_grad(op, x, y),
    "TanhGrad": lambda op, x, y, a, b: activations.tanh_grad(op, x, y),
    "GeluGrad": lambda op, x, y, a, b: [
        activations.gelu_grad(op, finite(op, x), y, approximate=how) for how in ("none", "tanh")
    ],
    "Gelu": lambda op, x, y, a, b: [op.Gelu(x, approximate=how) for how in ("none", "tanh")],
    "IsInf": lambda op, x, y, a, b: [
        op.IsInf(x), op.IsInf(x, detect_negative=0), op.IsInf(x, detect_positive=0)
    ],
    # A stock kernel's attributes are rounded to float32, where a generated one's are exact.
    "LeakyRelu": lambda op, x, y, a, b: [
        op.LeakyRelu(x, alpha=0.375), op.LeakyRelu(op.cast(x, TYPES[F32]))
    ],
    "Not": lambda op, x, y, a, b: op.Not(a),
    "PRelu": lambda op, x, y, a, b: op.PRelu(x, finite(op, y)),
    "Sum": lambda op, x, y, a, b: op.Sum(x, y, x),
    "Where": lambda op, x, y, a, b: op.Where(a, x, y),
}  # fmt: skip
BINARY = "Add Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mul Sub".split()  # noqa: SIM905


def finite(op, x):
    """A factor for a term that may round to zero, which would turn an infinity into NaN."""
    return op.Where(op.Less(op.Abs(x), 100), x, 2)


def emit(name, op, x, y, a, b):
    if name in OURS:
        found = OURS[name](op, x, y, a, b)
        return found if isinstance(found, list) else [found]
    operands = (a, b) if name in ("And", "Or", "Xor") else (x, y) if name in BINARY else (x,)
    return [op.emit(name, *operands)]


def case_for(names, draw=special):
    def build(*given):
        return [y for name in names for y in emit(name, *given)]

    inputs = [Input("m", "n", draw=draw), Input("m", "n", draw=draw), flags("m", "n"), flags("n")]
    return Case(build, inputs, SIZES, scale=1)


def check(names, setting, draw):
    assert compare(case_for(names, draw), setting).took >= set(names)


@crossed(["ARITHMETIC", "LOGIC", "REAL"], triton=True)
def test_formulas(name, setting):
    check(list(getattr(pointwise, name)), setting, special)


@crossed(["SINGLE"], (F32, F16, BF16), triton=True)
def test_formulas_for_float32(name, setting):
    """The reference is float64, since the stock sigmoid is too coarse for GELU's gradient."""

    def exact(x, y, *_):
        dtype, x, y, ways = x.dtype, x.double(), y.double(), ("none", "tanh")
        dy = x.where(x.abs() < 100, 2)
        found = [x.erf(), *(torch.nn.functional.gelu(x, approximate=how) for how in ways)]
        found += [torch.ops.aten.gelu_backward(dy, y, approximate=how) for how in ways]
        return [result.to(dtype) for result in found]

    names = list(getattr(pointwise, name))
    assert compare(case_for(names)._replace(exact=exact), setting).took >= set(names)


@crossed(["PRelu"], triton=True)
def test_a_slope_that_is_not_finite(name, setting):
    def eager(x, slope):
        return torch.prelu(x[None], slope)[0]

    inputs = [Input("n", draw=special)] * 2
    compare(Case(lambda op, *x: op.PRelu(*x), inputs, sized("n", [999]), exact=eager), setting)


@crossed(["ARITHMETIC"], (torch.int64, torch.int32), triton=True)
def test_formulas_on_integers(name, setting):
    check([*(n for n in getattr(pointwise, name) if n != "Sum"), "Equal", "Where"], setting, whole)


@crossed(["casts"], tuple(TYPES), triton=True)
def test_casts(name, setting):
    real = setting.dtype in FLOATS
    kinds = [TYPES[k] for k in ((*FLOATS, torch.bool) if real else TYPES) if k != setting.dtype]

    def draw(shape, sizes):
        if real:  # Through float32, as PyTorch rounds.
            return (special(shape, sizes) * 10.0 ** torch.randint(-9, 7, shape)).float()
        return torch.randint(-3000, 3000, shape) * (torch.rand(shape) < 0.8)

    def build(op, x):
        return [op.Cast(x, to=kind) for kind in kinds]

    compare(Case(build, [Input("m", "n", draw=draw)], SIZES, scale=0), setting)
