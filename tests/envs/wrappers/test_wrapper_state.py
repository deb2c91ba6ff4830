"""What the wrappers remember goes into arrays and back, and through pickle and deepcopy, in mid-episode."""

import copy
import pickle
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv
from tapes import ParallelTapes, Tape, TurnTapes
from tools import assert_same

import envfactory
from envfactory import ConfigError
from envfactory.envs.adapters.wrapper_state import put_back, take
from envfactory.envs.backends.agents import AgentsAsEnv
from envfactory.envs.simulators.layers import layers


class Arcade(gym.Env):
    """Has ALE's manners, and loses a life in every fifth frame. It shows the frame, the action and its `speed`."""

    observation_space, action_space, speed = spaces.Box(0, 99, (3,)), spaces.Discrete(3), 1.0

    def __init__(self, frames=12):
        self.frames = frames

    @property
    def ale(self):
        return self

    def lives(self):
        return 3 - self.time // 5

    def get_action_meanings(self):
        return ["NOOP", "FIRE", "UP"]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.float32([0, 0, self.speed]), {}

    def step(self, action):
        self.time += 1
        return (
            np.float32([self.time, action, self.speed]),
            1.0,
            self.time >= self.frames,
            False,
            {"lives": self.lives()},
        )


class Echoing:
    """Pays every agent for the last action, so that whatever a wrapper does to actions shows."""

    speed = 1.0

    def paid(self, actions):
        return self.speed * sum(float(np.sum(action)) for action in actions)


class Together(Echoing, ParallelTapes):
    def __init__(self):
        super().__init__(actions=spaces.Discrete(9), lengths=(7, 9, 4))

    def step(self, actions):
        seen, rewards, ended, cut, infos = super().step(actions)
        infos = {agent: {"action_mask": np.int8(np.arange(9) % 2 == self.players[agent].time % 2)} for agent in seen}
        return seen, dict.fromkeys(rewards, self.paid(actions.values())), ended, cut, infos


class InTurns(Echoing, TurnTapes):
    def __init__(self):
        super().__init__(lengths=(7, 9, 4))

    def step(self, action):
        super().step(action)
        for agent in self.agents if action is not None else ():
            self._cumulative_rewards[agent] += self.paid([action])


class Entities(gym.Env):
    """A joint env whose agent i ends after 3 + 2 i steps."""

    metadata = {"n_agents": 2}
    observation_space = spaces.Dict(
        place=spaces.Box(-99, 99, (2, 1)), near=spaces.Box(0, 1, (2, 2)), goal=spaces.Box(0, 1, (1,))
    )
    action_space = spaces.Tuple([spaces.Box(-1, 1, (1,))] * 2)

    def reset(self, *, seed=None, options=None):
        self.time = -1
        return self.step(([0], [0]))[0], {}

    def step(self, action):
        self.time += 1
        seen = {"place": np.float32(action) + self.time, "near": np.eye(2, dtype=np.float32), "goal": np.float32([1])}
        return seen, [1.0, 2.0], [self.time >= 3, self.time >= 5], False, {}


def by_history(observation):
    return int(abs(observation.sum()) * 10) % 9


