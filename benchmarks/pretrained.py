"""Fine-tuning workloads with the architectures of published models. They need `transformers`.

The weights are random, which changes no timing and needs no download.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.workloads import TextLoss, Workload


def _classifier(kind: str, batch: int, length: int, *, lora: bool = False) -> Workload:
    from transformers import AutoConfig, AutoModelForSequenceClassification

    config = AutoConfig.for_model(kind)
    model = AutoModelForSequenceClassification.from_config(config).train()
    if lora:
        from peft import LoraConfig, get_peft_model

        settings = LoraConfig(task_type="SEQ_CLS", r=8, target_modules=["q_lin", "v_lin"])
        model = get_peft_model(model, settings)
    lengths = torch.linspace(length, length // 2, batch).long()
    mask = (torch.arange(length) < lengths[:, None]).long()
    tokens = torch.randint(1, config.vocab_size, (batch, length)) * mask
    return TextLoss(model), (tokens, mask, torch.randint(2, (batch,)))


def distilbert() -> Workload:
    """DistilBERT on a padded batch of 8 by 128."""
    return _classifier("distilbert", 8, 128)


def distilbert_lora() -> Workload:
    """The same, frozen but for adapters of rank 8 on the queries and values, and the head."""
    return _classifier("distilbert", 8, 128, lora=True)


def bert_base() -> Workload:
    """BERT-base on a padded batch of 32 by 256: a GPU's size."""
    return _classifier("bert", 32, 256)


class _ImageLoss(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return self.model(images, labels=labels).loss


def _image_classifier(kind: str, **settings: Any) -> Workload:
    from transformers import AutoConfig, AutoModelForImageClassification

    config = AutoConfig.for_model(kind, num_labels=1000, **settings)
    model = AutoModelForImageClassification.from_config(config).train()
    return _ImageLoss(model), (torch.randn(8, 3, 224, 224), torch.randint(1000, (8,)))


def resnet18() -> Workload:
    """ResNet-18 on 8 images of 224 by 224."""
    widths = [64, 128, 256, 512]
    return _image_classifier("resnet", layer_type="basic", depths=[2] * 4, hidden_sizes=widths)


def resnet50() -> Workload:
    """ResNet-50 on the same."""
    return _image_classifier("resnet")


FINE_TUNING: dict[str, Callable[[], Workload]] = {
    build.__name__: build for build in (distilbert, distilbert_lora, resnet18, resnet50)
}
