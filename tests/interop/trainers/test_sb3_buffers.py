"""`to_sb3` as SB3's `VecNormalize`: replay buffers, hindsight replay and callbacks."""

import copy
from pathlib import Path

import gymnasium as gym
import gymnasium_robotics
import numpy as np
import pytest
import tree
from gymnasium.envs.registration import EnvSpec
from stable_baselines3 import DQN, PPO, SAC, HerReplayBuffer
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize, VecTransposeImage
from tools import assert_same

import envfactory
from envfactory.interop.importers.zoo import import_zoo

gym.register_envs(gymnasium_robotics)
MAZE = "PointMaze_UMaze-v3"
STATISTICS = "filters=mean_std", "rewards=normalize"
SHORT_PENDULUM = "env=Pendulum-v1", "wrappers.time_limit.steps=5"
SMALL = {"buffer_size": 400, "batch_size": 8, "seed": 0}
FORMS = pytest.mark.parametrize("form", ["num_envs=null", "num_envs=3", "num_envs=3 autoreset=same_step"])


def rows(*config):
    return envfactory.to_sb3(envfactory.make(*config))


def filled(env, steps=60, **settings):
    """A model that has only taken random actions."""
    algorithm = DQN if isinstance(env.action_space, gym.spaces.Discrete) else SAC
    policy = "MultiInputPolicy" if isinstance(env.observation_space, gym.spaces.Dict) else "MlpPolicy"
    return algorithm(policy, env, learning_starts=steps, policy_kwargs={"net_arch": [4]}, **SMALL, **settings).learn(
        steps
    )


def contents(model):
    return [getattr(model.replay_buffer, part) for part in ("observations", "next_observations", "actions", "rewards")]


def sample(model, size=64):
    np.random.seed(0)
    return model.replay_buffer.sample(size, model.get_vec_normalize_env())


@FORMS
@pytest.mark.parametrize(
    ("config", "statistics"),
    [
        ((*SHORT_PENDULUM, "connectors=stacked", "rewards.scale.factor=2"), ["filters.mean_std={}"]),
        (["env=trainer_envs:Sights"], ["filters.mean_std={keys:[place],clip:1}"]),
        (["env=trainer_envs:Sights", "connectors.select.keep=[picture]"], []),
        (["env=FrozenLake-v1"], []),
        (["env=tapes:ParallelTapes"], ["filters.mean_std.clip=0.5", "filters.symlog={}"]),
    ],
)
def test_a_buffer_holds_what_it_would_with_no_statistics(config, statistics, form):
    config = *config, *form.split()
    normalized = filled(rows(*config, *statistics, "rewards.normalize={}"))
    assert_same(*(tree.map_structure(np.float32, contents(model)) for model in (normalized, filled(rows(*config)))))
    normalized.train(1, 8)


@FORMS
def test_samples_get_todays_statistics(form):
    env = rows(*SHORT_PENDULUM, *STATISTICS, *form.split())
    model = filled(env)
    given = {"filters.mean_std": {"count": 9, "mean": [1, 2, 3], "var": [4, 4, 4]}}
    env.pipeline.set_statistics(given | {"rewards.normalize": {"count": 9, "mean": 0, "var": 25}})
    np.random.seed(0)
    raw, batch = model.replay_buffer.sample(64), sample(model)
    np.testing.assert_allclose(batch.next_observations, (raw.next_observations.numpy() - [1, 2, 3]) / 2, atol=1e-6)
    np.testing.assert_allclose(batch.rewards, raw.rewards / 5, rtol=1e-6)
    np.testing.assert_allclose(env.unnormalize_obs(batch.observations.numpy()), raw.observations, atol=1e-6)
    np.testing.assert_allclose(env.unnormalize_reward(batch.rewards.numpy()), raw.rewards, rtol=1e-6)
    assert env.pipeline.statistics()["filters.mean_std"]["count"] == 9


def test_unnormalizing_divides_by_what_the_stages_divide_by():
    env = rows(*SHORT_PENDULUM, "filters.mean_std.std_offset=1", "rewards.normalize.max_return=2")
    given = {"filters.mean_std": {"count": 9, "mean": [1, 2, 3], "var": [4, 4, 4]}}
    env.pipeline.set_statistics(given | {"rewards.normalize": {"count": 9, "mean": 0, "var": 25, "largest": 16}})
    np.testing.assert_allclose(env.unnormalize_obs(np.ones((1, 3))), [[4, 5, 6]])
    np.testing.assert_allclose(env.unnormalize_reward(np.ones(1)), [8])


SIGHTS = "env=trainer_envs:Sights", "filters.mean_std.keys=[place]"
PENDULUM = *SHORT_PENDULUM, "filters=mean_std"


