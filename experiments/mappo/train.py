"""MAPPO: one policy for all agents, and a critic that sees the global state. README.md beside it has the commands.

Every array has the axes (envs, agents, ...), and those of a rollout have time before them.
"""

import logging
from typing import NamedTuple

import hydra
import torch
from gymnasium.spaces import Discrete
from torch import Tensor, distributions, nn

import envfactory


def network(inputs, outputs, width):
    return nn.Sequential(
        nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, outputs)
    )


def floats(values):
    return torch.as_tensor(values, dtype=torch.float32)


class Situation(NamedTuple):
    """What the agents choose their next moves by, and what the critic judges."""

    observations: Tensor
    legal: Tensor
    acting: Tensor
    state: Tensor

    @classmethod
    def of(cls, observations, info):
        acting = torch.as_tensor(info["acting"])
        legal = torch.as_tensor(info.get("action_mask", acting)).bool()  # continuous actions have none, and need none
        return cls(floats(observations), legal, acting, floats(info["state"]))


class Team(nn.Module):
    def __init__(self, envs, width):
        super().__init__()
        moves = envs.agent_action_space
        self.discrete = isinstance(moves, Discrete)
        outputs = moves.n if self.discrete else moves.shape[-1]
        self.actor = network(envs.agent_observation_space.shape[-1], outputs, width)
        self.critic = network(envs.state_space.shape[-1], len(envs.possible_agents), width)  # a value for each
        self.log_deviation = nn.Parameter(torch.full([outputs], -0.5))

    def policy(self, now):
        outputs = self.actor(now.observations)
        if self.discrete:
            return distributions.Categorical(logits=outputs.masked_fill(~now.legal, -1e9), validate_args=False)
        normal = distributions.Normal(outputs, self.log_deviation.exp(), validate_args=False)
        return distributions.Independent(normal, 1, validate_args=False)


@torch.no_grad()
def collect(team, envs, now, mappo):
    """One rollout with its advantages and returns, and the situation that the next one starts from."""
    situations, steps = [], []
    for _ in range(mappo.rollout_steps):
        situations.append(now)
        actions = team.policy(now).sample()
        observations, rewards, _, truncated, info = envs.step(actions)
        now, done = Situation.of(observations, info), torch.as_tensor(info["done"])[:, None]
        # A game that is done has been reset already. If it was only cut short, its last state has a value.
        cut = torch.as_tensor(truncated).any(-1, keepdim=True)
        following = torch.where(done, cut * team.critic(floats(info["final_state"])), team.critic(now.state))
        steps.append((actions, floats(rewards) + mappo.gamma * following, done))
    seen = Situation(*map(torch.stack, zip(*situations, strict=True)))
    actions, targets, done = map(torch.stack, zip(*steps, strict=True))

    values = team.critic(seen.state)
    advantages = targets - values
    for step in reversed(range(mappo.rollout_steps - 1)):
        advantages[step] += mappo.gamma * mappo.gae_lambda * ~done[step] * advantages[step + 1]
    return (seen, actions, team.policy(seen).log_prob(actions), advantages, advantages + values), now


def update(team, optimizer, rollout, mappo):
    seen, actions, log_probabilities, advantages, returns = rollout
    advantages = (advantages - advantages[seen.acting].mean()) / (advantages[seen.acting].std() + 1e-8)
    for _ in range(mappo.epochs):
        for steps in torch.randperm(mappo.rollout_steps).chunk(mappo.minibatches):
            now = Situation(*(part[steps] for part in seen))
            policy = team.policy(now)
            ratio = (policy.log_prob(actions[steps]) - log_probabilities[steps]).exp()
            clipped = ratio.clamp(1 - mappo.clip, 1 + mappo.clip)
            gain = torch.minimum(ratio * advantages[steps], clipped * advantages[steps])
            gain = gain + mappo.entropy_weight * policy.entropy()
            # An agent that is out makes no moves to learn from, but has a value: its team may go on earning for it.
            loss = (team.critic(now.state) - returns[steps]).square().mean() - gain[now.acting].mean()
            optimizer.zero_grad()
            loss.backward()
            for part in team.actor, team.critic:
                nn.utils.clip_grad_norm_(part.parameters(), mappo.max_grad_norm)
            optimizer.step()


@torch.no_grad()
def evaluate(team, envs, most_steps):
    """An agent's mean raw return in one game of each env, on the policy's most likely actions."""
    observations, info = envs.reset()
    returns, playing = torch.zeros(envs.num_envs), torch.ones(envs.num_envs, dtype=torch.bool)
    for _ in range(most_steps):
        observations, rewards, _, _, info = envs.step(team.policy(Situation.of(observations, info)).mode)
        returns += playing * floats(rewards).mean(-1)
        playing &= ~torch.as_tensor(info["done"])
        if not playing.any():
            break
    return returns.mean().item()


@hydra.main(config_path="conf", config_name="config", version_base="1.3")
def main(cfg):
    torch.set_num_threads(1)
    torch.manual_seed(cfg.seed)
    mappo, envs = cfg.mappo, envfactory.make(cfg.envfactory)
    evaluation = envfactory.make_eval(envs, f"num_envs={mappo.evaluation_games}")
    team = Team(envs, mappo.width)
    optimizer = torch.optim.Adam(team.parameters(), mappo.learning_rate, eps=1e-5)

    now = Situation.of(*envs.reset())
    rollouts = max(mappo.total_steps // (mappo.rollout_steps * envs.num_envs), 1)
    for done in range(1, rollouts + 1):
        rollout, now = collect(team, envs, now, mappo)
        update(team, optimizer, rollout, mappo)
        if done % mappo.evaluate_every == 0 or done == rollouts:
            score = evaluate(team, evaluation, mappo.evaluation_steps)
            logging.info(f"rollout {done} of {rollouts}: mean return {score:.2f}")

    evaluation.close()
    envs.close()
    return score


if __name__ == "__main__":
    main()
