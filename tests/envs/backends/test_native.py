"""On ALE's vector env and EnvPool, a config means what it does on `sync`, or is refused."""

import re
import threading

import gymnasium as gym
import numpy as np
import pytest
from golden.scripted import BatchedGames, Game
from tools import assert_same

import envfactory
from envfactory import ConfigError, DataError
from envfactory.envs.adapters import runner_of

BREAKOUT = "atari", "env=ALE/Breakout-v5", "num_envs=2"


def pair(backend, *overrides):
    # Random no-ops would part them. EnvPool always takes one.
    noops = f"wrappers.noop_reset.max_noops={int(backend == 'envpool')}"
    return [envfactory.make(*BREAKOUT, f"backend={one}", noops, *overrides) for one in ("sync", backend)]


def assert_same_games(sync, other, steps, disabled=False):
    assert_same(sync.reset(seed=0)[0], other.reset(seed=0)[0])
    games = 0
    for actions in np.random.default_rng(0).integers(0, 4, (steps, 2)):
        (seen, *outcome, info), (other_seen, *other_outcome, other_info) = sync.step(actions), other.step(actions)
        assert_same(other_outcome, outcome)
        assert_same(other_info.get("episode"), info.get("episode"))
        going = ~info.get("_episode", np.zeros(2, bool))  # a game's very last frame is the simulator's own
        assert_same(other_seen[going], seen[going])
        games += np.count_nonzero(~going)
        if disabled and (done := outcome[1] | outcome[2]).any():
            assert_same(*(env.reset(options={"reset_mask": done})[0] for env in (sync, other)))
    assert games >= 2


@pytest.mark.parametrize(
    ("backend", "mode"),
    [("native", "next_step"), ("native", "same_step"), ("native", "disabled"), ("envpool", "next_step")],
)
def test_frames_lives_and_scores_are_those_of_sync(backend, mode):
    assert_same_games(*pair(backend, f"autoreset={mode}"), 260, mode == "disabled")


def test_evaluation_is_that_of_sync():
    assert_same_games(*map(envfactory.make_eval, pair("native")), 260)


def test_a_time_limit_is_passed_down():
    assert_same_games(*pair("native", "wrappers.time_limit={steps:20,after:max_and_skip}"), 45)


@pytest.mark.parametrize("backend", ["native", "envpool"])
def test_rewards_are_not_clipped_unless_asked(backend):
    env = envfactory.make("atari", "env=ALE/MsPacman-v5", "num_envs=1", f"backend={backend}", "rewards=none")
    env.reset(seed=0)
    assert max(env.step([3])[1][0] for _ in range(90)) == 10


@pytest.mark.parametrize("backend", ["native", "envpool"])
@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("wrappers.record_video={}", "wrappers.record_video"),
        ("wrappers.time_limit.steps=9", "this order only"),
        ("env_kwargs.difficulty=0", "env_kwargs.difficulty"),
    ],
)
def test_what_cannot_be_given_is_refused(backend, override, named):
    with pytest.raises(ConfigError, match=named):
        envfactory.make(*BREAKOUT, f"backend={backend}", override)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["env=ALE/Pong-v5"], "maximum of two frames"),
        (["env=tapes:Tape"], "no env with this id"),
        (["minigrid"], "EnvPool's has"),
        (["env=CartPole-v1", "env_kwargs.sutton_barto_reward=true"], "sutton_barto_reward"),
    ],
)
def test_envpool_refuses_another_meaning(arguments, named):
    with pytest.raises(ConfigError, match=named):
        envfactory.make(*arguments, "num_envs=2", "backend=envpool")


def test_envpool_runs_mujoco_with_gymnasiums_spaces_and_can_be_seeded():
    env = envfactory.make("env=Hopper-v5", "num_envs=2", "backend=envpool", "wrappers.time_limit.steps=3")
    assert env.single_action_space == envfactory.make("env=Hopper-v5").action_space
    first = env.reset(seed=4)[0]
    assert [env.step(np.zeros((2, 3)))[3].all() for _ in range(4)] == [False, False, True, False]
    assert_same(env.reset(seed=4)[0], first)
    assert (env.reset(seed=5)[0] != first).any()


@pytest.mark.parametrize("backend", ["native", "envpool"])
@pytest.mark.parametrize("override", ["per_env=[{},{}]", "reset_options.low=0", "env_index_kwarg=sutton_barto_reward"])
def test_a_say_over_each_env_is_refused(backend, override):
    with pytest.raises(ConfigError, match=re.match(r"\w+", override)[0] + ": backend"):
        envfactory.make("env=CartPole-v1", "num_envs=2", f"backend={backend}", override)


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        (["env=CartPole-v1", "num_envs=2", "backend=envpool"], "gravity"),
        (["env=CartPole-v1", "num_envs=2", "backend=native"], "gravitas"),
        ([*BREAKOUT, "backend=native"], "_frameskip"),
    ],
)
def test_setting_an_attribute_to_no_effect_is_refused(arguments, name):
    with pytest.raises(ConfigError, match=f"{name} would have no effect"):
        envfactory.make(*arguments).set_attr(name, 3)


def test_an_action_out_of_range_does_not_reach_envpool():
    env = envfactory.make("env=CartPole-v1", "num_envs=2", "backend=envpool")
    env.reset()
    with pytest.raises(DataError, match="Discrete"):
        env.step([0, 9])


def test_anothers_vector_entry_point_gets_a_seed_of_31_bits():
    def simulator(num_envs, **unused):
        games = BatchedGames("numpy", "next_step")
        games.reset = lambda seed, options: seeds.append(seed) or BatchedGames.reset(games)
        return games

    seeds = []
    gym.register("Anothers-v0", Game, vector_entry_point=simulator)
    for seed in range(8):
        envfactory.make("env=Anothers-v0", "num_envs=3", "backend=native", f"seed={seed}").reset()
    del gym.registry["Anothers-v0"]
    assert len(set(seeds)) == 8 and max(seeds) + 2 < 2**31


@pytest.mark.parametrize("backend", ["native", "envpool"])
def test_frames_are_shrunk_on_threads_which_end_with_the_env(backend):
    def ours():
        return [thread for thread in threading.enumerate() if thread.name.startswith("envfactory")]

    before = ours()
    env, raw = (envfactory.make(*BREAKOUT, f"backend={backend}", f"raw_info={raw}") for raw in (False, True))
    assert [bound.spec.name for bound in runner_of(env).lineup.parts[0].observing] == ["frame_stack"]
    assert_same(env.reset(seed=0)[0], (first := raw.reset(seed=0))[0])
    assert first[1]["raw_obs"].shape == (2, 210, 160, 3)
    env.close(), raw.close()
    assert set(ours()) <= set(before)
