"""What an exporter made for inference, or ONNX Runtime left to itself, would get wrong."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ortgrad
from tests.eager_check import Lambda, assert_same, check, compare, pair, rand

INF, NAN = math.inf, math.nan


def leaf(data):
    return torch.as_tensor(data, dtype=torch.float32).requires_grad_()


def each(functions):
    """Many cases in one graph, each with an input of its own."""
    return lambda *inputs: [function(x) for function, x in zip(functions, inputs, strict=True)]


class Teacher(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher, self.target = (nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        with torch.no_grad():
            guide = self.teacher(x)
        return self.student(x) * guide + self.target(x).detach() * x.data


def test_detach_and_no_grad_stop_the_gradient():
    model = check(Teacher(), rand(3, 4))
    assert model.teacher.weight.grad is None
    assert model.target.weight.grad is None


def test_enable_grad_inside_no_grad():
    def function(x):
        with torch.no_grad():
            doubled = x * 2
            with torch.enable_grad():
                return x.sin() * doubled

    wrapped = check(function, rand(3))
    with torch.no_grad():
        assert wrapped(rand(3)).requires_grad


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, dy):
        return -3 * dy


def test_a_custom_function_keeps_its_backward():
    with pytest.warns(ortgrad.FallbackWarning, match="custom autograd.Function"):
        check(lambda x: Reverse.apply(x.sin()).exp(), rand(5), fallback="warn")


@pytest.mark.filterwarnings("ignore::ortgrad.FallbackWarning")  # Older Dynamo breaks the graph.
def test_a_tensor_hook_runs():
    def function(x):
        hidden = x.sin()
        hidden.register_hook(lambda dy: dy.clamp(-0.1, 0.1))
        return hidden.exp()

    check(function, rand(5), fallback="warn")


@pytest.mark.parametrize("kind", ["max", "min"])
@pytest.mark.parametrize("width", [4, 600])  # Large tensors take another path.
@pytest.mark.parametrize("special", [3.0, INF, NAN])
def test_extremes_at_ties_infinities_and_nan(kind, width, special):
    plain, over, pairwise = (getattr(torch, name) for name in (kind, f"a{kind}", f"{kind}imum"))
    functions = [
        plain,
        lambda x: tuple(plain(x, 1)),
        lambda x: tuple(plain(x, 0, keepdim=True)),
        lambda x: over(x, -1),
        lambda x: over(x, (0, 1), keepdim=True),
        lambda x: pairwise(x, x.flip(1)),
        lambda x: pairwise(x[0], x[1]),
    ]
    sign = 1 if kind == "max" else -1
    rows = torch.tensor([[1, special, special, 0], [2, 2, -INF, 0], [-INF] * 4])
    x = sign * F.pad(rows, (0, width - 4), value=-INF)
    check(each(functions), *(leaf(x.clone()) for _ in functions))


def test_each_clamp_has_its_own_value_at_the_boundary():
    functions = [
        lambda x: x.clamp(min=0),
        lambda x: x.clamp(0, 6),
        lambda x: x.clamp(max=6),
        lambda x: torch.maximum(x, torch.zeros(())),
        F.relu,
        F.relu6,
        F.hardtanh,
        F.leaky_relu,
        torch.abs,
    ]
    check(each(functions), *(leaf([-INF, -1, 0, 1, 6, 7, INF]) for _ in functions))


@pytest.mark.parametrize("size", [8, 5000])
def test_relu_ends_an_infinite_cotangent(size):
    check(lambda x: (F.relu(x).sqrt(), torch.where(x > 0, x, 0).log()), rand(size))


def test_the_padding_row_gets_no_gradient():
    model = check(nn.Embedding(5, 3, padding_idx=2), torch.tensor([[2, 0, 2], [4, 4, 1]]))
    assert not model.weight.grad[2].any()


def test_cross_entropy_with_every_option():
    labels, weight = torch.tensor([0, 3, -100, 1, 1]), torch.rand(4) + 0.5
    functions = [
        lambda x: F.cross_entropy(x, labels, label_smoothing=0.2),
        lambda x: F.cross_entropy(x, labels, weight, label_smoothing=0.1, reduction="none"),
        lambda x: F.cross_entropy(x, labels, weight, reduction="sum"),
        lambda x: F.cross_entropy(x, x.flip(0).softmax(1)),
    ]
    check(each(functions), *(rand(5, 4) for _ in functions))


@pytest.mark.parametrize("momentum", [0.1, 0.7])
def test_batch_norm_updates_its_statistics_once_for_each_call(momentum):
    wrapped, eager = pair(nn.BatchNorm2d(3, momentum=momentum))
    for training in (True, True, False):
        wrapped.train(training), eager.train(training)
        compare(wrapped, eager, rand(4, 3, 2, 2))
    assert wrapped.num_batches_tracked == 2


def test_large_logits_stay_finite():
    target = torch.tensor([1.0, 0, 1, 1, 0])
    functions = [F.logsigmoid, lambda x: F.binary_cross_entropy_with_logits(x, target)]
    check(each(functions), *(leaf([-200, -20, 0, 20, 200]) for _ in functions))


def test_sigmoid_is_right_far_out_in_its_tail():
    check(lambda x: torch.sigmoid(x).log(), leaf([-60, -20, -15, 0, 15]))


def test_small_constants_are_kept():
    wrapped, eager = pair(lambda x: (x + 1e-8, x * 0.999995))
    x = torch.tensor([0.0, 1.0])
    assert all(map(torch.equal, wrapped(x), eager(x)))


def test_a_zero_bias_still_trains():
    model = nn.Linear(3, 2)
    nn.init.zeros_(model.bias)
    check(model, rand(4, 3))


def test_optional_outputs_reach_their_gradients():
    check(nn.Sequential(nn.MaxPool2d(2), nn.LayerNorm(3)), rand(2, 2, 6, 6))


def test_sizes_in_either_order_are_equal():
    wrapped, eager = pair(lambda x: x.flatten() * x.T.flatten())
    for shape in ((2, 3), (4, 5), (3, 7)):
        compare(wrapped, eager, rand(*shape))


def test_no_update_to_a_repeated_index_is_lost():
    index, threads = torch.zeros(50_000, dtype=torch.long), torch.get_num_threads()

    def function(x, table):
        return torch.zeros(2).index_put((index,), x, accumulate=True), table[index].sum()

    torch.set_num_threads(2)
    try:
        table = rand(2)
        total, picked = ortgrad.ORTModule(Lambda(function), fallback="never")(index + 1.0, table)
        picked.backward()
    finally:
        torch.set_num_threads(threads)
    assert total.tolist() == table.grad.tolist() == [50_000, 0]


@pytest.mark.parametrize("p", [0.3, 0.001, 0.999])
@pytest.mark.usefixtures("either_kernels")
def test_dropout(p):
    model = ortgrad.ORTModule(
        Lambda(lambda x: (F.dropout(x, p), F.dropout(x, p))), fallback="never"
    )
    x = torch.ones(200_001, requires_grad=True)
    torch.manual_seed(5)
    first, second = model(x)
    later, _ = model(x)
    assert not torch.equal(first, second)
    assert not torch.equal(first, later)
    assert abs((first == 0).double().mean() - p) < 5 * math.sqrt(p * (1 - p) / len(x))
    assert_same(first.unique(), torch.tensor([0, 1 / (1 - p)]))
    first.sum().backward()
    assert torch.equal(x.grad, first)
    torch.manual_seed(5)
    assert torch.equal(model(x)[0], first)


@pytest.mark.usefixtures("either_kernels")
def test_dropout_acts_without_gradients_and_only_in_training():
    model, x = ortgrad.ORTModule(nn.Dropout(0.5), fallback="never"), torch.ones(100)
    with torch.no_grad():
        assert not model(x).all()
    assert torch.equal(model.eval()(x), x)


def test_other_random_numbers_are_eager_s_own():
    def function(x):
        noise = torch.empty_like(x).bernoulli_(0.5) + torch.empty_like(x).bernoulli_(0.5)
        return x * torch.randn_like(x) + torch.rand(3) + noise, F.dropout1d(x, 0.5)

    check(function, rand(6, 3))


def test_a_residual_layer_norm_keeps_its_statistics():
    norm = nn.LayerNorm(8)
    check(lambda x, skip: norm(x + skip), rand(2, 3, 8), rand(2, 3, 8))


def test_a_later_call_leaves_earlier_results_alone():
    model = ortgrad.ORTModule(Lambda(torch.exp), fallback="never")
    inputs = [rand(2000) for _ in range(3)]
    assert_same([model(x) for x in inputs], [x.exp() for x in inputs])


def test_strides_are_followed():
    wrapped, eager = pair(nn.Linear(4, 3))
    for x in (torch.randn(4, 5).T, torch.randn(5, 8)[:, ::2], torch.randn(4).expand(5, 4)):
        assert_same(wrapped(x), eager(x))
    x = rand(5, 4)
    assert_same(*(torch.autograd.grad(model(x).T.sum(), x) for model in (wrapped, eager)))


def test_updated_weights_are_used():
    wrapped, eager = pair(nn.Linear(64, 64))
    for _ in range(2):
        compare(wrapped, eager, rand(300, 64))
        for parameter in (*wrapped.parameters(), *eager.parameters()):
            parameter.data.mul_(-2)


def test_float64_is_exact():
    check(nn.Sequential(nn.Linear(3, 4), nn.Tanh()).double(), rand(2, 3, dtype=torch.float64))
    check(nn.Conv1d(2, 2, 3).double(), rand(1, 2, 5, dtype=torch.float64))


@pytest.mark.usefixtures("standard_kernels")
def test_float64_with_no_kernel_falls_back():
    check(nn.Sequential(nn.Linear(3, 4), nn.Tanh()).double(), rand(2, 3, dtype=torch.float64))
    with pytest.warns(ortgrad.FallbackWarning, match="conv1d.*double"):
        check(nn.Conv1d(2, 2, 3).double(), rand(1, 2, 5, dtype=torch.float64), fallback="warn")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_computed_in_float32(dtype):
    wrapped, eager = pair(lambda x: x * 3 + x)
    x = rand(5, dtype=dtype)
    assert torch.equal(wrapped(x), eager(x))