@FORMS
@pytest.mark.parametrize(
    "config",
    [
        (*PENDULUM, "filters.frame_stack.size=3"),
        (*PENDULUM, "filters.frame_stack={size:3,padding:zero,axis:-1}", "filters.symlog={}"),
        (
            *PENDULUM,
            "filters.scale.factor=2",
            "filters.frame_stack={size:2,padding:7,dilation:2}",
            "filters.flatten={}",
        ),
        (*PENDULUM, "filters.delay.steps=2"),
        (*PENDULUM, "filters.reshape.shape=[3,1]"),
        (*SIGHTS, "filters.frame_stack={size:2,padding:zero,axis:-1}"),
        (
            *SIGHTS,
            "filters.frame_stack={size:2,keys:[picture],axis:-1}",
            "filters.transpose={axes:[2,0,1],keys:picture}",
        ),
        ("env=trainer_envs:Shifts", "filters=mean_std", "filters.frame_stack={size:3,padding:zero}"),
    ],
)
def test_a_sample_is_what_todays_statistics_would_have_shown(config, form):
    config = *config, *form.split()
    env = rows(*config)
    model = filled(env, 30)
    env.pipeline.save("today.safetensors")
    frozen, seen = rows(*config, "restore=today.safetensors", "frozen=true"), []
    replay = VecTransposeImage(frozen) if isinstance(model.env, VecTransposeImage) else frozen
    replay.seed(SMALL["seed"])
    shown, buffer = replay.reset(), model.replay_buffer
    for step in range(buffer.pos):
        actions = buffer.actions[step]
        actions = model.policy.unscale_action(actions) if isinstance(model, SAC) else actions[:, 0]
        before, playing = shown, frozen.playing
        shown, _, done, infos = replay.step(actions)
        for row in playing.nonzero()[0]:
            first, then = (tree.map_structure(lambda x: x[row], one) for one in (before, shown))  # noqa: B023
            seen.append((step, row, first, infos[row]["terminal_observation"] if done[row] else then))
    assert buffer.dones.any()
    for step, row, *expected in seen:
        for stored, wanted in zip((buffer.observations, buffer.next_observations), expected, strict=True):
            found = env.normalize_obs(tree.map_structure(lambda x: x[step, row], stored))  # noqa: B023
            tree.map_structure(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), found, wanted)
    model.train(1, 8)


STALE = pytest.mark.parametrize(
    ("config", "reason"),
    [
        ((*PENDULUM, "filters.time_aware={}"), r"time_aware needs more.*Put it before filters\.mean_std"),
        ((*PENDULUM, "filters.noise.std=1"), "noise needs more"),
        ((*PENDULUM, "filters.delay.steps=1", "filters.frame_stack.size=2"), "frame_stack needs more"),
        ((*PENDULUM, "filters.take.indices=[0]"), "take changes the size"),
        ((*SIGHTS, "filters.frame_stack={size:2,keys:[kind],padding:zero}"), "frame_stack shows frames"),
        (("env=tapes:ParallelTapes", "filters.mean_std.shared=false"), "mean_std is not one stage for all agents"),
        (("env=tapes:ParallelTapes", "rewards.normalize.shared=false"), "normalize is not one stage for all agents"),
        (("env=tapes:ParallelTapes", "rewards=normalize", "rewards.team={}"), "team needs more"),
    ],
)


@STALE
def test_a_buffer_that_would_go_stale_is_refused(config, reason):
    env = rows(*config)
    model = filled(env, 24)
    with pytest.raises(envfactory.ConfigError, match=f"{reason}.*frozen=true"):
        sample(model)
    env.training = False  # too late for what is stored
    with pytest.raises(envfactory.ConfigError, match=reason):
        sample(model)


@STALE
def test_such_a_stack_trains_on_policy_and_with_frozen_statistics(config, reason):
    env = rows(*config)
    policy = "MultiInputPolicy" if isinstance(env.observation_space, gym.spaces.Dict) else "MlpPolicy"
    PPO(policy, env, n_steps=8, batch_size=8, n_epochs=1).learn(8)
    env.training = False
    model = filled(env, 24)
    batch = sample(model)
    np.random.seed(0)
    stored = model.replay_buffer.sample(64)
    assert_same((batch.observations, batch.rewards), (stored.observations, stored.rewards))
    assert_same(env.step(np.array([env.action_space.sample()] * env.num_envs))[1], env.get_original_reward())


def test_rewards_of_agents_with_statistics_of_their_own_can_be_had_raw():
    config = "env=tapes:ParallelTapes", "num_envs=2", "seed=0"
    plain, env = rows(*config), rows(*config, "rewards.normalize={shared:false,agents:[red_0,blue_0]}")
    plain.reset(), env.reset()
    for step in range(8):
        env.norm_reward, actions = step % 2, np.array([env.action_space.sample()] * env.num_envs)
        expected, given = plain.step(actions)[1], env.step(actions)[1]
        assert_same(env.get_original_reward() if env.norm_reward else given, expected)


