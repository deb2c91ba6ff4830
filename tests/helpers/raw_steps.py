"""Checks of an env on a real batched simulator that restarts in the same step."""

import numpy as np
import tree

import envfactory

STACKS = {"connectors": {"frame_stack": {"size": 2}}, "filters": "mean_std", "rewards": "normalize"}


def copied(values):
    return tree.map_structure(lambda leaf: np.array(leaf.tolist(), np.asarray(leaf).dtype), values)


def play(env, actions, seed=3):
    """The first observations, and for each step its four results and any last observations."""
    steps = [copied(env.reset(seed=seed)[0])]
    for action in actions:
        *results, info = env.step(action)
        last = info.get("final_obs", info.get("final_observation"))
        steps.append((*copied(results), {} if last is None else {"final_obs": copied(last)}))
    return steps


class Replayed:
    """Gives what `play` recorded, as NumPy arrays."""

    def __init__(self, steps, like):
        self._steps, self.num_envs = iter(steps), like.num_envs
        self.single_observation_space, self.single_action_space = (
            like.single_observation_space,
            like.single_action_space,
        )

    def reset(self, *, seed=None, options=None):
        return next(self._steps), {}

    def step(self, actions):
        return next(self._steps)


def assert_as_on_numpy(env, raw_env, actions):
    """`env` has the `STACKS`, and `raw_env` none."""
    raw = play(raw_env, actions)
    assert any(step[2].any() or step[3].any() for step in raw[1:-1])
    on_numpy = envfactory.wrap(Replayed(raw, raw_env), STACKS, "autoreset=same_step")
    found, expected = ((play(one, actions), one.pipeline.statistics()) for one in (env, on_numpy))
    tree.map_structure(lambda one, other: np.testing.assert_allclose(one, other, 1e-4, 1e-4), found, expected)
