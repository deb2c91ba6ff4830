import gc
import weakref

import gymnasium as gym
import minari
import numpy as np
import pytest
from test_stages import episode_of
from tools import assert_same

import envfactory
from envfactory import ConfigError, DataError

HOPPER = "mujoco", "env=Hopper-v5", "actions=unsquash", "connectors.frame_stack={}"


@pytest.mark.filterwarnings("ignore")
def test_a_minari_dataset_becomes_what_the_live_env_showed(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    actions = np.random.default_rng(0).uniform(-1, 1, (1000, 3)).astype(np.float32)

    def play(env, seed):
        steps = [(env.reset(seed=seed)[0], None, False, False)]
        while not any(steps[-1][2:4]):
            steps.append(env.step(actions[len(steps)]))
        return np.array([step[0] for step in steps]), np.array([step[1] for step in steps[1:]])

    collector = minari.DataCollector(gym.make("Hopper-v5"))
    for seed in range(3):
        play(collector, seed)
    dataset = collector.create_dataset("hopper/random-v0")

    live = envfactory.make(*HOPPER)
    live.pipeline.fit(dataset)
    live.pipeline.freeze()
    assert live.pipeline.statistics()["filters.mean_std"]["count"] == pytest.approx(dataset.total_steps + 3, abs=1e-3)
    episodes = list(live.pipeline.transform(dataset))
    assert len(episodes) == 3
    for seed, episode in enumerate(episodes):
        assert_same((episode["observations"], episode["rewards"]), play(live, seed))
        assert_same(episode["actions"], actions[1 : len(episode["actions"]) + 1])


def cartpole(*overrides):
    return envfactory.make("env=CartPole-v1", *overrides).pipeline


def test_transform_holds_one_episode_at_a_time():
    alive = weakref.WeakValueDictionary()

    def episodes():
        for number in range(5):
            alive[number] = observations = np.zeros((9, 4), np.float32)
            yield episode_of(observations)

    for _ in cartpole("connectors=stacked").transform(episodes()):
        gc.collect(1)
        assert len(alive) == 1


def test_what_cannot_be_matched_is_said():
    episode = episode_of(np.zeros((3, 4), np.float32))
    with pytest.raises(ConfigError, match=r"filters\.mean_std has none yet"):
        cartpole("filters=mean_std").transform(episode)
    with pytest.raises(ConfigError, match=r"wrappers\.frame_skip.*wrapped=True"):
        cartpole("wrappers=skip").transform(episode)
    assert len(cartpole("wrappers=skip").transform(episode, wrapped=True)["observations"]) == 3
    with pytest.raises(ConfigError, match=r"actions\.mine has no inverse"):
        cartpole("actions.mine._target_=custom.Negate").transform(episode)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observations": np.zeros((2, 4))}, "2 steps has 3 raw observations"),
        ({"terminations": [True, False]}, "Split the data"),
        ({"truncations": [False]}, "equally many"),
    ],
)
def test_a_malformed_episode_is_refused(change, message):
    with pytest.raises(DataError, match=message):
        cartpole().transform(episode_of(np.zeros((3, 4))) | change)


@pytest.mark.parametrize("num_envs", ["null", "3"])
def test_a_replay_buffer_of_raw_values_is_normalised_with_todays_statistics(num_envs):
    env = envfactory.make("mujoco", "env=Pendulum-v1", "raw_info=true", f"num_envs={num_envs}")
    env.reset()
    for _ in range(5):
        observation, reward, _, _, info = env.step(env.action_space.sample())
    before = env.pipeline.statistics()
    again = env.pipeline.normalize(np.atleast_2d(info["raw_obs"]), np.atleast_1d(info["raw_reward"]))
    assert_same(again, (np.atleast_2d(observation), np.atleast_1d(reward)))
    assert_same(env.pipeline.statistics(), before)


def test_normalize_refuses_a_stage_with_history():
    with pytest.raises(ConfigError, match=r"connectors\.frame_stack"):
        cartpole("connectors=stacked").normalize(np.zeros((2, 4)), np.zeros(2))
