"""A one-file PPO for continuous actions, as a researcher's own Hydra app. README.md beside it has the commands."""

import logging

import hydra
import numpy as np
import torch
from torch import nn

import envfactory


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


class Agent(nn.Module):
    def __init__(self, envs):
        super().__init__()
        inputs, outputs = np.prod(envs.single_observation_space.shape), envs.single_action_space.shape[0]
        self.actor, self.critic = network(inputs, outputs), network(inputs, 1)
        self.log_deviation = nn.Parameter(torch.zeros(outputs))

    def policy(self, seen):
        normal = torch.distributions.Normal(self.actor(seen), self.log_deviation.exp(), validate_args=False)
        return torch.distributions.Independent(normal, 1, validate_args=False)

    def value(self, seen):
        return self.critic(seen).squeeze(-1)


def as_input(observations):
    return torch.tensor(observations, dtype=torch.float32).flatten(1)


@torch.no_grad()
def collect(agent, envs, seen, ppo):
    """One rollout's transitions, and the observations that the next one starts from."""
    steps = []
    for _ in range(ppo.rollout_steps):
        actions = agent.policy(seen).sample()
        observations, rewards, terminated, truncated, info = envs.step(actions.numpy())
        outcome = map(torch.tensor, (rewards.astype(np.float32), terminated, terminated | truncated, info["filler"]))
        steps.append((seen, actions, *outcome))
        seen = as_input(observations)
    observations, actions, rewards, terminated, ended, filler = map(torch.stack, zip(*steps, strict=True))

    # An episode's last observation is shown before the reset, so a truncated episode bootstraps from the right one.
    values = agent.value(torch.cat([observations, seen[None]]))
    advantages = rewards + ppo.gamma * ~terminated * values[1:] - values[:-1]
    for step in reversed(range(ppo.rollout_steps - 1)):
        advantages[step] += ppo.gamma * ppo.gae_lambda * ~ended[step] * advantages[step + 1]

    batch = observations, actions, agent.policy(observations).log_prob(actions), advantages, advantages + values[:-1]
    # The step after an episode's end only resets the env. It is no transition, so it teaches nothing.
    return [part[~filler] for part in batch], seen


def update(agent, optimizer, batch, ppo):
    for _ in range(ppo.epochs):
        for rows in torch.randperm(len(batch[0])).chunk(ppo.minibatches):
            seen, actions, old_log_probabilities, advantages, returns = (part[rows] for part in batch)
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
            ratio = (agent.policy(seen).log_prob(actions) - old_log_probabilities).exp()
            gain = torch.minimum(ratio * advantages, ratio.clamp(1 - ppo.clip, 1 + ppo.clip) * advantages)
            loss = ppo.value_weight * (agent.value(seen) - returns).square().mean() - gain.mean()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), ppo.max_grad_norm)
            optimizer.step()


@torch.no_grad()
def evaluate(agent, envs):
    """The mean raw return of one episode in each env, on the policy's most likely actions."""
    observations, _ = envs.reset()
    returns, playing = np.zeros(envs.num_envs), np.ones(envs.num_envs, bool)
    while playing.any():
        observations, rewards, terminated, truncated, _ = envs.step(agent.actor(as_input(observations)).numpy())
        returns += rewards * playing
        playing &= ~(terminated | truncated)
    return float(returns.mean())


@hydra.main(config_path="conf", config_name="config", version_base="1.3")
def main(cfg):
    torch.set_num_threads(1)
    torch.manual_seed(cfg.seed)
    envs = envfactory.make(cfg.envfactory)
    evaluation = envfactory.make_eval(envs)
    agent = Agent(envs)
    optimizer = torch.optim.Adam(agent.parameters(), cfg.ppo.learning_rate, eps=1e-5)

    seen = as_input(envs.reset()[0])
    rollouts = max(cfg.ppo.total_steps // (cfg.ppo.rollout_steps * envs.num_envs), 1)
    for done in range(1, rollouts + 1):
        batch, seen = collect(agent, envs, seen, cfg.ppo)
        update(agent, optimizer, batch, cfg.ppo)
        if done % cfg.ppo.evaluate_every == 0 or done == rollouts:
            score = evaluate(agent, evaluation)
            logging.info(f"rollout {done} of {rollouts}: mean return {score:.0f}")

    evaluation.close()
    envs.close()
    return score  # what Optuna's sweeper maximises


if __name__ == "__main__":
    main()
