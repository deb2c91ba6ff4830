"""What Gymnasium, Minari and TorchRL ask of an env: its spec, its autoreset mode, and room for their own recorders."""

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from tools import assert_same

import envfactory

PENDULUM, STILL = "env=Pendulum-v1", np.zeros(1, np.float32)
NORMALIZED = PENDULUM, "filters=mean_std", "rewards=normalize"


def play(env):
    env.reset()
    while not any((step := env.step(STILL))[2:4]):
        pass
    return step


@pytest.mark.parametrize("wrappers", [[], ["wrappers.time_limit.steps=60", "wrappers.frame_skip.skip=2"]])
@pytest.mark.parametrize("steps", [None, 7, 300])
def test_max_episode_steps_holds_and_the_stages_see_it(wrappers, steps):
    spec = envfactory.make(PENDULUM, "connectors.time_aware={}", *wrappers).spec
    env, expected = gym.make(EnvSpec.from_json(spec.to_json()), steps), steps or (30 if wrappers else 200)
    observation, *_, info = play(env)
    assert info["episode"]["l"] == env.spec.max_episode_steps == observation[-1] == expected
    assert play(gym.make(env.spec))[4]["episode"]["l"] == expected


def test_a_limit_of_minus_one_is_none():
    env = gym.make(envfactory.make(PENDULUM).spec, max_episode_steps=-1)
    env.reset()
    assert not any(env.step(STILL)[3] for _ in range(300))


def test_a_spec_makes_the_same_env_and_takes_its_arguments():
    config = *NORMALIZED, "seed=78", "per_env=[{env_kwargs:{g:1}},{env_kwargs:{g:20}}]"
    with envfactory.copies(2, *config)[1]() as env, gym.make(env.spec, render_mode="rgb_array") as again:
        assert_same(play(again), play(env))
        assert (again.render_mode, again.unwrapped.g) == ("rgb_array", 20)


def test_wrappers_round_our_env_are_made_again():
    env = gym.make(gym.wrappers.ClipReward(envfactory.make(PENDULUM), -0.001, 0).spec)
    assert play(env)[1] == -0.001


def test_a_spec_of_the_first_release_still_makes_its_env():
    arguments = {"config": {"env": "Pendulum-v1", "env_kwargs": {}, "connectors": "stacked"}}
    spec = EnvSpec("Pendulum-v1", "envfactory.factory:make_from_spec", max_episode_steps=200, kwargs=arguments)
    assert play(gym.make(spec))[0].shape == (4, 3)


@pytest.mark.filterwarnings("error:same_seed")
@pytest.mark.parametrize("seed", [79, "null"])
@pytest.mark.parametrize("mode", [None, "sync", "async"])
def test_make_vec_gives_distinct_envs(mode, seed):
    envs = gym.make_vec(envfactory.make(PENDULUM, f"seed={seed}").spec, 3, mode)
    assert len(np.unique(envs.reset()[0][:, 0])) == 3
    envs.close()


@pytest.mark.parametrize("backend", ["sync", "native"])
def test_a_vector_envs_spec_keeps_its_stages(backend):
    envs = envfactory.make("env=CartPole-v1", "connectors=stacked", "num_envs=3", "seed=80", f"backend={backend}")
    assert_same(gym.make_vec(envs.spec).reset()[0], envs.reset()[0])
    assert gym.make(envs.spec).reset()[0].shape == (4, 4)
    short = gym.make_vec(envs.spec, max_episode_steps=2)
    short.reset()
    assert [short.step([0, 1, 0])[3].all() for _ in range(2)] == [False, True]


def stored(env):
    return EnvSpec.from_json(env.spec.to_json())


def test_an_evaluation_env_stays_one_and_keeps_the_statistics():
    training = envfactory.make(*NORMALIZED, "connectors.noise.std=1")
    play(training)
    evaluation = envfactory.make_eval(training, "seed=81")
    assert_same(play(gym.make(stored(evaluation))), play(evaluation))


