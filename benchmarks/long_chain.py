"""Time `differentiate` on chains of 2,000 and 20,000 nodes: `python -m benchmarks.long_chain`."""

import itertools
import sys
import time

import onnx
from onnx import TensorProto, helper

import ortgrad

SHORT, LONG, MOST = 2_000, 20_000, 15


def chain(length: int) -> onnx.ModelProto:
    """Element-wise nodes in a row, half of which read one shared weight."""
    kinds = itertools.cycle([("Mul", ["w"]), ("Tanh", []), ("Add", ["w"]), ("Neg", [])])
    nodes = [
        helper.make_node(op_type, [f"v{i}", *others], [f"v{i + 1}"])
        for i, (op_type, others) in zip(range(length), kinds, strict=False)
    ]
    x, w, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 8])
        for name in ("v0", "w", f"v{length}")
    )
    graph = helper.make_graph(nodes, "chain", [x, w], [y])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)])


def seconds(length: int) -> float:
    model = chain(length)
    start = time.perf_counter()
    ortgrad.differentiate(model)
    return time.perf_counter() - start


def main() -> int:
    seconds(8)  # The first call imports the templates.
    short, long = seconds(SHORT), seconds(LONG)
    print(f"{SHORT:,} nodes: {short:.2f} s\n{LONG:,} nodes: {long:.2f} s")
    print(f"ratio: {long / short:.1f} (at most {MOST})")
    return long / short > MOST


if __name__ == "__main__":
    sys.exit(main())
