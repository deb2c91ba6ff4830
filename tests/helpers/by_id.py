"""Checks that hold for every JAX simulator that is named by id."""

import jax
import numpy as np

import envfactory
from envfactory.envs.adapters import adapter_of

STACKS = ("connectors.frame_stack.size=2", "filters=mean_std", "rewards=normalize")


def own_states(env):
    """Of all envs, as the library has them."""
    return env.unwrapped._held[0].world[1]


def close(ours, theirs, tolerance=1e-5):
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=tolerance, atol=tolerance), ours, theirs)


def check_against_numpy(*config, steps, tolerance=1e-3):
    """The functional env, in JAX, gives the numbers of the live one, whose stages run in NumPy."""
    pure, live = envfactory.make_functional(*config), envfactory.make(*config)
    assert adapter_of(live)._library.host
    simulator, key = live.unwrapped, jax.random.key(3)
    start = simulator._start
    simulator._start = lambda seed: start(jax.random.split(key)[0])
    state, seen = jax.jit(pure.reset)(key)
    close(seen, live.reset()[0], tolerance)
    step, endings = jax.jit(pure.step), 0
    live.action_space.seed(0)
    for _ in range(steps):
        action = live.action_space.sample()
        (state, *ours, info), (*theirs, expected) = step(state, action), live.step(action)
        close(ours, theirs, tolerance)
        for name in {"state", "acting", "done", "action_mask"} & info.keys() & expected.keys():
            close(info[name], expected[name], tolerance)
        if (ended := np.asarray(expected.get("_final_obs", False))).any():
            endings += 1
            for name in {"final_obs", "final_state"} & info.keys():
                close(*jax.tree.map(lambda x, rows=ended: x[rows], (info[name], expected[name])), tolerance)
        if "episode" in expected:
            close(info["episode"], {name: expected["episode"][name] for name in info["episode"]}, tolerance)
    assert endings
    pure.store(state)
    close(pure.pipeline.statistics(), live.pipeline.statistics(), tolerance)
    return info
