"""Augmented Random Search (Mania, Guy and Recht, 2018)."""

from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from envfactory import limits
from envfactory.errors import ConfigError, located
from envfactory.lab.learners.base import Learner, Turn
from envfactory.lab.learners.linear import LinearPolicy
from envfactory.lab.learners.rollout import rollout_of
from envfactory.stages.params import param


class Ars(Learner, name="ars"):
    """Augmented Random Search, with one linear policy for each group of agents.

    Each iteration plays one episode with `W + noise * d` and one with `W - noise * d`, for random directions `d`.
    Over the `top` directions with the best episode, `W += step_size * mean((r+ - r-) * d) / std(r)`. It normalises
    nothing itself: that is left to the stacks.
    """

    directions: int = param("random directions in each iteration", default=16, least=1, most=limits.NUM_ENVS)
    top: int | None = param("how many of the best are used; null is half", default=None, least=1)
    step_size: float = param("the learning rate", default=0.02, least=0)
    noise: float = param("the size of the perturbations", default=0.03, least=0)

    def __post_init__(self) -> None:
        if (self.top or 0) > self.directions:
            raise ConfigError(f"top is {self.top}, but there are only {self.directions} directions. Lower it.")

    def setup(self, env: Any, seed: int | None) -> None:
        self._rollout, self._random = rollout_of(env), np.random.default_rng(seed)
        with located("learner=ars"):
            self._policies = {group.name: LinearPolicy(group) for group in self._rollout.groups.values()}
        copies = 3 * self.directions + self._rollout.num_envs
        if (size := 8 * copies * sum(np.prod(one.shape) for one in self._policies.values())) > limits.STACK_BYTES:
            raise ConfigError(f"learner=ars would need {size / 2**30:,.0f} GiB. Use fewer directions or features.")
        self._weights = {name: np.zeros(policy.shape) for name, policy in self._policies.items()}

    def learn(self, env: Any, steps: int, progress: Callable[[int], None]) -> None:
        self._taken = 0
        while self._taken < steps:
            directions = {
                name: self._random.standard_normal((self.directions, *weights.shape))
                for name, weights in self._weights.items()
            }
            tried = {name: self._weights[name] + self.noise * np.concatenate([d, -d]) for name, d in directions.items()}
            if returns := self._play(tried, steps, progress):
                for name, earned in returns.items():
                    self._weights[name] += self._step(directions[name], earned.reshape(2, -1))

    def _play(self, tried: dict[str, np.ndarray], steps: int, progress: Callable[[int], None]) -> dict[str, np.ndarray]:
        """One episode's return for each of the tried weights, by group. Nothing if the steps run out first."""
        envs, count = self._rollout, 2 * self.directions
        returns = {name: np.zeros(count) for name in tried}
        running = {name: np.zeros(envs.num_envs) for name in tried}
        # An env takes the next rollout when it ends one. Past the last, it plays on and its episodes are ignored.
        rollout = np.arange(envs.num_envs)
        playing = {name: weights[rollout % count] for name, weights in tried.items()}
        envs.reset()
        while rollout.min() < count:
            if self._taken >= steps:
                return {}
            outcome = envs.step(lambda turn: self._act(playing, turn))
            for agent, reward in outcome.rewards.items():
                running[envs.groups[agent].name] += reward
            for env in outcome.over.nonzero()[0]:
                ended, rollout[env] = rollout[env], rollout.max() + 1
                for name, weights in tried.items():
                    if ended < count:
                        returns[name][ended] = running[name][env]
                    running[name][env], playing[name][env] = 0, weights[rollout[env] % count]
            self._taken += outcome.steps
            progress(self._taken)
        return returns

    def _step(self, directions: np.ndarray, returns: np.ndarray) -> Any:
        best = np.argsort(-returns.max(axis=0), kind="stable")[: self.top or max(self.directions // 2, 1)]
        plus, minus = kept = returns[:, best]
        return self.step_size * np.tensordot(plus - minus, directions[best], 1) / (len(best) * (kept.std() or 1))

    def _act(self, weights: dict[str, np.ndarray], turn: Turn) -> Any:
        name = self._rollout.groups[turn.agent].name
        return self._policies[name].act(weights[name], turn.observations, turn.action_mask)

    def act(self, turn: Turn) -> Any:
        return self._act(self._weights, turn)

    def weights(self) -> dict[str, np.ndarray]:
        return self._weights

    def load_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        given = {name: matrix.shape for name, matrix in weights.items()}
        for group in self._rollout.groups.values():  # those of version 0.1.0 read a critic's view too
            if given.get(group.name) != self._policies[group.name].shape:
                wider = LinearPolicy(group, reads_critics_view=True)
                self._policies |= {group.name: wider} if given.get(group.name) == wider.shape else {}
        needed = {name: policy.shape for name, policy in self._policies.items()}
        if given != needed:
            raise ConfigError(f"the weights have the shapes {given}, but learner=ars needs {needed} on this env.")
        self._weights = {name: np.array(weights[name], np.float64) for name in needed}

    def export_onnx(self, path: Path, agent: Hashable = None) -> None:
        group = self._rollout.groups.get(agent) or next(iter(self._rollout.groups.values()))
        if self._rollout.has_mask_in_info(group):
            raise ConfigError("the policy needs the action_mask in info, which a graph can't see. Observe the mask.")
        path.write_bytes(self._policies[group.name].as_onnx(self._weights[group.name]))
