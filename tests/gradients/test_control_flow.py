import numpy as np
import pytest

import ortgrad
from tests.onnx_check import check_model, gradients, normal, run
from tests.text_models import check_text, operators, text_model

X, W, U = (normal(*shape, dtype=np.float64) * 0.7 for shape in [(2, 3), (3, 3), (4, 2, 3)])
YES, NO = np.array(True), np.array(False)
OPSETS = [11, 13, 20, 25]


@pytest.mark.parametrize("opset", OPSETS)
@pytest.mark.parametrize("c", [YES, NO])
@pytest.mark.sampled(3)
def test_if(c, opset):
    text = """
    y, z = If(c) <
        then_branch = t () => (double[?,?] a, double[?,?] b) <double[3] k = {1, 2, 3}> {
            p = MatMul(x, w)  a = Tanh(p)  b = Mul(x, k) },
        else_branch = e () => (double[?,?] f, double[?,?] g) { f = Mul(x, x)  g = Identity(x) }>
    """
    check_text(text, {"c": c, "x": X, "w": W}, "y z", opset=opset)


@pytest.mark.parametrize("c", [YES, NO])
def test_branches_of_different_sizes(c):
    text = """
    p = If(c) <
        then_branch = t () => (double[?,?] a) { a = Mul(x, x) },
        else_branch = e () => (double[?,?] b) { b = ReduceSum(w) }>
    y = Mul(p, x)
    """
    check_text(text, {"c": c, "x": X, "w": W})


def test_the_branch_not_taken_adds_no_nan():
    text = """
    y = If(c) <then_branch = t () => (double[?] a) { a = Sqrt(x) },
               else_branch = e () => (double[?] b) { b = Neg(x) }>
    """
    feeds = {"c": NO, "x": np.array([0.0, -1.0])}
    assert gradients(text_model(text, feeds), feeds, {"y": np.ones(2)})["x.grad"].tolist() == [
        -1,
        -1,
    ]


SCAN = """
y, z = Scan(x, u) <num_scan_inputs = 1, %s body = b (double[?,?] h, double[?,?] v) =>
    (double[?,?] g, double[?,?] o) <double[3] k = {1, 2, 3}> {
    p = MatMul(h, w)  q = Add(p, v)  g = Tanh(q)  r = Mul(g, x)  o = Mul(r, k) }>
"""


@pytest.mark.parametrize("opset", OPSETS)
@pytest.mark.sampled(1)
def test_scan(opset):
    check_text(SCAN % "", {"x": X, "u": U, "w": W}, "y z", opset=opset)


@pytest.mark.parametrize(("read", "written"), [(0, 1), (1, 0), (1, 1)])
@pytest.mark.sampled(1)
def test_scan_axes_and_directions(read, written):
    settings = f"""scan_input_axes = [-2], scan_output_axes = [-1],
        scan_input_directions = [{read}], scan_output_directions = [{written}],"""
    check_text(SCAN % settings, {"x": X, "u": U.transpose(1, 0, 2), "w": W}, "y z")


@pytest.mark.parametrize("output", ["y", "z"])
@pytest.mark.parametrize("wrt", ["x", "u", "w"])
def test_scan_in_part(output, wrt):
    feeds = {"x": X, "u": U, "w": W}
    check_model(text_model(SCAN % "", feeds, output), feeds, wrt=[wrt])


def test_scan_without_state():
    text = """
    y = Scan(u, u) <num_scan_inputs = 2, scan_input_directions = [0, 1],
        body = b (double[?,?] a, double[?,?] c) => (double[?,?] o) { s = Sin(a)  o = Mul(s, c) }>
    """
    check_text(text, {"u": U})


def test_scan_that_reads_no_series_in_backward():
    text = """
    y = Scan(x, u) <num_scan_inputs = 1,
        body = b (double[?,?] h, double[?,?] v) => (double[?,?] g) { g = Add(h, v) }>
    """
    check_text(text, {"x": X, "u": U})


def test_states_that_feed_each_other():
    """`w` reaches `y` only after it has passed through two other states."""
    text = """
    y, s, t, m = Scan(x, x, w, n, u) <num_scan_inputs = 1,
        body = b (double[?,?] a, double[?,?] c, double[?,?] d, int64 i, double[?,?] v) =>
        (double[?,?] e, double[?,?] f, double[?,?] g, int64 j) <int64 one = {1}> {
        j = Add(i, one)  k = Cast<to = 11>(j)  e = Mul(a, c)  p = Div(v, k)  f = Mul(p, d)
        g = Sin(d) }>
    """
    check_text(text, {"x": X, "w": X[::-1], "n": np.array(0), "u": U}, wrt=["w"])


LOOP = """
y, z = Loop(n, c, x) <body = b (int64 i, bool go, double[?,?] h) =>
    (bool more, double[?,?] g, double[?,?] o) <double[3] k = {1, 2, 3}, int64 stop = {2}> {
    v = Gather(u, i)  p = MatMul(h, w)  q = Add(p, v)  g = Tanh(q)  o = Mul(g, k)  more = %s }>
"""


@pytest.mark.parametrize("opset", OPSETS)
def test_loop(opset):
    feeds = {"n": np.array(3), "c": YES, "x": X, "u": U, "w": W}
    check_text(LOOP % "Identity(go)", feeds, "y z", opset=opset)


