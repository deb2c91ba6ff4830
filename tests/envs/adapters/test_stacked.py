"""The stacked layout, `acting` and `done`, and a team whose agents leave."""

import numpy as np
import pytest
import tree
from counters import LINE, make
from gymnasium import spaces
from pettingzoo import ParallelEnv
from tapes import AGENTS, ParallelTapes
from tools import assert_same

import envfactory
from envfactory import ConfigError, DataError

STACKED = {"num_envs": 2, "agent_layout": "stacked"}
IDLE = np.zeros((2, 2), int)


class Skirmish(ParallelEnv):
    """Both see the step number. `a` is paid 1 and plays 2 steps, and `b` is paid 3 and plays 4. Move 0 is illegal."""

    metadata, render_mode, possible_agents = {"name": "skirmish"}, None, ["a", "b"]

    def __init__(self, mask_in="info", notes=None):
        self.mask_in, self.notes = mask_in, notes or {}

    def observation_space(self, agent):
        return spaces.Dict(time=LINE, action_mask=spaces.MultiBinary(3)) if self.mask_in == "observation" else LINE

    def action_space(self, agent):
        return spaces.Discrete(3)

    def look(self):
        time, mask = np.float32([self.time]), {"action_mask": np.int8([0, 1, 1])}
        seen = {"time": time} | mask if self.mask_in == "observation" else time
        info = (mask if self.mask_in == "info" else {}) | self.notes
        return dict.fromkeys(self.agents, seen), dict.fromkeys(self.agents, info)

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, ["a", "b"]
        return self.look()

    def step(self, actions):
        self.time += 1
        seen, infos = self.look()
        rewards = {agent: {"a": 1.0, "b": 3.0}[agent] for agent in self.agents}
        over = {agent: self.time == {"a": 2, "b": 4}[agent] for agent in self.agents}
        self.agents = [agent for agent in self.agents if not over[agent]]
        return seen, rewards, over, dict.fromkeys(over, False), infos


class Mapped(Skirmish):
    state_space = spaces.Dict(time=LINE, left=spaces.Tuple([spaces.Discrete(3)]))

    def state(self):
        return {"time": [float(self.time)], "left": (len(self.agents),)}


class Reinforced(Skirmish):
    """`b` joins in the first step, and the legal moves change with time."""

    def __init__(self, as_mask=np.int8):
        super().__init__()
        self.as_mask = as_mask

    def look(self):
        info = {"action_mask": self.as_mask([0, self.time % 2, 1]), "cost": 1.0}
        return dict.fromkeys(self.agents, np.float32([self.time])), dict.fromkeys(self.agents, info)

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, ["a"]
        return self.look()

    def step(self, actions):
        self.agents = [*self.agents, "b"] if self.time == 0 else self.agents
        return super().step(actions)


def stack(by_agent):
    return tree.map_structure(lambda *leaves: np.stack(leaves, 1), *(by_agent[agent] for agent in AGENTS))


@pytest.mark.parametrize(
    "settings",
    [
        {"autoreset": "next_step"},
        {"autoreset": "same_step", "backend": "async", "workers": 2},
        {"autoreset": "same_step", "connectors": {"scale": {"factor": 2, "agents": ["red_1"]}}},
    ],
)
def test_stacked_has_the_numbers_of_dict(settings):
    stages = "filters=mean_std", "state_filters=mean_std", "rewards=normalize", "actions.smooth.rate=0.5"
    dicts, arrays = (
        make(ParallelTapes, *stages, num_envs=3, agent_layout=layout, **settings) for layout in ("dict", "stacked")
    )
    assert_same(arrays.reset(seed=0)[0], stack(dicts.reset(seed=0)[0]))
    dicts.action_space.seed(0)
    for _ in range(12):
        actions = dicts.action_space.sample()
        (*theirs, given), (*ours, info) = dicts.step(actions), arrays.step(stack(actions))
        assert_same(ours, [stack(one) for one in theirs])
        assert ours[0] in arrays.observation_space
        assert_same(
            [info["acting"], info["done"], info["state"]], [stack(given["acting"]), given["done"], dicts.state()]
        )
        assert_same(info["final_obs"], stack(given.get("final_obs", theirs[0])))
        assert_same(info["final_state"], given.get("final_state", dicts.state()))
        for place, agent in enumerate(AGENTS):
            if "episode" in given[agent]:
                assert_same(info["episode"]["r"][:, place], given[agent]["episode"]["r"])
                assert_same(info["_episode"][:, place], given[agent]["_episode"])
    received = [[{a: p.received for a, p in one.items()} for one in env.call("players")] for env in (dicts, arrays)]
    assert_same(*received)
    dicts.close(), arrays.close()


