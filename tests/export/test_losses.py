"""The losses for probabilities, for language models, and from a model of the user's."""

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F

import ortgrad
from tests.eager_check import assert_same
from tests.export.hosts import Training, host
from tests.training.folders import parse, weights_of

pytestmark = pytest.mark.filterwarnings("error")


def assert_one_step(model, folder, batch, function, **options):
    """The loss and a step of SGD equal those of `function`, which takes the weights by name."""
    ortgrad.export_training(model, None, folder, optimizer={"name": "sgd", "lr": 1}, **options)
    files = Training(folder)
    weights = {n: torch.tensor(x, requires_grad=True) for n, x in weights_of(model).items()}
    (loss := function(**weights)).backward()
    assert_same(torch.from_numpy(files.evaluate(batch | files.state)["loss"]), loss.detach())
    assert_same(files.step(**batch), loss.detach())
    assert {name for name in files.state if not name.startswith("optimizer")} == set(weights)
    for name, w in weights.items():
        assert_same(torch.from_numpy(files.state[name]), (w - w.grad).detach())
    return files


def classifier(ending, opset=20):
    return parse(
        f"(float[N, 4] x) => (float[N, 6] y) {{ h = MatMul(x, w) {ending} }}", opset, w=(4, 6)
    )


WRITTEN_OUT = "e = Exp(h)  s = ReduceSum<axes=[1]>(e)"


@pytest.mark.parametrize("opset", [11, 20])
@pytest.mark.parametrize("loss", ["cross-entropy", "cross-entropy-with-probabilities"])
def test_a_softmax_is_not_applied_twice_even_where_it_underflows(loss, opset, tmp_path):
    x, target = torch.randn(5, 4) * 300, torch.tensor([0, 5, -100, 2, 3])
    model, batch = classifier("p = Softmax(h)  y = Identity(p)", opset), {"x": x, "target": target}
    assert_one_step(model, tmp_path, batch, lambda w: F.cross_entropy(x @ w, target), loss=loss)


@pytest.mark.parametrize(
    "ending",
    [
        "p = Softmax(h)  y = Flatten(p)",
        f"{WRITTEN_OUT}  y = Div(e, s)",
        f"{WRITTEN_OUT}  r = Reciprocal(s)  y = Mul(r, e)",
    ],
)
def test_other_forms_of_softmax_are_recognised_as_probabilities(ending, tmp_path):
    x, target = torch.randn(5, 4), torch.tensor([0, 5, -100, 2, 3])
    case = classifier(ending, 11), tmp_path, {"x": x, "target": target}
    with pytest.warns(UserWarning, match="holds probabilities"):
        assert_one_step(*case, lambda w: F.cross_entropy(x @ w, target), loss="cross-entropy")


def test_logits_are_refused_as_probabilities(tmp_path):
    loss, x = "cross-entropy-with-probabilities", torch.randn(20, 4)
    ortgrad.export_training(classifier("y = Neg(h)"), None, tmp_path, optimizer="sgd", loss=loss)
    with pytest.raises(Exception, match="needs probabilities"):
        Training(tmp_path).step(x=x, target=torch.zeros(20, dtype=int))


@pytest.mark.parametrize(
    ("ending", "loss", "message"),
    [
        ("y = Sigmoid(h)", "bce-with-logits", "applies again"),
        ("y = Sigmoid(h)", "cross-entropy", "takes it for logits"),
        ("y = Softmax<axis=0>(h)", "cross-entropy", "other axes"),
    ],
)
def test_a_loss_that_may_not_suit_the_output_gets_a_warning(ending, loss, message, tmp_path):
    with pytest.warns(UserWarning, match=message):
        ortgrad.export_training(classifier(ending), None, tmp_path, optimizer="sgd", loss=loss)


# Each token attends to itself and to the mean of the cache and of the new tokens.
LANGUAGE_MODEL = """(
    int64[batch, length] input_ids, int64[batch, total] attention_mask,
    int64[batch, length] position_ids, float[batch, past_length, 4] past_0
) => (float[batch, total, 4] present_0, float[batch, length, 9] logits) {
    words = Gather(table, input_ids)  places = Gather(positions, position_ids)
    h = Add(words, places)  present_0 = Concat<axis=1>(past_0, h)
    mask = Cast<to=1>(attention_mask)  column = Unsqueeze<axes=[2]>(mask)
    seen = Mul(present_0, column)  context = ReduceMean<axes=[1]>(seen)
    mixed = Add(h, context)  logits = MatMul(mixed, head)
}"""


