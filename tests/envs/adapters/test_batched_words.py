"""How a batched simulator says when it resets, which envs to reset, and what it leaves in `info`."""

import contextlib

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode

import envfactory
from envfactory import ConfigError, DataError
from envfactory.envs.adapters import in_batch

STACK = "connectors.frame_stack={size:2,axis:0}"
IDLE = torch.zeros(3, 1)


class Ages(gym.vector.VectorEnv):
    """Shows each env's age, pays 1, and restarts in the same step. As Isaac Lab does, it keeps one `info` for good."""

    num_envs = 3
    single_observation_space = single_action_space = gym.spaces.Box(-99, 99, (1,))

    def __init__(self, lengths=(9, 9, 9), declares=AutoresetMode.SAME_STEP, final_key="final_obs"):
        self.lengths, self.age, self.final_key = torch.tensor(lengths), torch.zeros(3, 1), final_key
        self.metadata, self.seeds, self.info = {"autoreset_mode": declares} if declares else {}, [], {}

    def reset(self, *, seed=None, options=None):
        return self.restart(seed, (options or {}).get("env_idx"))

    def restart(self, seed, envs):
        assert envs is None or envs.dtype == torch.int64
        self.seeds.append(seed)
        self.age[slice(None) if envs is None else envs] = 0
        return self.age.clone(), self.info

    def step(self, actions):
        self.age = self.age + 1
        over = self.age[:, 0] >= self.lengths
        if over.any():
            self.info |= {self.final_key: self.age, f"_{self.final_key}": over, "final_info": {"success": over}}
            self.age = self.age * ~over[:, None]
        return self.age.clone(), torch.ones(3), over, over & False, self.info


class Lab(Ages):
    """It resets as mjlab 1.6 and Isaac Lab's manager-based envs do."""

    def reset(self, *, seed=None, env_ids=None, options=None):
        return self.restart(seed, env_ids)


class Skill(Ages):
    """It is known by its package. The real ManiSkill needs a GPU for more than one env."""

    __module__, auto_reset = "mani_skill.envs", True


class Masked(Ages):
    resets_partly = True

    def reset(self, *, seed=None, options=None):
        return self.restart(seed, options and options["reset_mask"].nonzero()[:, 0])


@pytest.fixture(params=["cpu", "as on a gpu"])
def either_path(request, monkeypatch):
    monkeypatch.setattr(in_batch, "lies_on_host", lambda array: request.param == "cpu")


def started(simulator, *config):
    env = envfactory.wrap(simulator, STACK, *config)
    env.reset()
    env.step(IDLE)[0].fill_(7)  # it is ours to write to
    return env


@pytest.mark.parametrize("config", [{}, envfactory.load_config("filters=mean_std")], ids=["bare", "spelt out"])
@pytest.mark.parametrize("declares", [None, "sometimes"])
def test_a_simulator_that_does_not_say_how_it_resets_is_refused(config, declares):
    with pytest.raises(ConfigError, match="autoreset=same_step"):
        envfactory.wrap(Ages(declares=declares), config)


@pytest.mark.parametrize("given", list(AutoresetMode))
@pytest.mark.parametrize("declares", [None, *AutoresetMode])
def test_a_given_autoreset_wins(given, declares):
    env = envfactory.wrap(Ages(declares=declares), f"autoreset={given.name.lower()}")
    assert env.autoreset_mode is env.metadata["autoreset_mode"] is given


def test_what_one_simulator_declares_is_not_given_to_its_evaluation_env():
    other = Ages(declares=AutoresetMode.NEXT_STEP)
    assert envfactory.make_eval(envfactory.wrap(Ages()), around=other).autoreset_mode is AutoresetMode.NEXT_STEP


