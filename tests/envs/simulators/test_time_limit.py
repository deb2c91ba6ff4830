"""A `time_limit` comes true, or is refused."""

import copy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import envfactory
from envfactory import ConfigError


def length_of(env):
    env.reset(seed=0)
    if hasattr(env, "possible_agents"):
        while env.agents:
            _, _, terminated, _, infos = env.step(dict.fromkeys(env.agents, 0))
        assert not any(terminated.values())
        return infos[env.possible_agents[0]]["episode"]["l"]
    while "episode" not in (info := env.step(np.zeros(env.action_space.shape, env.action_space.dtype))[4]):
        pass
    return info["episode"]["l"]


@pytest.mark.parametrize(
    ("config", "steps"),
    [
        (["mpe"], 30),
        (["env=MiniGrid-Empty-5x5-v0", "env_kwargs.max_steps=120"], 120),
        pytest.param(["foraging"], 200, marks=pytest.mark.trial),
        pytest.param(["env=dm_control/cartpole-balance-v0"], 1010, marks=pytest.mark.trial),
    ],
)
def test_an_episode_lasts_past_the_envs_usual_limit(config, steps):
    assert length_of(envfactory.make(*config, f"wrappers.time_limit.steps={steps}")) == steps


def test_a_copy_of_a_simulator_that_is_made_anew_has_its_limit_lifted_too():
    assert length_of(copy.deepcopy(envfactory.make("mpe", "wrappers.time_limit.steps=30"))) == 30


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (["env=MiniGrid-Empty-5x5-v0"], "after 100.*max_steps"),
        (["env=MiniGrid-Empty-5x5-v0", "wrappers.frame_skip.skip=2"], "after 50.*max_steps"),
        (["env=BabyAI-GoToRedBall-v0"], "after 64.*max_steps"),
        (["mpe", "env_kwargs.max_cycles=9"], "after 9.*max_cycles"),
        (["env=sisl/pursuit-v6"], "after 500.*max_cycles"),
        (["env=Pendulum-v1", "env_kwargs.max_episode_steps=7"], "after 7.*max_episode_steps"),
        (["atari", "env_kwargs.max_num_frames_per_episode=400"], "after 100.*max_num_frames_per_episode"),
    ],
)
def test_a_limit_that_cannot_be_lifted_is_named(config, message):
    with pytest.raises(ConfigError, match=rf"time_limit lets an episode last 600 steps.*{message}"):
        envfactory.make(*config, "wrappers.time_limit.steps=600")


def test_the_limit_of_an_existing_env_can_only_be_shortened():
    env = gym.make("Pendulum-v1")
    with pytest.raises(ConfigError, match="after 200"):
        envfactory.wrap(env, "wrappers.time_limit.steps=201")
    assert length_of(envfactory.wrap(env, "wrappers.time_limit.steps=200")) == 200


SHORT = "env=Pendulum-v1", "env_kwargs.max_episode_steps=7", "wrappers.time_limit.steps=7"


def test_a_run_that_was_stored_with_a_limit_that_never_came_still_opens(cli):
    result = cli("run", *SHORT, "learner=ars", "steps=9", "evaluation.times=1", "hydra.run.dir=out", "--json").json
    config = Path("out/config.yaml")
    config.write_text(config.read_text().replace("{steps: 7", "{steps: 600"))
    with pytest.raises(ConfigError, match="600 steps"):
        envfactory.make(config)
    assert cli("evaluate", "out", "--json").json["returns"] == result["returns"]
    assert "last 8 steps" in cli("evaluate", "out", "wrappers.time_limit.steps=8").err


def test_and_so_does_a_spec():
    spec = envfactory.make(*SHORT).spec
    spec.kwargs = {"config": spec.kwargs["config"], "index": 0, "evaluation": False, "lost_statistics": []}
    spec.kwargs["config"]["wrappers"]["time_limit"]["steps"] = 600
    assert length_of(gym.make(spec)) == 7
