import onnx_ir as ir
import pytest

import ortgrad
from ortgrad.graph import walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import same_shape, tensor
from ortgrad.passes.simplify import simplify


def start(*shapes):
    given = [tensor(f"x{i}", ir.DataType.DOUBLE, shape) for i, shape in enumerate(shapes)]
    return Builder(ir.Graph(given, (), nodes=(), opset_imports={"": 20}, name="test")), *given


def test_misspellings_are_refused():
    op, x = start([2])
    with pytest.raises(ortgrad.OrtgradError, match="Did you mean Sigmoid"):
        op.Sigmod(x)
    with pytest.raises(ortgrad.OrtgradError, match="no attribute 'axes'"):
        op.Softmax(x, axes=0)


def test_a_number_takes_the_other_operand_s_type_at_full_precision():
    op, x = start([2])
    assert op.Mul(0.1, x).producer().inputs[0].const_value.numpy() == 0.1


def test_symbolic_sizes_survive_a_reshape_and_compare_in_any_order():
    op, x, y = start(["a", "b"], ["b", "a"])
    a, b = op.sizes(x)
    assert same_shape(op.Reshape(x, [a * b]), op.Reshape(y, [-1]))


def test_unknown_sizes_are_not_taken_for_equal():
    op, x, y = start(["a"], ["b"])
    total = op.Add(x, y)
    assert not same_shape(total, x)
    assert not same_shape(total, y)
    assert not same_shape(op.NonZero(x), op.NonZero(y))


def test_two_builders_share_a_graph():
    op, x = start([2])
    Builder(op.graph).Add(op.Mul(x, 2), 3)
    names = [value.name for node in op.graph for value in node.outputs]
    assert len(set(names)) == len(names)


def test_a_cut_through_a_node_defines_each_name_once():
    op, x = start([4])
    left, right = op.Split(x, [2, 2], _outputs=2)
    cut = walk.extract(op.graph, [x, left], [op.Add(left, right)])
    names = [value.name for value in (*cut.inputs, *(v for node in cut for v in node.outputs))]
    assert len(set(names)) == len(names)


def test_random_nodes_are_neither_merged_nor_folded():
    op, _ = start([2])
    op.graph.outputs.append(op.Sub(*(op.Bernoulli(op.const([0.5, 0.5])) for _ in range(2))))
    simplify(op.graph)
    assert [node.op_type for node in op.graph].count("Bernoulli") == 2


def test_a_split_at_a_size_that_varies_is_not_taken_for_even():
    op, x, y = start(["a", 6], ["b"])
    (a, _), (b,) = op.sizes(x), op.sizes(y)
    first, rest = op.Split(x, [1, a - 1], axis=0, _outputs=2)
    assert first.shape == [1, 6]
    assert same_shape(op.Concat(rest, first, axis=0), x)
    left, right = op.Split(x, [b, 6 - b], axis=1, _outputs=2)
    assert left.shape[1] == y.shape[0]
    assert not same_shape(left, right)


def test_a_pad_along_axes_that_vary_has_unknown_sizes():
    op, x, y = start([2, 2], [2])
    padded = op.Pad(x, [1, 0, 0, 0], None, op.Cast(y, to=ir.DataType.INT64))
    assert not any(isinstance(size, int) for size in padded.shape)
