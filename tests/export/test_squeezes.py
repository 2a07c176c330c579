"""Squeeze without axes, which also drops a batch of one."""

import numpy as np
import pytest
from onnx import helper

import ortgrad
from tests.onnx_check import check_model, normal, run
from tests.text_models import parse


def squeezed(body, shape, batch):
    """`body` makes `z` from the squeezed input `s`. The output is `z` as a vector."""
    model = parse(f"""
        g (float[{",".join(map(str, shape))}] x, float[3] w, float[3,3] v) => (float[?] y) {{
            last = Constant<value_ints=[-1]>()  s = Squeeze(x)  {body}  y = Reshape(z, last)
        }}""")
    x = normal(*(batch if size == "N" else size for size in shape))
    return model, {"x": x, "w": normal(3, seed=1), "v": normal(3, 3, seed=2)}


@pytest.mark.filterwarnings("ignore:No gradient reaches")
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("shape", [("N", 1, 3), ("N", 3, 3), (3, "N", 3)], ids=str)
@pytest.mark.parametrize(
    "body",
    [
        "z = Mul(s, w)",
        "z = MatMul(s, v)",
        "z = Transpose(s)",
        "z = Softmax<axis=0>(s)",
        "z = Concat<axis=-1>(s, s)",
        "z = ReduceMean(s, last)",
        "z = LayerNormalization(s, w)",
    ],
)
def test_the_gradient_follows_the_rank_at_run_time(body, shape, batch):
    check_model(*squeezed(body, shape, batch))


@pytest.mark.parametrize("shape", [("N", 1, 3), ("N", 3, 3)], ids=str)
def test_a_template_that_needs_the_rank_refuses_only_a_batch_of_one(shape):
    body = "z = Gather<axis=-1>(s, last)"
    check_model(*squeezed(body, shape, 2), wrt=["x"])
    model, feeds = squeezed(body, shape, 1)
    cotangent = np.ones_like(run(model, feeds)["y"])
    with pytest.raises(Exception, match="no dynamic size of 1 in a Squeeze"):
        run(ortgrad.differentiate(model, wrt=["x"]), feeds | {"y.grad": cotangent})


@pytest.mark.parametrize("tail", ["y = Squeeze(column)", "s = Squeeze(column)  y = Identity(s)"])
def test_a_squeezed_regression_trains_on_a_last_batch_of_one(tail, tmp_path):
    model = parse(f"""
        g (float[N,3] x) => (float[N] y) <float[3,1] w = {{1, 2, 3}}, float[N] s> {{
            column = MatMul(x, w)  {tail}
        }}""")
    ortgrad.export_training(model, None, tmp_path, optimizer={"name": "sgd", "lr": 0.1}, loss="mse")
    trainer, w = ortgrad.Trainer(tmp_path), np.float32([1, 2, 3])
    for batch in (2, 1, 2):
        x, target = normal(batch, 3), normal(batch, seed=1)
        error = x @ w - target
        loss = pytest.approx(np.mean(error**2), 1e-5)
        assert trainer.evaluate({"x": x, "target": target})["loss"] == loss
        assert trainer.step({"x": x, "target": target}) == loss
        w -= 0.1 * 2 * error @ x / batch


@pytest.mark.parametrize("batch", [1, 2])
def test_a_loss_inside_the_model(batch):
    model = parse("""
        g (float[N,1] x, float[N] target) => (float loss) {
            s = Squeeze(x)  error = Sub(s, target)  square = Mul(error, error)
            loss = ReduceMean<keepdims=0>(square)
        }""")
    check_model(model, {"x": normal(batch, 1), "target": normal(batch, seed=1)})


@pytest.mark.parametrize("batch", [1, 2])
def test_a_declared_rank_is_not_trusted(batch):
    model, feeds = squeezed("z = Transpose(s)", ("N", 3, 3), batch)
    model.graph.value_info.append(helper.make_tensor_value_info("s", 1, ["N", 3, 3]))
    check_model(model, feeds, wrt=["x"])


def test_an_impossible_split_in_a_branch_that_never_runs():
    model = parse("""
        g (float[5] x, float[5] other, bool c) => (float[?] y) {
            y = If(c) <
                then_branch = t () => (a) { a, b, d, e = Split<num_outputs=4>(other) },
                else_branch = f () => (z) { z = Sin(x) }
            >
        }""")
    check_model(model, {"x": normal(5), "other": normal(5), "c": np.array(False)}, wrt=["x"])
