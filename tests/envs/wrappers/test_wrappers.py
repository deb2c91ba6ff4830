import itertools

import numpy as np
import pytest
from tapes import AGENTS, Latecomer, listed

import envfactory
from envfactory import ConfigError


def test_max_and_skip_never_shows_an_old_frame():
    env = envfactory.make(listed([[0], [9], [3], [1], [2]], [1, 2, 4, 8]), "wrappers.max_and_skip.skip=3")
    env.reset()
    assert [(step[0].tolist(), step[1], step[2]) for step in (env.step(0), env.step(0))] == [
        ([3], 7, False),
        ([2], 8, True),
    ]


@pytest.mark.parametrize("skip", [1, 2, 3])
def test_max_and_skip_pools_each_agents_own_last_two_frames(skip):
    env = envfactory.make("env=tapes:ParallelTapes", f"wrappers.max_and_skip.skip={skip}")
    env.reset()
    steps = []
    while env.agents:
        steps.append(env.step({agent: np.zeros(2) for agent in env.agents}))
    for agent in AGENTS:
        episode = env.unwrapped.players[agent].episode
        parts = [slice(start, start + skip) for start in range(0, episode.length, skip)]
        seen, paid = ([step[part][agent] for step in steps if agent in step[0]] for part in (0, 1))
        np.testing.assert_array_equal(seen, [np.max(episode.observations[1:][part][-2:], axis=0) for part in parts])
        assert paid == pytest.approx([sum(episode.rewards[part]) for part in parts])


@pytest.mark.parametrize(("order", "length"), [("[time_limit,frame_skip]", 75), ("[frame_skip,time_limit]", 300)])
def test_time_limit_replaces_the_registered_one_and_counts_what_is_inside(order, length):
    env = envfactory.make("env=Pendulum-v1", "wrappers.time_limit.steps=300", f"wrappers.order={order}")
    env.reset()
    info = next(step[4] for step in map(env.step, itertools.repeat([0])) if step[3])
    assert info["episode"]["l"] == length == env.spec.max_episode_steps


def test_sticky_actions_repeat_with_the_given_probability():
    env = envfactory.make(listed([[0]] * 2001, actions=None), "wrappers.sticky_actions.probability=0.25")
    env.reset()
    stuck = 0
    for _ in range(2000):
        wanted = 1 - (env.unwrapped.received or [0])[-1]
        env.step(wanted)
        stuck += env.unwrapped.received[-1] != wanted
    assert stuck / 2000 == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize(
    ("override", "fix"),
    [
        ("wrappers=skip", "env_kwargs.frameskip=1"),
        ("wrappers.sticky_actions.probability=0.1", "env_kwargs.repeat_action_probability=0"),
    ],
)
def test_skipping_or_sticking_twice_is_refused(override, fix):
    with pytest.raises(ConfigError, match=fix):
        envfactory.make("env=ALE/Pong-v5", override)


def lose_a_life(env):
    return next(step[4] for step in map(env.step, itertools.repeat(0)) if step[2])


def test_a_lost_life_ends_an_episode_but_not_the_game():
    env = envfactory.make("atari", "env=ALE/Breakout-v5")
    lives, endings = [], []
    for _ in range(5):
        lives.append(env.reset()[1]["lives"])
        endings.append(lose_a_life(env))
    assert lives == [5, 4, 3, 2, 1]
    assert ["episode" in info for info in endings] == [False] * 4 + [True]
    assert endings[-1]["episode"]["l"] > 100
    env.reset()
    lose_a_life(env)
    assert env.reset(seed=0)[1]["lives"] == 5


def test_evaluation_plays_whole_games_and_still_fires():
    env = envfactory.make_eval(envfactory.make("atari", "env=ALE/Breakout-v5"))
    env.reset()
    info = lose_a_life(env)
    assert (info["lives"], info["episode"]["l"] < 1000) == (0, True)


def test_fire_reset_does_nothing_in_a_game_without_fire():
    env = envfactory.make("atari", "env=ALE/Freeway-v5", "~wrappers.noop_reset")
    assert env.reset()[1]["episode_frame_number"] == 0


def test_any_gymnasium_wrapper_goes_in_by_target():
    wrapper = {"_target_": "gymnasium.wrappers.ReshapeObservation", "shape": [2, 2]}
    assert envfactory.make({"env": "CartPole-v1", "wrappers": {"square": wrapper}}).reset()[0].shape == (2, 2)


def test_record_video(tmp_path):
    env = envfactory.make("env=tapes:Tape", "wrappers.record_video={folder:clips,every:2}")
    for _ in range(3):
        env.reset()
        while not any(env.step(np.zeros(2))[2:4]):
            pass
    env.close()
    assert sorted(path.name for path in (tmp_path / "clips").iterdir()) == [
        "training-episode-0.mp4",
        "training-episode-2.mp4",
    ]


class Named(Latecomer):
    def __init__(self, name):
        self.possible_agents = ["early", name]


@pytest.mark.parametrize(
    ("name", "override"),
    [(name, "num_envs=2") for name in ("active", "filler", "final_obs", "_final_info", "_early")]
    + [("state", "state_filters=mean_std")],
)
def test_an_agent_whose_name_is_taken_is_refused(name, override):
    config = {"env": f"{__name__}:Named", "env_kwargs": {"name": name}}
    assert name in envfactory.make(config).possible_agents
    with pytest.raises(ConfigError, match=f"an agent is named {name}, but .* Rename"):
        envfactory.make(config, override)
