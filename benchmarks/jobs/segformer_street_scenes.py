"""SegFormer semantic segmentation under Lightning: trains on crops and validates on whole frames."""

import tempfile

import flags

# isort: split
import lightning as L
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset
from transformers import SegformerConfig, SegformerForSemanticSegmentation

NUM_CLASSES = 19
MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


class StreetScenes(Dataset):
    def __init__(self, n, height, width, seed):
        self.n, self.height, self.width, self.seed = n, height, width, seed

    def __len__(self):
        return self.n

    def __getitem__(self, idx):
        g = torch.Generator().manual_seed(self.seed + idx)
        image = torch.rand(3, self.height, self.width, generator=g)
        regions = torch.randint(NUM_CLASSES, (self.height // 32, self.width // 32), generator=g)
        mask = regions.repeat_interleave(32, 0).repeat_interleave(32, 1)
        return (image - MEAN) / STD, mask


class Segmenter(L.LightningModule):
    def __init__(self, lr=6e-5):
        super().__init__()
        self.lr = lr
        self.net = flags.prepared(SegformerForSemanticSegmentation(SegformerConfig(num_labels=NUM_CLASSES)))
        self.register_buffer("intersection", torch.zeros(NUM_CLASSES), persistent=False)
        self.register_buffer("union", torch.zeros(NUM_CLASSES), persistent=False)

    def forward(self, images):
        logits = self.net(pixel_values=images).logits
        return F.interpolate(logits, size=images.shape[-2:], mode="bilinear", align_corners=False)

    def training_step(self, batch, batch_idx):
        images, masks = batch
        loss = F.cross_entropy(self(images), masks, ignore_index=255)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        images, masks = batch
        logits = self(images)
        self.log("val_loss", F.cross_entropy(logits, masks, ignore_index=255))
        preds = logits.argmax(1)
        for c in range(NUM_CLASSES):
            self.intersection[c] += ((preds == c) & (masks == c)).sum()
            self.union[c] += ((preds == c) | (masks == c)).sum()

    def on_validation_epoch_end(self):
        print(f"mIoU {(self.intersection / self.union.clamp(min=1)).mean().item():.4f}")
        self.intersection.zero_()
        self.union.zero_()

    def configure_optimizers(self):
        optimizer = flags.optimizer(torch.optim.AdamW, self.parameters(), lr=self.lr, weight_decay=0.01)
        scheduler = torch.optim.lr_scheduler.PolynomialLR(optimizer, total_iters=160_000)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


if __name__ == "__main__":
    args = flags.parse(batch=8)
    train_loader = DataLoader(StreetScenes(flags.samples(), 512, 512, 0), batch_size=args.batch, pin_memory=True)
    val_loader = DataLoader(StreetScenes(16, 640, 1024, 100_000), batch_size=args.batch, pin_memory=True)
    with tempfile.TemporaryDirectory() as root:
        trainer = L.Trainer(
            default_root_dir=root,
            accelerator="gpu",
            devices=1,
            precision="bf16-mixed",
            max_epochs=1,
            accumulate_grad_batches=args.accum,
            num_sanity_val_steps=0,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(Segmenter(), train_loader, val_loader)
    flags.finish()
