"""The jobs of sizes_and_gpus.py. Each builds a model on the CPU, and gives it, its repeated layers, and its loss."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from transformers import (
    BertConfig,
    BertForMaskedLM,
    LlamaConfig,
    LlamaForCausalLM,
    ResNetConfig,
    ResNetForImageClassification,
)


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
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 6, "num_attention_heads": 8}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=8000, use_cache=False, attn_implementation=attention, **sizes))
    return model, model.model.layers, _token_loss(2)


def _bert():
    """Its head shares the embedding's table, and it runs under autocast."""
    model = BertForMaskedLM(BertConfig(vocab_size=8000, hidden_size=512, num_hidden_layers=6, num_attention_heads=8))
    return model.train(), model.bert.encoder.layer, _token_loss(4, autocast=True)


def _resnet():
    model = ResNetForImageClassification(ResNetConfig(depths=[2, 2, 2, 2]))

    def loss(model, side):
        return model(torch.randn(32, 3, side, side, device="cuda")).logits.square().mean()

    return model, model.resnet.encoder.stages, loss


BY_SIZE = [Job("llama-eager", 1024, lambda: _llama(256, "eager")), Job("resnet", 192, _resnet)]
BY_GPUS = [Job("llama", 256, lambda: _llama(512, "sdpa")), Job("bert", 256, _bert)]
