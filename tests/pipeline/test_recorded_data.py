import gc
import weakref
from functools import partial

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
import tree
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
        ({"observations": np.zeros((4, 4))}, "2 steps has 3 raw observations"),
        ({"observations": None}, "lacks observations"),
        ({"actions": 1}, "an entry for each step"),
        ({"next_observations": np.ones((2, 4))}, r"next_observations\[0\] is not observations\[1\]"),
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


@pytest.mark.parametrize("axes", [(), (5,), (2, 5), (0, 3)])
def test_normalize_takes_observations_alone_under_any_leading_axes(axes):
    space = gym.spaces.Dict({"arm": gym.spaces.Box(-9, 9, (2,)), "mode": gym.spaces.Discrete(2)})
    pipeline = envfactory.Pipeline.from_config({"connectors": ["flatten"], "rewards": ["sign"]}, space, space["mode"])
    raw = {"arm": np.random.default_rng(0).random((*axes, 2), np.float32), "mode": np.ones(axes, int)}
    expected = np.concatenate([raw["arm"], np.broadcast_to(np.float32([0, 1]), (*axes, 2))], axis=-1)
    assert_same(pipeline.normalize(raw), expected)
    assert_same(pipeline.normalize(raw, np.full(axes, 3)), (expected, np.ones(axes)))
    with pytest.raises(DataError, match="shape"):
        pipeline.normalize(raw | {"arm": np.zeros((*axes, 3))})


HISTORY = "connectors.previous={}", "connectors.frame_stack.size=3", "connectors.time_aware={}"
STACKS = pytest.mark.parametrize("stages", [(), HISTORY], ids=["stateless", "history"])


def played(*stages):
    """A frozen pipeline, and D4RL's arrays of three episodes: raw, and as the live env showed them."""
    costs = "wrappers.costs._target_=test_recorded_data.Costs", "rewards.add_info.weights.cost=2"
    env = envfactory.make("mujoco", "env=CartPole-v1", "seed=0", "raw_info=true", *costs, *stages)
    env.reset()
    env.step(0)
    env.pipeline.freeze()
    raw, shown, random = [], [], np.random.default_rng(0)
    for _ in range(3):
        (seen, info), over = env.reset(), False
        while not over:
            following, reward, over, _, later = env.step(action := random.integers(2))
            raw.append((info["raw_obs"], later["raw_obs"], action, later["raw_reward"], over, False, later["cost"]))
            shown.append((seen, following, action, reward, over, False, later["cost"]))
            seen, info = following, later
    names = "observations", "next_observations", "actions", "rewards", "terminals", "timeouts", "infos/cost"
    return env.pipeline, *(dict(zip(names, map(np.array, zip(*x, strict=True)), strict=True)) for x in (raw, shown))


class Costs(gym.Wrapper):
    def step(self, action):
        observation, *rest, _ = self.env.step(action)
        return observation, *rest, {"cost": float(observation[0])}


def without(data, *names):
    return {name: values for name, values in data.items() if name not in names}


def piece(data, start, stop):
    return {name: values[start:stop] for name, values in data.items()}


@STACKS
@pytest.mark.parametrize("lacking", [(), ("next_observations",)])
def test_flat_arrays_and_any_piece_of_them_become_what_the_live_env_showed(stages, lacking):
    pipeline, *both = played(*stages)
    raw, shown = (without(data, *lacking) for data in both)
    assert_same(pipeline.transform(raw, wrapped=True), shown)
    for start in range(len(raw["rewards"]) + 1):
        seen = pipeline.transform(piece(raw, start, start + 4), wrapped=True, before=piece(raw, 0, start))
        assert_same(seen, piece(shown, start, start + 4))


@STACKS
def test_fitting_flat_arrays_is_fitting_their_episodes(stages):
    (one, raw, _), (other, _, _) = played(*stages), played(*stages)
    one.fit(raw, wrapped=True)
    stops = np.flatnonzero(raw["terminals"]) + 1
    for start, stop in zip([0, *stops], stops, strict=False):
        part = piece(raw, start, stop)
        whole = np.concatenate([part["observations"][:1], part["next_observations"]])
        infos = {"cost": [np.nan, *part["infos/cost"]]}  # as Minari has them
        other.fit(without(part, "infos/cost") | {"observations": whole, "infos": infos}, wrapped=True)
    tree.map_structure(partial(np.testing.assert_allclose, atol=1e-6), one.statistics(), other.statistics())


