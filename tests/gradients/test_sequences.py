import numpy as np
import pytest
from onnxruntime import InferenceSession

import ortgrad
from tests.onnx_check import ints, normal, run
from tests.text_models import check_text, parse

X, W = normal(3, 4, dtype=np.float64), normal(2, 4, dtype=np.float64)


@pytest.mark.parametrize(
    ("split", "settings"),
    [
        (None, "axis = -1, keepdims = 0"),
        (None, "axis = 0"),
        (np.array(1), "axis = 1, keepdims = 0"),
        (ints(1, 1, 1), "axis = 0, keepdims = 0"),
        (np.array(2), "axis = 1"),
        (np.array(2), "axis = 0"),
        (ints(1, 0, 3), "axis = 1"),
    ],
)
@pytest.mark.sampled(2)
def test_split_and_pick(split, settings):
    text = f"""
    i = Constant<value_int = 0>()  j = Constant<value_int = -1>()
    s = SplitToSequence<{settings}>(x{"" if split is None else ", k"})
    a = SequenceAt(s, i)  b = SequenceAt(s, j)  c = SequenceAt(s, j)  p = Mul(a, b)  y = Mul(p, c)
    """
    if split is not None:
        check_text(text, {"x": X, "k": split}, opset=11)
        shape, data = "[3]" * split.ndim, ", ".join(map(str, split.flat))
        text = f"k = Constant<value = int64{shape} {{{data}}}>() {text}"
    check_text(text, {"x": X})


@pytest.mark.parametrize("position", [None, 0, 1, -1, -2])
@pytest.mark.parametrize("edit", ["SequenceInsert(s, p", "SequenceErase(s"])
@pytest.mark.sampled(3)
def test_insert_and_erase(edit, position):
    text = f"""
    p = Mul(w, w)  q = Sin(x)  s = SequenceConstruct(x, w, q)
    t = {edit}{"" if position is None else ", i"})
    c = ConcatFromSequence<axis = -2>(t)  y = Tanh(c)
    """
    check_text(text, {"x": X, "w": W, "i": np.array(position or 0, np.int32)})


@pytest.mark.parametrize("settings", ["axis = 0", "axis = -1, new_axis = 1"])
def test_results_gathered_by_a_loop(settings):
    text = f"""
    e = SequenceEmpty<dtype = 11>()  rows = SplitToSequence(x)  n = SequenceLength(rows)
    s, last = Loop(n, , e, w) <body = b (int64 i, bool go, seq(double[]) done, double[?,?] h) =>
        (bool more, seq(double[]) longer, double[?,?] g) {{
        more = Identity(go)  v = SequenceAt(rows, i)  p = Mul(h, v)  g = Tanh(p)
        longer = SequenceInsert(done, g) }}>
    c = ConcatFromSequence<{settings}>(s)  y = Sin(c)
    """
    check_text(text, {"x": X, "w": W})


def test_loop_that_reads_its_own_sequence():
    text = """
    e = SequenceConstruct(x)
    s = Loop(n, , e) <body = b (int64 i, bool go, seq(double[]) done) =>
        (bool more, seq(double[]) longer) {
        more = Identity(go)  v = SequenceAt(done, i)  g = Mul(v, x)
        longer = SequenceInsert(done, g) }>
    y = ConcatFromSequence<axis = 1>(s)
    """
    check_text(text, {"x": X, "n": np.array(2)})


@pytest.mark.parametrize("c", [True, False])
def test_sequence_through_if(c):
    text = """
    s = If(c) <then_branch = t () => (seq(double[]) a) { a = SequenceConstruct(x, w) },
               else_branch = e () => (seq(double[]) b) { b = SequenceConstruct(w) }>
    p = ConcatFromSequence<axis = 0>(s)  y = Sin(p)
    """
    check_text(text, {"x": X, "w": W, "c": np.array(c)})


def test_sequence_map():
    text = """
    s = SequenceConstruct(x, w)
    t = SequenceMap(s, v) <body = b (double[?,?] a, double[?] c) => (double[?,?] o) {
        p = Mul(a, c)  o = Tanh(p) }>
    y = ConcatFromSequence<axis = 0>(t)
    """
    check_text(text, {"x": X, "w": W, "v": X[0]})


def test_optional():
    check_text("o = Optional(x)  a = OptionalGetElement(o)  y = Mul(a, x)", {"x": X})


def test_gradient_of_a_sequence_input():
    model = parse("""g (seq(double[?,4]) s, seq(double[?,4]) t) => (double[?,4] y) {
        c = ConcatFromSequence<axis = 0>(s)  y = Mul(c, c) }""")
    dy = normal(5, 4, dtype=np.float64)
    session = InferenceSession(ortgrad.differentiate(model).SerializeToString())
    ds, dt = session.run(["s.grad", "t.grad"], {"s": [X, W], "t": [W], "y.grad": dy})
    np.testing.assert_allclose(np.concatenate(ds), 2 * np.concatenate([X, W]) * dy)
    np.testing.assert_array_equal(dt, [0 * W])


def test_a_sequence_output_is_refused():
    model = parse("g (double[3] x) => (seq(double[3]) y) { y = SequenceConstruct(x) }")
    with pytest.raises(ortgrad.UnsupportedError, match=r"SequenceConstruct.*'y' is a sequence"):
        ortgrad.differentiate(model)


def test_an_optional_that_may_be_empty_is_refused():
    model = parse("""g (optional(double[3]) o, double[3] x) => (double[3] y) {
        c = OptionalHasElement(o)
        y = If(c) <then_branch = t () => (double[3] a) { a = OptionalGetElement(o) },
                   else_branch = e () => (double[3] b) { b = Neg(x) }> }""")
    with pytest.raises(ortgrad.UnsupportedError, match=r"If.*'o' is an Optional"):
        ortgrad.differentiate(model)
    found = run(ortgrad.differentiate(model, wrt="x"), {"x": X[0, :3], "y.grad": X[1, :3]})
    np.testing.assert_array_equal(found["x.grad"], -X[1, :3])
