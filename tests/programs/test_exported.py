"""The random programs as files, in a session with ONNX Runtime's defaults, against eager."""

import functools

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from torch import nn

import ortgrad
from ortgrad.graph.walk import prune
from tests.eager_check import tolerances
from tests.export.hosts import Training, host
from tests.programs.drafting import draw
from tests.programs.program import CALLS
from tests.rounding import largest, noise

QUICK, ALL = 2, 300
SEEDS = [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= QUICK)) for seed in range(ALL)]


def plain(x):
    """NumPy has no bfloat16."""
    return x.float() if x.dtype == torch.bfloat16 else x


class Whole(nn.Module):
    """The program on copies of its inputs, which it may edit."""

    def __init__(self, program):
        super().__init__()
        self.program = program

    def forward(self, xs):
        copies = (x.to(y.dtype, copy=True) for x, y in zip(xs, self.program.inputs, strict=True))
        return [plain(y) for y in self.program.function(*copies)]


class Fitted(nn.Module):
    """The program with its first call's inputs as weights and buffers."""

    def __init__(self, program):
        super().__init__()
        self.whole = Whole(program)
        for i, x in enumerate(arguments(program, 0)):
            if x.requires_grad:
                self.register_parameter(f"x{i}", nn.Parameter(x.detach()))
            else:
                self.register_buffer(f"x{i}", x)

    def forward(self, dys):
        ys = self.whole([getattr(self, f"x{i}") for i in range(len(self.whole.program.inputs))])
        return sum((y * dy).sum().double() for y, dy in zip(ys, dys, strict=True))


def arguments(program, call):
    return [plain(x.detach()).requires_grad_(x.requires_grad) for x in program.arguments(call)]


def in_eager(program, call):
    """The feeds of a gradient file, and what it should give."""
    xs = arguments(program, call)
    ys = Whole(program)(xs)
    seeded = torch.Generator().manual_seed(0)
    dys = [torch.randn(y.shape, generator=seeded).to(y.dtype) for y in ys]
    total = sum((y * dy).sum().double() for y, dy in zip(ys, dys, strict=True))
    wanted = {f"xs.{i}.grad": x for i, x in enumerate(xs) if x.requires_grad}
    if not total.requires_grad:
        return None
    found = torch.autograd.grad(total, list(wanted.values()), materialize_grads=True)
    feeds = {f"xs.{i}": x for i, x in enumerate(xs)}
    feeds |= {f"output.{i}.grad": dy for i, dy in enumerate(dys) if dy.is_floating_point()}
    results = {f"output.{i}": y.detach() for i, y in enumerate(ys)}
    return feeds, results | dict(zip(wanted, found, strict=True)), dys


def compare(actual, program, call, only=""):
    expected = in_eager(program, call)[1]
    measured = functools.cache(lambda: noise(lambda: in_eager(program, call)[1], count=16))
    typed = {f"xs.{i}.grad": x.dtype for i, x in enumerate(program.inputs)}
    typed |= {f"output.{i}": y.dtype for i, y in enumerate(program.forward(call))}
    for position, (name, b) in enumerate(expected.items()):
        if name.startswith(only):
            rtol, atol = tolerances(typed[name]) if b.is_floating_point() else (0, 0)
            told = f"{name}, in call {call}: {{}}\n\n{program}".format
            a = torch.as_tensor(actual[name])
            close = functools.partial(torch.testing.assert_close, a, b, rtol=rtol, msg=told)
            try:
                close(atol=atol * largest(b))
            except AssertionError:
                close(atol=atol * largest(b) + measured()[position])


def varying_axes(program):
    sizes = {
        f"xs.{i}": enumerate(zip(*x.shapes, strict=True)) for i, x in enumerate(program.inputs)
    }
    return {
        name: {axis: "n" + "_".join(map(str, n)) for axis, n in axes if len(set(n)) > 1}
        for name, axes in sizes.items()
    }


def differentiated_again(path, wrt):
    """The file's forward pass alone, through `differentiate`."""
    model = ir.load(path)
    for values in (model.graph.outputs, model.graph.inputs):
        for value in [value for value in values if value.name.endswith(".grad")]:
            values.remove(value)
        prune(model.graph)
    onnx.save(ortgrad.differentiate(ir.to_proto(model), wrt=wrt), path)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_program_s_files(seed, tmp_path):
    program = next(filter(lambda p: in_eager(p, 0), map(draw, range(seed, 10**6, ALL))))
    feeds, _, dys = in_eager(program, 0)
    wrt = [name for name, x in feeds.items() if x.requires_grad]
    path, example = tmp_path / "g.onnx", (arguments(program, 0),)
    export = functools.partial(ortgrad.export_gradients, Whole(program), example, path, wrt=wrt)
    try:
        export(dynamic_axes=varying_axes(program))
        calls = CALLS
    except ortgrad.UnsupportedError as error:
        assert "dynamic_axes" in str(error)
        export()
        calls = 1

    def check_calls():
        run = host(path)
        for call in range(calls):
            try:
                actual = run(in_eager(program, call)[0])
            except Exception as error:
                # A file may refuse other sizes than its example's, and an axis that is now empty.
                shapes = (zip(x.shapes[0], x.shapes[call], strict=True) for x in program.inputs)
                emptied = any(then > now == 0 for pairs in shapes for then, now in pairs)
                assert call and (emptied or "needs" in str(error)), (
                    f"In call {call}: {error}\n\n{program}"
                )
            else:
                compare(actual, program, call)

    check_calls()
    if "detach" not in str(program):  # An ONNX forward graph cannot record a `detach`.
        differentiated_again(path, wrt)
        check_calls()

    # Momentum starts as the gradient, so the state shows it without the update's rounding.
    module = Fitted(program)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.5)
    ortgrad.export_training(module, (dys,), tmp_path, optimizer=optimizer, dynamic_axes={})
    files = Training(tmp_path)
    for _ in range(30):  # In float16, a step that overflows only lowers the loss scale.
        if files.state["optimizer.step"] == 0:
            files.step(**{f"dys.{i}": dy for i, dy in enumerate(dys)})
    assert files.state["optimizer.step"] == 1
    found = {
        f"{name}.grad": files.state.get(
            f"optimizer.x{name[3:]}.momentum_buffer", np.zeros_like(feeds[name].detach())
        )
        for name in wrt
    }
    found = {name: x.astype(feeds[name[:-5]].detach().numpy().dtype) for name, x in found.items()}
    compare(found, program, 0, only="xs.")
