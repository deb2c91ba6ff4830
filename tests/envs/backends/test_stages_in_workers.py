"""The first stages of large observations run in the workers, and no result shows it."""

import numpy as np
import pytest
from gymnasium import spaces
from tapes import AGENTS, Tape
from tools import assert_same

import envfactory
from envfactory.envs.adapters import runner_of

FRAME = spaces.Box(0, 255, (48, 40, 3), np.uint8)
SHRINKING = {"grayscale": {}, "resize": {"shape": [8, 8]}, "frame_stack": {"size": 2}}
WORKERS = "backend=async", "workers=2"


def stages_in_main(env):
    return [bound.spec.name for bound in runner_of(env).lineup.parts[0].observing]


def frames(env="tapes:Tape", space=FRAME, **more):
    return {"env": env, "env_kwargs": {"space": space}, "num_envs": 3, "connectors": SHRINKING} | more


def play(env, actions, ended):
    seen = [env.reset(seed=0)]
    for _ in range(8):
        seen.append(env.step(actions))
        if (over := ended(seen[-1])).any():
            seen.append(env.reset(options={"reset_mask": over}))
    env.close()
    return [
        (
            *step,
            {
                key: list(value) if key == "final_obs" and type(value) is not dict else value
                for key, value in info.items()
            },
        )
        for *step, info in seen
    ]


@pytest.mark.parametrize("mode", ["next_step", "same_step", "disabled"])
@pytest.mark.parametrize("space", [FRAME, spaces.Dict(camera=FRAME, arm=spaces.Box(-1, 1, (2,)))], ids=["lone", "dict"])
def test_one_agent_sees_what_it_does_on_sync(mode, space):
    config = frames(space=space, autoreset=mode, filters=["mean_std"])
    sync, workers = envfactory.make(config), envfactory.make(config, *WORKERS)
    assert stages_in_main(workers) == ["frame_stack", "mean_std"]
    assert workers.unwrapped.single_observation_space == space
    assert_same(
        *(
            play(env, np.zeros((3, 2)), lambda step: (step[2] | step[3]) & (mode == "disabled"))
            for env in (workers, sync)
        )
    )
    assert_same(workers.pipeline.statistics(), sync.pipeline.statistics())


@pytest.mark.parametrize("mode", ["next_step", "same_step"])
def test_many_agents_see_what_they_do_on_sync(mode):
    connectors = SHRINKING | {"resize": {"shape": [8, 8], "agents": ["red_*"]}}
    config = frames("tapes:ParallelTapes", autoreset=mode, connectors=connectors, state_filters=["mean_std"])
    sync, workers = envfactory.make(config), envfactory.make(config, *WORKERS)
    assert [part.ahead for part in runner_of(workers).lineup.parts] == [2, 0]  # gray alone saves too little
    actions = dict.fromkeys(AGENTS, np.zeros((3, 2)))
    assert_same(*(play(env, actions, lambda step: np.zeros(3, bool)) for env in (workers, sync)))
    assert_same(workers.state(), sync.state())


@pytest.mark.parametrize(
    ("changes", "in_main"),
    [
        ({"raw_info": True}, ["grayscale", "resize", "frame_stack"]),
        ({"connectors": {"frame_stack": {"axis": 0}, "grayscale": {}}}, ["frame_stack", "grayscale"]),
        ({"connectors": {"resize": {"shape": [8, 8]}, "cast": {"dtype": "float32"}}}, ["cast"]),
        ({"connectors": {"resize": {"shape": [8, 8]}}}, []),
        ({"space": spaces.Dict(achieved_goal=FRAME, desired_goal=FRAME)}, ["grayscale", "resize", "frame_stack"]),
    ],
)
def test_which_stages_stay_in_the_main_process(changes, in_main):
    env = envfactory.make(frames(**changes), *WORKERS)
    assert stages_in_main(env) == in_main
    first = env.reset(seed=0)[0]
    env.step(np.zeros((3, 2)))
    assert_same(first, envfactory.make(frames(**changes)).reset(seed=0)[0])
    env.close()


class Blinded(Tape):
    def reset(self, *, seed=None, options=None):
        observation, info = super().reset(seed=seed)
        return observation * (np.nan if seed == 1 else 1), info


def test_a_stage_that_refuses_a_value_in_a_worker_names_the_env():
    config = frames(f"{__name__}:Blinded", spaces.Box(0, 9, (64, 64)), connectors={"cast": {"dtype": "uint8"}})
    env = envfactory.make(config, *WORKERS)
    with pytest.raises(envfactory.DataError, match=r"connectors\.cast: row 1") as caught:
        env.reset(seed=0)
    assert caught.value.index == 1


@pytest.mark.trial
def test_a_run_on_spawned_workers_has_the_results_of_sync(cli):
    words = "run", "atari", "num_envs=2", "steps=120", "evaluation={episodes:1,times:1,max_steps:40}", "--json"
    sync, workers = cli(*words).json, cli(*words, *WORKERS, "start_method=spawn").json
    assert (workers["returns"], workers["warnings"]) == (sync["returns"], sync["warnings"])