@pytest.mark.parametrize(
    ("autoreset", "acting", "done"),
    [("same_step", ["ab", "b", "b", "ab", "ab"], 3), ("next_step", ["ab", "b", "b", "", "ab"], 3)],
)
@pytest.mark.parametrize("mask_in", ["info", "observation", None])
def test_who_acts_and_what_it_may_do(autoreset, acting, done, mask_in):
    env = make(Skirmish, **STACKED, autoreset=autoreset, env_kwargs={"mask_in": mask_in})
    legal = [0, 1, 1] if mask_in else [1, 1, 1]
    assert env.reset()[1]["action_mask"].tolist() == [[legal] * 2] * 2
    for time, agents in enumerate(acting):
        seen, *_, info = env.step(IDLE)
        assert info["acting"].tolist() == [[agent in agents for agent in "ab"]] * 2
        assert info["done"].tolist() == [time == done] * 2
        assert info["action_mask"].tolist() == [[legal if agent in agents else [1, 0, 0] for agent in "ab"]] * 2
        if mask_in == "observation":
            assert_same(seen["action_mask"], info["action_mask"])


@pytest.mark.parametrize("as_mask", [np.int8, list])
def test_the_masks_of_a_latecomer_and_of_envs_that_a_reset_leaves_alone(as_mask):
    envs = make(Reinforced, env_kwargs={"as_mask": as_mask}, **STACKED)
    first = [[0, 0, 1], [1, 0, 0]]
    info = envs.reset()[1]
    assert (info["action_mask"].tolist(), info["cost"].tolist()) == ([first] * 2, [[1, 0]] * 2)
    envs.step(IDLE)
    info = envs.reset(options={"reset_mask": np.array([True, False])})[1]
    assert info["action_mask"].tolist() == [first, [[0, 1, 1]] * 2]


def test_in_dicts_an_agent_that_is_out_keeps_its_keys():
    env = make(Skirmish, num_envs=2, env_kwargs={"notes": {"health": 5, "name": "x"}})
    env.reset()
    info = [env.step({"a": IDLE[0], "b": IDLE[0]})[4] for _ in range(3)][-1]
    assert info["a"].keys() == info["b"].keys()
    assert not info["a"]["_health"].any() and info["a"]["name"].tolist() == [None] * 2
    assert info["a"]["action_mask"].tolist() == [[1, 0, 0]] * 2
    assert {agent: flags.tolist() for agent, flags in info["acting"].items()} == {"a": [False] * 2, "b": [True] * 2}


def test_an_envs_own_entry_makes_room_for_ours():
    env = make(Mapped, **STACKED, env_kwargs={"notes": {"state": 7, "cost": 1.5}})
    info = env.reset()[1]
    assert info["env_state"].tolist() == [[7, 7]] * 2 and info["_env_state"].all() and info["cost"].shape == (2, 2)
    assert_same(info["state"], env.state())


@pytest.mark.parametrize("layout", ["dict", "stacked"])
def test_the_final_state_is_laid_out_as_the_state(layout):
    env = make(Mapped, num_envs=2, agent_layout=layout, autoreset="same_step")
    env.reset()
    final = [env.step(env.action_space.sample())[4] for _ in range(4)][-1]["final_state"]
    assert_same(final, {"time": np.float32([[4], [4]]), "left": (np.array([0, 0]),)})