SPEED = {"randomize": {"attributes": {"speed": [1, 9]}}}
STICKY = {"sticky_actions": {"probability": 0.6}}
LIVES = {"noop_reset": {"max_noops": 3}, "episodic_life": {}, "fire_reset": {}}
CASES = {
    "registered_limit": {"env": "Pendulum-v1", "env_kwargs": {"max_episode_steps": 5}},
    "two_limits": {
        "env": "Pendulum-v1",
        "silence": ["time_limit_counts_frames"],
        "wrappers": {
            "randomize": {"attributes": {"g": [5, 15]}},
            "time_limit": {"steps": 9},
            "frame_skip": {"skip": 2},
            "outer": {"type": "time_limit", "steps": 6},
        },
    },
    "arcade": {"env": "Arcade", "wrappers": SPEED | STICKY | LIVES},
    "pixels": {
        "env": "Drawn",
        "wrappers": {"pixels": {"shape": [4, 4]}, "time_limit": {"steps": 4}},
    },
    "parallel": {"env": "Together", "wrappers": SPEED | STICKY | {"time_limit": {"steps": 6}}},
    "parallel_skip": {
        "env": "Together",
        "wrappers": {"max_and_skip": {"skip": 2}, "time_limit": {"steps": 3}},
        "rewards": {"add_info": {"weights": {"cost": 1}, "default": 1}},
    },
    "turns": {"env": "InTurns", "wrappers": SPEED},
    "random_opponents": {"env": "Together", "wrappers": {"opponent": {"agent": "red_*"}}},
    "opponents_in_turns": {"env": "InTurns", "wrappers": {"opponent": {"agent": "*"}}},
    "opponents_with_a_history": {
        "env": "Together",
        "wrappers": {"opponent": {"agent": "red_*", "policy": f"{__name__}:by_history"}},
        "connectors": {"noise": {"std": 1}, "frame_stack": {"size": 3}},
    },
    "joint": {
        "env": "Entities",
        "wrappers": {
            "split_observations": {"own": ["place"], "pairwise": ["near"]},
            "select_keys": {"own": ["place"], "other": ["near", "goal"]},
            "join_actions": {},
            "split_actions": {},
            "to_agents": {},
        },
    },
}


class Drawn(Tape):
    def __init__(self, render_mode=None):
        super().__init__(lengths=[9], render_mode=render_mode)


def made(case, seed=0, **more):
    config = CASES[case] | more
    name = config["env"] if config["env"] in gym.registry else f"{__name__}:{config['env']}"
    env = envfactory.make(config | {"env": name})
    env.reset(seed=seed)
    return env


def action(space, time):
    space = copy.deepcopy(space)
    space.seed(time)
    return space.sample()


def play(env, times):
    """What the env gives. An episode that ends is reset in a move of its own, so that a copy can fall between."""
    given = []
    for time in times:
        core = simulator(env)
        if getattr(core, "is_over", False) or not getattr(env, "agents", True):
            core.is_over = False
            given.append(env.reset())
        elif isinstance(env, AECEnv):
            given.append(turn := env.last()[:4])
            env.step(None if any(turn[2:]) else action(env.action_space(env.agent_selection), time))
        elif isinstance(env, ParallelEnv):
            given.append(env.step({agent: action(env.action_space(agent), time) for agent in env.agents})[:4])
        else:
            given.append(env.step(action(env.action_space, time)))
            core.is_over = any(given[-1][2:4])
        given[-1] = copy.deepcopy(given[-1])
    return given


def simulator(env):
    return [*layers(env)][-1]


def copy_simulator(source, target):
    """As a user would, but without what is ours to restore."""
    theirs = {name: value for name, value in vars(simulator(source)).items() if name not in ("speed", "g")}
    if isinstance(simulator(source), Arcade):
        del theirs["_np_random"]
    vars(simulator(target)).update(copy.deepcopy({"is_over": False} | theirs))


@pytest.mark.parametrize(("case", "vector"), [*((case, False) for case in CASES), ("parallel", True), ("joint", True)])
def test_new_wrappers_go_on_as_the_old_ones_do(case, vector):
    fresh = [made(case, seed).env for seed in (0, 1)]
    for moment in range(11):
        old, new = (AgentsAsEnv(env, env.state_space) if vector else env for env in copy.deepcopy(fresh))
        forms = {key: (array.shape, array.dtype) for key, array in take(old).items()}
        old.reset(), play(old, range(moment))
        arrays = pickle.loads(pickle.dumps(take))(old)
        assert {key: (array.shape, array.dtype) for key, array in arrays.items()} == forms
        assert all(type(array) is np.ndarray and array.dtype.kind in "biuf" for array in arrays.values())
        copy_simulator(old, new)
        pickle.loads(pickle.dumps(partial(put_back, arrays=arrays)))(new)
        assert_same(take(new), arrays)
        np.testing.assert_equal(play(new, range(14)), play(old, range(14)))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
@pytest.mark.parametrize("case", CASES)
def test_a_copy_goes_on_as_the_env_does(case, duplicate):
    env = made(case)
    play(env, range(2))
    np.testing.assert_equal(play(duplicate(env), range(14)), play(env, range(14)))