@pytest.mark.parametrize(("env_id", "normalize"), [("Pendulum-v1", "true"), ("Sights-v0", "{norm_obs_keys: [place]}")])
def test_an_imported_zoo_entry_with_normalize_and_frame_stack_trains_off_policy(env_id, normalize, monkeypatch):
    monkeypatch.setitem(gym.registry, "Sights-v0", EnvSpec("Sights-v0", "trainer_envs:Sights"))
    Path("sac.yml").write_text(f"{env_id}: {{normalize: {normalize}, frame_stack: 3, buffer_size: 400}}")
    env = rows(import_zoo(Path("sac.yml"), env_id).config)
    model = filled(env, 24)
    model.train(1, 8)
    seen = sample(model).observations
    assert (seen["place"] if isinstance(seen, dict) else seen).abs().max() <= 10


def hindsight(env):
    return filled(env, 120, replay_buffer_class=HerReplayBuffer)


def maze(*stages):
    return rows(f"env={MAZE}", "wrappers.time_limit.steps=20", "num_envs=2", *stages)


def test_her_stores_and_relabels_as_it_does_under_vec_normalize():
    theirs = VecNormalize(make_vec_env(MAZE, 2, env_kwargs={"max_episode_steps": 20}))
    models = hindsight(maze(*STATISTICS)), hindsight(theirs)
    for ours, expected in zip(*(tree.flatten(contents(model)) for model in models), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-6)  # its buffer is float64, and ours float32
    relabelled = []
    for model in models:
        np.random.seed(0)
        relabelled.append(model.replay_buffer.sample(512).rewards)
    assert_same(*relabelled)
    assert set(relabelled[0].ravel().tolist()) == {0, 1}


@pytest.mark.parametrize(
    "statistics", [[], ["rewards.normalize={}", "filters=mean_std", "filters.delay={steps:1,keys:observation}"]]
)
def test_relabelled_rewards_go_through_the_stages_that_stored_ones_did(statistics):
    harmless = "connectors.frame_stack={size:2,keys:[observation]}", "connectors.time_aware.flatten=false"
    model = hindsight(maze(*harmless, "rewards.scale={factor:3}", *statistics))
    assert set(model.replay_buffer.sample(512).rewards.ravel().tolist()) == {0, 3}


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        (["connectors.scale.factor=2", "filters=mean_std"], r"connectors\.scale changes the goals.*keys="),
        (["filters=mean_std", "filters.delay.steps=1"], r"filters\.delay changes the goals"),
        (["connectors.previous.flatten=false"], "observes the reward"),
        (["rewards.add_info.weights={success:1}"], r"rewards\.add_info can't be run"),
        (["wrappers.frame_skip.skip=2"], "sums several rewards"),
    ],
)
def test_a_stack_that_would_relabel_wrongly_is_refused(stages, message):
    with pytest.raises(envfactory.ConfigError, match=message):
        hindsight(maze(*stages)).train(1, 8)


def test_checkpoint_callback_saves_the_pipeline():
    env = rows(*SHORT_PENDULUM, *STATISTICS)
    PPO("MlpPolicy", env, n_steps=8, batch_size=8).learn(8, CheckpointCallback(8, ".", save_vecnormalize=True))
    restored = envfactory.make(*SHORT_PENDULUM, *STATISTICS, "restore=rl_model_vecnormalize_8_steps.pkl")
    assert_same(restored.pipeline.statistics(), env.pipeline.statistics())


def test_eval_callback_copies_statistics_to_an_env_that_does_not_follow():
    env, apart = rows(*SHORT_PENDULUM, *STATISTICS), rows(*SHORT_PENDULUM, *STATISTICS, "seed=1")
    apart.training = apart.norm_reward = False
    PPO("MlpPolicy", env, n_steps=8, batch_size=8).learn(8, EvalCallback(apart, eval_freq=8, verbose=0))
    assert_same(apart.pipeline.statistics(), env.pipeline.statistics())
    assert_same(apart.step(np.zeros((1, 1)))[1], apart.get_original_reward())
    assert env.training and not apart.training


@pytest.mark.filterwarnings("ignore:Training and eval env")
@pytest.mark.parametrize("wrap", [VecTransposeImage, lambda env: env])
def test_eval_callback_on_images(wrap):
    env = envfactory.make("env=trainer_envs:Sights", "rewards=normalize")
    callback = EvalCallback(wrap(envfactory.to_sb3(envfactory.make_eval(env))), eval_freq=4, verbose=0)
    DQN("MultiInputPolicy", envfactory.to_sb3(env), **SMALL).learn(4, callback)
    assert callback.last_mean_reward > 0


def test_a_copy_and_a_second_view_go_on_alike():
    env = envfactory.make(*SHORT_PENDULUM, *STATISTICS)
    first, second = envfactory.to_sb3(env), envfactory.to_sb3(env)
    first.reset()
    assert_same(second.get_original_obs(), first.get_original_obs())
    twin = copy.deepcopy(first)
    assert_same(*((one.step(np.ones((1, 1)))[:3], one.get_original_obs()) for one in (first, twin)))
