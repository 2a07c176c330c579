"""Random graphs against eager: broadcasts, axes of length 0 and 1, scalars, fan-out, symbols."""

import functools
import random

import pytest
import torch

from tests.eager_check import compare, pair, rand

# Each takes a tensor and two of its axes.
UNARY = [
    lambda t, a, b: t.tanh(),
    lambda t, a, b: t.sigmoid() if a > b else t.relu(),
    lambda t, a, b: t.sum(a, keepdim=a > b),
    lambda t, a, b: t.softmax(a),
    lambda t, a, b: t.cumsum(a),
    lambda t, a, b: t.transpose(a, b) * 0.5,
    lambda t, a, b: t.unsqueeze(a) + 1,
    lambda t, a, b: t.flatten().flip(0).reshape(t.shape),
    lambda t, a, b: torch.stack([t, t.detach()], a).mean(a),
    lambda t, a, b: t[..., 1:].sin() if t.dim() else t.sin(),
    lambda t, a, b: t @ t.mT if t.dim() > 1 else t * t,
]
BINARY = [
    torch.add, torch.sub, torch.mul, torch.maximum, lambda a, b: a / (b * b + 1),
    lambda a, b: torch.where(a > 0, a, b),
]  # fmt: skip


def fits(a, b):
    """Whether two tensors broadcast, and do so for every value of the symbolic sizes."""
    return all(p == q or 1 in (p, q) for p, q in zip(a.shape[::-1], b.shape[::-1], strict=False))


def draw_program(rng):
    """Input shapes, and steps that each add one value to a list of values."""
    full = [
        rng.choice(["n", "m", 2, 3, 1, 0] if rng.random() < 0.3 else ["n", "m", 3])
        for _ in range(3)
    ]
    shapes = [[rng.choice([d, d, 1]) for d in full[rng.randint(0, 3) :]] for _ in range(3)]
    values = [torch.zeros(shape) for shape in sized(shapes, 11, 17)]
    steps = []
    while len(steps) < 10:
        i, j = rng.randrange(len(values)), rng.randrange(len(values))
        if rng.random() < 0.5 and values[i].dim() < 5:
            span = max(values[i].dim(), 1)
            axes = {name: rng.randrange(-span, span) for name in "ab"}
            steps.append((functools.partial(rng.choice(UNARY), **axes), [i]))
        elif fits(values[i], values[j]):
            steps.append((rng.choice(BINARY), [i, j]))
        else:
            continue
        values.append(steps[-1][0](*(values[k] for k in steps[-1][1])))
    return shapes, steps


def sized(shapes, n, m):
    return [[{"n": n, "m": m}.get(d, d) for d in shape] for shape in shapes]


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs(seed):
    rng = random.Random(seed)
    programs = [draw_program(rng) for _ in range(3)]

    def function(*inputs):
        results = []
        for number, (_, steps) in enumerate(programs):
            values = list(inputs[3 * number : 3 * number + 3])
            for step, operands in steps:
                values.append(step(*[values[i] for i in operands]))
            results += values[-4:]
        return results

    torch.manual_seed(seed)
    wrapped, eager = pair(function)
    for n, m in ((4, 5), (6, 7), (9, 8)):
        shapes = [shape for program, _ in programs for shape in sized(program, n, m)]
        compare(wrapped, eager, *(rand(*shape) for shape in shapes))
