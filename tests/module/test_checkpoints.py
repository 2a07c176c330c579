"""Checkpoints inside and around the wrapper run as often, and as far, as they do in eager."""

import contextlib
import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential, set_checkpoint_early_stop

import ortgrad
from ortgrad.module.backend import torch_compile_backend
from tests.eager_check import assert_same, compare, pair, rand, step

pytestmark = [
    pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad"),
    pytest.mark.usefixtures("standard_kernels"),  # Standard kernels compile faster.
]
reentrant = functools.partial(checkpoint, use_reentrant=True)
stopping = functools.partial(checkpoint, use_reentrant=False)
complete = functools.partial(checkpoint, use_reentrant=False, early_stop=False)
KINDS = {"reentrant": reentrant, "stopping": stopping, "complete": complete}
each_kind = pytest.mark.parametrize("run", KINDS.values(), ids=KINDS)
both_kinds = pytest.mark.parametrize("run", [reentrant, stopping], ids=["reentrant", "stopping"])


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.norm = function, nn.BatchNorm1d(3)
        self.a, self.b = nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False)
        self.calls, self.log = 0, []
        self.register_buffer("before", torch.ones(3))
        self.register_buffer("after", torch.ones(3))

    def forward(self, *args):
        return self.function(self, *args)


def same(function, x=None, around=None, fallback="never"):
    x = rand(5, 3) if x is None else x
    wrapped, eager = pair(Net(function), fallback)
    if around:
        wrapped, eager = (Around(model, around) for model in (wrapped, eager))
    for _ in range(2):
        compare(wrapped, eager, x)


class Around(nn.Module):
    def __init__(self, model, run):
        super().__init__()
        self.model, self.run = model, run

    def forward(self, x):
        return self.run(self.model, x)


def inside(run, body):
    return lambda m, x: run(functools.partial(body, m), x)


def edits(m, x):
    m.before.add_(1)
    y = m.norm(m.a(x)).tanh()
    m.after.add_(y.detach().mean(0))
    return y + 1


def ends_in_norm(m, x):
    return m.norm(m.a(x))


def saves_nothing(m, x):
    m.before.add_(1)
    return x + 1


def saves_only_in_eager(m, x):
    m.before.add_(1)
    return x * torch.full_like(x, 2)


def saves_only_here(m, x):
    m.before.add_(1)
    return torch.cat([x, x]).mean(0).expand(4, 3) + 1


def reads_what_it_edits(m, x):
    m.before.mul_(2)
    return (m.a(x) * m.before.clone()).sin()


def edits_without_gradients(m, x):
    y = m.a(x)
    with torch.no_grad():
        m.before.add_(y.mean(0))
    return y.sin()


def edits_twice(m, x):
    m.before.add_(1)
    y = m.a(x).sin()
    m.before.mul_(3)
    return y


def edits_under_autograd(m, x):
    m.before.add_(x.mean(0))
    return m.a(x).sin()


BODIES = [ends_in_norm, saves_nothing, saves_only_in_eager, saves_only_here, reads_what_it_edits]
BODIES += [edits_without_gradients]


@each_kind
@pytest.mark.parametrize("needs_grad", [True, False])
def test_statistics_buffers_and_missing_gradients(run, needs_grad):
    x = rand(5, 3).requires_grad_(needs_grad)
    same(lambda m, x: m.b(run(functools.partial(edits, m), x)), x)
    same(edits, x, around=run)


@pytest.mark.parametrize("body", BODIES)
def test_the_second_run_stops_where_eager_stops(body):
    same(inside(stopping, body))
    same(body, around=stopping)


@pytest.mark.parametrize("body", [reads_what_it_edits, edits_without_gradients, edits_twice])
def test_a_reentrant_second_run_is_whole(body):
    same(inside(reentrant, body))


def test_a_buffer_that_is_edited_on_both_sides_of_the_stop():
    with pytest.warns(ortgrad.FallbackWarning, match="between two of its edits"):
        same(inside(stopping, edits_twice), fallback="warn")
    with pytest.raises(ortgrad.UnsupportedError, match="between two of its edits"):
        same(edits_twice, around=stopping)


