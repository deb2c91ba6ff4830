"""Each id that `backend=envpool` takes is the env that `sync` gives. Atari is in test_native.py."""

import envpool
import gymnasium as gym
import numpy as np
import pytest
from scipy import stats

import envfactory
from envfactory import ConfigError

BODIES = "Ant", "HalfCheetah", "Hopper", "Humanoid", "HumanoidStandup", "Swimmer", "Walker2d"
MUJOCO = [
    *(f"{name}-v{n}" for name in (*BODIES, "InvertedDoublePendulum", "InvertedPendulum", "Reacher") for n in (4, 5)),
    "Pusher-v5",
]
CLASSIC = ["CartPole-v0", "CartPole-v1", "Pendulum-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Acrobot-v1"]
GRIDS = ["FrozenLake-v1", "FrozenLake8x8-v1", "CliffWalking-v1", "CliffWalkingSlippery-v1"]
# Their observations don't hold their state, so they can be compared only in distribution.
SAMPLED = [
    *(f"{name}-v3" for name in ("BipedalWalker", "BipedalWalkerHardcore", "LunarLander", "LunarLanderContinuous")),
    *(f"AdroitHand{task}{pay}-v1" for task in ("Door", "Pen", "Relocate") for pay in ("", "Sparse")),
]
CHANGED = {
    "ctrl_cost_weight": 0.3,
    "contact_cost_weight": 1e-3,
    "forward_reward_weight": 2.0,
    "healthy_reward": 3.0,
    "terminate_when_unhealthy": False,
    "reset_noise_scale": 0.02,
    "frame_skip": 3,
    "exclude_current_positions_from_observation": False,
}
POSITIONS = "x_position", "y_position", "distance_from_origin"  # which an observation leaves out


def pair(env_id, count, **more):
    package = "gymnasium_robotics:" * env_id.startswith("Adroit")
    config = {"env": package + env_id, "num_envs": count, "seed": 0} | more
    return [envfactory.make(config, f"backend={backend}") for backend in ("sync", "envpool")]


def put_in_state(core, name, seen):
    """Give Gymnasium's env the state that an observation shows."""
    if not hasattr(core, "model"):
        angles = {"Pendulum": 1, "Acrobot": 2}.get(name, 0) * 2
        core.state = np.array([*np.arctan2(seen[1:angles:2], seen[:angles:2]), *seen[angles:]])
        return
    if name == "InvertedDoublePendulum":
        positions, velocities = [seen[0], *np.arctan2(seen[1:3], seen[3:5])], seen[5:8]
    elif name == "Reacher":
        positions, velocities = [*np.arctan2(seen[2:4], seen[:2]), *seen[4:6]], [*seen[6:8], 0, 0]
    elif name == "Pusher":
        x, y = seen[17:19] - core.model.body("object").pos[:2]
        positions, velocities = [*seen[:7], y, x, 0, 0], [*seen[7:14], 0, 0, 0, 0]
    else:
        hidden = 0
        if getattr(core, "_exclude_current_positions_from_observation", name == "HumanoidStandup"):
            hidden = 1 if name in ("Hopper", "Walker2d", "HalfCheetah") else 2
        positions, velocities = np.split([*[0] * hidden, *seen][: core.model.nq + core.model.nv], [core.model.nq])
    core.set_state(np.array(positions), np.array(velocities))


def assert_same_steps(env_id, **env_kwargs):
    sync, pool = pair(env_id, 1, autoreset="disabled", env_kwargs=env_kwargs)
    name = env_id.split("-")[0]
    # EnvPool has its own build of MuJoCo. For a free body the two differ by 1e-6 a step, which contacts soon magnify.
    steps, tolerance = (3, 0.01) if name in ("Ant", "Humanoid", "HumanoidStandup") else (40, 1e-4)
    sync.action_space.seed(0)
    for _ in range(6):
        sync.reset()
        put_in_state(sync.unwrapped.envs[0].unwrapped, name, np.float64(pool.reset()[0][0]))
        for _ in range(steps):
            actions = sync.action_space.sample()
            (*ours, info), (*theirs, their_info) = sync.step(actions), pool.step(actions)
            keys = sorted(info.keys() & their_info.keys() - {"episode", *POSITIONS})
            for one, other in zip([*ours, *map(info.get, keys)], [*theirs, *map(their_info.get, keys)], strict=True):
                np.testing.assert_allclose(np.float64(other), np.float64(one), tolerance, tolerance)
            if ours[2][0]:
                break


