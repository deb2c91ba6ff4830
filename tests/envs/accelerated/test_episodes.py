"""The restart, the time limit and the frame skip, on a stand-in in NumPy whose numbers can be worked out by hand."""

import sys

import numpy as np
import pytest
from gymnasium import spaces

import envfactory
from envfactory import ConfigError
from envfactory.arrays import HOST
from envfactory.envs import accelerated
from envfactory.envs.accelerated.simulator import Frame, Simulator

SEEN, MOVES = spaces.Box(0, np.inf, (1,)), spaces.Discrete(2)


class Clocks(Simulator):
    """Env `i` terminates at frame 3 + 2i. It shows the frame, pays 1, and costs the frame's number."""

    library, observation_space, action_space = HOST, SEEN, MOVES

    def __init__(self, order):
        order.check_arguments(["max_steps"])
        self.env, self.max_steps = None, order.arguments.get("max_steps", None if order.limit else 4)
        self.ends = 3 + 2 * np.arange(order.count)

    def reset(self, world, rows, seed):
        world = np.where(rows, 0, 0 if world is None else world).astype(np.float32)
        return world, world[:, None], {}

    def step(self, world, actions):
        world = world + 1
        return world, Frame(world[:, None], np.ones_like(world), world >= self.ends, False, {"cost": world})


class Race(Clocks):
    """Agent `a` is done at the first frame, and `b` at the third."""

    possible_agents = ("a", "b")
    observation_space, action_space = spaces.Tuple([SEEN] * 3), spaces.Tuple([MOVES] * 2)

    def reset(self, world, rows, seed):
        world, seen, _ = super().reset(world, rows, seed)
        return world, (seen,) * 3, {"a": {}, "b": {}}

    def step(self, world, actions):
        world, frame = super().step(world, actions)
        done, info = frame.observations >= np.array([1, 3]), dict.fromkeys("ab", frame.info)
        return world, Frame((frame.observations,) * 3, np.ones(done.shape, np.float32), done, False, info)


@pytest.fixture
def make(monkeypatch):
    def made(*overrides, simulator=Clocks):
        monkeypatch.setattr(accelerated, "require", lambda package: None)
        monkeypatch.setattr(accelerated, "locate", lambda target: simulator)
        env = envfactory.make({"env": "gymnax/stand-in", "num_envs": 2}, *overrides)
        env.reset()
        return env

    return made


def step(env, times=1):
    return [env.step(env.action_space.sample()) for _ in range(times)][-1]


def test_its_own_limit_truncates_and_an_env_restarts_alone(make):
    env = make()
    seen, _, terminated, truncated, info = step(env, 3)
    assert (seen.ravel().tolist(), terminated.tolist(), truncated.any()) == ([0, 3], [True, False], False)
    assert info["final_obs"][0] == 3
    seen, _, terminated, truncated, info = step(env)
    assert (seen.ravel().tolist(), terminated.any(), truncated.tolist()) == ([1, 0], False, [False, True])
    assert info["final_obs"][1] == info["episode"]["r"][1] == 4
    assert "final_obs" not in step(env)[4]


def test_an_env_that_ends_in_a_skip_keeps_its_last_frame_and_is_paid_no_more(make):
    env = make("wrappers.frame_skip.skip=4", "rewards.add_info.weights={cost:10}", "metrics.cost=mean")
    _, rewards, terminated, truncated, info = step(env)
    assert info["final_obs"].ravel().tolist() == info["episode"]["r"].tolist() == [3, 4]
    assert rewards.tolist() == [3 + 10 * 6, 4 + 10 * 10]
    assert info["episode"]["cost"].tolist() == [2, 2.5]
    assert (terminated.tolist(), truncated.tolist()) == ([True, False], [False, True])


def test_an_agent_that_leaves_in_a_skip_keeps_its_last_frame(make):
    env = make("wrappers.frame_skip.skip=2", "rewards.add_info.weights={cost:10}", simulator=Race)
    seen, rewards, terminated, _, info = step(env)
    assert [(seen[one][0, 0], rewards[one][0], terminated[one][0]) for one in "ab"] == [(1, 11, True), (2, 32, False)]
    seen, rewards, terminated, _, info = step(env)
    assert [(seen[one][0, 0], rewards[one][0], terminated[one][0]) for one in "ab"] == [(0, 0, False), (0, 31, True)]
    assert info["done"].all() and info["final_state"][0] == 3 and env.state()[0] == 0


@pytest.mark.parametrize(("order", "frames"), [(("time_limit", "frame_skip"), 3), (("frame_skip", "time_limit"), 6)])
def test_a_time_limit_replaces_its_own_and_counts_what_is_inside(make, order, frames):
    settings = {"time_limit": "wrappers.time_limit.steps=3", "frame_skip": "wrappers.frame_skip.skip=2"}
    env = make("num_envs=3", *map(settings.get, order))
    *_, truncated, info = step(env, -(-frames // 2))
    assert truncated[2] and info["final_obs"][2] == frames


def test_a_reset_of_some_envs_restarts_their_clocks_alone(make):
    env = make("wrappers.time_limit.steps=2")
    step(env)
    assert env.reset(options={"reset_mask": np.array([False, True])})[0].ravel().tolist() == [1, 0]
    assert step(env)[3].tolist() == [True, False]


def test_a_checkpoint_has_the_clocks(make):
    env, other = make("wrappers.time_limit.steps=2"), make("wrappers.time_limit.steps=2")
    step(env)
    other.pipeline.load_state_dict(env.pipeline.state_dict())
    assert step(other)[3].all()


def test_an_update_changes_the_limit(make):
    env = make("wrappers.time_limit.steps=1")
    envfactory.update(env, "wrappers.time_limit.steps=2")
    assert [step(env)[3].all() for _ in range(2)] == [False, True]


def test_explain_says_how_it_restarts(make, cli):
    make()
    assert "3 envs on cpu, autoreset same_step" in cli("explain", "env=gymnax/stand-in", "num_envs=3", "device=cpu").out


def test_without_num_envs_there_is_one_row(make):
    assert step(make("num_envs=null"))[0].shape == (1, 1)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["wrappers.sticky_actions.probability=0.1"], "wrappers.sticky_actions works on each env alone"),
        (["wrappers.max_and_skip={}"], "wrappers.max_and_skip works on each env alone"),
        (["backend=async"], "backend=async works on each env alone"),
        (["reset_options.low=1"], "reset_options works on each env alone"),
        (["autoreset=next_step"], "restarts in the same step"),
        (["env_kwargs.max_step=2"], "Did you mean max_steps"),
        (["env_kwargs.max_steps=2", "wrappers.time_limit.steps=3"], "made to end it after 2"),
    ],
)
def test_what_cannot_be_obeyed_is_refused(make, overrides, message):
    with pytest.raises(ConfigError, match=message):
        make(*overrides)


@pytest.mark.parametrize("prefix", accelerated.SIMULATORS)
def test_a_missing_package_names_its_extra(prefix, monkeypatch):
    monkeypatch.setitem(sys.modules, accelerated.SIMULATORS[prefix][0], None)
    with pytest.raises(ConfigError, match=rf"envfactory\[{prefix}\]"):
        envfactory.make(f"env={prefix}/task")


@pytest.mark.parametrize(
    ("config", "message"),
    [(["env=CartPole-v1"], "in JAX"), (["env=vmas/balance"], "in JAX"), (["gymnax", "record=out"], "write no files")],
)
def test_make_functional_refuses_what_is_not_pure(config, message):
    with pytest.raises(ConfigError, match=message):
        envfactory.make_functional(*config)
