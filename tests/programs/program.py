"""A program as Python source, with its inputs for several calls, and its comparison with eager."""

import dataclasses
import functools

import torch
from torch.utils._pytree import tree_flatten_with_path, tree_leaves

import ortgrad
from tests.eager_check import Lambda, tolerances
from tests.rounding import largest, noise

CALLS = 3


@dataclasses.dataclass(frozen=True)
class Input:
    name: str
    shapes: tuple  # One for each call.
    dtype: torch.dtype
    requires_grad: bool = False
    bounds: tuple = ()  # For indices: the length that they point into, in each call.

    def draw(self, call, generator):
        shape = self.shapes[call]
        if self.bounds:
            return torch.randint(max(self.bounds[call], 1), shape, generator=generator)
        x = torch.randn(shape, generator=generator, dtype=torch.float64)
        return x.to(self.dtype).requires_grad_(self.requires_grad)

    def __str__(self):
        kind = str(self.dtype).removeprefix("torch.") + ", requires grad" * self.requires_grad
        shapes = dict.fromkeys(self.shapes) if len(set(self.shapes)) == 1 else self.shapes
        return f"{self.name}: {kind}, {' then '.join(str(list(shape)) for shape in shapes)}"


@dataclasses.dataclass(frozen=True)
class Program:
    seed: int
    order: int  # How many times it is differentiated.
    inputs: tuple = ()
    lines: tuple = ()
    results: tuple = ()

    def __str__(self):
        head = f"def program({', '.join(x.name for x in self.inputs)}):"
        body = [*(f"# {x}" for x in self.inputs), *self.lines]
        body.append(f"return [{', '.join(self.results)}]")
        return "\n    ".join([f"# seed {self.seed}, derivatives: {self.order}\n{head}", *body])

    @functools.cached_property
    def function(self):
        scope = {"torch": torch, "F": torch.nn.functional}
        exec(compile(str(self), f"<program {self.seed}>", "exec"), scope)
        return scope["program"]

    def arguments(self, call):
        generator = torch.Generator().manual_seed(self.seed * CALLS + call)
        return [x.draw(call, generator) for x in self.inputs]

    def forward(self, call):
        return self.function(*self.arguments(call))

    def run(self, call, function=None):
        """The results, the inputs as it leaves them, and the derivatives for seeded cotangents."""
        arguments = self.arguments(call)
        latest = (function or self.function)(*arguments)
        found = {"result": latest, "input": arguments}
        wrt = [x for x in arguments if x.requires_grad]
        for order in range(1, self.order + 1):
            latest = found[f"derivative {order}"] = _gradients(latest, wrt, order < self.order)
        return found

    def check(self):
        wrapped = ortgrad.ORTModule(Lambda(self.function), fallback="never")
        for call in range(CALLS):
            try:
                self._compare(self.run(call, wrapped), call)
            except Exception as error:
                raise AssertionError(f"In call {call}: {error}\n\n{self}") from error

    def _compare(self, actual, call):
        expected = tree_flatten_with_path(self.run(call))[0]
        measured = functools.cache(lambda: noise(lambda: self.run(call), count=16))
        for position, (a, (path, b)) in enumerate(zip(tree_leaves(actual), expected, strict=True)):
            name = f"{path[0].key}, tensor {path[1].idx}: "
            rtol, atol = tolerances(b.dtype) if b.is_floating_point() else (0, 0)
            close = functools.partial(torch.testing.assert_close, a, b, rtol=rtol, msg=name.__add__)
            try:
                close(atol=atol * largest(b))
            except AssertionError:
                close(atol=atol * largest(b) + measured()[position])


def _gradients(outputs, wrt, create_graph):
    # Each output has a seed of its own, since a constant gradient may or may not require grad.
    live = {i: y for i, y in enumerate(outputs) if y.requires_grad}
    if not (live and wrt):
        return [torch.zeros_like(x) for x in wrt]
    cotangents = [
        torch.randn(y.shape, generator=torch.Generator().manual_seed(i)).to(y.dtype)
        for i, y in live.items()
    ]
    settings = {"create_graph": create_graph, "materialize_grads": True}
    return list(torch.autograd.grad(list(live.values()), wrt, cotangents, **settings))