def test_a_language_model_needs_only_its_tokens(tmp_path):
    model = parse(LANGUAGE_MODEL, 12, table=(9, 4), positions=(7, 4), head=(4, 9))
    ids, mask = torch.randint(9, (2, 5)), torch.tensor([[1] * 5, [1, 1, 1, 0, 0]])
    labels = ids.masked_fill(mask == 0, -100)

    def loss(table, positions, head):
        h = table[ids] + positions[:5]
        logits = (h + (h * mask[..., None]).mean(1, keepdim=True)) @ head
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    batch = {"input_ids": ids, "attention_mask": mask}
    files = assert_one_step(model, tmp_path, batch | {"target": labels}, loss, loss="causal-lm")
    trainer = ortgrad.Trainer(tmp_path, kernels="standard")
    whole = {"input_ids": ids, "attention_mask": mask * 0 + 1, "labels": ids}
    assert trainer.evaluate({"input_ids": ids})["loss"] == trainer.evaluate(whole)["loss"]
    trainer.step(batch)

    trainer.export(tmp_path / "trained.onnx")
    onnx.save(ortgrad.load_state(model, files.state), tmp_path / "expected.onnx")
    going_on = {"input_ids": ids[:, :1], "attention_mask": mask, "position_ids": ids[:, :1] * 0 + 4}
    going_on["past_0"] = torch.randn(2, 4, 4)
    found, expected = (host(tmp_path / x)(going_on) for x in ("trained.onnx", "expected.onnx"))
    assert found.keys() == expected.keys()
    np.testing.assert_allclose(found["logits"], expected["logits"], atol=1e-6)


WEIGHTED = """(float[n, 6] {0}, float[n, 6] target, float[n, 1] importance) => (float loss) {{
    h = Sub({0}, target)  e = Mul(h, h)  f = Mul(e, importance)  w = Mul(f, by_class)
    loss = ReduceMean<axes=[0, 1], keepdims=0>(w)
}}"""


@pytest.mark.parametrize(("name", "of"), [("y", None), ("prediction", None), ("prediction", "h")])
def test_the_user_s_own_loss(name, of, tmp_path):
    by_class = torch.rand(6)
    onnx.save(parse(WEIGHTED.format(name), 13, by_class=by_class.numpy()), tmp_path / "loss.onnx")
    batch = {"x": torch.randn(5, 4), "target": torch.randn(5, 6), "importance": torch.rand(5, 1)}
    x, target, importance = batch.values()

    def loss(w):
        return (((x @ w if of else (x @ w).tanh()) - target) ** 2 * importance * by_class).mean()

    model, path = classifier("y = Tanh(h)"), str(tmp_path / "loss.onnx")
    assert_one_step(model, tmp_path / "out", batch, loss, loss=path, of=of)


def test_a_loss_model_may_read_the_model_s_inputs_and_weights(tmp_path):
    text = """(float[n, 6] y, float[n, 4] x, float[4, 6] w) => (float[1, 1] total) {
        back = Gemm<transB=1>(y, w)  error = Sub(back, x)  total = ReduceSumSquare(error)
    }"""
    x, model = torch.randn(3, 4), classifier("y = Tanh(h)", 12)

    def loss(w):
        return ((x @ w).tanh() @ w.T - x).square().sum()

    assert_one_step(model, tmp_path, {"x": x}, loss, loss=parse(text, 21))


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (parse("(float[n, 6] y) => (float[n, 6] z) { z = Abs(y) }"), "one float scalar"),
        (parse("(float[n, 7] y) => (float z) { z = ReduceL1<keepdims=0>(y) }"), r"float\[n,7\]"),
        ("absent.onnx", "No such file"),
        ("causal-lm", r"\[batch, tokens, vocabulary\]"),
    ],
    ids=["not a scalar", "another shape", "no file", "no tokens"],
)
def test_a_loss_model_that_does_not_fit(loss, message, tmp_path):
    with pytest.raises(ortgrad.OrtgradError, match=message):
        ortgrad.export_training(
            classifier("y = Neg(h)"), None, tmp_path, optimizer="sgd", loss=loss
        )


@pytest.mark.parametrize("operands", ["q, k, k", "packed, , "])
def test_a_cache_whose_head_size_is_left_open(operands, tmp_path):
    """As onnxruntime-genai's builder writes it."""
    cache = "float[batch, 1, past_length, cache_dim]"
    text = f"""(int64[batch, 5] input_ids, {cache} past_key, {cache} past_value)
        => (float[batch, 5, 32] logits) {{
        q = Gather(queries, input_ids)  k = Gather(keys, input_ids)
        packed = Concat<axis=2>(q, k, k)
        last = Constant<value=int32[2] {{4, 4}}>()  total = Constant<value=int32 {{5}}>()
        logits, present_key, present_value = com.microsoft.GroupQueryAttention
            <num_heads=2, kv_num_heads=1>({operands}, past_key, past_value, last, total)
    }}"""
    model, ids = parse(text, queries=(32, 32), keys=(32, 16)), torch.randint(32, (2, 5))
    model.opset_import.add(domain="com.microsoft", version=1)
    ortgrad.export_training(model, None, tmp_path, optimizer="sgd", loss="causal-lm")
    queries, keys = map(torch.tensor, weights_of(model).values())
    q, k = queries[ids].view(2, 5, 2, 16).transpose(1, 2), keys[ids][:, None]
    logits = F.scaled_dot_product_attention(q, k, k, is_causal=True).transpose(1, 2).flatten(2)
    expected = F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
    found = ortgrad.Trainer(tmp_path, kernels="standard").step({"input_ids": ids})
    assert_same(torch.tensor(found), expected)