@pytest.mark.parametrize("head", ["Loop(n, c,", "Loop(, c,", "Loop(m, ,"])
def test_loop_that_ends_early(head):
    text = "m = Constant<value_int = 4>()" + (LOOP % "Less(i, stop)").replace("Loop(n, c,", head)
    check_text(text, {"n": np.array(4), "c": YES, "x": X, "u": U, "w": W}, "y z")


@pytest.mark.parametrize(("n", "c"), [(0, YES), (3, NO)])
def test_loop_of_no_trips(n, c):
    feeds = {"n": np.array(n), "c": c, "x": X, "u": U, "w": W}
    check_text(LOOP % "Identity(go)", feeds)
    model = text_model(LOOP % "Identity(go)", feeds, "y z", sizes="symbolic")
    check_model(model, feeds)


def test_loop_until_a_value_is_large():
    text = """
    y, m = Loop(, c, x, n) <body = b (int64[1] i, bool go, double[?,?] h, int64 a) =>
        (bool more, double[?,?] g, int64 e) <double most = {500}, int64 one = {1}> {
        e = Add(a, one)  f = Cast<to = 11>(e)  p = Mul(h, x)  g = Mul(p, f)
        s = ReduceSumSquare<keepdims = 0>(g)  more = Less(s, most) }>
    """
    check_text(text, {"c": YES, "x": X, "n": np.array(1)})


@pytest.mark.parametrize("trips", [0, 3])
def test_state_that_grows(trips):
    """The first trip alone would suggest that `h` has the shape of `x`, and no sum is needed."""
    text = """
    y = Loop(n, , x) <body = b (int64 i, bool go, double[?,?] h) => (bool more, double[?,?] g) {
        more = Identity(go)  p = Mul(h, x)  s = Shape(h)  q = Reshape(p, s)
        g = Concat<axis = 0>(q, x) }>
    """
    check_text(text, {"n": np.array(trips), "x": X[:1]})


def test_nesting():
    text = """
    y = Loop(n, , x) <body = b (int64 i, bool go, double[?,?] h) => (bool more, double[?,?] g)
        <int64 one = {1}> {
        more = Identity(go)  c = Less(i, one)
        g = If(c) <
            then_branch = t () => (double[?,?] a) { p = MatMul(h, w)  a = Sin(p) },
            else_branch = e () => (double[?,?] f) {
                f = Scan(h, u) <num_scan_inputs = 1,
                    body = s (double[?,?] k, double[?,?] v) => (double[?,?] l)
                    <double half = {0.5}> {
                    q = Mul(k, h)  r = Mul(v, half)  m = Add(q, r)  l = Tanh(m) }> }> }>
    """
    feeds = {"n": np.array(3), "x": X, "w": W, "u": U}
    check_text(text, feeds)
    model = text_model(text, feeds)
    before = model.SerializeToString()
    ortgrad.differentiate(model)
    assert model.SerializeToString() == before


def test_only_what_backward_reads_is_recorded():
    text = """
    y = Scan(x, u) <num_scan_inputs = 1,
        body = b (double[2,3] h, double[2,3] v) => (double[2,3] g) { g = Add(h, v) }>
    """
    model = ortgrad.differentiate(text_model(text, {"x": X, "u": U}))
    assert next(n for n in model.graph.node if n.op_type == "Scan").output == ["y"]


DRAWS = {
    "RandomUniformLike": "r = RandomUniformLike(h)  g = Mul(h, r)",
    "Dropout": "t = Constant<value = bool {1}>()  r = Constant<value_float = 0.2>() "
    "g = Dropout(h, r, t)",
}
HOLDERS = {
    "If": """y = If(c) <then_branch = t () => (float[?] g) { h = Identity(x)  %s },
        else_branch = e () => (float[?] f) { f = Neg(x) }>""",
    "Loop": """y = Loop(n, , x) <body = b (int64 i, bool go, float[?] h) =>
        (bool more, float[?] g) { more = Identity(go)  %s }>""",
    "Scan": """y = Scan(x, u) <num_scan_inputs = 1,
        body = b (float[?] h, float v) => (float[?] g) { %s }>""",
}
RANDOM_FEEDS = {"c": YES, "n": np.array(3), "x": normal(64), "u": normal(3)}


@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("holder", HOLDERS)
def test_backward_sees_the_forward_draw(holder, draw):
    model = text_model(HOLDERS[holder] % DRAWS[draw], RANDOM_FEEDS, sizes="symbolic")
    model = ortgrad.differentiate(model, wrt="x")
    assert list(operators(model.graph)).count(draw) == 1
    dy = normal(64, seed=1)
    found = run(model, RANDOM_FEEDS | {"y.grad": dy})
    np.testing.assert_allclose(found["x.grad"], dy * found["y"] / RANDOM_FEEDS["x"], rtol=1e-5)


def test_a_nested_draw_is_refused():
    inner = """g = If(c) <
        then_branch = t () => (float[?] a) { r = RandomNormalLike(h) a = Mul(h, r) },
        else_branch = e () => (float[?] f) { f = Neg(h) }>"""
    with pytest.raises(ortgrad.UnsupportedError, match=r"If.*draws at random"):
        ortgrad.differentiate(text_model(HOLDERS["Loop"] % inner, RANDOM_FEEDS))
