import time

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset
from torchvision.models.video import r3d_18


class Opts:
    classes = 51
    frames = 16
    crop = 112
    batch = 24
    workers = 5
    prefetch = 3
    epochs = 2
    iters_per_epoch = 30


class Clips(Dataset):
    def __len__(self):
        return Opts.batch * Opts.iters_per_epoch

    def __getitem__(self, index):
        rng = np.random.default_rng(index)
        still = rng.random((3, Opts.crop, Opts.crop), dtype=np.float32) - 0.45
        action = index % Opts.classes
        shift = (action // 7 - 3, action % 7 - 3)
        frames = [np.roll(still, (t * shift[0], t * shift[1]), (1, 2)) for t in range(Opts.frames)]
        return torch.from_numpy(np.stack(frames, axis=1)), action


def train(epoch, net, loader, solver, gpu):
    tic = time.time()
    running = torch.zeros((), device=gpu)
    for clips, actions in loader:
        clips, actions = clips.to(gpu), actions.to(gpu)
        loss = torch.nn.functional.cross_entropy(net(clips), actions)
        solver.zero_grad()
        loss.backward()
        solver.step()
        running += loss.detach()
    mean_loss = running.item() / len(loader)
    print(f"Epoch: [{epoch}]\tLoss {mean_loss:.3f}\tClips/s {len(loader.dataset) / (time.time() - tic):.0f}")


if __name__ == "__main__":
    gpu = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    loader = DataLoader(
        Clips(),
        batch_size=Opts.batch,
        shuffle=True,
        num_workers=Opts.workers,
        prefetch_factor=Opts.prefetch,
        persistent_workers=True,
    )
    net = r3d_18(weights=None, num_classes=Opts.classes).to(gpu)
    solver = torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.9, weight_decay=1e-4)
    for epoch in range(Opts.epochs):
        train(epoch, net, loader, solver, gpu)
