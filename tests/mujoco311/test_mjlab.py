"""The real mjlab, on the CPU: by id, through `wrap`, and under rsl_rl."""

import dataclasses
import random

import numpy as np
import pytest
import torch
from mjlab.envs import ManagerBasedRlEnv
from mjlab.rl import MjlabOnPolicyRunner, RslRlVecEnvWrapper
from mjlab.tasks import registry
from onnx_graph import Graph
from raw_steps import STACKS, assert_as_on_numpy, play
from rsl_rl.runners import OnPolicyRunner
from rsl_rl_settings import on_policy
from skrl.envs.wrappers.torch import wrap_env
from stable_baselines3 import PPO
from tools import assert_same

import envfactory
from envfactory import ConfigError
from envfactory.envs.adapters import in_batch

TASK = "Mjlab-Cartpole-Balance"
BY_ID = f"env=mjlab/{TASK}", "num_envs=3"
SHORT = "wrappers.time_limit.steps=4"
ACTIONS = list(torch.rand(10, 3, 1, generator=torch.Generator().manual_seed(0)) * 2 - 1)


def theirs(auto_reset=True):
    cfg = registry.load_env_cfg(TASK)
    cfg.scene.num_envs, cfg.episode_length_s, cfg.auto_reset = 3, 0.199, auto_reset  # 4 steps
    return ManagerBasedRlEnv(cfg, "cpu")


def test_wrap_gives_its_own_numbers():
    env = envfactory.wrap(theirs())
    assert env.single_observation_space["actor"].shape == (5,) and env.single_action_space.shape == (1,)
    assert_same(play(env, ACTIONS), play(theirs(), ACTIONS))


def test_the_id_gives_its_own_numbers_and_the_last_observations():
    found, expected = play(envfactory.make(*BY_ID, SHORT), ACTIONS), play(theirs(), ACTIONS)
    assert_same([found[0], *(step[:4] for step in found[1:])], [expected[0], *(step[:4] for step in expected[1:])])
    assert found[4][3].all() and not found[4][2].any()
    assert_same(found[4][4]["final_obs"], play(theirs(auto_reset=False), ACTIONS[:4])[4][0])


@pytest.mark.parametrize("on_host", [True, False])
@pytest.mark.parametrize("by_id", [True, False])
def test_stages_give_the_numbers_of_numpy(by_id, on_host, monkeypatch):
    monkeypatch.setattr(in_batch, "lies_on_host", lambda array: on_host or isinstance(array, np.ndarray))
    pair = [envfactory.make(s, *BY_ID, SHORT) if by_id else envfactory.wrap(theirs(), s) for s in (STACKS, {})]
    assert_as_on_numpy(*pair, ACTIONS)


@pytest.mark.parametrize("by_id", [True, False])
def test_a_partial_reset(by_id):
    env = envfactory.make(*BY_ID, SHORT) if by_id else envfactory.wrap(theirs())
    env.reset()
    before, after = (
        env.step(ACTIONS[0])[0]["actor"],
        env.reset(options={"reset_mask": [False, True, False]})[0]["actor"],
    )
    assert (before == after).all(dim=1).tolist() == [True, False, True]
    *_, truncated, info = [env.step(action) for action in ACTIONS[:3]][-1]
    assert truncated.tolist() == [True, False, True] and info["episode"]["l"].tolist() == [4, 0, 4]
    assert info["log"]["Episode_Termination/time_out"] == 2


def test_a_frame_skip_stops_at_the_episodes_end():
    skipping = play(envfactory.make(*BY_ID, SHORT, "wrappers.frame_skip.skip=3"), ACTIONS[:2])
    frames = play(theirs(auto_reset=False), [ACTIONS[0]] * 3 + [ACTIONS[1]])
    assert_same((skipping[1][0], skipping[2][4]["final_obs"], skipping[2][1]), (frames[3][0], *frames[4][:2]))


def test_an_evaluation_env_disturbs_neither_the_training_env_nor_the_process():
    def starts(evaluates):
        env = envfactory.make(*BY_ID, "seed=0")
        first = env.reset()[0]
        if evaluates:
            envfactory.make_eval(env).reset()
        return first, env.reset()[0]

    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before, alone = states(), starts(False)
    assert_same(starts(True), alone)
    assert states() == before and not torch.equal(alone[0]["actor"], alone[1]["actor"])


