"""Trains a double DQN agent on stacked frames from a batched arcade simulator."""

import copy
import time

import torch
import torch.nn.functional as F
from torch import nn

ENVS, ACTIONS, CAPACITY, BATCH = 256, 6, 16384, 1024
torch.set_default_device("cuda")


class Replay:
    def __init__(self):
        self.obs = torch.zeros(CAPACITY, 4, 84, 84, dtype=torch.uint8)
        self.next_obs = torch.zeros_like(self.obs)
        self.action = torch.zeros(CAPACITY, 1, dtype=torch.long)
        self.reward = torch.zeros(CAPACITY, 1)
        self.count = 0

    def add(self, obs, action, reward, next_obs):
        at = slice(self.count % CAPACITY, self.count % CAPACITY + ENVS)
        self.obs[at], self.action[at], self.reward[at], self.next_obs[at] = obs, action, reward, next_obs
        self.count += ENVS

    def sample(self):
        i = torch.randint(min(self.count, CAPACITY), (BATCH,))
        return self.obs[i], self.action[i], self.reward[i], self.next_obs[i]


def q_values(net, frames):
    with torch.autocast("cuda", dtype=torch.bfloat16):
        return net(frames.contiguous(memory_format=torch.channels_last) / 255).float()


layers = []
for cin, cout in [(4, 128), (128, 256), (256, 256)]:
    layers += [nn.Conv2d(cin, cout, 3, 2, 1), nn.ReLU(), nn.Conv2d(cout, cout, 3, 1, 1), nn.ReLU()]
online = nn.Sequential(*layers, nn.Flatten(), nn.Linear(256 * 11 * 11, 512), nn.ReLU(), nn.Linear(512, ACTIONS))
online = online.to(memory_format=torch.channels_last)
target, replay = copy.deepcopy(online), Replay()
opt = torch.optim.Adam(online.parameters(), lr=1e-4, fused=True)
obs = torch.randint(256, (ENVS, 4, 84, 84), dtype=torch.uint8)
t0, updates = time.time(), 0
while updates < 15 or time.time() - t0 < 4:
    with torch.no_grad():
        greedy = q_values(online, obs).argmax(1, keepdim=True)
        action = torch.where(torch.rand(ENVS, 1) < 0.1, torch.randint_like(greedy, ACTIONS), greedy)
        next_obs = torch.cat([obs[:, 1:], torch.randint_like(obs[:, :1], 256)], dim=1)
        replay.add(obs, action, (action == obs[:, -1, 0, :1] % ACTIONS).float(), next_obs)
        obs = next_obs
        s, a, r, s2 = replay.sample()
        y = r + 0.99 * q_values(target, s2).gather(1, q_values(online, s2).argmax(1, keepdim=True))
    loss = F.smooth_l1_loss(q_values(online, s).gather(1, a), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
    updates += 1
    if updates % 25 == 0:
        target.load_state_dict(online.state_dict())
        print(f"update {updates} td loss {loss.item():.4f}")
