"""Results whose sizes depend on the data."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ortgrad
from tests.eager_check import assert_same, compare, heavy_operators, pair, rand


def assigned(x, n):
    y = x * 2
    y[n > 1] = x[n > 1].sin()
    y[:, x[0] > 0] += x[:, x[0] > 0].square()
    return y


def assigned_beside_an_index(x, n):
    y = x * 2
    y[n > 0, n[n > 0]] = 1.0
    return y


CASES = {
    "rows": lambda x, n: x[n > 1].sin() @ x.t(),
    "elements": lambda x, n: x.exp()[x > 0],
    "one mask twice": lambda x, n: F.cross_entropy(x[(m := n > 0)], n[m], reduction="sum"),
    "after a slice": lambda x, n: x[None][..., 1:, x[0] > 0] * 2,
    "twice in a row": lambda x, n: (y := x[n > 0])[y[:, 0] > 0].cos(),
    "beside an index": lambda x, n: x[n > 0, n[n > 0]],
    "nonzero": lambda x, n: (x.relu().nonzero(), x[torch.nonzero(n, as_tuple=True)]),
    "where": lambda x, n: (x[torch.where(x > 0)], n.argwhere()),
    "masked_select": lambda x, n: x.masked_select(n[:, None] > 1),
    "repeats": lambda x, n: (x.repeat_interleave(n, 0), torch.repeat_interleave(n)),
    "bincount": lambda x, n: (n.bincount(minlength=2), torch.bincount(n, x[:, 0].detach())),
    "unique": lambda x, n: (n.unique(), *torch.unique(n, return_inverse=True, return_counts=True)),
    "runs": lambda x, n: torch.unique_consecutive(n, return_inverse=True, return_counts=True),
    "one_hot": lambda x, n: F.one_hot(n).float().t() @ x,
    "assigned": assigned,
    "assigned beside an index": assigned_beside_an_index,
}


@pytest.mark.parametrize("function", CASES.values(), ids=CASES)
@pytest.mark.sampled(6)
def test_any_count_from_none_to_all(function):
    wrapped, eager = pair(function)
    for numbers in ([2, 0, 3, 3, 1], [0, 0, 0, 0, 0], [0, 2, 0, 0, 0], [2, 3, 2, 2, 3]):
        compare(wrapped, eager, rand(5, 4), torch.tensor(numbers))
    assert len(wrapped.report().graphs) == 1


@pytest.mark.parametrize(
    "function",
    [lambda x, n: x.repeat_interleave(n - 1, 0), lambda x, n: (n - 1).bincount()],
    ids=["repeats", "bincount"],
)
def test_a_negative_count_is_eager_s_error(function):
    with pytest.raises(RuntimeError, match="negative"):
        pair(function)[0](rand(3, 2), torch.tensor([3, 0, 2]))


def test_assigning_too_few_values_is_eager_s_error():
    def function(x, values):
        return x.index_put([x > 0], values)

    with pytest.raises(RuntimeError, match="shape mismatch"):
        pair(function)[0](torch.ones(3), torch.ones(2))


class GCN(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(5, 8), nn.Linear(8, 3)])

    def forward(self, x, edges, labels, known):
        loops = torch.arange(len(x)).repeat(2, 1)
        source, target = torch.cat([edges[:, edges[0] != edges[1]], loops], 1)
        scale = x.new_zeros(len(x)).scatter_add(0, target, x.new_ones(target.shape)).rsqrt()
        weights = (scale[source] * scale[target])[:, None]
        for layer in self.layers:
            x = layer(x.relu())
            x = torch.zeros_like(x).index_add(0, target, x[source] * weights)
        return F.cross_entropy(x[known], labels[known])


def test_a_graph_network_at_three_sizes():
    wrapped, eager = pair(GCN())
    for nodes, edges in [(9, 20), (12, 31), (30, 77)]:
        given = torch.randint(nodes, (2, edges)), torch.randint(3, (nodes,))
        args = rand(nodes, 5), *given, torch.arange(nodes) % 3 > 0
        compare(wrapped, eager, *args)
    assert len(wrapped.report().graphs) == 2
    assert not heavy_operators(wrapped, *args)


def test_a_graph_network_in_train_step():
    ours, eager = (model := GCN()), copy.deepcopy(model)
    step = ortgrad.TrainStep(ours, torch.optim.SGD(ours.parameters(), 0.1), kernels="standard")
    optimizer = torch.optim.SGD(eager.parameters(), 0.1)
    for known in (3, 5):
        given = torch.randint(9, (2, 20)), torch.randint(3, (9,)), torch.arange(9) < known
        step(x := torch.randn(9, 5), *given)
        optimizer.zero_grad()
        eager(x, *given).backward()
        optimizer.step()
    assert_same(ours.state_dict(), eager.state_dict())
