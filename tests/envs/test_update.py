import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
from counters import BLOCKS, SYNC, Alone, Counter, make
from gymnasium import spaces
from tapes import AGENTS, listed

import envfactory
from envfactory import ConfigError, update
from envfactory.envs.simulators.layers import layers

LONG = "env_kwargs.length=99"
SCALED = "connectors.scale.factor=1", "connectors.frame_stack={size:2,axis:0}", "wrappers.time_limit.steps=50", LONG
HALVED = "connectors.scale.factor=0.5", "wrappers.time_limit.steps=2"
FOUR = np.zeros(4, int)


def assert_same_state(one, other):
    np.testing.assert_equal(one.pipeline.state_dict(), other.pipeline.state_dict())


@pytest.mark.parametrize("layout", [{}, BLOCKS], ids=["one", "async"])
@pytest.mark.parametrize("creator", [Counter, Alone])
def test_it_reaches_stages_and_wrappers_and_keeps_histories(creator, layout):
    env, action = make(creator, *SCALED, **layout), FOUR if layout else 0
    declared, action = env.pipeline.observation_space, {"it": action} if creator is Alone else action
    env.reset(), env.step(action), env.step(action), env.step(action)
    update(env, *HALVED)  # the episode is already longer than that
    observation, _, _, truncated = (part["it"] if creator is Alone else part for part in env.step(action)[:4])
    assert np.all(observation == [3, 2]) and np.all(truncated) and env.pipeline.observation_space == declared
    update(env, "connectors.scale.factor=1")
    env.close()


def test_a_turn_based_env_and_its_state_by_hand():
    plain, env = (envfactory.make("env=tapes:TurnTapes", "connectors.scale.factor=1") for _ in range(2))
    plain.reset(seed=0), env.reset(seed=0)
    by_hand = env.pipeline[env.agent_selection]
    by_hand.reset(raw := env.last()[0])
    update(env, "connectors.scale.factor=0.5")
    for _ in range(3):
        plain.step(np.zeros(2)), env.step(np.zeros(2))
        np.testing.assert_array_equal(env.last()[0], plain.last()[0] / 2)
    np.testing.assert_array_equal(by_hand.step(raw)[0], raw / 2)


def test_statistics_and_random_streams_go_on():
    config = "env=Pendulum-v1", "num_envs=2", "seed=0", "connectors.noise.std=0.1", "filters=mean_std"
    plain, env = envfactory.make(*config), envfactory.make(*config)
    for one in (plain, env):
        one.reset(), one.step(np.ones((2, 1)))
    update(env, "connectors.noise.std=0.5", "filters.mean_std.clip=1")
    update(env, "connectors.noise.std=0.1", "filters.mean_std.clip=10")
    np.testing.assert_array_equal(*(one.step(np.ones((2, 1)))[0] for one in (plain, env)))
    update(env, "connectors.noise.std=0.5")
    plain.pipeline.merge(env.pipeline.delta())
    assert plain.pipeline.statistics()["filters.mean_std"]["count"] == pytest.approx(12, abs=0.1)


def test_noise_that_starts_at_nothing_stays_within_the_space():
    env = envfactory.make("env=Pendulum-v1", "connectors.noise.std=0")
    env.reset(), env.pipeline.normalize(np.zeros((9, 3)), training=True)
    update(env, "connectors.noise.std=1e6")
    for seen in (env.step([0])[0], *env.pipeline.normalize(np.zeros((9, 3)), training=True)):
        assert np.abs(seen).tolist() == [1, 1, 8]


class Screen(Counter):
    observation_space = spaces.Box(0, 255, (64, 64, 3), np.uint8)

    def look(self):
        return np.arange(64, dtype=np.uint8).repeat(64 * 3).reshape(64, 64, 3)


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.trial)])
def test_it_reaches_the_stages_that_run_in_workers(start):
    env = make(
        Screen, "connectors.crop={shape:[1,1],corner:[1,0]}", start_method=start, autoreset="same_step", **BLOCKS
    )
    assert env.env.runs_stages_ahead and (env.reset()[0] == 1).all()
    env.step(FOUR), env.step(FOUR)
    update(env, "connectors.crop.corner=[7,0]")
    observations, *_, info = env.step(FOUR)
    assert (observations == 7).all() and (info["final_obs"][0] == 7).all()
    env.close()


