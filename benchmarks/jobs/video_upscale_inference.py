"""Upscale a queue of short video clips 4x with an ESRGAN-style network (inference only)."""

import time

import flags

# isort: split
import torch
import torch.nn.functional as F
from torch import nn

args = flags.parse(batch=4, dtype="fp32")
dtype = torch.bfloat16 if args.dtype == "bf16" else torch.float32
QUEUE = [(144, 176), (144, 192), (120, 160), (144, 192), (144, 256), (144, 176)]


class DenseBlock(nn.Module):
    def __init__(self, nf=64, gc=32):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(nf + i * gc, gc, 3, padding=1) for i in range(4))
        self.fuse = nn.Conv2d(nf + 4 * gc, nf, 3, padding=1)

    def forward(self, x):
        feats = [x]
        for conv in self.convs:
            feats.append(F.leaky_relu(conv(torch.cat(feats, 1)), 0.2, inplace=True))
        return x + 0.2 * self.fuse(torch.cat(feats, 1))


class RRDB(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(DenseBlock(), DenseBlock(), DenseBlock())

    def forward(self, x):
        return x + 0.2 * self.blocks(x)


class RRDBNet(nn.Module):
    def __init__(self, num_blocks=6):
        super().__init__()
        self.conv_first = nn.Conv2d(3, 64, 3, padding=1)
        self.body = nn.Sequential(*[RRDB() for _ in range(num_blocks)])
        self.conv_body, self.up1, self.up2, self.conv_hr = (nn.Conv2d(64, 64, 3, padding=1) for _ in range(4))
        self.conv_last = nn.Conv2d(64, 3, 3, padding=1)
        self.act = nn.LeakyReLU(0.2, inplace=True)

    def forward(self, x):
        x = self.conv_first(x)
        x = x + self.conv_body(self.body(x))
        x = self.act(self.up1(F.interpolate(x, scale_factor=2)))
        x = self.act(self.up2(F.interpolate(x, scale_factor=2)))
        x = self.act(self.conv_hr(x))
        return self.conv_last(x)


model = flags.prepared(RRDBNet().eval().to("cuda", dtype))

for request in range(args.steps):
    h, w = QUEUE[request % len(QUEUE)]
    clip = torch.randint(0, 256, (args.batch * args.accum, h, w, 3), dtype=torch.uint8)
    start = time.time()
    upscaled = []
    for frames in clip.split(args.batch):
        x = frames.cuda().permute(0, 3, 1, 2).contiguous().to(dtype) / 255
        with torch.no_grad():
            out = model(x)
        upscaled.append((out.float().clamp(0, 1) * 255).round().byte().permute(0, 2, 3, 1).cpu())
    print(f"clip {request}: {w}x{h} -> {tuple(torch.cat(upscaled).shape)} in {time.time() - start:.2f}s")

flags.finish()
