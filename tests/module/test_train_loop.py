"""`TrainStep` in a real loop: accumulation, outputs, loss scaling, checkpoints and Accelerate."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ortgrad
from tests.eager_check import assert_same
from tests.export.hosts import Net, batch
from tests.profiling import heavy_operators

ADAMW = torch.optim.AdamW


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Loop:
    """The eager loop that a TrainStep must match."""

    def __init__(self, module, optimizer, max_grad_norm=None, accumulate=1, scaler=None):
        self.module, self.optimizer, self.max_grad_norm = module, optimizer, max_grad_norm
        self.accumulate, self.batches = accumulate, 0
        self.scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)

    def __call__(self, *data):
        loss = self.module(*data)
        with torch.autocast("cpu", enabled=False):
            self.scaler.scale(loss / self.accumulate).backward()
        self.batches = (self.batches + 1) % self.accumulate
        if not self.batches:
            self.scaler.unscale_(self.optimizer)
            if self.max_grad_norm:
                nn.utils.clip_grad_norm_(self.module.parameters(), self.max_grad_norm)
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()
        return loss.detach()


def both(net, make=ADAMW, **options):
    eager = copy.deepcopy(net)
    loop = Loop(eager, make(eager.parameters(), lr=0.01), **copy.deepcopy(options))
    return ortgrad.TrainStep(net, make(net.parameters(), lr=0.01), **options), loop


class Routed(Net):
    """Only some batches reach `unused`."""

    def forward(self, x, labels, extra=False):
        loss = super().forward(x, labels)
        return loss * self.unused.mean() if extra else loss


@pytest.mark.parametrize(
    ("make", "kernels"),
    [(ADAMW, "generated"), (ADAMW, "standard"), (torch.optim.Adagrad, "standard")],
)
def test_accumulation(make, kernels):
    net = Routed()
    _, loop = both(net, make, accumulate=3, max_grad_norm=0.3)
    optimizer = make(net.parameters(), lr=0.01)
    step = ortgrad.TrainStep(net, optimizer, accumulate=3, max_grad_norm=0.3, kernels=kernels)
    for i in range(12):
        if i in (9, 11):
            step.accumulate = loop.accumulate = 2 if i == 9 else 1
        data = *batch().values(), i in (3, 7)
        assert_same(step(*data), loop(*data))
        assert step.updated == (not loop.batches)
        optimizer.zero_grad()  # This must not lose the accumulated gradients.
    assert_same(net.state_dict(), loop.module.state_dict())
    assert all(p.grad is None for p in net.parameters())


def test_a_failed_batch_or_a_pickle_loses_no_sum():
    net = Net()
    step, loop = both(net, accumulate=2, scaler=torch.amp.GradScaler("cpu"))
    data = batch().values()
    assert_same(step(*data), loop(*data))
    with pytest.raises(IndexError, match="out of bounds"):
        step(torch.randn(8, 5), torch.full([8], 3))
    with pytest.raises(ortgrad.OrtgradError, match="1 of 2 batches"):
        step.accumulate = 3
    step, net = pickle.loads(pickle.dumps((step, net)))
    data = batch().values()
    assert_same(step(*data), loop(*data))
    assert_same(net.state_dict(), loop.module.state_dict())


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"accumulate": 0}, ortgrad.OrtgradError),
        ({"accumulate": 2.0}, ortgrad.OrtgradError),
        ({"return_outputs": "yes"}, TypeError),
        ({"scaler": 1024}, TypeError),
    ],
)
def test_bad_options(options, error):
    net = Net()
    with pytest.raises(error, match=next(iter(options))):
        ortgrad.TrainStep(net, ADAMW(net.parameters()), **options)


class Predicts(Net):
    def __init__(self, reentrant=None):
        super().__init__()
        self.first, self.reentrant = nn.Linear(5, 5), reentrant

    def forward(self, x, labels):
        x = self.first(x)
        plain = self.reentrant is None
        hidden = self.body(x) if plain else checkpoint(self.body, x, use_reentrant=self.reentrant)
        logits = self.head(hidden)
        loss = nn.functional.cross_entropy(logits, labels)
        return {"loss": loss, "more": (logits, logits.argmax(1), hidden * self.unused[0], "text")}


@pytest.mark.parametrize(("reentrant", "accumulate"), [(None, 1), (None, 2), (False, 1), (True, 2)])
def test_outputs_and_checkpoints(reentrant, accumulate):
    net = Predicts(reentrant)
    eager, net.head.bias.grad = copy.deepcopy(net), torch.ones(3)
    optimizers = [torch.optim.SGD(x.parameters(), 0.1, 0.9, weight_decay=0.1) for x in (net, eager)]
    step = ortgrad.TrainStep(net, optimizers[0], accumulate=accumulate, return_outputs=True)
    results = []
    loop = Loop(
        lambda *x: results.append(eager(*x)) or results[-1]["loss"], optimizers[1], None, accumulate
    )
    for _ in range(4):
        data = batch().values()
        outputs, _ = step(*data), loop(*data)
        assert outputs["more"][3] == "text"
        ours, theirs = ([x["loss"], *x["more"][:3]] for x in (outputs, results[-1]))
        assert_same(ours, theirs)
        assert not any(y.requires_grad for y in ours)
    assert_same(net.state_dict(), eager.state_dict())  # A second run moves the statistics again.
    assert [p.grad is None for p in net.head.parameters()] == [True, False]
    assert net.head.bias.grad.tolist() == [1, 1, 1]
    assert not heavy_operators(lambda: step(*data))


def test_a_checkpoint_keeps_only_its_inputs():
    class Deep(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = nn.Sequential(nn.Linear(4, 256), nn.Tanh(), nn.Linear(256, 4))

        def forward(self, x):
            for _ in range(3):
                x = checkpoint(self.block, x, use_reentrant=False)
            return x.square().mean()

    net = Deep()
    step = ortgrad.TrainStep(net, ADAMW(net.parameters()))
    step(torch.randn(512, 4))
    (graph,) = step.report().graphs
    assert graph.backward
    assert graph.saved_bytes < 512 * 256


@pytest.mark.slow
@pytest.mark.parametrize(("reentrant", "lora"), [(False, True), (True, False)])
def test_a_checkpointed_llama(reentrant, lora):
    transformers, peft = map(pytest.importorskip, ("transformers", "peft"))
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=2, **sizes)
    net = transformers.LlamaForCausalLM(config).train()
    net.gradient_checkpointing_enable({"use_reentrant": reentrant})
    net = peft.get_peft_model(net, peft.LoraConfig(r=2, init_lora_weights=False)) if lora else net
    eager = copy.deepcopy(net)
    ours, theirs = (torch.optim.SGD(x.parameters(), 0.1, 0.9) for x in (net, eager))
    step = ortgrad.TrainStep(net, ours, accumulate=2, return_outputs=True)
    loop = Loop(lambda x: eager(input_ids=x, labels=x).loss, theirs, accumulate=2)
    for i in range(6):
        x = torch.randint(64, (2, 8 + i % 3))
        assert_same(step(input_ids=x, labels=x).loss, loop(x))
    assert_same(net.state_dict(), eager.state_dict())
    assert not heavy_operators(lambda: step(input_ids=x, labels=x))


@pytest.mark.parametrize("make", [ADAMW, torch.optim.Adagrad])
def test_a_scaler_skips_backs_off_and_grows(make):
    net, scaler = Net().eval(), torch.amp.GradScaler("cpu", init_scale=1000, growth_interval=2)
    step, loop = both(net, make, accumulate=2, max_grad_norm=0.3, scaler=scaler)
    updates = []
    for i in range(14):
        x, labels = batch().values()
        x[0, 0] = torch.inf if i in (0, 7) else x[0, 0]
        assert_same(step(x, labels), loop(x, labels))
        assert scaler.state_dict() == loop.scaler.state_dict()
        updates += [i] * step.updated
        if i == 9:
            for each in (scaler, loop.scaler):
                each.load_state_dict(scaler.state_dict() | {"scale": 8.0})
    assert updates == [3, 5, 9, 11, 13]
    assert_same(net.state_dict(), loop.module.state_dict())


def test_float16_overflows_where_eager_does():
    net, scaler = Net(), torch.amp.GradScaler("cpu", init_scale=2.0**24, backoff_factor=2**-4)
    step, loop = both(net, torch.optim.SGD, scaler=scaler)
    for _ in range(6):
        data = batch().values()
        with torch.autocast("cpu", torch.float16):
            assert_same(step(*data), loop(*data), torch.float16)
        assert scaler.get_scale() == loop.scaler.get_scale()
    assert step.updated
    assert scaler.get_scale() < 2**24
    assert_same(net.state_dict(), loop.module.state_dict(), torch.float16)


@pytest.fixture
def accelerate():
    """Accelerate's state is global, and any test that uses a `Trainer` leaves some behind."""
    module = pytest.importorskip("accelerate")

    def reset():
        module.state.AcceleratorState._reset_state(reset_partial_state=True)
        module.state.GradientState._reset_state()

    reset()
    yield module
    reset()