@pytest.mark.parametrize(
    ("simulator", "how"),
    [
        (simulator, how)
        for simulator in (Lab, Skill, Masked)
        for how in ("reset_mask", "env_idx", "env_ids", "the argument env_ids")
    ]
    + [(Ages, "env_idx")],
)
def test_a_partial_reset_keeps_the_other_envs_histories_and_returns(simulator, how, either_path):
    env = started(simulator((9, 9, 3)))
    envs = torch.tensor([False, True, False] if how == "reset_mask" else [1])
    seen = env.reset(env_ids=envs) if " " in how else env.reset(options={how: envs})
    assert seen[0].tolist() == [[0, 1], [0, 0], [0, 1]]
    assert env.step(IDLE)[0].tolist() == [[1, 2], [0, 1], [1, 2]]
    assert env.step(IDLE)[4]["episode"]["r"].tolist() == [0, 0, 3]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"options": {"reset_mask": torch.tensor([True, False, False])}}, ConfigError, "resets_partly = True"),
        ({"env_ids": [0]}, ConfigError, "not known to reset only some"),
        ({"options": {"env_idx": [3]}}, DataError, "indices of one or more of the 3"),
        ({"options": {"env_idx": []}}, DataError, "indices of one or more of the 3"),
        ({"options": {"env_idx": [0], "reset_mask": [True] * 3}}, DataError, "Give one"),
    ],
)
def test_a_refused_partial_reset_changes_nothing(arguments, error, message):
    env = started(Ages())
    with pytest.raises(error, match=message):
        env.reset(**arguments)
    assert env.step(IDLE)[0].tolist() == [[1, 2]] * 3
    assert env.reset(options={"reset_mask": torch.ones(3, dtype=bool)})[0].tolist() == [[0, 0]] * 3


def test_an_option_that_the_simulator_is_known_to_ignore_is_refused():
    for simulator in (gym.make_vec("CartPole-v1", 3), gym.vector.VectorWrapper(Lab())):
        env = envfactory.wrap(simulator)
        env.reset()
        with pytest.raises(ConfigError, match="not known to reset only some"):
            env.reset(options={"env_ids": [0]})


def test_of_gymnasiums_vector_envs_only_those_that_obey_reset_mask_are_given_it():
    with pytest.raises(ConfigError, match="resets each env by itself"):
        envfactory.to_sb3(envfactory.wrap(gym.make_vec("CartPole-v1", 2)))
    env = envfactory.wrap(gym.make_vec("CartPole-v1", 2, "sync"))
    before, after = env.reset(seed=0)[0], env.reset(env_ids=[0])[0]
    assert env.resets_partly and (before == after).all(axis=1).tolist() == [False, True]
    assert env.unwrapped.envs[1].unwrapped.state == pytest.approx(before[1])


@pytest.mark.parametrize("key", ["final_obs", "final_observation"])
def test_last_observations_are_processed_and_never_stale(key, either_path):
    env = started(Ages((2, 9, 9), final_key=key))
    assert env.step(IDLE)[4][key][0].tolist() == [1, 2]
    for info in (env.step(IDLE)[4], env.reset()[1]):
        assert not [name for name in info if "final" in name]


@pytest.mark.parametrize("mode", ["next_step", "disabled"])
def test_raw_last_observations_are_not_passed_on_in_other_modes(mode):
    *_, terminated, _, info = started(Ages((2, 9, 9)), f"autoreset={mode}").step(IDLE)
    assert terminated.any() and "final_obs" not in info


def test_a_simulator_gets_no_seed_unless_one_is_given_and_then_one_of_31_bits():
    def seed_from(*config, seed=None):
        envfactory.wrap(simulator := Ages(), *config).reset(seed=seed)
        return simulator.seeds[0]

    assert seed_from() is None and [seed_from(seed=seed) for seed in (0, 5, [1, None, 3])] == [0, 5, [1, None, 3]]
    seeds = [seed_from(f"seed={seed}") for seed in range(8)] + [seed_from(seed=seed) for seed in (2**31 - 1, 2**40)]
    assert len(set(seeds)) == 10 and all(0 <= seed + 2 < 2**31 for seed in seeds) and seeds[0] == seed_from("seed=0")


@pytest.mark.trial
def test_ales_vector_env():
    """It writes its autoreset mode to metadata that all of them share."""
    from ale_py.vector_env import AtariVectorEnv

    simulator, other = (AtariVectorEnv("pong", 2, autoreset_mode=mode) for mode in ("SameStep", "NextStep"))
    with contextlib.closing(envfactory.wrap(simulator, "seed=0")) as env, contextlib.closing(other):
        assert env.autoreset_mode is AutoresetMode.SAME_STEP
        env.reset()
        frames = [env.step(np.zeros(2, int))[4]["episode_frame_number"] for _ in range(20)][-1]
        after = env.reset(options={"reset_mask": np.array([True, False])})[1]["episode_frame_number"]
        assert after[0] < frames[0] and after[1] == frames[1]
