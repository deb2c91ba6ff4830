"""What one env takes, every backend takes, and what it refuses, all refuse."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
from counters import ASYNC, BLOCKS, SYNC, Alone, Counter, make
from gymnasium import spaces
from tools import assert_same

from envfactory import ConfigError, DataError
from envfactory.envs.backends.infos import batch, gather

LAYOUTS = {"one": {}, "sync": SYNC, "async": ASYNC, "blocks": BLOCKS, "same_step": BLOCKS | {"autoreset": "same_step"}}
ODD = 2  # the env that misbehaves in a vector. In `blocks` it is not its worker's last.
GRID, BYTE = spaces.Box(0, 9, (2, 3)), spaces.Box(0, 127, (1,), np.int8)


class Odd(Counter):
    """Env `ODD` gives `answer` in its first step, which ends its episode, or the `parts` of it that are named."""

    def __init__(self, index=ODD, space=Counter.observation_space, parts=None, first=None):
        super().__init__(length=1)
        self.observation_space, self.parts, self.first = space, parts or {}, first
        if index != ODD:
            self.parts, self.first = {}, None

    def look(self):
        return np.zeros(self.observation_space.shape, self.observation_space.dtype)

    def reset(self, *, seed=None, options=None):
        answer = super().reset(seed=seed)
        return answer if self.first is None else self.first(answer)

    def step(self, action):
        answer = dict(
            zip(("observation", "reward", "terminated", "truncated", "info"), super().step(action), strict=True)
        )
        return tuple(part for part in (answer | self.parts).values() if part is not ...)


def odd(case, index=ODD, agents=False):
    arguments = CASES[case][0] | {"index": index}
    return Alone(Odd, **arguments) if agents else Odd(**arguments)


TAKEN = {
    "reward in an array": ({"parts": {"reward": np.float32([0.5])}}, ([0], 0.5)),
    "reward in a list": ({"parts": {"reward": [0.5]}}, ([0], 0.5)),
    "reward as a flag": ({"parts": {"reward": np.True_}}, ([0], 1)),
    "bare number": ({"parts": {"observation": 7}}, ([7], 1)),
    "list": ({"parts": {"observation": [7]}}, ([7], 1)),
    "wider dtype": ({"space": BYTE, "parts": {"observation": np.array([127])}}, ([127], 1)),
    "strided": ({"space": GRID, "parts": {"observation": np.eye(3, 2, dtype="f").T}}, (np.eye(2, 3).tolist(), 1)),
    "flag in an array": ({"parts": {"terminated": np.array([True]), "truncated": 0}}, ([0], 1)),
}
REFUSED = {
    "transposed": ({"space": GRID, "parts": {"observation": np.zeros((3, 2), "f")}}, r"shape .*3, 2\)"),
    "broadcast": ({"space": GRID, "parts": {"observation": np.zeros(3, "f")}}, r"shape .*3,?\), but"),
    "too big": ({"space": BYTE, "parts": {"observation": np.array([300])}}, "holds 300"),
    "fraction": ({"space": BYTE, "parts": {"observation": [0.5]}}, "holds 0.5"),
    "no observation": ({"parts": {"observation": None}}, "observation.* is .*None"),
    "too big at reset": ({"space": BYTE, "first": lambda answer: ([300], {})}, "holds 300"),
    "vector of rewards": ({"parts": {"reward": np.ones(2)}}, "one number"),
    "no reward": ({"parts": {"reward": None}}, "one number"),
}
REFUSED_OF_ONE_AGENT = {
    "no info": ({"parts": {"info": None}}, "must be a dict"),
    "old step": ({"parts": {"truncated": ...}}, "old gym API.*shimmy"),
    "old reset": ({"first": lambda answer: answer[0]}, "old gym API.*shimmy"),
}
CASES = TAKEN | REFUSED | REFUSED_OF_ONE_AGENT


def first_step(case, layout, agents):
    """The odd env's last observation, reward and `terminated`."""
    numbered = {"env_index_kwarg": "index"} if layout else {}
    env = make(odd, env_kwargs={"case": case, "agents": agents}, **layout, **numbered)
    try:
        env.reset()
        actions = np.zeros(4, int) if layout else 0
        observation, reward, terminated, _, info = env.step({"it": actions} if agents else actions)
    finally:
        env.close()
    parts = [info.get("final_obs", observation), reward, terminated]
    parts = [part["it"] for part in parts] if agents else parts
    observation, reward, terminated = [part[ODD] for part in parts] if layout else parts
    return observation.tolist(), np.asarray(reward).tolist(), bool(terminated)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("agents", [False, True], ids=["single", "parallel"])
