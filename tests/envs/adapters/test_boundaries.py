"""Where episodes begin and end, on every kind of env, and what an error in a step leaves behind."""

import gc
import weakref

import drivers
import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import AECEnv
from pettingzoo.utils.conversions import aec_to_parallel, parallel_to_aec
from tapes import AGENTS, Latecomer, ParallelTapes, Tape, TurnTapes
from tools import assert_same

import envfactory
from envfactory import DataError

ONE_AND_VECTOR = pytest.mark.parametrize("layout", [[], ["num_envs=1"]], ids=["one", "vector"])


def one(value, layout):
    return np.array([value]) if layout else value


class Lives(gym.Env):
    """Pays 1 a step. It loses a life every 2 steps, and the game after 6."""

    observation_space, action_space = spaces.Box(0, 9, (1,)), spaces.Discrete(2)
    time = 6

    def reset(self, *, seed=None, options=None):
        self.time %= 6
        return np.float32([self.time]), {}

    def step(self, action):
        self.time += 1
        ends = self.time % 2 == 0
        return np.float32([self.time]), 1.0, ends, False, {"life_lost": ends and self.time < 6}


@pytest.mark.parametrize("mode", ["single", "next_step", "same_step", "disabled"])
def test_a_game_is_reported_once_and_not_for_each_life(mode):
    layout = [] if mode == "single" else ["num_envs=2", f"autoreset={mode}"]
    env, reports = envfactory.make(f"env={__name__}:Lives", *layout), []
    env.reset()
    while len(reports) < 2:
        _, _, terminated, _, info = env.step(env.action_space.sample())
        if "episode" in info:
            reports.append((np.max(info["episode"]["r"]), np.max(info["episode"]["l"])))
        if np.any(terminated) and mode in ("single", "disabled"):
            env.reset()
    assert reports == [(6, 6), (6, 6)]


class WelcomedLatecomer(Latecomer):
    """`late` is paid 5 for appearing, and there is a note for no agent."""

    def step(self, actions):
        observations, rewards, *flags, infos = super().step(actions)
        return (
            observations,
            rewards | {"late": 5.0} if self.time == 2 else rewards,
            *flags,
            infos | {"common": {"t": 7}},
        )


@ONE_AND_VECTOR
def test_a_latecomers_first_reward_counts_and_a_note_for_no_agent_arrives(layout):
    env = envfactory.make(f"env={__name__}:WelcomedLatecomer", "rewards.scale.factor=2", *layout)
    env.reset()
    steps = [env.step({"early": one(0, layout), "late": one(0, layout)}) for _ in range(4)]
    assert [step[1]["late"] for step in steps[1:]] == [10, 2, 2]
    infos = steps[-1][4]
    assert (infos["late"]["episode"]["r"], infos["late"]["episode"]["l"], infos["common"]["t"]) == (7, 2, 7)


class FailsOnce(envfactory.Stage):
    calls = 0

    def forward(self, values, state, statistics, rows):
        self.calls += 1
        if self.calls == 5:
            raise KeyboardInterrupt
        return values, state


@pytest.mark.parametrize("stack", ["filters", "rewards"])
@pytest.mark.parametrize("adapter", [name for name in drivers.SINGLE | drivers.MANY if name != "turn_based"])
def test_after_an_error_in_a_step_the_env_asks_for_a_reset(adapter, stack):
    config = {"connectors": {"frame_stack": {"size": 2}}}
    env = drivers.make(adapter, config | {stack: {"fails": {"_target_": f"{__name__}.FailsOnce"}}})
    with pytest.raises(KeyboardInterrupt):
        drivers.drive(adapter, env)
    with pytest.raises(gym.error.ResetNeeded):
        env.step(None)
    after, expected = (drivers.drive(adapter, each).finished() for each in (env, drivers.make(adapter, config)))
    assert_same(after, expected)


def test_after_an_error_in_a_turn_the_env_asks_for_a_reset():
    env = envfactory.wrap(TurnTapes(lengths=[9]), f"filters.fails._target_={__name__}.FailsOnce")
    env.reset()
    with pytest.raises(KeyboardInterrupt):
        for _ in range(9):
            env.step(np.zeros(2))
    with pytest.raises(gym.error.ResetNeeded):
        env.step(np.zeros(2))


LONE = {"single": Tape, "parallel": ParallelTapes, "turn_based": TurnTapes}


def move(env, action=(0.0, 0.0)):
    action = [action] * env.num_envs if hasattr(env, "num_envs") else action
    together = hasattr(env, "possible_agents") and not isinstance(env, AECEnv)
    return env.step(dict.fromkeys(AGENTS, action) if together else action)


