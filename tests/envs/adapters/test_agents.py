import drivers
import numpy as np
import pettingzoo.test
import pytest
from gymnasium import spaces
from tools import assert_same

import envfactory
from envfactory import ConfigError, Pipeline
from envfactory.envs.simulators import lookup

TAG = "env=mpe/simple_tag-v4"
TAPES = "env=tapes:ParallelTapes"
PARTICLES = ["mpe/simple_spread-v4", "mpe/simple_tag-v4", "mpe/simple_speaker_listener-v4"]
BOARDS = ["classic/tictactoe-v3", "classic/connect_four-v3"]


def stacked(env_id):
    return lambda: envfactory.make(f"env={env_id}", "connectors.frame_stack.size=3", "filters=mean_std")


def particles_in_turn(name):
    lookup.find(name)
    return pettingzoo.aec_registry[name].make()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("env_id", PARTICLES)
def test_parallel_envs_pass_pettingzoos_checks(env_id):
    assert isinstance(stacked(env_id)(), pettingzoo.ParallelEnv)
    pettingzoo.test.parallel_api_test(stacked(env_id)(), 60)
    pettingzoo.test.parallel_seed_test(stacked(env_id), 60)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("env_id", BOARDS + PARTICLES)
def test_turn_based_envs_pass_pettingzoos_checks(env_id):
    def make():
        if env_id in BOARDS:
            return stacked(env_id)()
        config = {"env": "test_agents:particles_in_turn", "env_kwargs": {"name": env_id}}
        return envfactory.make(config, "connectors.frame_stack.size=3", "filters=mean_std", "rewards=normalize")

    assert isinstance(make(), pettingzoo.AECEnv)
    pettingzoo.test.api_test(make(), 60)
    pettingzoo.test.seed_test(make, 60)


def test_an_agent_sees_what_a_single_env_replaying_its_stream_does():
    stacks = {"connectors": ["previous", "frame_stack"], "filters": ["mean_std"], "rewards": ["normalize"]}
    parallel, single = drivers.make("parallel", stacks), drivers.make("single", stacks)
    drivers.drive("parallel", parallel)
    envfactory.sync([parallel.pipeline["red_0"], single.pipeline])
    parallel.pipeline.freeze()
    single.pipeline.freeze()
    together, alone = drivers.drive("parallel", parallel).finished(), drivers.drive("single", single).finished()
    for number in range(2):
        assert_same(together[0, "red_0", number], alone[0, None, number])


def counts(*overrides):
    env = envfactory.make(*overrides)
    env.reset()
    return {key: one["count"] for key, one in env.pipeline.statistics().items()}


def test_groups_pool_statistics_unless_told_not_to():
    assert counts("mpe", TAG) == {"adversary/filters.mean_std": 3, "agent/filters.mean_std": 1}
    assert counts("mpe", TAG, "filters.mean_std.agents=[adversary_*]") == {"adversary/filters.mean_std": 3}
    assert list(counts("mpe", "filters.mean_std.shared=false").values()) == [1, 1, 1]


def test_pad_then_agent_id_gives_one_space_for_all():
    env = envfactory.make(TAG, "connectors.order=[pad,agent_id]")
    assert env.observation_space("agent_0") == env.observation_space("adversary_1")
    assert env.reset()[0]["agent_0"][-6:].tolist() == [0, 0, 0, 0, 0, 1]


def test_pad_looks_at_the_spaces_of_400_unshared_agents_a_few_times_each():
    class Counted(spaces.Box):
        looks = 0

        @property
        def shape(self):
            Counted.looks += 1
            return self._shape

    def build(count):
        Counted.looks, by_agent = 0, {f"agent_{n}": Counted(-1, 1, (1 + n % 7,)) for n in range(count)}
        stacks = {"connectors": {"pad": {}}, "filters": {"mean_std": {"shared": False}}, "actions": {"pad": {}}}
        return Pipeline.from_config(stacks, by_agent, by_agent), Counted.looks

    (_, few), (pipeline, many) = build(100), build(400)
    assert many < 5 * few
    assert {
        (one.observation_space.shape, one.action_space.shape)
        for one in map(pipeline.__getitem__, (f"agent_{n}" for n in range(400)))
    } == {((7,), (7,))}
    assert pipeline["agent_399"].action(np.arange(7) / 8).tolist() == [0]