def test_a_buffer_that_is_edited_under_autograd():
    x = rand(5, 3)
    wrapped, eager = (Around(model, stopping) for model in pair(Net(edits_under_autograd)))
    assert_same(step(wrapped, [x], {}), step(eager, [x], {}))


def test_early_stop_can_be_turned_off_later():
    wrapped, eager = pair(Net(inside(stopping, edits)))
    for stops in (True, False):
        with set_checkpoint_early_stop(stops):
            compare(wrapped, eager, rand(5, 3))


@both_kinds
@pytest.mark.parametrize("inner", [reentrant, stopping], ids=["reentrant", "stopping"])
@pytest.mark.sampled(2)
def test_nested(run, inner):
    def body(m, x):
        y = inner(functools.partial(edits, m), x.sin())
        m.before.mul_(2)
        return y

    same(inside(run, body))
    same(body, around=run)


@pytest.mark.parametrize("is_reentrant", [True, False])
def test_sequential(is_reentrant):
    def forward(m, x):
        layers = [m.a, m.norm, torch.tanh, m.norm, m.b]
        return checkpoint_sequential(layers, 3, x, use_reentrant=is_reentrant)

    same(forward)


@both_kinds
def test_an_unused_result(run):
    """Only a reentrant checkpoint gives zeros to the parameters behind it."""
    same(lambda m, x: run(lambda x: (m.a(x), None, m.b(x), x.argmax()), x)[0])


def test_an_argument_that_is_returned_stays_apart_from_the_result():
    def forward(m, x):
        h = m.a(x)
        reentrant(lambda y: (m.norm(y), y), h)
        return h.sin(), reentrant(lambda y: (m.b(y), y), x)[1]

    same(forward)


def test_no_second_run_for_a_result_that_needs_no_saved_tensor():
    def body(m, x):
        return m.norm(x), x + 1

    same(lambda m, x: stopping(body, m, x)[1])
    same(body, around=lambda model, x: stopping(model, x)[1])


def test_an_unused_argument_gives_a_reentrant_checkpoint_its_gradients():
    def forward(m, x):
        return reentrant(lambda x, _: m.a(x), x, m.b.weight)

    same(forward, torch.randn(5, 3))
    same(inside(stopping, forward), torch.randn(5, 3))


@pytest.mark.parametrize("needs_grad", [True, False])
def test_a_reentrant_checkpoint_closes_over_a_computed_tensor(needs_grad):
    def forward(m, x):
        y, scale = x.sin(), m.b.weight.exp().sum(0)
        y = reentrant(lambda y: m.a(y) * scale, y)
        return y * 2 if y.requires_grad else y

    same(forward, rand(5, 3).requires_grad_(needs_grad))


@both_kinds
def test_only_arguments_are_checked_for_edits(run):
    x, gradients = rand(5, 3), []
    for model in pair(Net(lambda m, x: run(lambda h: m.a(h * m.before).sin(), x))):
        y = model(x)
        with torch.no_grad():
            model.before.add_(1)
            model.a.weight.mul_(2)
        y.sum().backward()
        gradients.append(model.a.weight.grad)
        y = model(edited := x.clone())
        edited.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            y.sum().backward()
    assert_same(*gradients)


@both_kinds
def test_sizes_that_vary(run):
    wrapped, eager = pair(Net(lambda m, x: run(lambda y, n: edits(m, y) / n, x, len(x))))
    for size in (4, 5, 6):
        compare(wrapped, eager, rand(size, 3))


def test_a_second_run_finds_the_graph_of_the_first():
    """Between the two runs, another size compiles a graph that would accept this size too."""

    def body(m, x):
        return (m.norm(m.a(x)).flatten().softmax(0) * x.flatten()).mean()

    same(body, around=lambda model, x: stopping(model, x) + stopping(model, x[:4]))


@both_kinds
def test_the_backend_of_torch_compile(run):
    model, eager = Net(inside(run, edits)), Net(inside(run, edits))
    model.compile(backend="ortgrad", fullgraph=True, options={"fallback": "never"})
    compare(model, eager, rand(5, 3))


def test_behind_a_backend_of_the_users_own_it_warns_and_replays_dropout():
    def forward(x):
        return stopping(lambda y: nn.functional.dropout(y).square(), x)

    x = torch.ones(100, requires_grad=True)
    with pytest.warns(ortgrad.FallbackWarning, match="second run may differ"):
        y = torch.compile(forward, backend=lambda *args: torch_compile_backend(*args))(x)
    y.sum().backward()
    assert_same(x.grad, 2 * y)


