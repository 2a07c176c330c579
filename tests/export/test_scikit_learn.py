"""The operators that scikit-learn's linear pipelines are converted to."""

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import helper
from typer.testing import CliRunner

import ortgrad
from ortgrad.cli import app
from tests.onnx_check import check_model, check_node, gradients, ints, node_model, normal, run

ML = "ai.onnx.ml"
X = normal(4, 3)


def linear(count, **settings):
    weights = {"coefficients": normal(count * 3), "intercepts": normal(count, seed=1)}
    return {name: x.tolist() for name, x in weights.items()} | settings


def classes(count, labels, transform):
    return linear(count, classlabels_ints=labels, post_transform=transform, outputs=2)


@pytest.mark.parametrize(
    ("op_type", "x", "settings"),
    [
        ("Scaler", X, {"offset": [0.5, 0.0, -1.0], "scale": [2.0, 3.0, 0.5]}),
        ("Scaler", X[0], {"offset": [0.5], "scale": [2.0]}),
        *(("Normalizer", X, {"norm": norm}) for norm in ("MAX", "L1", "L2")),
        ("Normalizer", X[0], {"norm": "L2"}),
        ("LinearRegressor", X, linear(1, post_transform="LOGISTIC")),
        ("LinearRegressor", X[0], {"coefficients": normal(6).tolist(), "targets": 2}),
        ("LinearRegressor", X, linear(2, targets=2, post_transform="SOFTMAX")),
        *(("LinearClassifier", X, classes(3, [7, 2, 4], t)) for t in ("NONE", "SOFTMAX")),
        *(("LinearClassifier", X, classes(1, [7, 2], t)) for t in ("NONE", "LOGISTIC")),
        ("LinearClassifier", X, classes(2, [7, 2], "LOGISTIC")),
    ],
)
def test_gradients(op_type, x, settings):
    check_node(op_type, x, domain=ML, order=1, forms=["symbolic"], **settings)


def test_chosen_columns():
    check_node("ArrayFeatureExtractor", X, ints(2, 0, 2), domain=ML, order=1, forms=["runtime"])


def test_rows_of_zeros_and_missing_values_have_finite_gradients():
    x, dy = np.float32([[0, 0, 0], [3, np.nan, 0]]), np.ones([2, 3], "f")
    missing = {"imputed_value_floats": [1.0, 4.0, 2.0], "replaced_value_float": np.nan}
    found = gradients(*node_model("Imputer", x, domain=ML, **missing), {"y0": dy})
    assert found["y0"].tolist() == [[0, 0, 0], [3, 4, 0]]
    assert found["x0.grad"].tolist() == [[1, 1, 1], [1, 0, 1]]
    found = gradients(*node_model("Normalizer", found["y0"], domain=ML, norm="L2"), {"y0": dy})
    np.testing.assert_allclose(found["x0.grad"], [[1, 1, 1], [0.032, -0.024, 0.2]], atol=1e-6)


def test_probit_is_refused_by_name():
    model, _ = node_model("LinearRegressor", X, domain=ML, **linear(1, post_transform="PROBIT"))
    with pytest.raises(ortgrad.UnsupportedError, match=r"LinearRegressor.*PROBIT"):
        ortgrad.differentiate(model)


def trained(model, folder, x, labels):
    """The losses of 30 steps, and the model with its new weights."""
    optimizer = {"name": "adam", "lr": 0.1}
    ortgrad.export_training(model, None, folder, optimizer=optimizer, loss="cross-entropy")
    trainer = ortgrad.Trainer(folder, kernels="standard")
    losses = [trainer.step({"X": x, "target": labels}) for _ in range(30)]
    trainer.save(folder / "trained.safetensors")
    return losses, ortgrad.load_state(model, folder / "trained.safetensors")


def test_a_classifier_with_named_classes_is_trained_in_place(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["ai.onnx.ml": 1, "": 9]>
        pipeline (float[n, 3] X) => (string[n] label, seq(map(string, float)) chances) {
            scaled = ai.onnx.ml.Scaler<offset = [0.1], scale = [2.0]>(X)
            shares = ai.onnx.ml.Normalizer<norm = "L1">(scores)
            chances = ai.onnx.ml.ZipMap<classlabels_strings = ["a", "b", "c"]>(shares)
        }""")
    settings = linear(3, classlabels_strings=["a", "b", "c"], post_transform="SOFTMAX")
    node = helper.make_node("LinearClassifier", ["scaled"], ["label", "scores"], "fit", "", ML)
    node.attribute.extend(helper.make_attribute(*entry) for entry in settings.items())
    model.graph.node.insert(1, node)
    labels = X.argmax(1)
    before = run(model, {"X": X})["chances"]
    losses, tuned = trained(model, tmp_path, X, labels)
    chances = [row["abc"[label]] for row, label in zip(before, labels, strict=True)]
    assert losses[0] == pytest.approx(-np.log(chances).mean(), rel=1e-5)
    assert losses[-1] < losses[0] / 10
    assert [node.op_type for node in tuned.graph.node] == [n.op_type for n in model.graph.node]
    found = run(tuned, {"X": X})
    assert found["label"].tolist() == ["abc"[label] for label in labels]
    assert set(found["chances"][0]) == set("abc")
    assert (
        tuned.graph.output[1].type.sequence_type.elem_type.map_type.key_type
        == onnx.TensorProto.STRING
    )
    onnx.checker.check_model(tuned, full_check=True)
    onnx.save(model, tmp_path / "model.onnx")
    paths = [str(tmp_path / name) for name in ("model.onnx", "trained.safetensors")]
    assert CliRunner().invoke(app, ["load-state", *paths]).exit_code == 0
    assert onnx.load(tmp_path / "model.trained.onnx").graph.output == tuned.graph.output


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 3])
def test_what_skl2onnx_writes(count, tmp_path):
    from skl2onnx import to_onnx
    from sklearn import impute, linear_model, pipeline, preprocessing, svm

    x = normal(30, 3)
    labels = x[:, :count].argmax(1)
    steps = impute.SimpleImputer(), preprocessing.StandardScaler(), preprocessing.Normalizer()
    for fitted in (pipeline.make_pipeline(*steps, linear_model.Ridge()), svm.LinearSVC()):
        check_model(to_onnx(fitted.fit(x, labels), x[:1]), {"X": x})
    fitted = pipeline.make_pipeline(*steps, linear_model.LogisticRegression(C=0.01))
    model = to_onnx(fitted.fit(x, labels), x[:1])
    losses, tuned = trained(model, tmp_path, x, labels)
    chances = fitted.predict_proba(x)[np.arange(30), labels]
    assert losses[0] == pytest.approx(-np.log(chances).mean(), rel=1e-4)
    assert losses[-1] < losses[0] / 2
    assert tuned.graph.output == model.graph.output
    assert (run(tuned, {"X": x})["output_label"] == labels).mean() > 0.9
