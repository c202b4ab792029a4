"""Next-token model for source code with a hash-routed mixture of experts, one expert per rank."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

VOCAB, DIM, HIDDEN = 256, 128, 1024
BATCH, CONTEXT = 16, 128
STEPS = 42


class Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, send, recv):
        ctx.splits = send, recv
        out = x.new_empty(sum(recv), x.shape[1])
        dist.all_to_all_single(out, x.contiguous(), recv, send)
        return out

    @staticmethod
    def backward(ctx, grad):
        send, recv = ctx.splits
        out = grad.new_empty(sum(send), grad.shape[1])
        dist.all_to_all_single(out, grad.contiguous(), send, recv)
        return out, None, None


class HashMoE(nn.Module):
    def __init__(self):
        super().__init__()
        self.world = dist.get_world_size()
        self.expert = nn.Sequential(nn.Linear(DIM, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, DIM))

    def forward(self, h, ids):
        owner = (VOCAB - 1 - ids) * self.world // VOCAB  # the fault
        order = owner.argsort()
        send = owner.bincount(minlength=self.world)
        recv = torch.empty_like(send)
        dist.all_to_all_single(recv, send)
        send, recv = send.tolist(), recv.tolist()
        routed = Exchange.apply(h[order], send, recv)
        returned = Exchange.apply(self.expert(routed), recv, send)
        return h + returned[order.argsort()]


class CodeModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, DIM)
        self.mix = nn.Conv1d(DIM, DIM, 4, groups=DIM)
        self.layers = nn.ModuleList(HashMoE() for _ in range(2))
        self.head = nn.Linear(DIM, VOCAB)

    def forward(self, ids):
        h = self.mix(F.pad(self.embed(ids).transpose(1, 2), (3, 0))).transpose(1, 2).flatten(0, 1)
        for layer in self.layers:
            h = layer(h, ids.flatten())
        return self.head(h)


def main():
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = CodeModel()
    shared = [p for name, p in model.named_parameters() if ".expert." not in name]
    opt = torch.optim.Adam(model.parameters(), lr=1e-3)

    torch.manual_seed(1 + rank)
    zipf = 1 / torch.arange(1.0, VOCAB + 1)
    corpus = torch.multinomial(zipf, STEPS * BATCH * (CONTEXT + 1), replacement=True).view(STEPS, BATCH, -1)

    for step, tokens in enumerate(corpus):
        loss = F.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:].flatten())
        (loss / world).backward()
        for p in shared:
            dist.all_reduce(p.grad)
        opt.step()
        opt.zero_grad()
        if rank == 0 and step % 20 == 0:
            print(f"step {step} | ppl {loss.exp().item():.1f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
