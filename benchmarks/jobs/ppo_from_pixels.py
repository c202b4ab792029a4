"""PPO with an IMPALA CNN on a vectorised pixel environment, in the single-file style."""

import flags

# isort: split
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical

args = flags.parse(batch=2048, steps=8)
NUM_ENVS, HORIZON, NUM_ACTIONS = 128, 32, 15
GAMMA, LAMBDA, CLIP, UPDATES_PER_ROLLOUT = 0.999, 0.95, 0.2, 4
device = torch.device("cuda")
rng = np.random.default_rng(0)


class ToyEnvs:
    def observe(self):
        return rng.integers(0, 256, (NUM_ENVS, 3, 64, 64), dtype=np.uint8)

    def step(self, actions):
        reward = actions == rng.integers(0, NUM_ACTIONS, NUM_ENVS)
        return self.observe(), reward.astype(np.float32), (rng.random(NUM_ENVS) < 0.02).astype(np.float32)


class Residual(nn.Module):
    def __init__(self, ch):
        super().__init__()
        self.conv0 = nn.Conv2d(ch, ch, 3, padding=1)
        self.conv1 = nn.Conv2d(ch, ch, 3, padding=1)

    def forward(self, x):
        return x + self.conv1(F.relu(self.conv0(F.relu(x))))


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = nn.Sequential(
            *[
                nn.Sequential(nn.Conv2d(i, o, 3, padding=1), nn.MaxPool2d(3, 2, 1), Residual(o), Residual(o))
                for i, o in [(3, 16), (16, 32), (32, 32)]
            ]
        )
        self.fc = nn.Linear(32 * 8 * 8, 256)
        self.actor = nn.Linear(256, NUM_ACTIONS)
        self.critic = nn.Linear(256, 1)

    def forward(self, x):
        hidden = F.relu(self.fc(F.relu(self.stages(x / 255.0)).flatten(1)))
        return self.actor(hidden), self.critic(hidden).squeeze(-1)


agent = flags.prepared(Agent().to(device))
optimizer = flags.optimizer(torch.optim.Adam, agent.parameters(), lr=5e-4, eps=1e-5)


@torch.no_grad()
def act(frames):
    logits, value = zip(*[agent(chunk) for chunk in frames.split(args.batch)], strict=True)
    dist = Categorical(logits=torch.cat(logits), validate_args=False)
    action = dist.sample()
    return action, dist.log_prob(action), torch.cat(value)


obs = torch.zeros(HORIZON, NUM_ENVS, 3, 64, 64, device=device)
actions = torch.zeros(HORIZON, NUM_ENVS, dtype=torch.long, device=device)
logprobs = torch.zeros(HORIZON, NUM_ENVS, device=device)
rewards, dones, values, advantages = (torch.zeros_like(logprobs) for _ in range(4))

envs = ToyEnvs()
next_obs = torch.from_numpy(envs.observe()).to(device).float()
update = 0
while update < args.steps:
    for t in range(HORIZON):
        obs[t] = next_obs
        actions[t], logprobs[t], values[t] = act(next_obs)
        frame, reward, done = envs.step(actions[t].cpu().numpy())
        rewards[t], dones[t] = torch.from_numpy(reward).to(device), torch.from_numpy(done).to(device)
        next_obs = torch.from_numpy(frame).to(device).float()

    # GAE
    next_value, gae = act(next_obs)[2], 0
    for t in reversed(range(HORIZON)):
        alive = 1 - dones[t]
        gae = rewards[t] + GAMMA * next_value * alive - values[t] + GAMMA * LAMBDA * alive * gae
        advantages[t], next_value = gae, values[t]
    b_obs, b_actions, b_logprobs = obs.flatten(0, 1), actions.flatten(), logprobs.flatten()
    b_returns = (advantages + values).flatten()
    b_adv = ((advantages - advantages.mean()) / (advantages.std() + 1e-8)).flatten()

    for _ in range(min(UPDATES_PER_ROLLOUT, args.steps - update)):
        picked = torch.from_numpy(np.resize(rng.permutation(len(b_obs)), args.batch * args.accum)).to(device)
        optimizer.zero_grad()
        for mb in picked.split(args.batch):
            logits, value = agent(b_obs[mb])
            dist = Categorical(logits=logits, validate_args=False)
            ratio = (dist.log_prob(b_actions[mb]) - b_logprobs[mb]).exp()
            pg_loss = torch.max(-b_adv[mb] * ratio, -b_adv[mb] * ratio.clamp(1 - CLIP, 1 + CLIP)).mean()
            loss = pg_loss + 0.5 * F.mse_loss(value, b_returns[mb]) - 0.01 * dist.entropy().mean()
            (loss / args.accum).backward()
        nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
        optimizer.step()
        update += 1
    print(f"update {update} reward {rewards.mean().item():.3f} loss {loss.item():.4f}")

flags.finish()