def accelerated_run(accelerator, ours, poisoned=(), **options):
    """Two epochs of five batches, so that each ends in a short accumulation."""
    torch.manual_seed(0)
    net, data = Net().eval(), batch(40 * accelerator.num_processes)
    data["x"][list(poisoned)] = torch.inf
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*data.values()), 8)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    net.unused.requires_grad_(False)
    model, optimizer, loader, schedule = accelerator.prepare(net, optimizer, loader, schedule)
    step = ours and ortgrad.TrainStep(model, optimizer, max_grad_norm=0.3, **options)
    history = []
    for x, labels in (item for _ in range(2) for item in loader):
        with accelerator.accumulate(model):
            if step:
                loss = step(x, labels)
            else:
                accelerator.backward(loss := model(x, labels))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.3)
                optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        history.append((loss.detach(), schedule.get_last_lr(), optimizer.step_was_skipped))
    return history, net.state_dict(), accelerator.scaler and accelerator.scaler.state_dict()


@pytest.mark.parametrize("precision", ["no", "bf16", "scaled"])
def test_what_accelerate_has_prepared(precision, accelerate):
    results = []
    for ours in (False, True):
        mixed = "bf16" if precision == "bf16" else "no"
        accelerator = accelerate.Accelerator(
            cpu=True, gradient_accumulation_steps=2, mixed_precision=mixed
        )
        if precision == "scaled":  # Accelerate makes one only for a GPU.
            accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
            accelerator.unscale_gradients = lambda a=accelerator: a.scaler.unscale_(
                a._optimizers[0].optimizer
            )
        results.append(accelerated_run(accelerator, ours, [20] * (precision == "scaled")))
    assert_same(*results, torch.bfloat16 if precision == "bf16" else None)
    with pytest.raises(ortgrad.OrtgradError, match=r"`accumulate` is 3.*accumulates 2"):
        accelerated_run(accelerator, True, accumulate=3)