@pytest.mark.parametrize("autoreset", ["same_step", "next_step"])
@pytest.mark.parametrize(("absent", "paid"), [(True, [6, 6]), (False, [0, 6])])
def test_a_team_may_go_on_paying_an_agent_that_left(autoreset, absent, paid):
    rewards = {"team": {"reduce": "sum", "absent": absent}, "scale": {"factor": 2}}
    env = make(Skirmish, **STACKED, autoreset=autoreset, rewards=rewards)
    env.reset()
    steps = [env.step(IDLE) for _ in range(5)]
    assert [step[1][0].tolist() for step in steps] == [[8, 8]] * 2 + [paid] * 2 + [[8 * (autoreset == "same_step")] * 2]
    assert steps[1][4]["episode"]["r"][0, 0] == 2 and steps[3][4]["_episode"][0].tolist() == [False, True]
    alone = make(Skirmish, rewards=rewards)
    alone.reset()
    third = [alone.step(dict.fromkeys(alone.agents, 1))[1] for _ in range(3)][-1]
    assert third == {agent: reward for agent, reward in zip("ab", paid, strict=True) if reward}


def test_a_team_of_unlike_agents_is_doubted():
    with pytest.warns(UserWarning, match="team_spans_groups.*adversary.*agent"):
        envfactory.make("env=mpe/simple_tag-v4", "rewards.team={}")


def test_unequal_spaces_need_pad():
    config = "env=mpe/simple_speaker_listener-v4", "num_envs=2", "agent_layout=stacked"
    with pytest.raises(ConfigError, match=r"observations of .* filters.pad=\{\}"):
        envfactory.make(*config)
    with pytest.raises(ConfigError, match=r"actions of .* actions.pad=\{\}"):
        envfactory.make(*config, "filters.pad={}")
    env = envfactory.make(*config, "filters.pad={}", "actions.pad={}")
    seen, info = env.reset()
    assert seen.shape == (2, 2, 11) and env.agent_action_space == spaces.Discrete(5) and info["state"].shape == (2, 14)
    assert info["action_mask"][0].tolist() == [[1, 1, 1, 0, 0], [1] * 5]
    with pytest.raises(DataError, match=r"shape \(2, 3\), but its space asks for \(2, 2\)"):
        env.step(np.zeros((2, 3), int))


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["env=CartPole-v1", "num_envs=2", "agent_layout=stacked"], "single agent"),
        (["env=tapes:ParallelTapes", "agent_layout=stacked"], "num_envs is null"),
        (["env=CartPole-v1", "device=cuda:0"], "device is cuda:0"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(overrides, cause):
    with pytest.raises(ConfigError, match=cause):
        envfactory.make(*overrides)


@pytest.mark.trial
@pytest.mark.parametrize("name", ["vmas/balance", "jaxmarl/MPE_simple_spread_v3"])
@pytest.mark.parametrize("layout", ["dict", "stacked"])
def test_games_on_a_device_have_the_numbers_of_the_host(name, layout, monkeypatch):
    def play():
        stages = "filters=mean_std", "state_filters=mean_std", "rewards.team.absent=true", "wrappers.time_limit.steps=2"
        metrics = ["metrics={pos_rew:mean}"] * name.startswith("vmas")
        env = envfactory.make(f"env={name}", "num_envs=3", f"agent_layout={layout}", *stages, *metrics)
        env.action_space.seed(0)
        return env, [env.reset(seed=0), *(env.step(env.action_space.sample()) for _ in range(3)), env.state()]

    on_host = play()[1]
    monkeypatch.setattr("envfactory.envs.adapters.in_batch.lies_on_host", lambda leaf: False)
    env, on_device = play()
    assert not env._runner.lineup.library.host and on_device[2][4]["done"].all()
    tree.map_structure(
        lambda x, y: np.testing.assert_allclose(np.asarray(x), np.asarray(y), 1e-3, 1e-3), on_device, on_host
    )


@pytest.mark.trial
def test_a_misspelt_key_of_a_game_is_an_error_on_a_device(monkeypatch):
    monkeypatch.setattr("envfactory.envs.adapters.in_batch.lies_on_host", lambda leaf: False)
    env = envfactory.make("env=vmas/balance", "num_envs=2", "rewards.add_info.weights={pos_rev:1}")
    env.reset()
    with pytest.raises(DataError, match=r"no pos_rev in its info.*pos_rew"):
        env.step(env.action_space.sample())