@pytest.mark.parametrize("steps", [None, 7])
def test_a_spec_carries_the_statistics_and_they_go_on_from_there(steps):
    env = envfactory.make(*NORMALIZED)
    play(env)
    again = gym.make(stored(env), steps)
    assert_same(again.pipeline.statistics(), env.pipeline.statistics())
    again.reset()
    assert [one.pipeline.statistics()["filters.mean_std"]["count"] for one in (env, again)] == [201, 202]
    assert gym.make(stored(env), statistics=None).pipeline.statistics()["filters.mean_std"]["count"] == 0


def test_a_vector_envs_spec_carries_them_too():
    envs = envfactory.make(*NORMALIZED, "num_envs=2")
    envs.reset()
    assert_same(gym.make_vec(envs.spec).pipeline.statistics(), envs.pipeline.statistics())


class Nested(gym.Env):
    action_space = gym.spaces.Discrete(2)

    def __init__(self, width=2):
        line = gym.spaces.Box(-1, 1, (width,))
        self.observation_space = gym.spaces.Dict({3: gym.spaces.Tuple([self.action_space, line]), 4: line})

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}


def test_the_statistics_of_a_nest_survive_json(monkeypatch):
    monkeypatch.setitem(gym.registry, "Nested-v0", EnvSpec("Nested-v0", Nested))
    env = envfactory.make("env=Nested-v0", "filters=mean_std")
    env.reset(), env.reset()
    assert_same(gym.make(stored(env)).pipeline.statistics(), env.pipeline.statistics())
    with pytest.raises(envfactory.ConfigError, match=r"statistics=None.*shapes"):
        gym.make(stored(env), width=3)


def test_a_frozen_envs_spec_stays_frozen_and_needs_no_file(tmp_path):
    env, path = envfactory.make(*NORMALIZED), tmp_path / "pipeline.safetensors"
    play(env)
    env.pipeline.save(path)
    spec = stored(envfactory.make(*NORMALIZED, f"restore={path}", "frozen=true"))
    expected = env.pipeline.statistics()
    made = [gym.make(env.spec, frozen=True)]
    play(env)
    made.append(gym.make(env.spec, restore=str(path), frozen=True))
    path.unlink()
    for again in [*made, gym.make(spec), gym.make(gym.make(spec).spec)]:
        play(again)
        assert_same(again.pipeline.statistics(), expected)


def test_a_spec_of_version_1_opens_and_says_what_it_left_out():
    config = {"env": "Pendulum-v1", "env_kwargs": {}, "filters": {"mean_std": {}}, "silence": ["stale_buffer"]}
    spec = envfactory.make(PENDULUM).spec
    spec.kwargs = {"config": config, "index": 0, "evaluation": False, "lost_statistics": ["filters.mean_std"]}
    with pytest.warns(UserWarning, match=r"without what filters\.mean_std learnt.*restore="):
        env = gym.make(spec)
    play(env)
    env.pipeline.save("pipeline.safetensors")
    assert_same(gym.make(spec, restore="pipeline.safetensors").pipeline.statistics(), env.pipeline.statistics())


def test_a_newer_spec_is_refused():
    with pytest.raises(envfactory.ConfigError, match="Upgrade envfactory"):
        gym.make(envfactory.make(PENDULUM).spec, spec_version=3)


@pytest.mark.parametrize("env", [PENDULUM, "env=tapes:ParallelTapes"])
@pytest.mark.parametrize("mode", gym.vector.AutoresetMode)
def test_a_vector_env_says_its_autoreset_mode(env, mode):
    assert envfactory.make(env, "num_envs=2", f"autoreset={mode.name.lower()}").autoreset_mode is mode


def reports(info):
    """The names under which an info, however nested, has an episode's report."""
    nested = {key: value for key, value in info.items() if isinstance(value, dict)}
    return {name for key, value in nested.items() for name in ({key} if "r" in value else reports(value))}


