import numpy as np
import pytest
from tapes import Tape

import envfactory
from envfactory import ConfigError


class Knobs(Tape):
    def __init__(self):
        super().__init__()
        self.mass, self.count, self.size, self.name = 2.0, 3, (1.0, 2.0), "knobs"
        self.links, self.cells = np.float32([1, 2, 4]), np.arange(3)
        self.parts = {"arm": [0.5, 0.5]}

    @property
    def weight(self):
        return 10 * self.mass

    def reset(self, **arguments):
        self.time = 0.0
        return super().reset(**arguments)

    time = 0.0


def randomized(attributes, *overrides, env="test_randomize:Knobs"):
    return envfactory.make({"env": env, "wrappers": {"randomize": {"attributes": attributes}}}, "seed=0", *overrides)


def draws(env, read, count=60):
    return [(env.reset(), np.array(read(env.unwrapped)))[1] for _ in range(count)]


def test_each_kind_of_attribute_keeps_its_type():
    env = randomized(
        {"mass": [3, 4], "count": [5, 6], "size": [7, 8], "links": [[0, 10, 20], [1, 11, 21]], "parts.arm[1]": [2, 3]}
    )
    assert {int(count) for count in draws(env, lambda knobs: knobs.count)} == {5, 6}
    knobs = env.unwrapped
    assert [type(value) for value in (knobs.mass, knobs.count, knobs.size)] == [float, int, tuple]
    assert 3 < knobs.mass < 4 and 7 < min(knobs.size) < max(knobs.size) < 8
    assert knobs.links.dtype == np.float32 and np.floor(knobs.links).tolist() == [0, 10, 20]
    assert knobs.parts["arm"][0] == 0.5 and 2 < knobs.parts["arm"][1] < 3


def test_relative_draws_do_not_compound():
    env = randomized({"links": [0.5, 1.5]}, "wrappers.randomize.relative=true")
    factors = np.array(draws(env, lambda knobs: knobs.links, 200)) / [1, 2, 4]
    assert 0.5 <= factors.min() < 0.55 and 1.45 < factors.max() <= 1.5
    assert abs(np.corrcoef(factors.T)[0, 1]) < 0.2


def test_draws_follow_the_seed_and_ignore_other_attributes():
    def masses(seed, **more):
        return draws(randomized({**more, "mass": [0, 1]}, f"seed={seed}"), lambda knobs: knobs.mass, 3)

    assert masses(1) == masses(1, size=[0, 1]) != masses(2)


def test_each_env_of_a_vector_has_its_own_draw():
    envs = randomized({"g": [2, 4]}, "num_envs=3", env="Pendulum-v1")
    envs.reset()
    assert len(set(envs.get_attr("g"))) == 3


def test_evaluation_is_undisturbed_unless_it_asks():
    env = randomized({"mass": [3, 4]})
    assert draws(envfactory.make_eval(env), lambda knobs: knobs.mass, 1) == [2]
    assert draws(envfactory.make_eval(env, "wrappers.randomize.when=evaluation"), lambda knobs: knobs.mass, 1)[0] > 3


def test_an_override_replaces_a_dotted_path():
    env = randomized({"parts.arm": [1, 2]}, "wrappers.randomize.attributes.parts.arm=[5,6]")
    assert draws(env, lambda knobs: knobs.parts["arm"], 1)[0].min() > 5


def test_mujoco_masses_change_the_motion():
    def after_a_push(factor):
        env = randomized({"model.body_mass": [factor, factor]}, "wrappers.randomize.relative=true", env="Hopper-v5")
        env.reset(seed=0)
        return env.step(np.ones(3))[0]

    plain = envfactory.make("env=Hopper-v5")
    plain.reset(seed=0)
    np.testing.assert_array_equal(after_a_push(1), plain.step(np.ones(3))[0])
    assert np.abs(after_a_push(2) - after_a_push(1)).max() > 0.05


def test_mujocos_derived_constants_follow_a_draw_and_its_state_stays():
    env = randomized({"model.body_mass": [1.5, 1.5]}, "wrappers.randomize.relative=true", env="Hopper-v5")
    plain = envfactory.make("env=Hopper-v5")
    np.testing.assert_array_equal(env.reset(seed=0)[0], plain.reset(seed=0)[0])
    ours, theirs = env.unwrapped.model, plain.unwrapped.model
    np.testing.assert_allclose(ours.body_subtreemass, 1.5 * theirs.body_subtreemass)
    assert (ours.dof_invweight0 < theirs.dof_invweight0).all()


