"""A batched opponent plays the games of an unbatched one, and both have the statistics and the masks everywhere."""

import contextlib
import os
import random

import gymnasium as gym
import numpy as np
import pytest
from tapes import Latecomer, ParallelTapes, TurnTapes
from tools import assert_same

import envfactory
from envfactory import ConfigError, DataError


class Echoing:
    """Each agent's observation shows what all have played in this episode."""

    def echo(self):
        return sum(np.sum(player.received[player.number]) for player in self.players.values())


class Together(Echoing, ParallelTapes):
    def step(self, actions):
        observations, *rest = super().step(actions)
        for observation in observations.values():
            observation += self.echo()
        return observations, *rest


class InTurns(Echoing, TurnTapes):
    def observe(self, agent):
        return super().observe(agent) + self.echo()


def single(observation):
    return observation[0, :2] - observation[1, 1:]


def batched(agent, observations, action_masks):
    assert action_masks is None
    return observations[:, 0, :2] - observations[:, 1, 1:]


STAGES = "filters=mean_std", "connectors.frame_stack.size=2", "connectors.noise.std=0.1", "actions.scale.factor=0.5"


def make(game, policy, *more):
    opponent = f"{{agent:'*',policy:'{__name__}:{policy.__name__}',batched:{policy is batched}}}"
    return envfactory.make(f"env={__name__}:{game}", f"wrappers.opponent={opponent}", *STAGES, "compile=false", *more)


def games(envs, steps=9):
    """All that the learner is given, with a reset of some envs on the way."""
    with contextlib.closing(envs):
        given = [envs.reset(seed=3)]
        for step in range(steps):
            given.append(result := envs.step(np.full((envs.num_envs, 2), step / 9)))
            result[4]["final_obs"] = list(result[4].get("final_obs", ()))
            mask = (result[2] | result[3]) & (envs.autoreset_mode is gym.vector.AutoresetMode.DISABLED)
            mask[1] |= step == 4
            if mask.any():
                given.append(envs.reset(options={"reset_mask": mask}))
        return given


@pytest.mark.parametrize("autoreset", ["next_step", "same_step", "disabled"])
@pytest.mark.parametrize("game", ["Together", "InTurns"])
def test_the_same_games_on_each_backend(game, autoreset):
    config = "num_envs=3", "workers=2", f"autoreset={autoreset}"
    expected = games(make(game, single, *config))
    for policy, backend in (batched, "sync"), (batched, "async"), (single, "async"):
        assert_same(games(make(game, policy, *config, f"backend={backend}")), expected)


@pytest.mark.parametrize("game", ["Together", "InTurns"])
def test_the_same_games_under_wrappers_that_step_more_than_once(game):
    config = "num_envs=3", "wrappers.frame_skip.skip=2", "wrappers.time_limit.steps=2", "autoreset=same_step"
    assert_same(games(make(game, batched, *config)), games(make(game, single, *config)))


def test_the_same_games_in_evaluation_and_in_a_lone_env():
    played = []
    for policy in single, batched:
        env = make("InTurns", policy)
        played.append([env.reset(seed=0), env.step(np.ones(2))])
        played[-1].append(games(envfactory.make_eval(env, "num_envs=2", "backend=async"), steps=3))
    assert_same(*played)


def test_a_checkpoint_goes_from_unbatched_to_batched():
    one, other = make("Together", single, "num_envs=2"), make("Together", batched, "num_envs=2")
    one.reset(seed=0), other.reset(seed=0)
    other.pipeline.load_state_dict(state := one.pipeline.state_dict())
    assert_same(other.pipeline.state_dict(), state)
    assert_same(other.step(np.ones((2, 2))), one.step(np.ones((2, 2))))


@pytest.mark.parametrize("backend", ["sync", "async"])
def test_each_opponent_is_asked_once_in_a_step_and_in_this_process(backend):
    calls = []

    def policy(agent, observations, action_masks):
        calls.append((agent, len(observations), os.getpid()))
        return np.zeros((len(observations), 2))

    config = "wrappers.opponent={agent:red_1,batched:true}", "env_kwargs.lengths=[4]", f"backend={backend}"
    with contextlib.closing(envfactory.make("env=tapes:ParallelTapes", "num_envs=4", "workers=2", *config)) as envs:
        envs.call("set_opponent", policy)
        envs.reset(), envs.step(np.zeros((4, 2)))
        envs.call("set_opponent", "random")
        envs.step(np.zeros((4, 2)))
    assert calls == [("red_0", 4, os.getpid()), ("blue_0", 4, os.getpid())]


