"""Cells in which a Hugging Face model runs out of memory."""

from typing import NamedTuple

IMPORTS = """import torch, transformers
%load_ext gpuviz
transformers.logging.set_verbosity_error()"""
_MODEL = """torch.cuda.empty_cache()
torch.cuda.set_per_process_memory_fraction({mebibytes} * 2**20 / torch.cuda.mem_get_info()[1])
config = transformers.GPT2Config(n_layer=4, n_embd={width}, n_head=4, vocab_size=8000, n_positions=256)
with torch.device("cuda"):
    net = transformers.GPT2LMHeadModel(config)
adam = torch.optim.AdamW(net.parameters())
batch_size = {batch}"""
TRAIN = """for step in range(3):
    ids = torch.randint(8000, (batch_size, 256), device="cuda")
    out = net(ids, labels=ids)
    out.loss.backward()
    adam.step()
    adam.zero_grad()
print("trained")"""
FORGET = "out = ids = net = adam = None\n%gpuviz release"


class Case(NamedTuple):
    set_up: str
    fails_in: str


CASES = {
    "forward": Case(_MODEL.format(mebibytes=2048, width=256, batch=64), "out = net("),
    "backward": Case(_MODEL.format(mebibytes=1850, width=256, batch=32), "backward()"),
    "optimizer": Case(_MODEL.format(mebibytes=1160, width=1024, batch=1), "adam.step()"),
}
