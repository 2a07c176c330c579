"""Running exported files as a user's program would: stock ONNX Runtime, with its defaults."""

import numpy as np
import onnx
import onnxruntime
import torch
from safetensors.numpy import load_file
from torch import nn

from tests.eager_check import assert_same


def host(path):
    """Check that the file is standard ONNX, and load it as a function of named arrays."""
    onnx.checker.check_model(str(path), full_check=True)
    assert [entry.domain for entry in onnx.load(path, load_external_data=False).opset_import] == [
        ""
    ]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]

    def run(feeds):
        arrays = {
            name: np.asarray(x.detach() if torch.is_tensor(x) else x) for name, x in feeds.items()
        }
        return dict(zip(names, session.run(None, arrays), strict=True))

    return run


class Training:
    def __init__(self, folder):
        self.train, self.evaluate = host(folder / "train.onnx"), host(folder / "eval.onnx")
        self.state = load_file(folder / "state.safetensors")

    def step(self, **batch):
        results = self.train(batch | self.state)
        loss = results.pop("loss")
        for name, value in results.items():
            assert name.endswith(".next")
            assert name.removesuffix(".next") in self.state
            self.state[name.removesuffix(".next")] = value
        return torch.from_numpy(loss)

    def assert_equals(self, module):
        expected = dict(module.state_dict())
        assert_same({name: torch.from_numpy(self.state[name]) for name in expected}, expected)


def eager_step(module, optimizer, *batch, max_grad_norm=None):
    optimizer.zero_grad()
    loss = module(*batch)
    loss.backward()
    if max_grad_norm:
        trained = [p for group in optimizer.param_groups for p in group["params"]]
        nn.utils.clip_grad_norm_(trained, max_grad_norm)
    optimizer.step()
    return loss.detach()


class Net(nn.Module):
    """Small, with batch statistics, and a parameter that the loss does not reach."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(5, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh())
        self.head, self.unused = nn.Linear(6, 3), nn.Parameter(torch.ones(2))

    def forward(self, x, labels):
        return nn.functional.cross_entropy(self.head(self.body(x)), labels)


def batch(size=8):
    return {"x": torch.randn(size, 5), "labels": torch.randint(3, (size,))}


def grouped(kind, net, **options):
    head = {"params": net.head.parameters(), "lr": 0.002, "weight_decay": 0.0}
    return kind([{"params": [*net.body.parameters(), net.unused]}, head], **options)


_SGD, _ADAM, _ADAMW = torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW
OPTIMIZERS = {
    "sgd": (_SGD, {"lr": 0.1}),
    "momentum": (_SGD, {"lr": 0.05, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.01}),
    "nesterov": (_SGD, {"lr": 0.05, "momentum": 0.8, "nesterov": True}),
    "adam": (_ADAM, {"lr": 0.01, "betas": (0.8, 0.99), "eps": 1e-3, "weight_decay": 0.1}),
    "amsgrad": (_ADAM, {"lr": 0.01, "betas": (0.9, 0.7), "amsgrad": True, "maximize": True}),
    "adamw": (_ADAMW, {"lr": 0.01, "weight_decay": 0.1}),
}
