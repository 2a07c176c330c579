"""Race the training build's gradient kernels with ours: `python -m benchmarks.fused_kernels`.

Each graph is one operator, forward and backward. `targets/training_kernels.py` has the winners.
"""

import functools
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from rich.console import Console
from rich.table import Table

import ortgrad.gradients  # noqa: F401
from benchmarks.timing import race
from ortgrad.autodiff.sweep import backward
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import MICROSOFT
from ortgrad.graph.values import OPSET, tensor
from ortgrad.ops.activations import silu
from ortgrad.runtime.ort import is_training_build
from ortgrad.targets import training_kernels
from ortgrad.targets.base import Role
from ortgrad.targets.cpu.target import StandardCpu

CPU = torch.device("cpu")
WIDTHS = (16, 256, 1024)
WINDOW = {"kernel_shape": [3, 3], "pads": [1] * 4}


class Case(NamedTuple):
    shapes: Any  # From a width to the shape of each input.
    forward: Any  # From `op` and the inputs to the outputs, in a list.
    operands: Any  # From the cotangent, the inputs and the outputs to what the kernel takes.
    settings: dict[str, Any]


def _pointwise(op_type: str, *, from_output: bool, **settings: Any) -> Case:
    def forward(op: Builder, x: ir.Value) -> list[ir.Value]:
        return [silu(op, x) if op_type == "Silu" else op.emit(op_type, x)]

    return Case(
        lambda n: [(n, n)], forward, lambda dy, x, y: (dy, y if from_output else x), settings
    )


CASES = {
    "SigmoidGrad": _pointwise("Sigmoid", from_output=True),
    "TanhGrad": _pointwise("Tanh", from_output=True),
    "QuickGeluGrad": _pointwise("Silu", from_output=False, alpha=1.0),
    "SoftmaxGrad_13": _pointwise("Softmax", from_output=True, axis=1),
    "LogSoftmaxGrad_13": _pointwise("LogSoftmax", from_output=True, axis=1),
    "ReluGrad": _pointwise("Relu", from_output=True),
    "GeluGrad": _pointwise("Gelu", from_output=False),
    "LayerNormalizationGrad": Case(
        lambda n: [(n, n), (n,), (n,)],
        lambda op, *x: op.LayerNormalization(*x, _outputs=3),
        lambda dy, x, scale, bias, y, *statistics: (dy, x, scale, *statistics),
        {},
    ),
    "ConvGrad": Case(
        lambda n: [(n // 16, 32, 16, 16), (32, 32, 3, 3)],
        lambda op, x, w: [op.Conv(x, w, **WINDOW)],
        lambda dy, x, w, y: (dy, x, w),
        WINDOW,
    ),
}


def step(name: str, width: int, fused: bool) -> Any:
    case, shapes = CASES[name], CASES[name].shapes(width)
    xs = [tensor(f"x{i}", ir.DataType.FLOAT, shape) for i, shape in enumerate(shapes)]
    dy = tensor("dy", ir.DataType.FLOAT, shapes[0])
    op = Builder(ir.Graph([*xs, dy], [], nodes=[], opset_imports={"": OPSET}, name=name))
    ys = case.forward(op, *xs)
    if fused:
        node = op.node(name, case.operands(dy, *xs, *ys), case.settings, MICROSOFT, len(xs))
        for dx, x in zip(gradients := node.outputs, xs, strict=True):
            dx.type, dx.shape = x.type, x.shape
    else:
        gradients = backward(op, [(ys[0], dy)], xs)
    op.graph.outputs.extend(map(op.Identity, (ys[0], *gradients)))
    target = StandardCpu()
    session = target.open(target.compile(op.graph, Role.STEP), [CPU] * (1 + len(xs)))
    torch.manual_seed(0)
    return functools.partial(session.run, [torch.randn(shape) for shape in (*shapes, shapes[0])])


def main() -> None:
    if not is_training_build():
        raise SystemExit("This needs onnxruntime-training: run `nox -s training`.")
    training_kernels.RULES.clear()
    title = "Speed with the kernel, as a multiple of the speed without"
    table = Table("kernel", *(f"width {width}" for width in WIDTHS), title=title)
    for name in CASES:
        ratios = []
        for width in WIDTHS:
            steps = {"ours": step(name, width, False), "fused": step(name, width, True)}
            for ours, fused in zip(steps["ours"](), steps["fused"](), strict=True):
                assert (ours - fused).norm() <= 1e-4 * ours.norm(), f"{name} differs"
            ratios.append(race(steps, 9, CPU)[1]["fused"])
        table.add_row(name, *(f"{ratio:.2f}" for ratio in ratios))
    Console().print(table)


if __name__ == "__main__":
    main()
