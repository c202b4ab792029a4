"""Character-level acoustic model: 1-D convolutions over log-mel frames, trained with CTC."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, DistributedSampler

N_MELS = 40
N_CHARS = 29
EPOCHS = 4


class Utterances(Dataset):
    def __init__(self, count):
        g = torch.Generator().manual_seed(3)
        voice = torch.randn(N_CHARS, N_MELS, generator=g)
        self.items = []
        for chars in torch.randint(32, 45, (count,), generator=g).tolist():
            text = torch.randint(1, N_CHARS, (chars,), generator=g)
            mel = voice[text].repeat_interleave(8, dim=0)
            self.items.append((mel + torch.randn(mel.shape, generator=g), text))

    def __len__(self):
        return len(self.items)

    def __getitem__(self, i):
        return self.items[i]


def collate(batch):
    mels, texts = zip(*batch, strict=True)
    frames = torch.tensor([len(m) for m in mels])
    chars = torch.tensor([len(t) for t in texts])
    return pad_sequence(mels, batch_first=True).transpose(1, 2), frames, torch.cat(texts), chars


def acoustic_model(width=192):
    layers = [nn.Conv1d(N_MELS, width, 5, stride=2, padding=2), nn.ReLU()]
    for _ in range(4):
        layers += [nn.Conv1d(width, width, 5, padding=2), nn.GroupNorm(8, width), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv1d(width, N_CHARS, 1))


def train():
    data = Utterances(416)
    sampler = DistributedSampler(data)
    loader = DataLoader(data, batch_size=16, sampler=sampler, collate_fn=collate, num_workers=0)
    model = DistributedDataParallel(acoustic_model())
    opt = torch.optim.Adam(model.parameters(), lr=3e-4)

    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        for mel, frames, text, chars in loader:
            log_probs = model(mel).permute(2, 0, 1).log_softmax(-1)
            loss = F.ctc_loss(log_probs, text, frames // 2, chars)
            opt.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 5.0)
            opt.step()
        if dist.get_rank() == 0:
            print(f"epoch {epoch} ctc {loss.item():.3f}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group(backend="gloo")
    train()
    dist.destroy_process_group()
