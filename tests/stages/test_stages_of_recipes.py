"""The numbers of the stages for noise, delays, shaping and teams, worked out by hand."""

import drivers
import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv
from scipy import stats
from tapes import AGENTS, Tape

import envfactory
from envfactory import ConfigError, DataError, Pipeline

LINE, PAIR = spaces.Box(-np.inf, np.inf, (1,)), spaces.Box(np.float32([-4, 1]), np.float32([4, 3]))
GRID = spaces.Box(0, 99, (3, 4), np.uint8)


@pytest.mark.parametrize(
    ("stage", "space", "raw", "expected"),
    [
        ({"scale": {"factor": [2, -1], "offset": 1}}, PAIR, [3, 2], [7, -1]),
        ({"symlog": {}}, PAIR, [1 - np.e, np.e - 1], [-1, 1]),
        ({"crop": {"shape": [1, 2]}}, GRID, np.arange(12).reshape(3, 4), [[5, 6]]),
        ({"crop": {"shape": [2, 1], "corner": [1, 3]}}, GRID, np.arange(12).reshape(3, 4), [[7], [11]]),
        ({"reshape": {"shape": [-1, 6]}}, GRID, np.arange(12).reshape(3, 4), np.arange(12).reshape(2, 6)),
    ],
)
def test_observation_stages(stage, space, raw, expected):
    np.testing.assert_allclose(Pipeline.from_config({"filters": stage}, space, LINE).reset(raw), expected, rtol=1e-6)


def test_a_dilated_stack():
    pipeline = Pipeline.from_config({"filters": {"frame_stack": {"size": 3, "dilation": 2, "axis": 0}}}, LINE, LINE)
    pipeline.reset([0])
    assert [pipeline.step([time])[0].tolist() for time in range(1, 6)][-3:] == [[0, 1, 3], [0, 2, 4], [1, 3, 5]]


def test_previous_beside_an_image():
    pipeline = Pipeline.from_config({"filters": {"previous": {"flatten": False}}}, GRID, spaces.Discrete(2))
    pipeline.reset(np.ones((3, 4))), pipeline.action(1)
    seen = pipeline.step(np.ones((3, 4)), 5)[0]
    assert (seen["obs"].shape, seen["previous_action"].tolist(), seen["previous_reward"]) == ((3, 4), [0, 1], 5)


def batches(stages, observations, rows=2000):
    f = Pipeline.from_config({"filters": stages}, spaces.Box(-np.inf, np.inf, (2,)), LINE).functional()
    state = f.init(rows, seed=0)
    for raw in observations:
        state, seen, _ = f.observe(state, np.full((rows, 2), raw), np.zeros(rows), np.full(rows, raw == 0))
        yield seen


def test_noise_has_its_distribution_and_is_independent():
    one, other = batches({"noise": {"std": [2, 0], "uniform": [0, 3]}}, [0, 0])
    assert stats.kstest(one[:, 0], stats.norm(0, 2).cdf).pvalue > 0.01
    assert stats.kstest(one[:, 1], stats.uniform(-3, 6).cdf).pvalue > 0.01
    series = [*one.T, *other.T, np.roll(one[:, 0], 1)]
    assert np.abs(np.corrcoef(series) - np.eye(5)).max() < 0.08


@pytest.mark.parametrize(("padding", "expected", "low"), [("zero", [0, 0, 2, 3], 0), ("reset", [2, 2, 2, 3], 2)])
def test_what_a_delay_shows_before_the_first_observation_arrives(padding, expected, low):
    pipeline = Pipeline.from_config({"filters": {"delay": {"steps": 2, "padding": padding}}}, spaces.Box(2, 9), LINE)
    for _ in range(2):
        seen = [pipeline.reset([2]), *(pipeline.step([value])[0] for value in (3, 4, 5))]
        assert np.ravel(seen).tolist() == expected
    assert pipeline.observation_space.low == low


