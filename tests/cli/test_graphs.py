"""The commands on ONNX files: what they write, and that bad input changes no file."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from safetensors.numpy import save_file
from typer.testing import CliRunner

import ortgrad
from ortgrad.cli import app
from ortgrad.export.onnx_model import files as onnx_files
from ortgrad.export.onnx_model.validation import MAX_NESTING
from tests.export.hosts import Training, host
from tests.onnx_check import normal

X, W, DY = normal(2, 20), normal(20, 30), normal(2, 30, seed=1)
HEADER = '<ir_version: 8, opset_import: ["": {}, "local": 1]>'
COMMANDS = [["grad"], ["train-graph", "--loss", "mse"]]


def parse(graph="g(float[N, 20] x) => (float[N, 30] y) { y = MatMul(x, weight) }", opset=17):
    model = onnx.parser.parse_model(HEADER.format(opset) + graph)
    model.graph.initializer.append(numpy_helper.from_array(W, "weight"))
    if not model.functions:
        del model.opset_import[1]
    return model


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "models").mkdir()
    monkeypatch.chdir(tmp_path / "models")
    return tmp_path / "models"


def save(model, external=False):
    onnx.save(model, "m.onnx", save_as_external_data=external, location="m.bin")


def succeeds(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.parent.rglob("*")}


def fails(folder, *arguments):
    """The message of a command that must leave every file as it was."""
    before = contents(folder)
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 1
    assert contents(folder) == before
    return result.output


def assert_gradients(path):
    found = host(path)({"x": X, "y.grad": DY})
    np.testing.assert_allclose(found["x.grad"], DY @ W.T, atol=1e-5)
    np.testing.assert_allclose(found["weight.grad"], X.T @ DY, atol=1e-5)


@pytest.mark.parametrize("command", ["grad", "train-graph", "load-state"])
def test_help_is_light_and_has_an_example(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "ortgrad", command, "--help"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert f"ortgrad {command} model.onnx" in result.stdout
    assert not {"torch", "onnx", "numpy"} & set(result.stderr.split())


def test_the_commands_import_neither_pytorch_nor_the_runtime():
    save(parse())
    script = (
        "import sys; from ortgrad.cli import app\n"
        "sys.modules.update(torch=None, onnxruntime=None)\n"
        "for line in sys.argv[1:]: assert not app(line.split(), standalone_mode=False)"
    )
    lines = (
        "grad m.onnx",
        "train-graph m.onnx --loss l1",
        "load-state m.onnx m.training/state.safetensors",
    )
    subprocess.run([sys.executable, "-c", script, *lines], check=True)
    assert sorted(os.listdir()) == ["m.grad.onnx", "m.onnx", "m.trained.onnx", "m.training"]


@pytest.mark.parametrize("opset", [7, 17])
@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("limit", [2**30, 1000], ids=["embedded", "past the limit"])
def test_grad_writes_a_model_that_stands_alone(opset, external, limit, folder, monkeypatch):
    monkeypatch.setattr(onnx_files, "EMBEDDED_BYTES", limit)
    save(parse(opset=opset), external)
    succeeds("grad", "m.onnx", "--wrt", "x", "--wrt", "weight", "-o", "../new/g.onnx")
    for path in folder.iterdir():
        path.unlink()
    assert sorted(os.listdir("../new")) == ["g.onnx", *["g.onnx.data"] * (limit == 1000)]
    assert_gradients("../new/g.onnx")


def test_a_constant_with_external_data_is_copied_into_the_result(folder):
    model = parse("g(float[N, 20] x) => (float[N, 30] y) { h = MatMul(x, weight) y = Add(h, c) }")
    bias = numpy_helper.from_array(DY[0], "c")
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["c"], value=bias))
    onnx.save(model, "m.onnx", save_as_external_data=True, size_threshold=0, convert_attribute=True)
    succeeds("grad", "m.onnx", "--wrt", "x", "--wrt", "weight", "-o", "../new/g.onnx")
    succeeds("train-graph", "m.onnx", "--loss", "mse", "--share-frozen", "-o", "../out")
    for path in folder.iterdir():
        path.unlink()
    assert_gradients("../new/g.onnx")
    loss = Training(folder.parent / "out").step(x=X, target=X @ W)
    np.testing.assert_allclose(loss, np.mean(DY[0] ** 2), rtol=1e-4)


def test_local_functions_and_links_as_in_a_hubs_cache(folder):
    save(
        parse(
            "g(float[?, ?] x) => (float[?, ?] y) { y = local.Outer(x, weight) }\n"
            '<domain: "local", opset_import: ["local": 1]> Outer(a, b) => (c) { c = local.F(a, b) }'
            '<domain: "local", opset_import: ["": 17]> F(a, b) => (c) { c = MatMul(a, b) }'
        ),
        external=True,
    )
    (folder.parent / "blobs").mkdir()
    for number, path in enumerate(list(folder.iterdir())):
        path.symlink_to(path.rename(folder.parent / "blobs" / str(number)))
    succeeds("grad", "m.onnx", "--wrt", "x", "--wrt", "weight")
    assert_gradients("m.grad.onnx")


def test_train_then_load_the_state(folder):
    save(parse(), external=True)
    succeeds(
        "train-graph", "m.onnx", "--loss", "mse", "--optimizer", "sgd", "--lr", "0.5", "-o", "t"
    )
    files = Training(folder / "t")
    files.step(x=X, target=DY)
    save_file(files.state, "s.safetensors")
    trained = W - 0.5 * X.T @ (2 * (X @ W - DY) / DY.size)
    for source in (["m.onnx"], ["t/eval.onnx", "--keep", "y"]):
        succeeds("load-state", *source, "s.safetensors", "-o", "out.onnx")
        np.testing.assert_allclose(host("out.onnx")({"x": X})["y"], X @ trained, atol=1e-4)
    assert "as safetensors" in fails(folder, "load-state", "m.onnx", "m.bin")
    assert "never overwritten" in fails(
        folder, "load-state", "m.onnx", "s.safetensors", "-o", "s.safetensors"
    )


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"a,b\r\n1,2\r\n", "is not an ONNX model"),
        (b"PK\x03\x04" + bytes(50), "zip archive"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (W.tobytes(), "is not an ONNX model"),
        (numpy_helper.from_array(W).SerializeToString(), "ONNX model"),
        (None, "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_model(data, message, command, folder):
    if data is not None:
        (folder / "m.onnx").write_bytes(data)
    assert message in fails(folder, *command, "m.onnx")


def test_a_file_cut_anywhere_is_refused(folder):
    data = parse().SerializeToString()
    for length in [*range(1, 90), *range(len(data) - 90, len(data))]:
        (folder / "m.onnx").write_bytes(data[:length])
        with pytest.raises(ortgrad.OrtgradError, match="truncated"):
            onnx_files.read_model("m.onnx")


SIGNATURE = "g(float[2, 20] x) => (float[2, 20] y)"
LOCAL = '<domain: "local", opset_import: ["": 17, "local": 1]>'


def _doubling(levels):
    """A model of few nodes that grows to 4 ** levels when its functions are inlined."""
    calls = "b = local.F{0}(a) c = local.F{0}(b) d = local.F{0}(c) e = local.F{0}(d)"
    functions = [f"{LOCAL} F{i}(a) => (e) {{ {calls.format(i + 1)} }}" for i in range(levels)]
    last = f"{LOCAL} F{levels}(a) => (e) {{ e = Sin(a) }}"
    return f"{SIGNATURE} {{ y = local.F0(x) }} {' '.join(functions)} {last}"


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (f"{SIGNATURE} {{ h = Add(x, y) y = Sin(h) }}", "has a cycle"),
        (f"{SIGNATURE} {{ y = Add(x, y) }}", "has a cycle"),
        (f"{SIGNATURE} {{ y = Add(x, ghost) }}", "'ghost', which nothing makes"),
        (f"{SIGNATURE} {{ z = Sin(x) }}", "nothing makes its output 'y'"),
        (f"{SIGNATURE} {{ y = Sin(x) y = Cos(x) }}", "not valid ONNX"),
        (f"{SIGNATURE} {{ y = Mul(x) }}", "cannot take 1 inputs"),
        (f"{SIGNATURE} {{ y = Concat(x, x) }}", "lacks its attribute 'axis'"),
        (f"{SIGNATURE} {{ y = local.F(x) }} {LOCAL} F(a) => (b) {{ b = local.F(a) }}", "deep"),
        (_doubling(14), "over 2,000,000 nodes"),
    ],
    ids=lambda value: value if len(value) < 40 else "",
)
def test_a_malformed_graph(graph, message, command, folder):
    save(parse(graph))
    assert message in fails(folder, *command, "m.onnx")


def nested(depth):
    model = parse("g(float[2, 20] x, bool c) => (float[2, 20] y) { y = Sin(x) }")
    graph = model.graph
    for level in range(depth):
        node = graph.node[0]
        node.CopyFrom(helper.make_node("If", ["c"], node.output))
        for branch, op_type in (("else", "Neg"), ("then", "Sin")):
            result = helper.make_tensor_value_info(f"{branch}{level}", 1, [2, 20])
            body = helper.make_graph(
                [helper.make_node(op_type, ["x"], [result.name])], "b", [], [result]
            )
            node.attribute.append(helper.make_attribute(f"{branch}_branch", body))
        graph = node.attribute[1].g
    return model


def test_nesting_up_to_the_limit_works():
    save(nested(MAX_NESTING))
    succeeds("grad", "m.onnx")
    found = host("m.grad.onnx")({"x": X, "c": True, "y.grad": X})
    np.testing.assert_allclose(found["x.grad"], X * np.cos(X), atol=1e-6)


@pytest.mark.parametrize("depth", [MAX_NESTING + 1, 60, 400])
def test_nesting_past_the_limit_is_refused(depth, folder):
    model = nested(depth)
    with pytest.raises(ortgrad.OrtgradError, match=f"more than {MAX_NESTING} deep"):
        ortgrad.differentiate(model)
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    assert f"more than {MAX_NESTING} deep" in fails(folder, "grad", "m.onnx")


def _point_to(location):
    model = onnx.load("m.onnx", load_external_data=False)
    model.graph.initializer[0].external_data[0].value = str(location)
    with open("m.onnx", "wb") as file:
        file.write(model.SerializeToString())


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data, outside: data.unlink(), "'m.bin', is missing"),
        (lambda data, outside: data.write_bytes(bytes(99)), "is truncated"),
        (lambda data, outside: _point_to("../outside.bin"), "outside the folder"),
        (lambda data, outside: _point_to(outside), "outside the folder"),
        (lambda data, outside: data.unlink() or data.symlink_to(outside), "outside the folder"),
        (lambda data, outside: data.unlink() or data.hardlink_to(outside), "hard link"),
    ],
)
def test_external_data_that_is_missing_or_elsewhere(damage, message, command, folder):
    save(parse(), external=True)
    (folder.parent / "outside.bin").write_bytes(W.tobytes())
    damage(folder / "m.bin", folder.parent / "outside.bin")
    assert message in fails(folder, *command, "m.onnx")


def test_bad_names_get_suggestions(folder):
    save(parse("g(float[2, 20] x, int64[1] picks) => (float[1, 20] y) { y = Gather(x, picks) }"))
    assert "nearest are 'weight'" in fails(folder, "grad", "m.onnx", "--wrt", "wieght")
    assert "int64" in (message := fails(folder, "grad", "m.onnx", "--wrt", "picks"))
    assert "choices are 'x'" in message


def test_no_input_is_overwritten(folder):
    save(parse(), external=True)
    (folder / "link.onnx").symlink_to("m.onnx")
    for output in ("m.onnx", "../models/m.onnx", "link.onnx", "m.bin"):
        assert "never overwritten" in fails(folder, "grad", "m.onnx", "-o", output)
    (folder / "m.onnx").rename("eval.onnx")
    assert "never overwritten" in fails(folder, *COMMANDS[1], "eval.onnx", "-o", ".")
    assert "is a folder" in fails(folder, "grad", "eval.onnx", "-o", "../models")
    assert "Cannot write" in fails(folder, *COMMANDS[1], "eval.onnx", "-o", "m.bin/out")


@pytest.mark.parametrize("fatal", range(6))
def test_earlier_files_survive_a_write_that_fails(fatal, folder, monkeypatch):
    save(parse())
    succeeds(*COMMANDS[1], "m.onnx")
    replace, calls = type(folder).replace, iter(range(99))

    def flaky(self, target):
        if next(calls) == fatal:
            raise OSError(28, "No space left on device")
        return replace(self, target)

    monkeypatch.setattr(type(folder), "replace", flaky)
    assert "No space left" in fails(folder, "train-graph", "m.onnx", "--loss", "l1", "--lr", "3")


@pytest.mark.slow
@pytest.mark.parametrize("opset", [9, 17])
def test_a_model_of_over_two_gigabytes(opset, folder):
    rows = 2**31 // (4 * 20) + 1000
    model = parse(
        "g(int64[2] picks) => (float[2, 30] y) { x = Gather(table, picks) y = MatMul(x, weight) }",
        opset,
    )
    table = model.graph.initializer.add(name="table", dims=[rows, 20], data_type=1, data_location=1)
    table.external_data.add(key="location", value="m.bin")
    with open("m.bin", "wb") as file:
        file.seek((rows - 2) * 80)
        file.write(X.tobytes())
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    succeeds("grad", "m.onnx", "--wrt", "weight")
    found = host("m.grad.onnx")({"picks": np.array([rows - 2, rows - 1]), "y.grad": DY})
    np.testing.assert_allclose(found["weight.grad"], X.T @ DY, atol=1e-5)
    result = ortgrad.differentiate(onnx.load("m.onnx"), wrt="weight")
    data = next(x for x in result.graph.initializer if x.name == "table").raw_data
    assert data[-X.nbytes :] == X.tobytes()
    for path in folder.iterdir():
        path.unlink()
