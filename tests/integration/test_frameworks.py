"""Training frameworks, each given a wrapped model and a bare one."""

import copy

import accelerate
import lightning
import peft
import pytest
import torch
import transformers
from torch import nn

import ortgrad
from tests.eager_check import assert_same
from tests.profiling import heavy_operators


def tiny_bert():
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=50, hidden_size=16, num_hidden_layers=1, num_attention_heads=2,
        intermediate_size=32, hidden_dropout_prob=0, attention_probs_dropout_prob=0,
    )  # fmt: skip
    return transformers.BertForSequenceClassification(config)


def tiny_gpt():
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=50, n_embd=16, n_layer=2, n_head=2, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0,
        bos_token_id=0, eos_token_id=0, pad_token_id=0,
    )  # fmt: skip
    return transformers.GPT2LMHeadModel(config)


def wrap(model):
    return ortgrad.ORTModule(model, fallback="never")


def bare(model):
    return model


def examples(count):
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(1, 50, (count, 6), generator=generator)
    return [{"input_ids": row, "labels": int(row[0] % 2), "text": "unused"} for row in tokens]


def train_with_trainer(wrapper, folder, resume=None):
    arguments = transformers.TrainingArguments(
        folder, max_steps=4, per_device_train_batch_size=4, optim="sgd", learning_rate=0.5,
        save_steps=2, eval_strategy="steps", eval_steps=2, report_to=[], use_cpu=True,
        disable_tqdm=True,
    )  # fmt: skip
    model = wrapper(tiny_bert())
    data = {"train_dataset": examples(16), "eval_dataset": examples(8)}
    trainer = transformers.Trainer(model, arguments, **data)
    trainer.train(resume_from_checkpoint=resume)
    return model, trainer.evaluate()["eval_loss"]


@pytest.mark.sampled(0)
def test_trainer_with_evaluation_a_checkpoint_and_a_resume(tmp_path):
    expected, loss = train_with_trainer(bare, tmp_path / "bare")

    def again():  # The key's bias has a gradient of zero, so it holds only noise.
        return dict(train_with_trainer(bare, tmp_path / "again")[0].state_dict())

    for resume in (None, str(tmp_path / "ours" / "checkpoint-2")):
        model, actual = train_with_trainer(wrap, tmp_path / "ours", resume)
        assert model.report().graphs
        assert_same(dict(model.state_dict()), dict(expected.state_dict()), again=again)
        assert actual == pytest.approx(loss, rel=1e-4)
    loaded = type(expected).from_pretrained(tmp_path / "ours" / "checkpoint-4")
    assert_same(dict(loaded.state_dict()), dict(expected.state_dict()), again=again)


def fine_tune(model, batches, backward=torch.Tensor.backward, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.5)
    for tokens in batches:
        optimizer.zero_grad()
        backward(model(input_ids=tokens, labels=tokens).loss)
        optimizer.step()
    return dict(model.state_dict())


BATCHES = torch.randint(1, 50, (3, 2, 7), generator=torch.Generator().manual_seed(0))


def test_lora():
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, fan_in_fan_out=True)
    eager = peft.get_peft_model(tiny_gpt(), config)
    model = wrap(copy.deepcopy(eager))
    assert_same(fine_tune(model, BATCHES), fine_tune(eager, BATCHES))
    assert not heavy_operators(lambda: fine_tune(model, BATCHES))
    assert all((p.grad is not None) == ("lora" in name) for name, p in model.named_parameters())


def test_accelerate():
    model, accelerator = wrap(tiny_gpt()), accelerate.Accelerator(cpu=True)
    prepared, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.5))
    actual = fine_tune(prepared, BATCHES, accelerator.backward, optimizer)
    assert_same(actual, fine_tune(tiny_gpt(), BATCHES))
    assert model.report().graphs


def test_gradient_checkpointing():
    model = wrap(tiny_gpt())
    model.gradient_checkpointing_enable()
    assert_same(fine_tune(model, BATCHES), fine_tune(tiny_gpt(), BATCHES))
    assert not heavy_operators(lambda: fine_tune(model, BATCHES))


def test_generate():
    model = wrap(tiny_gpt().eval())
    settings = {"max_new_tokens": 6, "do_sample": False}
    expected = model.module.generate(BATCHES[0], **settings)
    assert torch.equal(model.generate(BATCHES[0], **settings), expected)
    graphs = model.report().graphs
    assert 0 < sum("Gemm" in graph.forward for graph in graphs) <= 3
    # A helper method is captured once, before it is seen to have no weights.
    model.generate(BATCHES[0], **settings | {"max_new_tokens": 9})
    assert len(model.report().graphs) == len(graphs) <= 4


class Regression(lightning.LightningModule):
    def __init__(self, inner):
        super().__init__()
        torch.manual_seed(0)
        self.net = inner(nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)))

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        loss = (self(batch) - batch.sum(1, keepdim=True)).square().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def fit(model):
    data = torch.randn(24, 3, generator=torch.Generator().manual_seed(0))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", **quiet)
    trainer.fit(model, torch.utils.data.DataLoader(data, 8))
    return dict(model.state_dict())


@pytest.mark.parametrize("whole", [True, False])
def test_lightning(whole):
    model = wrap(Regression(bare)) if whole else Regression(wrap)
    assert_same(fit(model), fit(Regression(bare)))
    assert (model if whole else model.net).report().graphs