def test_the_delay_of_sim2real_leaves_the_statistics_alone():
    def deviation_of_height(*overrides):
        env = envfactory.make("sim2real", "num_envs=4", "seed=0", *overrides)
        env.reset(), env.action_space.seed(0)
        for _ in range(100):
            env.step(env.action_space.sample())
        return np.sqrt(env.pipeline.statistics()["filters.mean_std"]["var"][0])

    assert deviation_of_height() == pytest.approx(deviation_of_height("connectors.delay.enabled=false"), rel=0.3)


def test_a_delay_has_the_fingerprint_that_it_had_before_it_gained_padding():
    def fingerprint(*overrides):
        env = envfactory.make("env=Pendulum-v1", "connectors.delay.steps=2", "actions.delay.steps=1", *overrides)
        return env.pipeline.state_dict()["pipeline"].tobytes().hex()

    assert fingerprint() == "94428b6da85a8c20656c4243d88212fe"  # from version 0.1.0
    assert fingerprint("connectors.delay.padding=reset") != fingerprint()


def test_a_lag_is_drawn_evenly_for_each_row_and_episode():
    times = [0, 1, 2, 3, 4, 5] * 2
    seen = batches({"delay": {"steps": 1, "max_steps": 3}}, times)
    lags = np.array([time - batch[:, 0] for time, batch in zip(times, seen, strict=True)], int)
    assert (lags[3:6] == lags[3]).all() and 0.25 < np.mean(lags[5] == lags[11]) < 0.42
    assert lags[5].min() == 1 and stats.chisquare(np.bincount(lags[5])[1:]).pvalue > 0.01


@pytest.mark.parametrize(
    ("stage", "given", "sent"),
    [
        ({"scale": {"factor": [2, -1], "offset": [0, 2]}}, [[1, 1]], [[2, 1]]),
        ({"smooth": {"rate": 0.5}}, [[4, 3], [0, 1], [0, 1]], [[4, 3], [2, 2], [1, 1.5]]),
        ({"delay": {"steps": 2}}, [[4, 3], [2, 2], [1, 1]], [[0, 1], [0, 1], [4, 3]]),
        ({"discretize": {"bins": [5, 3]}}, [[0, 0], [1, 1], [4, 2]], [[-4, 1], [-2, 2], [4, 3]]),
    ],
)
def test_action_stages_start_again_with_each_episode(stage, given, sent):
    pipeline = Pipeline.from_config({"actions": stage}, LINE, PAIR)
    for _ in range(2):
        pipeline.reset([0])
        assert [pipeline.action(action).tolist() for action in given] == sent
    assert pipeline.action_space.contains(np.array(given[0], pipeline.action_space.dtype))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("filters.scale.factor=[1,2]", "factor has 2 numbers, but the last axis has 3. Give 3"),
        ("filters.noise.std=[1,2]", "std has 2 numbers"),
        ("actions.discretize.bins=[2,2]", "bins has 2 numbers"),
        ("actions.scale.factor=0", "factor has a 0"),
        ("filters.reshape.shape=[2,2]", "there are 3 numbers"),
        ("filters.delay={steps:3,max_steps:1}", "below steps"),
        ("filters.crop.shape=[2,2]", "needs an image"),
        ("rewards.add_info.weights.cost=high", "a mapping of names to numbers"),
        ("filters.normalize={}", r'belongs in rewards: "Scale rewards.* If you meant another'),
    ],
)
def test_refusals(override, message):
    with pytest.raises(ConfigError, match=message):
        envfactory.make("env=Pendulum-v1", override)


class Costly(Tape):
    def step(self, action):
        observation, _, *flags, _ = super().step(action)
        return observation, 1.0, *flags, {"cost": 2}


