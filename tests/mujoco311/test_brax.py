"""The real Brax and MuJoCo Playground."""

import jax
import numpy as np
import pytest
from by_id import STACKS, check_against_numpy, close, own_states

import envfactory
from envfactory import ConfigError

PENDULUM = "brax", "env=brax/inverted_pendulum", "env_kwargs.backend=positional"


def bare(name):
    if name == "brax":
        from brax import envs

        return envs.get_environment("inverted_pendulum", backend="positional")
    from mujoco_playground import registry

    return registry.load("CartpoleBalance", config_overrides={"impl": "jax"})


@pytest.mark.parametrize("config", [PENDULUM, ("playground",)], ids=lambda config: config[0])
def test_it_gives_its_own_numbers_and_each_episode_a_start_of_its_own(config):
    env = envfactory.make(*config, "filters=none", "rewards=none", "num_envs=3", "env_kwargs.episode_length=7")
    own_step, starts = jax.jit(jax.vmap(bare(config[0]).step)), [env.reset(seed=0)[0]]
    action, age, fell = np.float32([[1], [0], [-1]]), np.zeros(3), False
    for _ in range(15):
        expected = own_step(own_states(env), action)
        seen, reward, terminated, truncated, info = env.step(action)
        close([info.get("final_obs", seen), reward, terminated], [expected.obs, expected.reward, expected.done], 1e-4)
        close(truncated, age + 1 == 7)
        close(seen, own_states(env).obs)
        starts.append(seen[terminated | truncated])
        age, fell = (age + 1) * ~(terminated | truncated), fell or terminated.any()
    starts = np.concatenate(starts)
    assert len(np.unique(starts, axis=0)) == len(starts) >= 9
    assert fell == (config is PENDULUM)


@pytest.mark.parametrize("config", [PENDULUM, ("playground",)], ids=lambda config: config[0])
def test_in_jax_it_gives_the_numbers_of_numpy(config):
    check_against_numpy(*config, "num_envs=4", *STACKS, "wrappers.time_limit.steps=4", steps=9, tolerance=1e-2)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (["env=brax/hoper"], "Did you mean hopper?"),
        (["brax", "env_kwargs.bakend=spring"], "Did you mean backend?"),
        (["env=playground/CartpoleBalanse"], "Did you mean CartpoleBalance?"),
        (["playground", "env_kwargs.vision_config.nworlds=1"], "Did you mean vision_config.nworld?"),
        (["playground", "env_kwargs.action_repeat=2"], "wrappers.frame_skip.skip=2"),
    ],
)
def test_what_it_would_not_obey_is_refused(config, message):
    with pytest.raises(ConfigError, match=message):
        envfactory.make(*config)