@pytest.mark.parametrize("key", ["game", "null"])
@pytest.mark.parametrize("form", ["num_envs=null", "num_envs=2", "num_envs=2 autoreset=same_step"])
@pytest.mark.parametrize("tape", ["Tape", "ParallelTapes"])
def test_episode_key(tape, form, key):
    env = envfactory.make(f"env=tapes:{tape}", "env_kwargs.lengths=[1]", f"episode_key={key}", *form.split())
    env.reset()
    space = env.action_space
    actions = {agent: space(agent).sample() for agent in env.agents} if callable(space) else space.sample()
    assert reports(env.step(actions)[4]) == {key} - {"null"}


@pytest.mark.parametrize("key", ["game", "null"])
def test_episode_key_in_turns(key):
    env, found = envfactory.make("env=tapes:TurnTapes", f"episode_key={key}"), set()
    env.reset()
    for agent in env.agent_iter():
        found |= reports(env.infos)
        env.step(None if any(env.last()[2:4]) else env.action_space(agent).sample())
    assert found == {key} - {"null"}


def test_episode_key_leaves_our_other_entries_alone():
    with pytest.raises(envfactory.ConfigError, match="episode_key is filler"):
        envfactory.make(PENDULUM, "episode_key=filler")


def test_gymnasiums_recorder_stands_outside_ours():
    info = play(gym.wrappers.RecordEpisodeStatistics(envfactory.make(PENDULUM, "episode_key=raw", "rewards=sign")))[4]
    assert info["episode"]["r"] == -200 > info["raw"]["r"]


@pytest.mark.filterwarnings("ignore")
def test_minari_records_infos_and_recovers_the_env(monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    collector = minari.DataCollector(
        envfactory.make(PENDULUM, "connectors=stacked", "episode_key=null"), record_infos=True
    )
    play(collector)
    dataset = collector.create_dataset("pendulum/still-v0")
    assert dataset[0].observations.shape == (201, *dataset.recover_environment().reset()[0].shape)


@pytest.mark.filterwarnings("ignore")
def test_a_minari_dataset_keeps_the_statistics_that_it_was_recorded_with(monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    training = envfactory.make(*NORMALIZED)
    play(training)
    collector = minari.DataCollector(envfactory.make_eval(training))
    play(collector)
    collector.create_dataset("pendulum/normalized-v0")
    dataset = minari.load_dataset("pendulum/normalized-v0")
    [about] = dataset.storage.get_episode_metadata([0])
    assert_same(dataset.recover_environment().reset(seed=int(about["seed"]))[0], dataset[0].observations[0])


@pytest.mark.trial
@pytest.mark.parametrize("mode", ["disabled", "same_step"])
def test_torchrl_keeps_the_episodes_of_a_vector_env_apart(mode):
    from torchrl.envs import GymWrapper

    config = PENDULUM, "num_envs=2", "wrappers.time_limit.steps=3", "connectors.time_aware={}", f"autoreset={mode}"
    steps = GymWrapper(envfactory.make(*config, "episode_key=null")).rollout(7, break_when_any_done=False)
    assert steps["next", "truncated"][0, :, 0].tolist() == [False, False, True] * 2 + [False]
    now, then = steps["observation"][0, :, -1].tolist(), steps["next", "observation"][0, :, -1].tolist()
    assert now[:3] == now[3:6] and then[:2] == now[1:3] and then[2] not in now


def test_a_stored_spec_that_unsquashes_unbounded_actions_still_opens():
    unbounded = {"_target_": "gymnasium.wrappers.ClipAction"}
    spec = envfactory.make({"env": "Pendulum-v1", "wrappers": {"unbounded": unbounded}}).spec
    spec.kwargs["config"]["actions"] = {"unsquash": {}}
    assert gym.make(spec).get_wrapper_attr("pipeline").action([7]).tolist() == [7]
