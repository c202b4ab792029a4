"""A small model with attention, trained on inputs of any lengths under a limit of 1 GiB."""

from truth import MIB


class Job:
    def __init__(self, *, takes_ids=True):
        import torch
        from torch import nn

        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.qkv, self.out = nn.Linear(256, 768), nn.Linear(256, 256)

            def forward(self, x):
                q, k, v = self.qkv(x).chunk(3, -1)
                return x + self.out((q @ k.mT).softmax(-1) @ v)

        torch.cuda.set_per_process_memory_fraction(1024 * MIB / torch.cuda.mem_get_info()[1])
        first = nn.Embedding(1000, 256) if takes_ids else nn.Linear(3, 256)
        self.torch, self.takes_ids = torch, takes_ids
        self.model = nn.Sequential(first, *(Block() for _ in range(4))).cuda()
        self.optimizer = torch.optim.AdamW(self.model.parameters())

    def call(self, length, batch=4):
        shape, dtype = ((batch, length), self.torch.long) if self.takes_ids else ((batch, length, 3), None)
        return self.model(self.torch.zeros(shape, dtype=dtype, device="cuda"))

    def step(self, length, batch=4):
        self.call(length, batch).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def fits(self, length):
        try:
            self.step(length)
        except self.torch.OutOfMemoryError:
            return False
        return True