def test_other_backends_get_dynamos_own_node():
    graphs = []

    def backend(module, _):
        graphs.append(module.code)
        return module.forward

    torch.compile(lambda x: reentrant(torch.sin, x), backend=backend, fullgraph=True)(rand(2))
    assert "tag_activation_checkpoint" in graphs[0]


@both_kinds
@pytest.mark.parametrize("preserves", [True, False])
def test_dropout_is_drawn_again_only_if_the_state_is_not_preserved(run, preserves):
    def forward(x):
        return run(lambda y: nn.functional.dropout(y).square(), x, preserve_rng_state=preserves)

    x = torch.ones(200, requires_grad=True)
    y = pair(forward)[0](x)
    y.sum().backward()
    assert torch.equal(x.grad, 2 * y) == preserves


def _by_grad_mode(m, x):
    if not torch.is_grad_enabled():
        m.before.add_(1)
    return m.a(x)


def _with_context(m, x):
    @contextlib.contextmanager
    def frozen():
        m.norm.momentum = 0.0
        try:
            yield
        finally:
            m.norm.momentum = 0.1

    return stopping(m.norm, x, context_fn=lambda: (contextlib.nullcontext(), frozen()))


def _without_early_stop(m, x):
    with set_checkpoint_early_stop(False):
        return stopping(edits, m, x)


def _counts_in_python(m, x):
    m.before = m.before + 1
    return m.a(x).sin()


def _counts_calls(m, x):
    m.calls += 1
    return m.a(x).sin()


def _logs(m, x):
    m.log.extend([1])
    return m.a(x).sin()


def _scales_for_a_while(m, x):
    outer, m.calls = m.calls, 3
    try:
        return m.a(x).sin() * m.calls
    finally:
        m.calls = outer


def _marks(m, x):
    m.busy = True
    m.log.clear()
    return m.a(x).sin()


@both_kinds
@pytest.mark.parametrize("body", [_scales_for_a_while, _marks])
def test_a_change_of_python_state_that_a_repeat_would_not_alter(run, body):
    wrapped, eager = pair(Net(inside(run, body)))
    for _ in range(2):
        compare(wrapped, eager, rand(5, 3))
    assert (wrapped.calls, hasattr(wrapped, "busy")) == (eager.calls, hasattr(eager, "busy"))


def test_tensors_that_leave_by_an_attribute_or_a_new_list_have_their_gradients():
    def forward(m, x):
        found = []

        def inner(y):
            m.hidden = m.a(y).tanh()
            found.append(m.hidden.square().sum())
            return m.b(m.hidden)

        y = stopping(lambda y: stopping(inner, y.cos()).sin(), x)
        return y, m.hidden * 2, found[0]

    wrapped, eager = pair(Net(forward))
    for rows in (5, 6, 7):
        assert_same(*(step(model, [torch.ones(rows, 3)], {}) for model in (wrapped, eager)))


@both_kinds
@pytest.mark.parametrize("body", [_counts_calls, _logs])
def test_a_change_that_the_second_run_repeats_is_left_to_pytorch(run, body):
    wrapped, eager = pair(Net(inside(run, body)), "warn")
    with pytest.warns(ortgrad.FallbackWarning, match="would change"):
        compare(wrapped, eager, rand(5, 3))
    assert (wrapped.calls, wrapped.log) == (eager.calls, eager.log)


@pytest.mark.parametrize(
    "forward",
    [
        inside(reentrant, _by_grad_mode),
        lambda m, x: reentrant(lambda y: [m.a(y)], x),
        lambda m, x: reentrant(lambda y: (m.a(y), y.detach() + 1), x),
        _with_context,
        _without_early_stop,
        inside(stopping, _counts_in_python),
    ],
    ids=["grad mode", "list", "constant", "context", "early stop", "assignment"],
)
def test_what_one_graph_cannot_do_runs_in_pytorch(forward):
    with pytest.raises(ortgrad.UnsupportedError):
        same(forward)
    with pytest.warns(ortgrad.FallbackWarning):
        same(forward, fallback="warn")