def test_wrappers_take_new_values():
    env = envfactory.make(
        "env=Pendulum-v1",
        "wrappers.randomize.attributes.g=[1,1]",
        "wrappers.sticky_actions.probability=0",
        "wrappers.frame_skip.skip=2",
    )
    env.reset(), env.step([1])
    update(
        env,
        "wrappers.randomize={attributes:{g:[2,2]},relative:true}",
        "wrappers.sticky_actions.probability=1",
        "wrappers.frame_skip.skip=150",
    )
    assert env.spec.max_episode_steps == 2 and env.unwrapped.g == 1  # until the next episode
    assert not env.step([-1])[3] and env.unwrapped.last_u == 1 and env.step([-1])[3]
    assert env.reset()[1]["randomize"] == {"g": 20}


def test_weights_of_rewards():
    env = envfactory.make(
        listed([[0]] * 3, [[1, 2], [1, 2]]), "wrappers.scalarize.weights=[1,1]", "rewards.scale.factor=1"
    )
    env.reset(), update(env, "wrappers.scalarize.weights=[1,0]", "rewards.scale.factor=5")
    assert env.step(0)[1] == 5
    with pytest.raises(ConfigError, match="weights has length 1, but the reward has length 2"):
        update(env, "wrappers.scalarize.weights=[1]")


def test_the_bounds_of_actions():
    env = envfactory.make("env=Pendulum-v1", "actions.scale.factor=1")
    env.reset(), update(env, "actions.scale.factor=0.25"), env.step([2])
    assert env.unwrapped.last_u == 0.5 and env.pipeline.action_space == spaces.Box(-2, 2, (1,))
    with pytest.raises(ConfigError, match=r"actions\.scale\.factor would change the action space"):
        update(env, "actions.scale.factor=2")


REFUSED = {
    "connectors.frame_stack.size=3": r"connectors\.frame_stack\.size.* would change the shape",
    "connectors.delay.steps=2": r"shape of the state of connectors\.delay",
    "connectors.scale.factor=2": "would change the observation space",
    "connectors.scale.fatcor=2": "fatcor",
    "connectors.noise.std=1": r"connectors would be \[scale,frame_stack,delay,noise\]",
    "~connectors.delay": "connectors would be",
    "connectors.delay.when=training": r"connectors\.delay\.when can't",
    "wrappers.theirs.max_reward=3": r"wrappers\.theirs\.max_reward can't",
    "wrappers.theirs.min_reward=0": r"wrappers\.theirs\.min_reward can't",
    "wrappers.randomize.attributes.length=[1,2]": r"attributes\.length can't be added",
    "wrappers.randomize.observe=more": r"wrappers\.randomize\.observe can't",
    "rewards.add_info.weights.other=1": "in info",
    "rewards.add_info.default=1": "what a skip sums",
    "env_kwargs.length=3": "env_kwargs can't change",
    "seed=1": "seed can't change",
}


def test_a_refused_update_changes_nothing():
    more = (
        "connectors.delay.steps=1",
        "wrappers.theirs={_target_:gymnasium.wrappers.ClipReward,max_reward:1}",
        "wrappers.randomize.attributes.start=[1,1]",
        "rewards.add_info={weights:{cost:1},default:0}",
    )
    plain, env = (make(Counter, *SCALED, *more, num_envs=4, seed=seed, silence="same_seed") for seed in (0, 0))
    plain.reset(), env.reset()
    for override, message in REFUSED.items():
        with pytest.raises(ConfigError, match=message):
            update(env, *HALVED, override)
    for _ in range(3):
        np.testing.assert_equal(env.step(FOUR), plain.step(FOUR))
    assert_same_state(env, plain)


def test_a_limit_past_the_simulators_own_is_refused():
    env = envfactory.make("env=Pendulum-v1", "env_kwargs.max_episode_steps=9", "wrappers.time_limit.steps=5")
    update(env, "wrappers.time_limit.steps=9")
    with pytest.raises(ConfigError, match="ends it by itself after 9"):
        update(env, "wrappers.time_limit.steps=10")


def test_objects_in_the_config_are_no_change():
    theirs = {"_target_": "gymnasium.wrappers.TransformReward", "func": np.vectorize(abs)}
    env = make(Counter, "rewards.scale.factor=1", wrappers={"theirs": theirs})
    env.reset(), update(env, "rewards.scale.factor=2")
    assert env.step(0)[1] == 2