def test_an_episode_may_lack_its_last_observation_its_rewards_and_its_actions():
    pipeline = cartpole("connectors=stacked", "filters=mean_std", "rewards=normalize")
    observations = np.arange(20, dtype=np.float32).reshape(5, 4)
    pipeline.fit({"observations": observations})
    seen = pipeline.transform({"observations": observations})
    assert list(seen) == ["observations"] and seen["observations"].shape == (5, 4, 4)
    short = pipeline.transform({"observations": observations[:4], "actions": [0] * 4, "truncations": [0, 0, 0, 1]})
    assert_same(short["observations"], seen["observations"][:4])
    whole = pipeline.transform({"observations": observations, "next_observations": observations[1:]})
    assert_same(whole["next_observations"], seen["observations"][1:])
    with pytest.raises(ConfigError, match=r"rewards\.normalize has none yet"):
        pipeline.transform({"observations": observations, "rewards": np.ones(5)})


def test_a_d4rl_file_is_read_as_it_is():
    pipeline, raw, shown = played(*HISTORY)
    with h5py.File("data.hdf5", "w") as file:
        file.update(raw)
        assert_same(pipeline.transform(file, wrapped=True)["rewards"], shown["rewards"])


def test_what_flat_arrays_lack_is_named():
    pipeline, raw, _ = played(*HISTORY)
    for lacking, message in [
        (["rewards"], "connectors.previous shows the last of the rewards"),
        (["actions"], "connectors.previous shows the last of the actions"),
        (["infos/cost"], "rewards.add_info needs cost"),
        (["terminals"], "connectors.previous needs steps in order"),
    ]:
        with pytest.raises(ValueError, match=message):
            pipeline.transform(without(raw, *lacking), wrapped=True)
    with pytest.raises(DataError, match="which before lacks"):
        pipeline.transform(raw, wrapped=True, before={"observations": raw["observations"]})


def test_dicts_by_agent_become_what_the_live_env_showed():
    stages = "filters.agent_id={}", "rewards.team.agents=[agent_*]", "rewards.scale.factor=2", "connectors=stacked"
    env = envfactory.make("mpe", "env=mpe/simple_adversary-v3", "state_filters=mean_std", "raw_info=true", *stages)
    env.reset()
    env.pipeline.freeze()
    (first, infos), agents, states = env.reset(), env.possible_agents, [(env.unwrapped.state(), env.state())]
    steps = []
    for move in 1, 2, 3:
        steps.append(env.step(dict.fromkeys(agents, move)))
        states.append((env.unwrapped.state(), env.state()))
    raw = {
        agent: {
            "observations": [infos[agent]["raw_obs"], *(step[4][agent]["raw_obs"] for step in steps)],
            "rewards": [step[4][agent]["raw_reward"] for step in steps],
        }
        for agent in agents
    }
    shown = {
        agent: {
            "observations": np.array([first[agent], *(step[0][agent] for step in steps)]),
            "rewards": np.array([step[1][agent] for step in steps]),
        }
        for agent in agents
    }
    raw_state, state = ({"state": {"observations": np.array(x)}} for x in zip(*states, strict=True))
    assert_same(env.pipeline.transform(raw | raw_state), shown | state)

    def by_field(data):
        return {name: {agent: data[agent][name] for agent in agents} for name in data["agent_0"]} | {"done": [0, 0, 1]}

    assert_same(env.pipeline.transform(by_field(raw)), by_field(shown))
    with pytest.raises(ConfigError, match=r"rewards\.team needs the rewards of agent_0, agent_1"):
        env.pipeline["agent_0"].transform(raw["agent_0"])
    with pytest.raises(DataError, match="come or go apart"):
        env.pipeline.transform(raw | {"agent_1": piece(raw["agent_1"], 0, 2)})
    with pytest.raises(DataError, match="Did you mean agent_1"):
        env.pipeline.transform(raw | {"agent1": {}})
