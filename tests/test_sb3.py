import json

import numpy as np
import pytest
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from tapes import VECTOR, Episode, stream_of
from tools import assert_same, python

import envfactory
from envfactory import ConfigError, DataError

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
    evaluation = envfactory.to_sb3(envfactory.make_eval(env, "num_envs=2"))
    return [float(one) for one in evaluate_policy(model, evaluation, 2, return_episode_rewards=True)[0]]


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


def test_an_agent_that_leaves_early_is_an_error_and_not_fake_data():
    env = envfactory.to_sb3(envfactory.make("env=tapes:ParallelTapes"))
    env.reset()
    with pytest.raises(DataError, match="absent while others play"):
        [env.step(np.zeros((3, 2))) for _ in range(5)]