def test_a_latecomer_has_its_own_history_and_episode():
    env = envfactory.make("env=tapes:Latecomer", "connectors.frame_stack={size:2,axis:0}")
    env.reset()
    steps = [env.step(dict.fromkeys(env.agents, 0)) for _ in range(4)]
    assert [step[0]["late"].tolist() for step in steps[1:]] == [[2, 2], [2, 3], [3, 4]]
    assert {agent: info["episode"] for agent, info in steps[3][4].items()} == {
        "early": {"r": 4, "l": 4},
        "late": {"r": 2, "l": 2},
    }


def test_a_vector_env_marks_absent_agents_and_keeps_truncation_apart():
    env = envfactory.make("env=tapes:Latecomer", "num_envs=2", "filters=mean_std")
    env.reset()
    steps = [env.step({"early": [0, 0], "late": [0, 0]}) for _ in range(4)]
    assert [step[4]["active"]["late"].tolist() for step in steps] == [[False] * 2] + [[True] * 2] * 3
    assert not steps[0][0]["late"].any()
    assert (steps[3][2]["late"].any(), steps[3][3]["late"].all()) == (False, True)
    assert env.pipeline.statistics()["filters.mean_std"]["count"] == 2 * (5 + 3)


@pytest.mark.parametrize("num_envs", ["null", "2"])
def test_the_state_has_a_stack_of_its_own_and_is_counted_once(num_envs):
    env = envfactory.make(TAPES, f"num_envs={num_envs}", "state_filters.order=[mean_std,frame_stack]")
    env.reset()
    assert_same(env.state(), env.state())
    assert env.state().shape[-2:] == env.state_space.shape == (4, 3)
    assert env.pipeline.statistics()["state_filters.mean_std"]["count"] == (1 if num_envs == "null" else 2)


def test_wrappers_on_a_parallel_env():
    wrappers = {"sticky_actions": {"probability": 1}, "frame_skip": {"skip": 2}, "time_limit": {"steps": 2}}
    env = envfactory.make({"wrappers": wrappers}, TAPES, "env_kwargs.lengths=[9]")
    env.reset(seed=0)
    steps = [env.step(dict.fromkeys(env.agents, np.float32([force, 0]))) for force in (1, 2)]
    player = env.unwrapped.players["red_0"]
    assert [action[0] for action in player.received[0]] == [1] * 4
    assert steps[0][1]["red_0"] == sum(player.episode.rewards[:2])
    assert all(steps[1][3].values()) and not env.agents


def test_the_mask_of_a_board_game_is_untouched():
    env = envfactory.make("board_game", "connectors.frame_stack={}", "filters=mean_std")
    env.reset()
    for _ in range(6):
        env.step(0)
    assert env.last()[0]["action_mask"].tolist() == [0, 1, 1, 1, 1, 1, 1]


def test_from_config_takes_spaces_by_agent():
    by_agent = {"a": spaces.Box(0, 1, (1,)), "b": spaces.Box(0, 1, (2,))}
    pipeline = Pipeline.from_config({"connectors": ["pad"]}, by_agent, dict.fromkeys("ab", spaces.Discrete(2)))
    assert pipeline["a"].reset([1]).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["mpe", "filters.mean_std.agents=[prey_*]"], r"prey_\*.*agent_0,agent_1,agent_2"),
        (["board_game", "connectors=flat"], "action_mask"),
        (["board_game", "num_envs=2"], "turn-based"),
        (["board_game", "wrappers=skip"], "wrappers.frame_skip"),
        (["mpe", "num_envs=2", "backend=native"], "multi-agent"),
        (["env=CartPole-v1", "state_filters=mean_std"], "state_space"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(ConfigError, match=message):
        envfactory.make(*arguments)