@pytest.mark.trial
@pytest.mark.parametrize("path", ["physics.model.body_mass", "physics.named.model.body_mass.torso"])
def test_other_masses_leave_a_speedometer_right(path):
    env = randomized({path: [1.5, 1.5]}, "wrappers.randomize.relative=true", env="dm_control/walker-walk-v0")
    env.reset(seed=0)
    physics = env.unwrapped.physics
    physics.data.qvel[:] = 0
    physics.named.data.qvel["rootx"] = 1
    physics.forward()
    assert physics.horizontal_velocity() == pytest.approx(1)


@pytest.mark.parametrize(
    ("attributes", "expected"), [({"masspole": [2, 2]}, (3, 1)), ({"length": [3, 3], "total_mass": [7, 7]}, (7, 0.3))]
)
def test_cartpoles_derived_numbers_follow_a_draw(attributes, expected):
    env = randomized(attributes, env="CartPole-v1")
    env.reset()
    assert (env.unwrapped.total_mass, env.unwrapped.polemass_length) == pytest.approx(expected)


def test_many_agents():
    env = randomized({"world.damping": [0.5, 0.6]}, env="mpe/simple_spread-v4")
    assert all(0.5 < damping < 0.6 for damping in draws(env, lambda mpe: mpe.world.damping, 2))


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({}, "attributes is empty"),
        ({"mas": [1, 2]}, "attributes.mas: Knobs has no mas. Did you mean mass"),
        ({"parts.leg": [1, 2]}, "dict has no leg. Choose from: arm"),
        ({"links.3": [1, 2]}, "index below 3"),
        ({"mass": [1, 2, 3]}, r"Write \[low,high\]"),
        ({"mass": 1}, r"Write \[low,high\]"),
        ({"mass": [0, float("inf")]}, "finite"),
        ({"mass": [2, 1]}, "lower end first"),
        ({"links": [[0, 0], [1, 1]]}, r"shape \(3,\), but an end of its range has shape \(2,\)"),
        ({"cells": [0.5, 2]}, "whole numbers"),
        ({"name": [1, 2]}, "must be a number"),
        ({"weight": [1, 2]}, "can't be set"),
        ({"time": [1, 2]}, "reset overwrites time"),
    ],
)
def test_what_cannot_be_drawn_is_refused(attributes, message):
    with pytest.raises(ConfigError, match=f"wrappers.randomize.*{message}"):
        randomized(attributes).reset()


def test_the_draws_are_in_info_and_in_the_observation():
    second = "wrappers.more={type:randomize,attributes:{count:[7,9]}}"
    env = randomized({"mass": [3, 4], "links": [0, 1]}, "wrappers.randomize.observe=physics", second)
    knobs, checkpoint = env.unwrapped, None
    for _ in range(2):
        for observation, *_, info in (env.reset(), env.step(np.zeros(2))):
            assert observation in env.observation_space and list(observation) == ["state", "physics"]
            np.testing.assert_allclose(observation["physics"], [*knobs.links, knobs.mass], 1e-6)
            np.testing.assert_equal(info["randomize"], {"links": knobs.links, "mass": knobs.mass, "count": knobs.count})
        checkpoint = checkpoint or (env.pipeline.state_dict(), knobs.mass)
    env.pipeline.load_state_dict(checkpoint[0])
    assert env.step(np.zeros(2))[4]["randomize"]["mass"] == checkpoint[1]


def test_an_evaluation_env_shows_the_simulators_own_values():
    env = randomized({"mass": [3, 4]}, "wrappers.randomize.observe=physics", "num_envs=2")
    observations, info = env.reset()
    np.testing.assert_allclose(observations["physics"][:, 0], info["randomize"]["mass"], 1e-6)
    assert envfactory.make_eval(env).reset()[0]["physics"].tolist() == [[2], [2]]
    with pytest.raises(ConfigError, match="already has an entry state"):
        randomized({"mass": [3, 4]}, "wrappers.randomize.observe=state")


def test_every_agent_is_shown_the_draws(monkeypatch):
    monkeypatch.setattr("tapes._Agents.mass", 2.0, raising=False)
    parallel, turns = (
        randomized({"mass": [3, 4]}, "wrappers.randomize.observe=physics", env=f"tapes:{name}")
        for name in ("ParallelTapes", "TurnTapes")
    )
    observations, infos = parallel.reset()
    turns.reset()
    for agent in parallel.agents:
        for env, seen, info in [
            (parallel, observations[agent], infos[agent]),
            (turns, turns.observe(agent), turns.infos[agent]),
        ]:
            assert 3 < info["randomize"]["mass"] == env.unwrapped.mass == pytest.approx(seen["physics"].item())
