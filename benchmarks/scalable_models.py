"""The jobs of sizes_and_gpus.py. Each builds a model on the CPU, and gives it, its repeated layers, and its loss.

Each imports transformers for itself, since that may touch CUDA, and a process that has cannot fork.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn


class Job(NamedTuple):
    name: str
    size: int  # A length, or a side.
    build: Callable


def _token_loss(batch, autocast=False):
    def loss(model, length):
        tokens = torch.randint(8000, (batch, length), device="cuda")
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            return model(tokens, labels=tokens).loss

    return loss


def _llama(width, attention):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 6, "num_attention_heads": 8}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=8000, use_cache=False, attn_implementation=attention, **sizes))
    return model, model.model.layers, _token_loss(2)


def _bert():
    """Its head shares the embedding's table, and it runs under autocast."""
    from transformers import BertConfig, BertForMaskedLM

    model = BertForMaskedLM(BertConfig(vocab_size=8000, hidden_size=512, num_hidden_layers=6, num_attention_heads=8))
    return model.train(), model.bert.encoder.layer, _token_loss(4, autocast=True)


def _resnet():
    from transformers import ResNetConfig, ResNetForImageClassification

    model = ResNetForImageClassification(ResNetConfig(depths=[2, 2, 2, 2]))

    def loss(model, side):
        return model(torch.randn(32, 3, side, side, device="cuda")).logits.square().mean()

    return model, model.resnet.encoder.stages, loss


class _Conformer(nn.Module):
    """A layer of a speech model, with attention and a depthwise convolution over time."""

    def __init__(self, width):
        super().__init__()
        self.attention = nn.MultiheadAttention(width, 4, batch_first=True)
        self.mixing = nn.Sequential(
            nn.Conv1d(width, 2 * width, 1), nn.GLU(1), nn.Conv1d(width, width, 15, 1, 7, groups=width)
        )
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        x = x + self.attention(x, x, x)[0]
        x = x + self.mixing(x.mT).mT
        return x + self.feed(x)


class _Speech(nn.Module):
    def __init__(self, width=256):
        super().__init__()
        self.subsampling, self.layers = (
            nn.Conv1d(80, width, 5, 4),
            nn.Sequential(*(_Conformer(width) for _ in range(6))),
        )
        self.memory, self.head = nn.LSTM(width, width, batch_first=True), nn.Linear(width, 1000)

    def forward(self, frames):
        return self.head(self.memory(self.layers(self.subsampling(frames).mT))[0])


def _speech():
    model = _Speech()
    return (
        model,
        model.layers,
        lambda model, frames: model(torch.randn(8, 80, frames, device="cuda")).log_softmax(-1).mean(),
    )


def _swin():
    """Its stages differ in width, so its units do too."""
    from transformers import SwinConfig, SwinForImageClassification

    model = SwinForImageClassification(SwinConfig(depths=[2, 2, 4, 2], num_labels=100))

    def loss(model, side):
        return model(torch.randn(4, 3, side, side, device="cuda")).logits.square().mean()

    return model, model.swin.encoder.layers, loss


def _vit():
    """Its attention scores follow the fourth power of the side."""
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 8}
    model = ViTForImageClassification(ViTConfig(attn_implementation="eager", **sizes))

    def loss(model, side):
        images = torch.randn(16, 3, side, side, device="cuda")
        return model(images, interpolate_pos_encoding=True).logits.square().mean()

    return model, [], loss


# The last of each list was written after the predictions, and nothing was tuned on it.
BY_SIZE = [
    Job("llama-eager", 1024, lambda: _llama(256, "eager")),
    Job("resnet", 192, _resnet),
    Job("speech", 1600, _speech),
    Job("vit", 320, _vit),
]
BY_GPUS = [Job("llama", 256, lambda: _llama(512, "sdpa")), Job("bert", 256, _bert), Job("swin", 224, _swin)]
