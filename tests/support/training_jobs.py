"""Real training and inference, healthy or leaking. They run on the GPU where there is one."""

import collections
import copy
import random

import gpt
import torch
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def _model():
    return gpt.GPT(vocabulary=500, width=64, heads=2, layers=2).to(DEVICE)


def _tokens(length=32):
    return torch.randint(500, (4, length), device=DEVICE)


def _mlp():
    return nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 64)).to(DEVICE)


def _train(lengths, after_step=lambda loss: None):
    model = _model()
    optimizer = torch.optim.AdamW(model.parameters())
    for length in lengths:
        after_step(gpt.train_step(model, optimizer, _tokens(length)))
    return model, optimizer


def healthy_steady():
    losses = []
    return _train([32] * 25, losses.append), losses


def healthy_changing_shapes():
    return _train(random.Random(0).choices(range(8, 128), k=20))


def healthy_growing_shapes():
    model, logits = _mlp(), None
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    for size in range(64, 1024, 64):
        batch = torch.randn(size, 128, device=DEVICE)
        (logits := model(batch)).sum().backward()
        optimizer.step()
    return model, optimizer, logits, batch


def healthy_bounded_queue():
    recent = collections.deque(maxlen=8)
    return _train([32] * 16, lambda loss: recent.append(torch.zeros(50_000, device=DEVICE))), recent


def healthy_emptied_each_epoch():
    outputs = []

    def collect(loss):
        outputs[:] = [*outputs[: len(outputs) % 8], torch.zeros(50_000, device=DEVICE)]

    return _train([32] * 23, collect), outputs


def healthy_stopped_late_in_an_epoch():
    seen, steps = [torch.zeros(0, device=DEVICE)], iter(range(99))

    def collect(loss):
        seen[0] = torch.cat([seen[0][: 50_000 * (next(steps) % 12)], torch.zeros(50_000, device=DEVICE)])

    return _train([32] * 34, collect), seen


def _save_every_fourth_step(save):
    model = _mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(24):
        model(torch.empty(64, 128, device=DEVICE)).sum().backward()
        optimizer.step()
        if step % 4 == 3:
            save(copy.deepcopy(model.state_dict()))
    return model, optimizer


def copies_of_the_best_weights():
    best = {}
    return _save_every_fourth_step(best.update), best


def copies_of_every_checkpoint():
    kept = []
    return _save_every_fourth_step(kept.append), kept


def leak_a_model_for_each_fold():
    return [_train([32] * 3)[0] for _ in range(7)]


def healthy_accumulation_and_checkpointing():
    model = _mlp()
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(32):
        batch = torch.randn(64, 128, device=DEVICE)
        torch.utils.checkpoint.checkpoint(model, batch, use_reentrant=False).sum().backward()
        if step % 4 == 3:
            optimizer.step()
            optimizer.zero_grad()
    return model, optimizer


class _Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(4096, 4096 // 16)

    def forward(self, x, past, by_cat):
        keys = self.project(x).repeat(1, 16)
        past[:] = [torch.cat([*past, keys])] if by_cat else [*past, keys]
        return keys.tanh()


def _generate(by_cat, rounds):
    model = _Decoder().to(DEVICE)
    for _ in range(rounds):
        x, past = torch.ones(4, 4096, device=DEVICE), []
        with torch.no_grad():
            for _ in range(30):
                x = model(x, past, by_cat)
    return model, past if by_cat else None


def healthy_kv_cache_by_cat():
    return _generate(True, 1)


def healthy_kv_cache_released():
    return _generate(False, 2)


def healthy_one_long_forward():
    model = gpt.GPT(vocabulary=500, width=64, heads=2, layers=12).to(DEVICE)
    return model, model(_tokens()), [torch.ones(50_000, device=DEVICE) for _ in range(30)]


def leak_outputs():
    kept = []
    return _train([32] * 12, lambda loss: kept.append(torch.zeros(25_600, device=DEVICE))), kept  # the leak


def leak_every_third_step_and_freed_at_the_end():
    kept, steps = [], iter(range(30))
    _train([32] * 30, lambda loss: next(steps) % 3 or kept.append(torch.zeros(76_800, device=DEVICE)))  # the leak


def leak_by_cat():
    model, seen = _mlp(), torch.zeros(0, 64, device=DEVICE)
    for _ in range(20):
        with torch.no_grad():
            seen = torch.cat([seen, model(torch.randn(400, 128, device=DEVICE))])  # the leak
    return model, seen


def leak_graph_in_evaluation():
    trained, total = _train([32] * 8), 0
    for _ in range(12):
        total = total + trained[0](_tokens())  # the leak
    return trained, total


def too_large_for_its_backward():
    """Only on a GPU."""
    if DEVICE == "cuda":
        torch.cuda.set_per_process_memory_fraction(2 * 2**30 / torch.cuda.mem_get_info()[1])
        weights = nn.Parameter(torch.ones(300 << 20, device=DEVICE))
        weights[:10].sum().backward()  # refused
