"""A one-file actor-critic on CartPole, in which envfactory stands in for `make_env`.

python experiments/examples/cleanrl_style.py [overrides]
"""

import sys

import numpy as np
import torch
from torch import nn

import envfactory

GAMMA, HORIZON = 0.99, 16

base = {"env": "CartPole-v1", "num_envs": 16, "steps": 100_000, "filters": "mean_std", "rewards": "normalize"}
config = envfactory.load_config(base, "seed=0", *sys.argv[1:])
envs = envfactory.make(config)
torch.manual_seed(config.seed)
inputs, moves = envs.single_observation_space.shape[0], envs.single_action_space.n
actor, critic = (nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, outputs)) for outputs in (moves, 1))
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr=3e-3)

observations, _ = envs.reset()
returns = []
for _ in range(config.steps // (HORIZON * envs.num_envs)):
    rollout = []
    for _ in range(HORIZON):
        seen = torch.from_numpy(observations)
        policy = torch.distributions.Categorical(logits=actor(seen))
        actions = policy.sample()
        observations, rewards, terminated, truncated, info = envs.step(actions.numpy())
        outcome = map(torch.from_numpy, (rewards.astype(np.float32), terminated, truncated, info["filler"]))
        rollout.append((policy.log_prob(actions), critic(seen)[:, 0], *outcome))
        if "episode" in info:  # raw, whatever the reward stages
            returns += info["episode"]["r"][info["_episode"]].tolist()

    target = next_value = critic(torch.from_numpy(observations))[:, 0].detach()
    loss = 0
    for log_probability, value, reward, terminated, truncated, filler in reversed(rollout):
        target = reward + GAMMA * ~terminated * torch.where(truncated, next_value, target)
        advantage, next_value = target - value, value.detach()
        # The step after an episode's end only resets the env. It is no transition, so it teaches nothing.
        loss += ((advantage**2 - log_probability * advantage.detach()) * ~filler).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

envs.pipeline.save("pipeline.safetensors")
print(f"mean return of the last 20 episodes: {np.mean(returns[-20:]):.0f}")
