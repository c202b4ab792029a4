"""Point-cloud part segmentation with DGCNN, which rebuilds a k-nearest-neighbour graph at every layer."""

import flags

# isort: split
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

NUM_POINTS, NUM_PARTS, K = 2048, 50, 20


def graph_feature(x):
    """[B, C, N] -> [B, 2C, N, K]"""
    inner = -2 * torch.matmul(x.transpose(2, 1), x)
    xx = torch.sum(x**2, dim=1, keepdim=True)
    idx = (-xx - inner - xx.transpose(2, 1)).topk(K, dim=-1).indices
    points = x.transpose(2, 1)
    neighbours = points[torch.arange(len(x), device=x.device).view(-1, 1, 1), idx]
    centre = points.unsqueeze(2).expand_as(neighbours)
    return torch.cat([neighbours - centre, centre], dim=3).permute(0, 3, 1, 2).contiguous()


class EdgeConv(nn.Module):
    def __init__(self, c_in, *widths):
        super().__init__()
        layers = []
        for a, b in zip((2 * c_in, *widths), widths, strict=False):
            layers += [nn.Conv2d(a, b, 1, bias=False), nn.BatchNorm2d(b), nn.LeakyReLU(0.2)]
        self.mlp = nn.Sequential(*layers)

    def forward(self, x):
        return self.mlp(graph_feature(x)).max(dim=-1).values


def pointwise(c_in, c_out):
    return nn.Sequential(nn.Conv1d(c_in, c_out, 1, bias=False), nn.BatchNorm1d(c_out), nn.LeakyReLU(0.2))


class DGCNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.edge_convs = nn.ModuleList([EdgeConv(3, 64, 64), EdgeConv(64, 64, 64), EdgeConv(64, 64)])
        self.embed = pointwise(192, 1024)
        self.head = nn.Sequential(
            pointwise(1216, 256), nn.Dropout(0.5), pointwise(256, 128), nn.Conv1d(128, NUM_PARTS, 1)
        )

    def forward(self, x):
        features = []
        for conv in self.edge_convs:
            x = conv(x)
            features.append(x)
        local = torch.cat(features, dim=1)
        shape = self.embed(local).max(dim=-1, keepdim=True).values
        return self.head(torch.cat([shape.repeat(1, 1, local.size(2)), local], dim=1))


def main():
    args = flags.parse(batch=16)
    clouds = F.normalize(torch.randn(flags.samples(), NUM_POINTS, 3), dim=-1) * torch.rand(flags.samples(), 1, 3)
    parts = ((clouds[..., 2] + 1) / 2 * NUM_PARTS).long().clamp(0, NUM_PARTS - 1)
    loader = DataLoader(TensorDataset(clouds, parts), batch_size=args.batch, shuffle=True, drop_last=True)

    model = flags.prepared(DGCNN().cuda())
    opt = flags.optimizer(torch.optim.AdamW, model.parameters(), lr=1e-3, weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(opt, args.steps)

    train_loss, correct = 0.0, 0
    for i, (data, seg) in enumerate(loader, 1):
        data, seg = data.cuda().permute(0, 2, 1), seg.cuda()
        seg_pred = model(data)
        loss = F.cross_entropy(seg_pred, seg, label_smoothing=0.2)
        (loss / args.accum).backward()
        if i % args.accum == 0:
            opt.step()
            opt.zero_grad()
            scheduler.step()
        train_loss += loss.item()
        correct += (seg_pred.argmax(1) == seg).sum().item()
    print(f"loss {train_loss / len(loader):.4f}, point accuracy {correct / parts.numel():.4f}")
    flags.finish()


if __name__ == "__main__":
    main()
