"""The model in the saved files. Pickles name this module, so it must stay where it is."""

import torch
from torch import nn

STEPS, MAX_GRAD_NORM = 3, 0.5


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 5, bias=False), nn.BatchNorm1d(5), nn.Tanh())
        self.head = nn.Linear(5, 2)

    def forward(self, x, labels):
        return nn.functional.cross_entropy(self.head(self.body(x)), labels)


def batch(number):
    seeded = torch.Generator().manual_seed(number)
    return torch.randn(6, 3, generator=seeded), torch.randint(2, (6,), generator=seeded)


def start():
    torch.manual_seed(0)
    net = Net()
    return net, adamw(net)


def adamw(net):
    return torch.optim.AdamW(net.parameters(), lr=0.05)


def train(net, optimizer, numbers):
    for number in numbers:
        optimizer.zero_grad()
        net(*batch(number)).backward()
        nn.utils.clip_grad_norm_(net.parameters(), MAX_GRAD_NORM)
        optimizer.step()
