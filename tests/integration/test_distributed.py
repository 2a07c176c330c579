"""Two gloo processes on loopback must train as one process does.

The file runs itself in each process, once for all scenarios.
"""

import contextlib
import copy
import os
import subprocess
import sys
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import ortgrad
from ortgrad.runtime.session import Session
from tests.eager_check import assert_same
from tests.export.hosts import Net
from tests.export.hosts import batch as labelled_batch
from tests.module.test_train_loop import Loop, accelerated_run
from tests.profiling import heavy_operators

WIDTH = 64


def make_net():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(4)))


def batch(seed):
    return torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(seed))


def train(model, rows=slice(None), pause=contextlib.nullcontext):
    """Three steps, each of which accumulates two batches."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(3):
        optimizer.zero_grad()
        with pause():
            model(batch(step)[rows]).square().mean().backward()
        model(batch(step + 10)[rows]).square().mean().backward()
        optimizer.step()
    return [getattr(p, "full_tensor", p.detach)() for p in model.parameters()]


def wrap(module):
    return ortgrad.ORTModule(module, fallback="never")


def data_parallel(rank):
    model = DistributedDataParallel(wrap(make_net()))
    assert_same(train(model, slice(rank, None, 2), model.no_sync), train(make_net()))
    assert not heavy_operators(lambda: train(model))


def unused_parameters(rank):
    nets = make_net(), make_net()
    for net in nets:
        net[0].spare = nn.Parameter(torch.ones(3))
    model = DistributedDataParallel(wrap(nets[0]), find_unused_parameters=True)
    assert_same(train(model, slice(rank, None, 2)), train(nets[1]))
    assert nets[0][0].spare.grad is None


def overlap(rank):
    """Some bucket's all-reduce must start before the last backward graph does."""
    events, run = [], Session.run
    model = DistributedDataParallel(wrap(make_net()), bucket_cap_mb=0.02)
    model.register_comm_hook(
        None, lambda g, bucket: events.append("sum") or allreduce_hook(g, bucket)
    )
    assert_same(train(model, slice(rank, None, 2)), train(make_net()))
    loss = model(batch(0)).sum()
    events.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Session, "run", lambda *args: events.append("graph") or run(*args))
        loss.backward()
    assert "graph" in events[events.index("sum") :], events


def sharded(net, root):
    mesh = init_device_mesh("cpu", (2,))
    for block in net:
        fully_shard(block, mesh=mesh)
    return fully_shard(root, mesh=mesh)


def shards_inside_the_wrapper(rank):
    net = make_net()
    model = ortgrad.ORTModule(sharded(net, net))
    with pytest.warns(ortgrad.FallbackWarning):  # FSDP's hooks break the graph.
        assert_same(train(model, slice(rank, None, 2)), train(make_net()))
    assert not heavy_operators(lambda: train(model))


def wrappers_inside_the_shards(rank):
    net = nn.Sequential(*map(wrap, make_net()))
    assert_same(train(sharded(net, net), slice(rank, None, 2)), train(make_net()))
    assert not heavy_operators(lambda: train(net))


class SumInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, dy):
        dist.all_reduce(dy := dy.clone())
        return dy


class SumInForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        dist.all_reduce(x := x.clone())
        return x

    @staticmethod
    def backward(ctx, dy):
        return dy


class TensorParallel(nn.Module):
    """Two layers, split by columns and then by rows, between two that every rank has."""

    def __init__(self, part, split):
        super().__init__()
        net, self.split = make_net(), split
        self.first, self.last = net[0], net[3]
        self.up = nn.Parameter(net[1][0].weight[part].detach().clone())
        self.down = nn.Parameter(net[2][0].weight[:, part].T.detach().clone())

    def forward(self, x):
        x = self.first(x)
        x = SumInBackward.apply(x) if self.split else x
        x = (x @ self.up.T).relu() @ self.down
        return self.last(SumInForward.apply(x) if self.split else x)


def tensor_parallel(rank):
    part = slice(rank, None, 2)
    model = ortgrad.ORTModule(TensorParallel(part, split=True))
    with pytest.warns(ortgrad.FallbackWarning):
        actual = train(model)
    up, down, *shared = train(TensorParallel(slice(None), split=False))
    assert_same(actual, [up[part], down[part], *shared])
    assert not heavy_operators(lambda: train(model))


class Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        dist.send(x, 1)
        return x.clone()

    @staticmethod
    def backward(ctx, dy):
        dist.recv(dx := torch.empty_like(dy), 1)
        return dx