class Masked(Latecomer):
    """In `info`, the only legal move is the time's last bit. A reset shows a number from Python's global stream."""

    def reset(self, seed=None, options=None):
        super().reset()
        self.luck = random.random()
        return {"early": np.float32([self.luck])}, {"early": {"action_mask": np.int8([1, 0])}}

    def step(self, actions):
        if actions["early"] != self.time % 2:
            raise RuntimeError("an illegal move")
        *outcome, infos = super().step(actions)
        return *outcome, {agent: {"action_mask": np.eye(2, dtype=np.int8)[self.time % 2]} for agent in infos}


def masked(*more):
    return envfactory.make(f"env={__name__}:Masked", "wrappers.opponent.agent=late", *more)


@pytest.mark.parametrize(
    ("policy", "is_batched"),
    [
        (lambda observation, legal: legal.argmax(), False),
        (lambda observation, greedy=True, action_mask=None: action_mask.argmax(), False),
        (lambda agent, observations, action_masks: action_masks.argmax(axis=1), True),
        ("random", True),
    ],
)
def test_a_mask_in_info_reaches_the_policy_while_the_learner_has_yet_to_arrive(policy, is_batched):
    envs = masked("num_envs=2", f"wrappers.opponent.batched={is_batched}")
    envs.call("set_opponent", policy)
    envs.reset()
    assert [envs.step([0, 0])[0][0, 0] for _ in range(3)] == [3, 4, 2]


def test_a_seed_reaches_the_global_streams_of_workers():
    with contextlib.closing(masked("num_envs=2", "backend=async", "wrappers.opponent.batched=true")) as envs:
        first, second = [envs.reset(seed=5) and envs.get_attr("env") for _ in range(2)]
        assert [layer.env.luck for layer in first] == [layer.env.luck for layer in second]


def test_a_reset_mends_what_a_failing_policy_left():
    envs = masked("num_envs=2", "wrappers.opponent.batched=true")
    envs.call("set_opponent", lambda agent, observations, masks: np.zeros(3, int))
    with pytest.raises(DataError, match=r"must give early an action for each row.*\(3,\)"):
        envs.reset()
    envs.call("set_opponent", lambda agent, observations, masks: masks.argmin(axis=1))
    with pytest.raises(RuntimeError, match="This was in env 0"):
        envs.reset()
    envs.call("set_opponent", lambda agent, observations, masks: masks.argmax(axis=1))
    assert envs.reset()[0].tolist() == [[2], [2]]


def test_workers_are_sent_statistics_only_while_a_policy_plays():
    seen = {}
    for backend in ("sync", "async"):
        with contextlib.closing(make("Together", single, "num_envs=2", f"backend={backend}", "workers=1")) as envs:
            envs.call("set_opponent", "random")
            envs.reset(seed=0)
            before = envs.unwrapped.applied
            envs.step(np.zeros((2, 2)))
            assert envs.unwrapped.applied == before
            envs.unwrapped.call("set_opponent", single)
            seen[backend] = [envs.step(np.zeros((2, 2)))[0] for _ in range(2)]
    np.testing.assert_array_equal(seen["async"], seen["sync"])


def test_refusals():
    envs = masked("num_envs=2", "wrappers.opponent.batched=true")
    with pytest.raises(ConfigError, match=r"can't be called as policy\(agent, .*batched=False"):
        envs.call("set_opponent", single)
    with pytest.raises(ConfigError, match=r"can't be called as policy\(observation.*batched=True"):
        masked().unwrapped.set_opponent(batched)
    with pytest.raises(ConfigError, match="one policy for all envs"):
        envs.unwrapped.call("set_opponent", batched)
    envs.call("set_opponent", batched)
    with pytest.raises(ConfigError, match="outside the step and reset"):
        envs.unwrapped.reset()
