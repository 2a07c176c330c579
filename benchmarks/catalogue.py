"""Every workload by name, and which of them each device runs unless told."""

import argparse
import functools
from collections.abc import Callable

import torch

from benchmarks import architectures, experts, pretrained, signals
from benchmarks.workloads import PADDED_TEXT, WORKLOADS, LanguageModel, Workload, with_logits


def language_model(vocab: int, width: int, layers: int, batch: int, length: int) -> Workload:
    tokens = torch.randint(vocab, (batch, length))
    return LanguageModel(vocab, width, layers, length), (tokens, tokens.roll(-1, 1))


def _repeated(name: str, times: int) -> Workload:
    model, batch = WORKLOADS[name]()
    return model, tuple(torch.cat([x] * times) for x in batch)


_CPU: dict[str, Callable[[], Workload]] = {
    **WORKLOADS,
    **PADDED_TEXT,
    **{
        f"{name}_logits": functools.partial(with_logits, build)
        for name, build in PADDED_TEXT.items()
    },
    **pretrained.FINE_TUNING,
    **architectures.ARCHITECTURES,
    **experts.MIXTURES,
    **signals.SIGNALS,
}
_GPU: dict[str, Callable[[], Workload]] = {
    "bert_base": pretrained.bert_base,
    "gpt_large": lambda: language_model(32768, 1024, 12, 16, 512),
    "resnet_large": lambda: _repeated("resnet", 32),
    "pointnet_large": lambda: _repeated("pointnet", 16),
}
_SCALED: dict[str, Callable[[], Workload]] = {
    "gpt_10x_batch": lambda: _repeated("gpt", 10),
    "resnet_10x_batch": lambda: _repeated("resnet", 10),
    "mobilenet_10x_batch": lambda: _repeated("mobilenet", 10),
    "lstm_10x_batch": lambda: _repeated("lstm", 10),
    "gpt_10x_layers": lambda: language_model(2048, 256, 40, 8, 128),
}
ALL = {**_CPU, **_GPU, **_SCALED}
DEFAULTS = {"cpu": list(_CPU), "cuda": list(_GPU)}


def check_names(parser: argparse.ArgumentParser, names: list[str]) -> None:
    if unknown := set(names) - set(ALL):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