def test_every_backend_takes_and_refuses_the_same(layout, agents):
    for case, (_, expected) in TAKEN.items():
        assert first_step(case, layout, agents) == (*expected, True), case
    for case, (_, message) in (REFUSED if agents else REFUSED | REFUSED_OF_ONE_AGENT).items():
        with pytest.raises(DataError, match=f"env {ODD}: .*{message}" if layout else message):
            first_step(case, layout, agents)


NOTES = [
    {"profit": 0, "rank": None, "path": np.arange(2), "id": 2**60 + 1, "deep": {"on": True}, "name": "a"},
    {"profit": 0.75, "rank": 3, "path": np.arange(3), "id": 0.5, "deep": {"on": 2}, "name": "bc"},
    {"profit": np.float32(2), "path": np.ones(2), "deep": None},
    {},
]


class Noting(Counter):
    def step(self, action):
        return *super().step(action)[:4], NOTES[self.start]


@pytest.mark.parametrize("layout", [SYNC, ASYNC, BLOCKS], ids=["sync", "async", "blocks"])
def test_batching_info_changes_no_value(layout):
    env = make(Noting, env_index_kwarg="start", **layout)
    env.reset()
    info = env.step(np.zeros(4, int))[4]
    env.close()
    for key in NOTES[0]:
        assert info[f"_{key}"].tolist() == [key in given for given in NOTES]
        np.testing.assert_equal(info[key][info[f"_{key}"]].tolist(), [given[key] for given in NOTES if key in given])


@pytest.mark.parametrize(
    "value",
    [np.float32(1), np.True_, np.zeros((2, 0)), np.array(["ab"]), np.eye(2, dtype="i2").T, np.array(3)],
    ids=repr,
)
def test_numpy_values_that_are_alike_are_stacked_in_their_dtype(value):
    blocks = [pickle.loads(pickle.dumps(gather({env: {"key": value}}))) for env in (0, 1)]
    stacked = batch(blocks, 2)["key"]
    assert_same(stacked, np.array([value, value]))
    assert stacked.flags.writeable


class Unmakeable(Counter):
    def __init__(self, start=ODD):
        super().__init__(start)
        if start == ODD:
            open("missing.urdf").close()


@pytest.mark.parametrize("layout", [{}, SYNC, BLOCKS], ids=["one", "sync", "async"])
def test_a_constructor_that_fails_shows_where(layout):
    with pytest.raises(ConfigError, match=r"test_sloppy_envs\.py, line \d+, in __init__: open") as caught:
        make(Unmakeable, **layout, **({"env_index_kwarg": "start"} if layout else {}))
    assert "env_kwargs" not in str(caught.value)
    assert str(caught.value).startswith(f"env {ODD}: " if layout else "env: ")


class Seedless(Counter):
    def reset(self):
        return self.look()


@pytest.mark.parametrize("layout", [{}, SYNC, BLOCKS], ids=["one", "sync", "async"])
def test_the_old_api_is_named_from_beneath_gymnasiums_wrappers(layout, monkeypatch):
    for name, creator in {"Seedless-v0": Seedless, "OldStep-v0": lambda: odd("old step")}.items():
        monkeypatch.setitem(gym.registry, name, gym.envs.registration.EnvSpec(name, creator, max_episode_steps=9))
        env = make(Counter, f"env={name}", **layout)
        with pytest.raises(DataError, match="shimmy"):
            env.reset()
            env.step(np.zeros(4, int) if layout else 0)
        env.close()