def test_env_kwargs_are_its_config():
    changes = "env_kwargs={rewards:{smooth_reward:{weight:2}},is_finite_horizon:true}"
    changed, usual = (play(envfactory.make(*BY_ID, SHORT, *more), ACTIONS[:4])[4] for more in ([changes], []))
    assert changed[1] == pytest.approx(2 * usual[1]) and changed[2].all()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("env=mjlab/Mjlab-Cartpole-Balanse", f"Did you mean {TASK}"),
        ("env_kwargs.rewards.smooth_reward.wieght=2", "Did you mean weight"),
        ("env_kwargs.scene.num_envs=2", "our own num_envs"),
        ("device=cuda:99", "device is cuda:99"),
    ],
)
def test_refusals(override, message):
    with pytest.raises(ConfigError, match=message):
        envfactory.make(*BY_ID, override)


def test_the_experiment_runs(cli):
    briefly = "num_envs=3", SHORT, "steps=24", "evaluation={episodes:1,times:1}"
    assert cli("run", "mjlab", *briefly, "--json").json


@pytest.mark.parametrize("by_id", [True, False])
def test_its_own_wrapper_for_rsl_rl_is_refused_and_skrl_is_served(by_id):
    env = envfactory.make(STACKS, *BY_ID) if by_id else envfactory.wrap(theirs(), STACKS)
    with pytest.raises(ConfigError, match="to_rsl_rl"):
        OnPolicyRunner(RslRlVecEnvWrapper(env), on_policy("actor"))
    assert wrap_env(env).reset()[0].shape == (3, 20)


def test_rsl_rl_restarts_one_that_does_not_restart_itself():
    env = envfactory.to_rsl_rl(envfactory.wrap(theirs(auto_reset=False)))
    seen, _, done, extras = [env.step(action) for action in ACTIONS[:4]][-1]
    assert done.all() and extras["log"]["Episode_Termination/time_out"] == 3
    assert not torch.equal(seen["actor"], extras["final_obs"]["actor"]) and not env.step(ACTIONS[0])[2].any()


@pytest.mark.parametrize("runner_class", [OnPolicyRunner, MjlabOnPolicyRunner])
def test_rsl_rl_trains_resumes_and_exports(runner_class, tmp_path, capsys):
    def runner():
        stacks = "connectors.frame_stack={size:2,axis:0}", "actions.clip={low:-0.5,high:0.5}"
        env = envfactory.to_rsl_rl(envfactory.make("mjlab", "num_envs=4", SHORT, "raw_info=true", *stacks))
        settings = on_policy("actor", "critic")
        if runner_class is MjlabOnPolicyRunner:
            settings = dataclasses.asdict(registry.load_rl_cfg(TASK)) | {"logger": "tensorboard", "upload_model": False}
        return runner_class(env, settings | {"num_steps_per_env": 8}, "logs")

    trained, resumed = runner(), runner()
    trained.learn(3, init_at_random_ep_len=True)
    printed = capsys.readouterr().out
    assert "Episode_Reward/smooth_reward" in printed and "raw_return" in printed
    resumed.load("logs/model_2.pt")
    assert_same(resumed.env.pipeline.statistics(), trained.env.pipeline.statistics())
    resumed.learn(1)
    counts = [one.env.pipeline.statistics()["filters.mean_std"]["count"] for one in (trained, resumed)]
    assert counts[1] > counts[0] + 8 * 4

    env, policy = resumed.env, resumed.get_inference_policy()
    env.pipeline.freeze()
    resumed.export_policy_to_onnx("exported")
    env.pipeline.export("robot", "exported/policy.onnx")
    controller = Graph("robot/controller.onnx")
    assert not [name for name in controller.inputs if "observation.critic" in name]
    with torch.inference_mode():
        (seen, info), done = env.reset(), torch.ones(1)
        for _ in range(6):
            (action,) = controller(observation={"actor": info["raw_obs"]["actor"][:1].numpy()}, first=[bool(done[0])])
            np.testing.assert_allclose(action, policy(seen)[:1].clip(-0.5, 0.5), atol=1e-5)
            seen, _, done, info = env.step(policy(seen))


def test_sb3_takes_it():
    env = envfactory.to_sb3(envfactory.make(*BY_ID, SHORT, "actions.clip={low:-1,high:1}"))
    model = PPO("MultiInputPolicy", env, n_steps=4, batch_size=12).learn(12)
    assert [episode["l"] for episode in model.ep_info_buffer] == [4] * 3 and env.get_attr("step_dt") == [0.05] * 3