class Receive(torch.autograd.Function):
    @staticmethod
    def forward(ctx, like):
        dist.recv(x := torch.empty_like(like), 0)
        return x

    @staticmethod
    def backward(ctx, dy):
        dist.send(dy.contiguous(), 0)


class Stage(nn.Module):
    def __init__(self, rank):
        super().__init__()
        self.first, self.layers = rank == 0, make_net()[2 * rank : 2 * rank + 2]

    def forward(self, x):
        if self.first:
            return Send.apply(self.layers(x))
        return self.layers(Receive.apply(x.requires_grad_()))


def pipeline_parallel(rank):
    model = ortgrad.ORTModule(Stage(rank))
    with pytest.warns(ortgrad.FallbackWarning):
        actual = train(model)
    assert_same(actual, train(make_net())[4 * rank : 4 * rank + 4])
    assert not heavy_operators(lambda: train(model))


class Routed(Net):
    """With batch statistics. Only some batches reach `unused`, and none `spare`."""

    def __init__(self, checkpointed):
        super().__init__()
        self.spare, self.checkpointed = nn.Parameter(torch.ones(2)), checkpointed

    def forward(self, x, labels, extra):
        hidden = (
            checkpoint(self.body, x, use_reentrant=False) if self.checkpointed else self.body(x)
        )
        loss = nn.functional.cross_entropy(self.head(hidden), labels)
        return loss * self.unused.mean() if extra else loss


def steps_equal_ddp(rank, make, *, checkpointed=False, views=False, **options):
    """The processes start from different weights, and see different batches."""
    results = []
    for kind in (ortgrad.TrainStep, Loop):
        torch.manual_seed(rank)
        model = DistributedDataParallel(
            Routed(checkpointed), find_unused_parameters=True, gradient_as_bucket_view=views
        )
        optimizer, own = make(model.parameters(), lr=0.01), copy.deepcopy(options)
        step, losses = kind(model, optimizer, **own), []
        for i in range(8):
            x, labels = labelled_batch().values()
            if "scaler" in own and (i, rank) == (4, 1):
                x = x * torch.inf
                model.eval()  # Keeps the infinities out of the running statistics.
            waits = kind is Loop and (i + 1) % step.accumulate
            with model.no_sync() if waits else contextlib.nullcontext():
                losses.append(step(x, labels, (i, rank) in ((0, 0), (3, 1))))
            model.train()
        scale = own["scaler"].state_dict() if "scaler" in own else None
        results.append([losses, model.state_dict(), scale])
        assert all(p.grad is None for p in model.parameters())
    assert_same(*results)


def train_step(rank):
    steps_equal_ddp(rank, torch.optim.AdamW, max_grad_norm=0.3)


def train_step_that_accumulates_and_scales(rank):
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    options = {"accumulate": 2, "max_grad_norm": 0.3, "scaler": scaler}
    steps_equal_ddp(rank, torch.optim.Adagrad, checkpointed=True, views=True, **options)


def train_step_under_accelerate(rank):
    from accelerate import Accelerator

    places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    os.environ.update({name: str(x) for name, x in places.items()}, OMP_NUM_THREADS="1")
    os.environ.update(MASTER_ADDR="127.0.0.1")
    results = []
    for ours in (True, False):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        assert accelerator.num_processes == 2
        results.append(accelerated_run(accelerator, ours))
    assert_same(*results)


SCENARIOS = [
    data_parallel, unused_parameters, overlap, shards_inside_the_wrapper,
    wrappers_inside_the_shards, tensor_parallel, pipeline_parallel, train_step,
    train_step_that_accumulates_and_scales, train_step_under_accelerate,
]  # fmt: skip


def main(rank, folder):
    torch.set_num_threads(1)
    warnings.simplefilter("error", ortgrad.FallbackWarning)
    timeout = timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, 2, rank)
    for scenario in SCENARIOS:
        try:
            scenario(rank)
            outcome = "passed"
        except BaseException:
            outcome = traceback.format_exc()
        Path(folder, f"{scenario.__name__}.{rank}").write_text(outcome)
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    settings = {
        "cwd": Path(__file__).parents[2],
        "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
    }
    command = [sys.executable, "-m", "tests.integration.test_distributed"]
    ranks = [subprocess.Popen([*command, str(rank), folder], **settings) for rank in range(2)]
    try:
        assert [process.wait(600) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
    return folder


@pytest.mark.xdist_group("distributed")
@pytest.mark.parametrize("name", [scenario.__name__ for scenario in SCENARIOS])
def test_two_processes_train_as_one(outcomes, name):
    for rank in range(2):
        outcome = (outcomes / f"{name}.{rank}").read_text()
        assert outcome == "passed", outcome


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