@pytest.mark.parametrize("failing", ["step", "reset"])
@pytest.mark.parametrize("kind", LONE)
def test_after_its_simulator_raised_a_lone_env_asks_for_a_reset(kind, failing, monkeypatch):
    env = envfactory.wrap(simulator := LONE[kind](lengths=[9]), "connectors.frame_stack.size=2")
    env.reset(seed=0), move(env)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(simulator, failing, lambda *_, **__: 1 / 0)
        move(env) if failing == "step" else env.reset()
    with pytest.raises(gym.error.ResetNeeded, match="An error cut"):
        move(env)
    env.reset(), move(env)


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize("stage", ["filters.mean_std", "rewards.normalize", "filters.trend"])
@pytest.mark.parametrize(
    ("simulator", "num_envs", "stream", "row"),
    [
        ("Tape", None, 0, "row 0"),
        ("Tape", 3, 20, "row 2"),
        ("ParallelTapes", None, 1, r"row 1 \(agent red_1, env 0\)"),
        ("ParallelTapes", 2, 11, r"row 3 \(agent red_1, env 1\)"),
    ],
)
def test_a_nan_is_named_by_stage_and_row_and_changes_no_statistics(simulator, num_envs, stream, row, stage, compiled):
    """Earlier stages, and the other rows, had good numbers to learn from."""
    filters = {"trend": {"_target_": "golden.scripted.Trend"}} if stage == "filters.trend" else {"mean_std": {}}
    config = {"env": f"tapes:{simulator}", "num_envs": num_envs, "filters": filters, "rewards": {"normalize": {}}}
    env = envfactory.make(config, "env_kwargs.lengths=[9]", f"compile={compiled}")
    env.reset(seed=0), move(env), move(env)
    for players in env.get_attr("players") if num_envs else [env.unwrapped.players]:
        for episode in [player.episode for player in players.values() if player.stream == stream]:
            if stage.startswith("rewards"):
                episode.rewards[2] = np.nan
            else:
                episode.observations[3] = np.array([0, np.nan, 0])
    before = env.pipeline.statistics()
    with pytest.raises(DataError, match=f"{stage}: {row} holds nan in column {int(stage.startswith('filters'))}"):
        move(env)
    assert_same(env.pipeline.statistics(), before)


def test_a_nan_in_a_turn_is_named_by_its_agent():
    env = envfactory.wrap(simulator := TurnTapes(lengths=[9]), "filters=mean_std")
    env.reset(seed=0)
    simulator.players["red_1"].buffer[1], before = np.nan, env.pipeline.statistics()
    with pytest.raises(DataError, match=r"filters\.mean_std: row 0 \(agent red_1, env 0\) holds nan in column 1"):
        move(env)
    assert_same(env.pipeline.statistics(), before)


@pytest.mark.parametrize("simulator", ["Tape", "ParallelTapes"])
def test_a_filler_step_uses_no_random_draw(simulator):
    """Under `same_step` there are none, so both modes must send the same actions and show the same noise."""

    def play(mode):
        stacks = {"connectors": {"noise": {"std": 1}}, "actions": {"delay": {"steps": 0, "max_steps": 3}}}
        env = envfactory.make(stacks, f"env=tapes:{simulator}", "env_kwargs.lengths=[4]", "num_envs=1", mode)
        env.reset(seed=0)
        starts = []
        for _ in range(6):
            answer = [move(env, (time / 4, 0.5)) for time in range(1, 5)][-1]
            starts.append((move(env) if "next" in mode else answer)[0])
        return starts, [player.received for player in env.get_attr("players")[0].values()]

    assert_same(play("autoreset=next_step"), play("autoreset=same_step"))


def test_a_refused_action_can_be_given_again():
    env = envfactory.make("env=Pendulum-v1", "actions.clip={}")
    env.reset()
    with pytest.raises(DataError):
        env.step([np.nan])
    assert env.step([0.0])[0] in env.observation_space


class Noting(Tape):
    def step(self, action):
        self.note = getattr(self, "note", np.zeros(1))
        self.note += 1
        return *super().step(action)[:4], {"note": self.note, "nested": {"note": self.note}}


@ONE_AND_VECTOR
def test_arrays_in_info_are_the_callers_own(layout):
    env = envfactory.make(f"env={__name__}:Noting", *layout)
    env.reset(seed=0)
    info, _ = (env.step(env.action_space.sample())[4] for _ in range(2))
    assert info["note"].item() == info["nested"]["note"].item() == 1


def turns():
    return parallel_to_aec(ParallelTapes(lengths=[3]))


def test_a_reward_stage_does_not_make_turn_based_rewards_late():
    ours, plain = (
        aec_to_parallel(envfactory.make(f"env={__name__}:turns", "rewards.scale.factor=2")),
        aec_to_parallel(turns()),
    )
    ours.reset(seed=0), plain.reset(seed=0)
    for _ in range(3):
        actions = dict.fromkeys(plain.agents, np.zeros(2, np.float32))
        assert ours.step(actions)[1] == pytest.approx({one: 2 * r for one, r in plain.step(actions)[1].items()})


def test_out_of_turn_previous_shows_the_reward_so_far():
    env = envfactory.wrap(TurnTapes(), "connectors.previous.action=false")
    env.reset(seed=0)
    env.step(np.zeros(2))
    assert env.observe("red_0")[-1] == np.float32(env.unwrapped.players["red_0"].episode.rewards[0]) != 0


@ONE_AND_VECTOR
def test_an_agents_buffer_follows_that_agents_rows(layout):
    env = envfactory.make("env=tapes:Latecomer", *layout)
    early, late = (env.pipeline[agent].buffer(0.0) for agent in ("early", "late"))
    env.reset()
    early[:] = late[:] = 1
    for _ in range(2):
        env.step({"early": one(0, layout), "late": one(0, layout)})
    assert (early.tolist(), late.tolist()) == ([1], [0])


def test_a_dropped_buffer_is_freed():
    env = envfactory.make("env=CartPole-v1", "num_envs=2")
    held = weakref.ref(env.pipeline.buffer(np.zeros(4)))
    gc.collect()
    assert held() is None and env.reset()


@pytest.mark.parametrize("adapter", ["next_step", "same_step", "disabled", "parallel_next_step"])
def test_returns_are_the_same_uncompiled(adapter):
    expected = drivers.drive(adapter, drivers.make(adapter, {})).finished()
    assert_same(drivers.drive(adapter, drivers.make(adapter, {"compile": False})).finished(), expected)