@pytest.mark.parametrize("case", CASES)
def test_taking_changes_nothing(case):
    watched, other = made(case), made(case)
    for time in range(8):
        for array in take(watched).values():
            array[...] = 0
        np.testing.assert_equal(play(watched, [time]), play(other, [time]))


def test_a_game_that_ended_while_a_life_was_being_started():
    old, new = (made("arcade", wrappers={"episodic_life": {}}, env_kwargs={"frames": 6}).env for _ in range(2))
    assert [old.step(0)[2] for _ in range(5)][-1]
    old.reset()
    put_back(new, take(old))
    np.testing.assert_equal(ending := new.step(2), old.step(2))
    assert ending[2] and ending[0][0] == 6


def test_the_return_beneath_a_foreign_wrapper():
    wrappers = {"theirs": {"_target_": "gymnasium.wrappers.ClipReward", "max_reward": 0}}
    old, new = (envfactory.make_eval(made("arcade", wrappers=wrappers)) for _ in range(2))
    old.reset(), new.reset(), old.step(0), put_back(new, take(old))
    assert new.step(0)[4]["simulator_return"] == 2


def test_a_drawn_mass_comes_back_with_what_mujoco_derives_from_it():
    old, new = (envfactory.make("sim2real", "wrappers.sticky_actions.probability=0.5") for _ in range(2))
    old.reset(seed=0), put_back(new, take(old))
    for _ in range(2):
        assert_same(new.unwrapped.model.body_subtreemass, old.unwrapped.model.body_subtreemass)
        old.reset(), new.reset()
    copied = pickle.loads(pickle.dumps(old))
    old.reset(), copied.reset()
    assert_same(copied.unwrapped.model.body_subtreemass, old.unwrapped.model.body_subtreemass)


def test_a_real_atari_game():
    old, new = (envfactory.make("atari", "env=ALE/Breakout-v5").env for _ in range(2))
    old.reset(seed=0), new.reset(seed=1)
    while not old.step(0)[2]:
        pass
    new.unwrapped.ale.restoreState(old.unwrapped.ale.cloneState(include_rng=True)), put_back(new, take(old))
    assert old.reset()[1]["lives"] == new.reset()[1]["lives"] == 4
    assert [env.reset()[1]["episode_frame_number"] for env in [new] * 3] == [
        env.reset()[1]["episode_frame_number"] for env in [old] * 3
    ]


@pytest.mark.trial
def test_dm_controls_random_state():
    config = "env=dm_control/cartpole-balance-v0", "wrappers.sticky_actions.probability=0.5"
    old, new = (envfactory.make(*config) for _ in range(2))
    old.reset(seed=0), new.reset(seed=1), put_back(new, take(old))
    assert new.np_random.normal(size=3).tolist() == old.np_random.normal(size=3).tolist()


def test_a_wrapper_that_only_one_side_has_is_passed_over():
    old, new = made("arcade", wrappers=SPEED | STICKY), made("arcade", 1, wrappers=SPEED | LIVES)
    put_back(new, take(old))
    assert new.unwrapped.speed == old.unwrapped.speed


def test_what_does_not_fit_is_refused_before_anything_changes():
    env = made("arcade")
    before, other = take(env), take(made("arcade", 1))
    lacking = {key: array for key, array in other.items() if key != "fire_reset/life_lost"}
    for arrays, message in [
        (lacking, "only one of the two has"),
        (lacking | {"fire_reset/life_lost": [1, 1]}, "shape"),
    ]:
        with pytest.raises(ConfigError, match=message):
            put_back(env, arrays)
        assert_same(take(env), before)


def test_an_opponents_memory_moves_between_backends():
    config = (
        "self_play",
        "num_envs=1",
        "filters.mean_std.keys=[observation]",
        "filters.cast={dtype:float32,before:mean_std}",
    )
    here, away = (envfactory.make(*config, f"backend={backend}") for backend in ("sync", "async"))
    here.reset(seed=0), away.reset(seed=1)
    [arrays] = here.unwrapped.apply(take)
    away.unwrapped.apply(partial(put_back, arrays=arrays))
    assert_same(away.unwrapped.apply(take)[0], arrays)
    away.close()
