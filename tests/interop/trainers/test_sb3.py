import json

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from tapes import VECTOR, Episode, stream_of
from tools import assert_same, python

import envfactory
from envfactory import ConfigError

PENDULUM = "env=Pendulum-v1", "filters=mean_std", "rewards=normalize"
FORMS = [["num_envs=null"], *([f"autoreset={mode}", "num_envs=2"] for mode in ("next_step", "same_step", "disabled"))]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("agents", [[None], ["red_0", "red_1", "blue_0"]])
def test_rows_reset_in_the_step_that_ends_them(agents, form):
    tape, lengths = ("Tape", [2, 3]) if agents == [None] else ("ParallelTapes", [2])
    env = envfactory.to_sb3(envfactory.make({"env": f"tapes:{tape}", "env_kwargs": {"lengths": lengths}}, *form))
    streams = [stream_of(index, agent) for agent in agents for index in range(env.num_envs // len(agents))]
    env.seed(0)
    env.reset()
    steps = [env.step(np.zeros((env.num_envs, 2))) for _ in range(3)]
    for row, stream in enumerate(streams):
        first, second = (Episode(VECTOR, lengths, stream, number) for number in (0, 1))
        observations, rewards, dones, infos = steps[first.length - 1]
        assert dones[row] and rewards[row] == pytest.approx(first.rewards[-1])
        assert_same(observations[row], second.observations[0])
        assert_same(infos[row]["terminal_observation"], first.observations[-1])
        assert infos[row]["TimeLimit.truncated"] is not first.terminates
        assert infos[row]["episode"] == {"r": sum(first.rewards), "l": first.length}
        assert "episode" not in steps[0][3][row]


def test_attributes_and_methods_reach_the_chosen_envs():
    env = envfactory.to_sb3(envfactory.make("env=CartPole-v1", "num_envs=3"))
    env.set_attr("gravity", 1.0, indices=[1])
    assert env.get_attr("gravity") == [9.8, 1.0, 9.8]
    assert env.env_method("get_wrapper_attr", "gravity", indices=[1, 2]) == [1.0, 9.8]
    assert not env.has_attr("action_masks")


@pytest.mark.parametrize("mode", ["next_step", "same_step"])
def test_with_no_stages_ppo_learns_the_very_weights_that_it_does_on_its_own_vec_env(mode):
    ours = envfactory.to_sb3(envfactory.make("env=Pendulum-v1", "num_envs=2", f"autoreset={mode}"))
    models = [
        PPO("MlpPolicy", env, n_steps=224, n_epochs=1, seed=0).learn(448)
        for env in (ours, make_vec_env("Pendulum-v1", 2))
    ]
    assert_same(*(model.policy.parameters_to_vector() for model in models))


RELOAD = """
import json, sys, envfactory
from stable_baselines3 import PPO
from test_sb3 import PENDULUM, returns_of
env = envfactory.make(*PENDULUM, "restore=pipeline.safetensors", "frozen=true")
print(json.dumps(returns_of(PPO.load("model"), env)))
"""


def returns_of(model, env):
    evaluation = envfactory.to_sb3(envfactory.make_eval(env, "num_envs=2", "seed=0"))
    return [float(one) for one in evaluate_policy(model, evaluation, 2, return_episode_rewards=True)[0]]


@pytest.mark.trial
def test_ppo_scores_the_same_after_reloading_in_a_new_process():
    env = envfactory.make(*PENDULUM, "num_envs=4")
    model = PPO("MlpPolicy", envfactory.to_sb3(env), n_steps=128, n_epochs=2, seed=0).learn(1024)
    assert np.mean([info["r"] for info in model.ep_info_buffer]) < -500  # raw returns
    model.save("model")
    env.pipeline.save("pipeline.safetensors")
    assert json.loads(python(RELOAD)) == returns_of(model, env)


@pytest.mark.filterwarnings("error")
def test_sac_and_eval_callback_work_unchanged():
    env = envfactory.make(*PENDULUM)
    callback = EvalCallback(envfactory.to_sb3(envfactory.make_eval(env)), eval_freq=30, n_eval_episodes=1, verbose=0)
    SAC("MlpPolicy", envfactory.to_sb3(env), learning_starts=20, batch_size=8, buffer_size=99).learn(30, callback)
    assert callback.last_mean_reward < -100
    assert env.pipeline.statistics()["filters.mean_std"]["count"] == 31


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["board_game"], "turn-based"),
        (["env=mpe/simple_tag-v4"], "connectors.pad"),
        (["cartpole_no_velocity"], "backend=sync"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(ConfigError, match=message):
        envfactory.to_sb3(envfactory.make(*arguments))


def test_a_wrapper_round_our_env_is_refused_with_the_way_to_keep_it():
    with pytest.raises(ConfigError, match=r"inside ClipReward.*wrappers\.mine\._target_"):
        envfactory.to_sb3(gym.wrappers.ClipReward(envfactory.make(*PENDULUM), -1, 1))


@pytest.mark.parametrize("form", FORMS)
def test_an_absent_agent_is_a_row_of_zeros_that_is_not_counted_and_pays_nothing(form):
    env = envfactory.to_sb3(envfactory.make("env=tapes:ParallelTapes", "filters.mean_std.center=true", *form))
    envs = env.num_envs // 3
    env.seed(0)
    env.reset()
    steps = [env.step(np.zeros((env.num_envs, 2))) for _ in range(5)]
    for agent, length in enumerate([3, 1, 5]):  # those of env 0
        seen, paid, done, infos = (np.array([step[part][agent * envs] for step in steps]) for part in range(4))
        assert seen.any(axis=1).tolist() == [time < length or time == 5 for time in range(1, 6)]
        assert (paid != 0).tolist() == [time <= length for time in range(1, 6)]
        assert done.tolist() == [time in (length, 5) for time in range(1, 6)]
        assert [info["episode"]["l"] for info in infos if "episode" in info] == [length]
        assert [info["terminal_observation"].any() for info in infos[done]] == [True, False][: done.sum()]
    if envs == 1:
        assert env.pipeline.statistics()["filters.mean_std"]["count"] == 3 + (3 + 1 + 5) + 3


@pytest.mark.parametrize("form", FORMS)
def test_a_latecomers_row_is_done_just_before_it_appears(form):
    env = envfactory.to_sb3(envfactory.make("env=trainer_envs:Shifts", *form))
    late = env.num_envs // 2
    assert env.reset()[late] == 0
    steps = [env.step(np.zeros(env.num_envs, int)) for _ in range(4)]
    assert [(seen[late, 0], paid[late], done[late]) for seen, paid, done, _ in steps] == [
        (0, 0, False),
        (3, 0, True),
        (4, 1, False),
        (0, 1, True),
    ]
    assert [steps[time][3][late]["terminal_observation"][0] for time in (1, 3)] == [0, 5]


@pytest.mark.trial
def test_ppo_trains_on_knights_who_die():
    ours = envfactory.make("env=butterfly/knights_archers_zombies-v11", "connectors=flat", "env_kwargs.line_death=true")
    model = PPO("MlpPolicy", envfactory.to_sb3(ours), n_steps=256, n_epochs=1, seed=0).learn(1024)
    absent = ~model.rollout_buffer.observations.any(axis=-1)
    assert absent.any() and len(model.ep_info_buffer) >= 4
