"""Small and unlike jobs for checking predictions against real runs. They run on the GPU where there is one.

`width` sets a model's size, so that tests can use the same jobs as the benchmark.
"""

import functools
import itertools

import torch
from gpt import Block
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
OPTIMIZERS = {
    "adamw": torch.optim.AdamW,
    "fused": functools.partial(torch.optim.AdamW, fused=True),
    "sgd": functools.partial(torch.optim.SGD, lr=1e-4),
    "adafactor": torch.optim.Adafactor,
}


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.first, self.second = nn.Conv2d(inputs, outputs, 3, stride, 1), nn.Conv2d(outputs, outputs, 3, 1, 1)
        self.norms = nn.ModuleList(nn.BatchNorm2d(outputs) for _ in range(2))
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        hidden = self.norms[0](self.first(x)).relu_()
        return (self.norms[1](self.second(hidden)) + self.shortcut(x)).relu_()


class ResNet(nn.Module):
    def __init__(self, width):
        super().__init__()
        widths = [width, *(width << stage for stage in range(3) for _ in range(3))]
        self.stem, self.head = nn.Conv2d(3, width, 3, 1, 1), nn.Linear(widths[-1], 10)
        self.layers = nn.Sequential(*itertools.starmap(Residual, itertools.pairwise(widths)))

    def forward(self, x):
        return self.head(self.layers(self.stem(x)).mean((2, 3)))


class Language(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embedding, self.blocks = (
            nn.Embedding(30 * width + 7, width),
            nn.Sequential(*(Block(width, 4) for _ in range(6))),
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 30 * width + 7, bias=False)

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.embedding(tokens))))


class Translator(nn.Module):
    """Both embeddings and the output layer share one table, and a module outside the tree runs in each layer."""

    def __init__(self, width):
        super().__init__()
        self.source = nn.Embedding(30 * width + 7, width)
        self.encoder = nn.Sequential(*(Block(width, 4) for _ in range(4)))
        self.target = nn.Embedding(30 * width + 7, width)
        self.decoder = nn.Sequential(*(Block(width, 4) for _ in range(4)))
        self.output = nn.Linear(width, 30 * width + 7)
        self.target.weight = self.output.weight = self.source.weight
        for block in (*self.encoder, *self.decoder):
            block.attn.register_forward_hook(lambda _, inputs, result, outside=nn.Tanh(): outside(result))  # noqa: B008

    def forward(self, source, target):
        context = self.encoder(self.source(source)).mean(1, keepdim=True)
        return self.output(self.decoder(self.target(target) + context))


class CachedLayer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.kv_cache = None

    def forward(self, x):
        query, new = self.qkv(x).unflatten(-1, (3, 4, -1)).permute(0, 2, 3, 1, 4).split([1, 2], dim=1)
        self.kv_cache = torch.cat([new] if self.kv_cache is None else [self.kv_cache, new], dim=3)
        attended = functional.scaled_dot_product_attention(query[:, 0], *self.kv_cache.unbind(1))
        return x + self.mlp(attended.transpose(1, 2).flatten(2))


def generation_step(width):
    """Build a model. Returns a function that reads a batch of prompts and generates 24 tokens for each."""
    with torch.device(DEVICE):
        embedding, head = nn.Embedding(30 * width + 7, width), nn.Linear(width, 30 * width + 7)
        layers = nn.Sequential(*(CachedLayer(width) for _ in range(6)))

    @torch.no_grad()
    def step(batch):
        tokens = torch.randint(width, (batch, width), device=DEVICE)
        for _ in range(24):
            tokens = head(layers(embedding(tokens))[:, -1:]).argmax(-1)
        for layer in layers:
            layer.kv_cache = None

    return step


def _language(width, lengths=(1,), autocast=False):
    model, turns = Language(width), itertools.cycle(lengths)

    def loss(batch):
        tokens = torch.randint(width, (batch, round(width * next(turns))), device=DEVICE)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            return functional.cross_entropy(model(tokens).flatten(0, 1).float(), tokens.flatten())

    return model, "blocks", loss


def _vision(width):
    model = ResNet(width // 4)
    return model, "layers", lambda batch: model(torch.randn(batch, 3, 48, 48, device=DEVICE)).square().mean()


def _encoder(width):
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
    model = nn.TransformerEncoder(layer, 6, enable_nested_tensor=False)
    return model, "layers", lambda batch: model(torch.randn(batch, 80, width, device=DEVICE)).square().mean()


def _translation(width):
    model = Translator(width)

    def loss(batch):
        source, target = (torch.randint(width, (batch, length), device=DEVICE) for length in (width, width // 4))
        return functional.cross_entropy(model(source, target).flatten(0, 1), target.flatten())

    return model, "encoder", loss


def _two_views(width):
    model, layers, loss = _encoder(width)
    return model, layers, lambda batch: loss(batch) * loss(batch)


def _distillation(width):
    student, teacher = Language(width), Language(2 * width).requires_grad_(False).eval()

    def loss(batch):
        tokens = torch.randint(width, (batch, width), device=DEVICE)
        with torch.no_grad():
            labels = teacher(tokens).argmax(-1) % width
        return functional.cross_entropy(student(tokens).flatten(0, 1), labels.flatten())

    return student, "blocks", loss


# Each gives a model, the name of its repeated layers, and a function from a batch size to the loss.
JOBS = {
    "language": _language,
    "autocast": functools.partial(_language, autocast=True),
    "changing lengths": functools.partial(_language, lengths=(0.6, 1.5, 1)),
    "vision": _vision,
    "encoder": _encoder,
    "translation": _translation,
    "two views": _two_views,
    "distillation": _distillation,
}


def training_step(job, width, optimizer="adamw", checkpointed=False, accumulate=1):
    """Build the job. Returns a function that runs one step at a batch size, and the pattern for its layers."""
    with torch.device(DEVICE):
        model, layers, loss = JOBS[job](width)
    for layer in getattr(model, layers) if checkpointed else ():
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
    updater = OPTIMIZERS[optimizer](model.parameters())

    def step(batch):
        for _ in range(accumulate):
            loss(batch).backward()
        updater.step()
        updater.zero_grad()

    return step, f"{layers}.*"