@pytest.mark.parametrize("adapter", drivers.SINGLE)
def test_shaping_from_info_leaves_the_return_raw(adapter):
    config = {"env": f"{__name__}:Costly", "rewards": {"add_info": {"weights": {"cost": -0.25}}}}
    for episode in drivers.drive(adapter, drivers.make(adapter, config)).finished().values():
        assert set(episode["rewards"]) == {0.5} and episode["report"]["r"] == len(episode["rewards"])
    config["rewards"]["add_info"]["weights"] = {"cots": 1}
    with pytest.raises(DataError, match=r"rewards\.add_info: row 0 has no number under cots .* Did you mean cost"):
        drivers.drive(adapter, drivers.make(adapter, config))


@pytest.mark.parametrize("reduce", ["mean", "sum"])
@pytest.mark.parametrize("adapter", [name for name in drivers.MANY if name != "turn_based"])
def test_a_team_is_the_covered_agents_that_are_present_in_one_env(adapter, reduce):
    team = ["red_0", "blue_0"]
    config = {"filters": {"symlog": {"agents": ["blue_0"]}}}  # so that the team spans two groups
    raw = drivers.drive(adapter, drivers.make(adapter, config)).episodes
    config["rewards"] = {"team": {"reduce": reduce, "agents": team}}
    pooled = drivers.drive(adapter, drivers.make(adapter, config)).episodes
    for env, agent in pooled:
        for step, reward in enumerate(pooled[env, agent][0]["rewards"]):
            mates = [raw[env, one][0]["rewards"] for one in (team if agent in team else [agent])]
            assert reward == pytest.approx(getattr(np, reduce)([one[step] for one in mates if step < len(one)]))


def test_a_team_needs_agents_that_move_together():
    with pytest.raises(ConfigError, match=r"rewards\.team .* turn-based"):
        drivers.make("turn_based", {"rewards": ["team"]})


class Unequal(ParallelEnv):
    """Each agent has another number of moves, and is paid the one that arrived. It may forbid its first."""

    metadata, render_mode, possible_agents = {}, None, list(AGENTS[:2])

    def __init__(self, mask_in=None):
        self.mask_in = mask_in

    def action_space(self, agent):
        return spaces.Discrete(2 + 2 * AGENTS.index(agent), start=5)

    def observation_space(self, agent):
        mask = spaces.MultiBinary(int(self.action_space(agent).n))
        return spaces.Dict(action_mask=mask) if self.mask_in == "observation" else LINE

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        masks = {one: {"action_mask": np.int8(np.arange(self.action_space(one).n) > 0)} for one in self.agents}
        seen = masks if self.mask_in == "observation" else dict.fromkeys(self.agents, np.zeros(1))
        return seen, masks if self.mask_in == "info" else {}

    def step(self, actions):
        (seen, infos), never = self.reset(), dict.fromkeys(self.agents, False)
        return seen, actions, never, never, infos


@pytest.mark.parametrize("layout", [[], ["num_envs=1"]])
@pytest.mark.parametrize("mask_in", [None, "info", "observation"])
def test_padded_moves_are_masked_and_sent_as_the_first(mask_in, layout):
    env = envfactory.make(
        {"env": f"{__name__}:Unequal", "env_kwargs": {"mask_in": mask_in}, "actions": ["pad"]}, *layout
    )
    first = env.reset()
    seen, rewards, _, _, infos = env.step(dict.fromkeys(AGENTS[:2], np.array([3]) if layout else 3))
    assert [rewards[agent] for agent in AGENTS[:2]] == [5, 8]
    for source in (first[0], seen) if mask_in == "observation" else (first[1], infos):
        masks = [source[agent]["action_mask"].ravel().tolist() for agent in AGENTS[:2]]
        assert masks == [[mask_in is None, 1, 0, 0], [mask_in is None, 1, 1, 1]]


def test_a_smoothing_rate_of_zero_is_refused():
    with pytest.raises(ConfigError, match=r"actions\.smooth.*rate is 0.*give 1"):
        envfactory.make("env=Pendulum-v1", "actions.smooth.rate=0")