def assert_same_distribution(ours, theirs):
    """Of each column, by Kolmogorov and Smirnov's test. Rounding makes a constant one equal."""
    chances = stats.ks_2samp(*(np.round(np.float64(one), 4) for one in (ours, theirs)), method="asymp").pvalue
    assert np.flatnonzero(chances < 1e-3 / np.size(chances)).tolist() == []


def first_episodes(env, steps):
    """For each env: its first and tenth observations, and the return and length of its first episode."""
    env.action_space.seed(0)
    seen, going, totals = [env.reset()[0]], np.ones(env.num_envs, bool), np.zeros((2, env.num_envs))
    for step in range(1, steps + 1):
        observations, rewards, terminated, truncated, _ = env.step(env.action_space.sample())
        totals += [rewards * going, going]
        going &= ~(terminated | truncated)
        seen += [observations] * (step == 10)
    return np.column_stack([*seen, *totals])


@pytest.mark.trial
@pytest.mark.parametrize("env_id", CLASSIC + MUJOCO)
def test_the_same_state_and_action_give_the_same_step(env_id):
    assert_same_steps(env_id)


@pytest.mark.trial
@pytest.mark.parametrize("env_id", [env_id for env_id in MUJOCO if env_id.startswith((*BODIES, "Inverted"))])
def test_each_argument_that_both_take_means_the_same(env_id):
    for name, value in CHANGED.items():
        try:
            assert_same_steps(env_id, **{name: value})
        except ConfigError as refusal:
            assert name in str(refusal)


@pytest.mark.trial
@pytest.mark.parametrize("env_id", CLASSIC + MUJOCO + GRIDS + SAMPLED)
def test_starts_returns_and_lengths_have_the_same_distribution(env_id):
    count, steps = (400, 100) if env_id in GRIDS else (60, 20) if env_id.startswith(("Adroit", "Human")) else (60, 80)
    assert_same_distribution(*(first_episodes(env, steps) for env in pair(env_id, count)))


@pytest.mark.trial
def test_every_other_shared_id_is_refused():
    for package in ("ale_py", "gymnasium_robotics", "minigrid"):
        pytest.importorskip(package)
    for env_id in set(envpool.list_all_envs()) & gym.registry.keys() - {*CLASSIC, *MUJOCO, *GRIDS, *SAMPLED}:
        with pytest.raises(ConfigError):
            envfactory.make({"env": env_id, "num_envs": 1, "backend": "envpool"})


@pytest.mark.parametrize("env_id", ["Humanoid-v4", "HumanoidStandup-v4"])
def test_a_humanoid_feels_the_ground(env_id):
    env = envfactory.make({"env": env_id, "num_envs": 1, "backend": "envpool"})
    env.reset(seed=0)
    assert max(abs(env.step(np.zeros((1, 17)))[0][0, 292:]).max() for _ in range(40)) > 1


def test_an_episode_that_terminates_in_its_last_step_says_both():
    # Right from the start of CliffWalking is the cliff, so go round it: up, 11 to the right, and down.
    for env in pair("CliffWalking-v1", 1, wrappers={"time_limit": {"steps": 13}}):
        env.reset()
        flags = [np.concatenate(env.step([move])[2:4]).tolist() for move in [0, *[1] * 11, 2]]
        assert flags == [[False, False]] * 12 + [[True, True]]


def test_an_env_that_looks_different_is_refused():
    with pytest.raises(ConfigError, match="other pixels"):
        envfactory.make("env=CarRacing-v3", "num_envs=1", "backend=envpool")
