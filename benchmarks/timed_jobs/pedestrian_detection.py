import torch
from torch import nn
from torchvision.models import resnet18
from torchvision.ops import box_convert, box_iou

cfg = {"batch": 16, "size": 192, "queries": 24, "people": 8, "iters": 32, "lr": 1e-4}
dev = "cuda" if torch.cuda.is_available() else "cpu"


def make_batch():
    imgs = torch.rand(cfg["batch"], 3, cfg["size"], cfg["size"], device=dev)
    centers = 0.2 + 0.6 * torch.rand(cfg["batch"], cfg["people"], 2, device=dev)
    sizes = 0.1 + 0.3 * torch.rand_like(centers)
    return imgs, torch.cat([centers, sizes], -1)


@torch.no_grad()
def assign(pred, gt):
    """Give each ground-truth box the free query that overlaps it most."""
    iou = box_iou(box_convert(gt, "cxcywh", "xyxy"), box_convert(pred, "cxcywh", "xyxy"))
    taken = []
    for g in range(len(gt)):
        best_q, best_iou = None, -1.0
        for q in range(len(pred)):
            if q in taken:
                continue
            if iou[g, q] > best_iou:  # the fault
                best_q, best_iou = q, iou[g, q]
        taken.append(best_q)
    return taken


def criterion(out, gt):
    boxes, objectness = out[..., :4].sigmoid(), out[..., 4]
    idx = torch.tensor([assign(p, g) for p, g in zip(boxes, gt, strict=False)], device=dev)
    matched = boxes.gather(1, idx[..., None].expand(-1, -1, 4))
    is_person = torch.zeros_like(objectness).scatter_(1, idx, 1.0)
    return {
        "box": 5 * nn.functional.l1_loss(matched, gt),
        "obj": nn.functional.binary_cross_entropy_with_logits(objectness, is_person),
    }


if __name__ == "__main__":
    torch.manual_seed(1)
    net = resnet18(weights=None, num_classes=cfg["queries"] * 5).to(dev)
    opt = torch.optim.SGD(net.parameters(), lr=cfg["lr"], momentum=0.9)
    for it in range(1, cfg["iters"] + 1):
        imgs, gt = make_batch()
        losses = criterion(net(imgs).view(len(imgs), -1, 5), gt)
        opt.zero_grad()
        sum(losses.values()).backward()
        opt.step()
        if it % 8 == 0:
            print(it, {k: round(v.item(), 4) for k, v in losses.items()})
