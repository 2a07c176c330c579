"""`ortgrad doctor`, `ortgrad ops` and `ortgrad check`."""

import json

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser
from typer.testing import CliRunner

import ortgrad
from ortgrad.autodiff import registry
from ortgrad.cli import app
from ortgrad.runtime import ort


def run(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    return result.exit_code, result.output


def run_json(*words):
    code, output = run(*words, "--json")
    found = json.loads(output, parse_constant=pytest.fail)
    assert found["ok"] == (code == 0)
    return found


@pytest.fixture
def write(tmp_path):
    def write(text, **weights):
        model = parser.parse_model(f'<ir_version: 10, opset_import: ["": 20, "my": 1]> g {text}')
        for number, node in enumerate(model.graph.node):
            node.name = f"n{number}"
        for name, shape in weights.items():
            data = np.random.default_rng(len(name)).standard_normal(shape).astype(np.float32)
            model.graph.initializer.append(numpy_helper.from_array(data, name))
        onnx.save(model, tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return write


@pytest.fixture
def network(write):
    text = """(float[batch, 4] x, int64[batch] ids) => (float[batch, 3] y) {
        e = Gather(table, ids)  s = Add(x, e)  a = MatMul(s, w)  h = Sigmoid(a)
        b = MatMul(h, out)  y = Softmax(b)
    }"""
    return write(text, table=(5, 4), w=(4, 6), out=(6, 3))


def test_doctor_trains():
    found = run_json("doctor")
    assert found["ok"] and "CPUExecutionProvider" in found["providers"]
    assert found["versions"]["onnx"] == onnx.__version__
    assert found["steps"]["cpu"]["loss_after"] < found["steps"]["cpu"]["loss_before"]


def test_doctor_finds_a_clash_and_a_wrong_gradient(monkeypatch):
    monkeypatch.setattr(ort, "installed_builds", lambda: ["onnxruntime", "onnxruntime-gpu"])
    ortgrad.register_gradient("Relu")(lambda op, node, dy: dy)
    code, output = run("doctor")
    assert code == 1
    assert "pip uninstall -y onnxruntime onnxruntime-gpu" in output
    assert "Training on cpu failed" in output and "relu" in output


def test_ops_lists_what_has_a_gradient():
    how = {entry["operator"]: entry["gradient"] for entry in run_json("ops")["operators"]}
    assert [how[name] for name in ("Conv", "Floor", "Shape")] == ["template", "zero", "needs none"]
    assert "StopGradient" not in how
    assert "Conv, " in run("ops")[1]


def test_ops_names_all_that_a_model_lacks_and_needs(write):
    path = write(
        """(float[2] x, int64[2] n, bool flag) => (float[2] y) {
            a = my.First(x)  k = my.Counts(n)  c = Cast<to=1>(k)  b = Mul(a, c)
            y = If(flag) <
                then_branch = t () => (float[2] u) {u = my.Second(b)},
                else_branch = e () => (float[2] v) {v = Relu(b)}>
        }"""
    )
    assert run_json("ops", path)["missing"] == ["my::First", "my::Second"]
    assert "2 operators with no gradient: my::First, my::Second" in run("ops", path)[1]


def test_ops_counts_a_model_s_own_nodes(write):
    text = "(float[2] x, bool[2] m) => (float[2] y) {a = Softmax(x)  y = Where(m, a, x)}"
    found = run_json("ops", write(text))
    assert found["ok"]
    assert [(e["operator"], e["nodes"]) for e in found["operators"]] == [
        ("Softmax", 1),
        ("Where", 1),
    ]


def test_ops_reports_a_refused_setting(write):
    text = '(float[4] x, float[1] scales) => (float[?] y) {y = Resize(x, "", scales)}'
    found = run_json("ops", write(text))
    assert not found["ok"] and "Resize" in found["refusal"]


def test_check_covers_inputs_and_weights(network):
    found = run_json("check", network, "--size", "batch=3")
    assert found["ok"]
    assert [r["name"] for r in found["rows"]] == ["y", "x", "table", "2 weights, input 1 of MatMul"]
    assert [r["name"] for r in run_json("check", network, "--wrt", "w")["rows"]] == ["y", "w"]


@pytest.mark.parametrize("factor", [0.0, 1.01, np.nan])
def test_check_names_a_wrong_template(network, factor):
    right = registry._templates["", "Sigmoid"][1]

    @ortgrad.register_gradient("Sigmoid")
    def planted(op, node, dy):
        return op.Mul(right(op, node, dy), factor)

    code, output = run("check", network)
    assert code == 1 and "Sigmoid at node 'n3'" in output and "planted" in output
    assert run_json("check", network)["culprit"]["operator"] == "Sigmoid"


def test_ties_and_domains_are_no_fault(write, tmp_path):
    text = """(float[1, 1, 8] x) => (float[1, 1, 4] y) {
        r = Relu(x)  y = MaxPool<kernel_shape=[2], strides=[2]>(r)}"""
    np.savez(tmp_path / "ties.npz", x=np.array([[[0, 0, 1, 1, -2, 0, 3, 3]]], np.float32))
    code, output = run("check", write(text), "--inputs", tmp_path / "ties.npz")
    assert code == 0 and "beside a tie" in output
    assert run_json("check", write("(double[9] x) => (double[9] y) {y = Log(x)}"))["ok"]


def test_check_refuses_a_random_model(write):
    path = write("(float[99] x) => (float[99] y) {n = RandomNormalLike(x)  y = Mul(x, n)}")
    code, output = run("check", path)
    assert code == 1 and "is random" in output


def test_bad_arguments(network, tmp_path):
    np.savez(tmp_path / "pickled.npz", x=np.array([{}], object))
    np.savez(tmp_path / "range.npz", ids=np.array([7, 8]))
    np.savez(tmp_path / "name.npz", idz=np.array([1]))
    for words, cause in [
        (["--size", "batch"], "batch=4"),
        (["--size", "bach=2"], "'batch'"),
        (["--wrt", "ids"], "floating-point"),
        (["--inputs", tmp_path / "absent.npz"], "No such file"),
        (["--inputs", network], "numpy.savez"),
        (["--inputs", tmp_path / "pickled.npz"], "numpy.savez"),
        (["--inputs", tmp_path / "name.npz"], "'ids'"),
        (["--inputs", tmp_path / "range.npz"], "out of data bounds"),
    ]:
        code, output = run("check", network, *words)
        assert code == 1 and output.startswith("Error: ") and cause in output, output
    assert run("ops", tmp_path / "range.npz")[0] == 1