def test_evaluation_envs_follow_but_for_their_own_values():
    env = make(Counter, *SCALED)
    earlier, longer = envfactory.make_eval(env), envfactory.make_eval(env, "wrappers.time_limit.steps=7")
    envfactory.make_eval(env, "num_envs=1", "backend=async").close()
    update(gym.wrappers.RecordEpisodeStatistics(env), *HALVED)
    later = envfactory.make_eval(env)
    assert later.observation_space == env.observation_space
    for one, ends in ((earlier, True), (later, True), (longer, False)):
        one.reset(), one.step(0)
        observation, _, _, truncated, _ = one.step(0)
        assert observation.tolist() == [0.5, 1] and truncated == ends
    update(later, "wrappers.time_limit.steps=1")
    update(env, "connectors.scale.factor=1", "wrappers.time_limit.steps=9")
    later.reset()
    observation, _, _, truncated, _ = later.step(0)
    assert observation.tolist() == [0, 1] and truncated
    with pytest.raises(ConfigError, match="Update the training env"):
        update(later, "connectors.scale.factor=0.5")


@pytest.mark.parametrize("layout", [SYNC, pytest.param(BLOCKS, marks=pytest.mark.trial)], ids=["sync", "async"])
def test_a_state_dict_has_the_values_of_its_moment(layout):
    env, other = (make(Counter, *SCALED, **layout) for _ in range(2))
    env.reset(), other.reset()
    before = env.pipeline.state_dict()
    update(env, *HALVED)
    other.pipeline.load_state_dict(env.pipeline.state_dict())
    env.pipeline.load_state_dict(before | {"version": np.array(2)})  # which differs only in having no updates
    for one, last, ends in ((other, 1, True), (env, 2, False)):
        observations, _, _, truncated, _ = [one.step(FOUR) for _ in range(2)][1]
        assert (observations[:, 1] == last).all() and (truncated == ends).all()
        one.close()


def test_a_saved_pipeline_has_the_new_values(tmp_path):
    env, path = make(Counter, *SCALED), tmp_path / "pipeline.safetensors"
    update(env, *HALVED)
    for _ in range(2):  # a restored env saves them in its turn
        env.pipeline.save(path)
        assert envfactory.Pipeline.load(path).reset([4]).tolist() == [2, 2]
        env = make(Counter, *SCALED, restore=str(path))
        env.reset(), env.step(0)
        observation, _, _, truncated, _ = env.step(0)
        assert observation.tolist() == [0.5, 1] and truncated
    longer = make(Counter, *SCALED, "wrappers.time_limit.steps=7", restore=str(path))
    longer.reset()
    assert not any(longer.step(0)[3] for _ in range(6))


def test_a_copy_has_the_values_and_goes_its_own_way():
    env = make(Counter, *SCALED)
    env.reset(), update(env, "connectors.scale.factor=0.5")
    for other in (copy.deepcopy(env), pickle.loads(pickle.dumps(env))):
        assert other.step(0)[0][1] == 0.5
        update(other, "connectors.scale.factor=0.25", "wrappers.time_limit.steps=2")
        observation, _, _, truncated, _ = other.step(0)
        assert observation[1] == 0.5 and truncated
    assert env.step(0)[0][1] == 0.5


def test_a_functional_form_keeps_the_values_that_it_was_taken_with():
    env = make(Counter, *SCALED)
    earlier = env.pipeline.functional()
    state = earlier.init(1)
    update(env, *HALVED)
    for f, expected in ((earlier, 4), (env.pipeline.functional(), 2)):
        assert (f.observe(state, np.float32([[4]]), np.zeros(1), np.ones(1, bool))[1] == expected).all()


def test_a_batched_simulator_that_was_wrapped():
    env = envfactory.wrap(gym.make_vec("CartPole-v1", 2), "rewards.scale.factor=1")
    env.reset(), update(env, "rewards.scale.factor=3")
    assert env.step(np.zeros(2, int))[1].tolist() == [3, 3]


@pytest.mark.parametrize("backend", ["native", pytest.param("envpool", marks=pytest.mark.trial)])
def test_a_simulators_own_vector_env_takes_a_new_limit(backend):
    env = envfactory.make("env=CartPole-v1", "num_envs=4", f"backend={backend}", "wrappers.time_limit.steps=50")
    env.reset(), update(env, "wrappers.time_limit.steps=3")
    assert [env.step(FOUR)[3].all() for _ in range(3)] == [False, False, True]
    env.close()


