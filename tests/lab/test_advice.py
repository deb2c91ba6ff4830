"""Warnings about stacks, and the health check of real steps."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from tapes import VECTOR, listed

import envfactory
from envfactory.config.advice.stacks import stack_warnings
from envfactory.config.load import read_config
from envfactory.config.presets import options
from envfactory.envs.accelerated import SIMULATORS
from envfactory.factory import checked_plan
from envfactory.lab.runs.run import Run

MASKED = {"env": "tapes:Tape", "env_kwargs": {"space": spaces.Dict({"seen_mask": spaces.Box(0, 1, (2,)), "x": VECTOR})}}

CLIPS_TWICE = "actions.order=[clip,unsquash]"


def doubted(*arguments):
    config = read_config(*arguments)
    return stack_warnings(checked_plan(config), config.silence)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("normalized_categories", ["env=CartPole-v1", "connectors.previous={}", "filters.mean_std.clip=3"]),
        ("normalized_categories", ["env=FrozenLake-v1", "connectors=stacked", "filters=mean_std"]),
        ("normalized_categories", ["mpe", "connectors.agent_id={}"]),
        ("normalized_categories", [MASKED, "filters=mean_std"]),
        ("normalized_categories", [MASKED, "connectors.order=[flatten,frame_stack,mean_std]"]),
        ("normalized_image", ["atari", "filters=mean_std"]),
        ("hidden_reward_normalizer", ["mujoco", "rewards.clip.limit=1"]),
        ("hidden_reward_normalizer", ["mujoco", "rewards.sign={}"]),
        ("clip_before_unsquash", ["mujoco", "actions.unsquash={}"]),
        ("agent_id_before_pad", ["env=mpe/simple_tag-v4", "connectors.order=[agent_id,pad]"]),
        ("agent_id_before_pad", ["env=mpe/simple_tag-v4", "connectors.agent_id={}", "filters.pad={}"]),
        ("time_limit_counts_frames", ["atari", "wrappers.time_limit={steps:1000,before:noop_reset}"]),
    ],
)
def test_a_doubt_is_raised_and_goes_with_its_fix_or_by_name(name, arguments):
    [doubt] = doubted(*arguments)
    assert doubt.name == name
    assert doubted(*arguments, *doubt.fix) == []
    assert doubted(*arguments, f"silence=[{name}]") == []


def test_the_fix_keeps_the_stage_and_its_parameters_where_it_can():
    arguments = "env=CartPole-v1", "connectors.previous={}", "filters.mean_std.clip=3"
    fixed = read_config(*arguments, *doubted(*arguments)[0].fix).stacks["connectors"]
    assert [(spec.name, spec.changed()) for spec in fixed] == [("mean_std", {"clip": 3}), ("previous", {})]


@pytest.mark.parametrize("experiment", [name for name in options("experiment") if name not in SIMULATORS])
def test_our_own_experiments_raise_none(experiment):
    assert doubted(experiment) == []


@pytest.mark.parametrize("command", ["explain", "run"])
def test_commands_show_the_reason_and_the_fix(cli, command):
    with warnings.catch_warnings(action="error", category=UserWarning):
        done = cli(command, "env=Pendulum-v1", CLIPS_TWICE, "steps=5", "evaluation.episodes=1")
    assert done.status == 0 and (done.out + done.err).count("To fix it: '~actions.clip'") == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda *config: envfactory.make_eval(envfactory.make("env=Pendulum-v1", *config)),
        lambda *config: envfactory.wrap(gym.make("Pendulum-v1"), *config),
        lambda *config: [one() for one in envfactory.copies(3, "env=Pendulum-v1", *config)],
    ],
    ids=["make", "wrap", "copies"],
)
def test_python_warns_once_at_the_callers_line(make):
    with warnings.catch_warnings(record=True, action="always") as caught:
        make(CLIPS_TWICE)
        make(CLIPS_TWICE, "silence=[clip_before_unsquash]")
    [warning] = caught
    assert str(warning.message).startswith("clip_before_unsquash: ") and "~actions.clip" in str(warning.message)
    assert (warning.category, warning.filename) == (UserWarning, __file__)


@pytest.mark.parametrize(
    ("stored", "left"), [("stale_buffer", []), (["lost_statistics", "same_seed", "stale_buffer"], ["same_seed"])]
)
def test_a_stored_config_may_silence_a_warning_that_is_gone(stored, left):
    assert envfactory.load_config({"silence": stored}).silence == left


NOISE = np.random.default_rng(0).normal(size=(201, 3)).astype(np.float32)


def findings(*arguments):
    config = read_config(*arguments, "steps=200", "evaluation={episodes:1,times:1}")
    return {one["name"]: one["reason"] for one in Run(config).train()["warnings"]}


@pytest.mark.parametrize(
    ("config", "overrides", "name", "words"),
    [
        (
            listed([*NOISE * [1, 0, 1] + 3]),
            ["filters.mean_std.prior_count=1e-4"],
            "constant_features",
            "observation[1]",
        ),
        (listed([*NOISE * [1, 1, 99]]), ["filters.clip={low:-5,high:5}"], "mostly_clipped", "held observation[2]"),
        (listed([*NOISE]), ["filters.mean_std.clip=0.1"], "mostly_clipped", "filters.mean_std"),
        (listed([*NOISE], [1, 2] * 100), ["rewards=sign"], "equal_rewards", "from 1 to 2, into 1"),
        (listed([*NOISE], space=spaces.Box(np.float32([-9, -1, -9]), 9)), [], "outside_space", "observation[1] ranged"),
    ],
)
def test_the_health_check_finds_it(config, overrides, name, words):
    found = findings(config, *overrides)
    assert list(found) == [name] and words in found[name]
    assert findings(config, *overrides, f"silence={name}") == {}


@pytest.mark.parametrize(
    "arguments",
    [
        ["env=CartPole-v1", "rewards=clip"],
        ["mujoco"],
        ["atari"],
        ["minigrid"],
        [listed([*NOISE * [1, 0, 1]]), "connectors.take.indices=[0,2]"],
    ],
)
def test_a_healthy_run_has_no_findings(arguments):
    assert findings(*arguments, "evaluation.max_steps=5") == {}
