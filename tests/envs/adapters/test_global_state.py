"""The global state of a multi-agent env, and statistics that move to another number of agents."""

import numpy as np
import pytest
from tools import assert_same

import envfactory
from envfactory import ConfigError, Pipeline

STATE = "state_filters=mean_std", "state_filters.frame_stack.size=2", "env_kwargs.max_cycles=2", "raw_info=true"


def still(env, count=None):
    return dict.fromkeys(env.possible_agents, 0 if count is None else [0] * count)


def trained(*overrides):
    env = envfactory.make("mpe", *overrides)
    env.reset()
    env.step(still(env))
    env.pipeline.save("saved.safetensors")
    return env


def test_a_loaded_pipeline_applies_the_state_filters():
    env = trained(*STATE)
    env.pipeline.freeze()
    loaded = Pipeline.load("saved.safetensors")["state"]
    env.reset()
    assert_same(loaded.reset(env.unwrapped.state()), env.state())
    env.step(still(env))
    assert_same(loaded.step(env.unwrapped.state())[0], env.state())


@pytest.mark.parametrize("backend", ["sync", "async"])
def test_same_step_gives_the_final_state_and_raw_info_the_raw_one(backend):
    trained(*STATE)
    layout = *STATE, "restore=saved.safetensors", "frozen=true", "num_envs=2", "seed=0"
    same, waiting = (
        envfactory.make("mpe", *layout, "autoreset=same_step", f"backend={backend}"),
        envfactory.make("mpe", *layout),
    )
    for envs in same, waiting:
        assert_same(envs.reset()[1]["raw_state"], np.array(envs.call("state")))
        assert "final_state" not in envs.step(still(envs, 2))[4]
    ended, last = (envs.step(still(envs, 2))[4] for envs in (same, waiting))
    assert_same((ended["final_state"], ended["final_info"]["raw_state"]), (waiting.state(), last["raw_state"]))
    assert ended["_final_state"].all()
    assert_same((ended["raw_state"], same.state()), (waiting.step(still(waiting, 2))[4]["raw_state"], waiting.state()))
    same.close()


def test_without_state_filters_the_final_state_is_the_envs_own():
    same, waiting = (
        envfactory.make("mpe", "env_kwargs.max_cycles=1", "num_envs=2", "seed=0", f"autoreset={mode}")
        for mode in ("same_step", "next_step")
    )
    same.reset()
    waiting.reset()
    ended, _ = (envs.step(still(envs, 2))[4] for envs in (same, waiting))
    assert_same(ended["final_state"], waiting.state())
    assert (same.state() != waiting.state()).any()


WALKERS = "env=sisl/multiwalker-v10", "env_kwargs.n_walkers=2"


@pytest.mark.trial
def test_pooled_statistics_are_restored_for_another_number_of_agents():
    env = envfactory.make(*WALKERS, "filters=mean_std")
    env.reset()
    env.pipeline.save("saved.safetensors")
    more = envfactory.make(*WALKERS, "filters=mean_std", "env_kwargs.n_walkers=4", "restore=saved.safetensors")
    assert_same(more.pipeline.statistics(), env.pipeline.statistics())
    assert len(more.reset()[0]) == 4 and more.pipeline.statistics()["filters.mean_std"]["count"] == 6


@pytest.mark.trial
@pytest.mark.parametrize("stage", ["filters.mean_std.shared=false", "connectors.agent_id={}", "state_filters=mean_std"])
def test_statistics_that_depend_on_the_number_of_agents_are_refused(stage):
    envfactory.make(*WALKERS, "filters=mean_std", stage).pipeline.save("saved.safetensors")
    with pytest.raises(ConfigError, match="is for another pipeline"):
        envfactory.make(*WALKERS, "filters=mean_std", stage, "env_kwargs.n_walkers=4", "restore=saved.safetensors")