@pytest.mark.trial
def test_atari_in_its_own_vector_env():
    config = "atari", "num_envs=2", "backend=native", "connectors.crop={shape:[9,9],before:frame_stack}"
    env, made_so = envfactory.make(*config), envfactory.make(*config, "connectors.crop.corner=[20,0]")
    with pytest.raises(ConfigError, match=r"wrappers\.noop_reset can't change on this backend"):
        update(env, "wrappers.noop_reset.max_noops=3")
    env.reset(), update(env, "connectors.crop.corner=[20,0]")
    np.testing.assert_array_equal(env.reset(seed=0)[0], made_so.reset(seed=0)[0])
    env.close(), made_so.close()


@pytest.mark.trial
def test_it_reaches_through_stable_baselines3s_wrappers():
    from stable_baselines3.common.vec_env import VecMonitor

    env = VecMonitor(envfactory.to_sb3(make(Counter, *SCALED, autoreset="same_step", **SYNC)))
    env.reset(), update(env, *HALVED), env.step(FOUR)
    *_, done, infos = env.step(FOUR)
    assert done.all() and infos[0]["terminal_observation"].tolist() == [0.5, 1]


@pytest.mark.trial
def test_an_export_has_the_new_values(tmp_path):
    import onnxruntime

    env = make(Counter, "connectors.scale.factor=1")
    update(env, "connectors.scale.factor=0.5")
    session = onnxruntime.InferenceSession(env.pipeline.export(tmp_path)[0])
    feed = {one.name: np.ones(1, bool) if one.name == "first" else np.float32([[4]]) for one in session.get_inputs()}
    assert session.run(None, feed)[0].item() == 2


def telling(observation):
    return np.float32([1, 1]) * np.abs(observation).max()


@pytest.mark.trial
def test_it_reaches_what_an_opponent_in_a_worker_sees():
    opponent = f"wrappers.opponent={{agent:{AGENTS[0]},policy:'{__name__}:telling'}}"
    env = envfactory.make(
        "env=tapes:ParallelTapes", opponent, "connectors.scale.factor=1", "num_envs=1", "backend=async"
    )
    update(env, "connectors.scale.factor=0")
    env.reset(), env.step(np.zeros((1, 2)))
    [sent] = env.unwrapped.apply(lambda one: [*layers(one)][-1].players[AGENTS[1]].received)
    assert [np.ravel(actions).tolist() for actions in sent.values()] == [[0, 0]]
    env.close()


def test_a_record_goes_on_with_the_latest_values(tmp_path):
    env = make(Counter, *SCALED, record=str(tmp_path))
    env.reset(), update(env, *HALVED), env.step(0), env.step(0), env.close()
    env = make(Counter, *SCALED, record=str(tmp_path), restore=str(tmp_path / "pipeline.safetensors"))
    env.reset(), env.step(0)
    assert env.step(0)[3] and "steps: 50" in (tmp_path / "config.yaml").read_text()
    env.close()


def test_an_update_survives_a_file_that_is_loaded_and_saved_again():
    config = "env=Pendulum-v1", "rewards.scale.factor=1"
    update(env := envfactory.make(*config), "rewards.scale.factor=3")
    env.pipeline.save("first.safetensors")
    loaded = envfactory.Pipeline.load("first.safetensors")
    loaded.load_state_dict(loaded.state_dict())
    loaded.save("second.safetensors")
    restored = envfactory.make(*config, "restore=second.safetensors").pipeline
    restored.reset([1, 0, 0])
    assert restored.step([1, 0, 0], 2.0)[1] == 6


def test_a_state_dict_fits_a_config_that_has_its_values_written_in():
    env, written = make(Counter, *SCALED), make(Counter, *SCALED, *HALVED)
    env.reset(), written.reset(), update(env, *HALVED), env.step(0)
    written.pipeline.load_state_dict(state := env.pipeline.state_dict())
    observation, _, _, truncated, _ = written.step(0)
    assert observation.tolist() == [0.5, 0.5] and truncated
    with pytest.raises(ConfigError, match="other stacks"):
        make(Counter, *SCALED, "connectors.scale.factor=0.25").pipeline.load_state_dict(state)


def test_a_prior_is_part_of_the_statistics_and_stays():
    with pytest.raises(ConfigError, match="prior_count would change the prior"):
        update(make(Counter, "filters=mean_std"), "filters.mean_std.prior_count=5")
