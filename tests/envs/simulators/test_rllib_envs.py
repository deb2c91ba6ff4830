"""RLlib's `MultiAgentEnv` as a simulator. Importing these starts no Ray."""

import contextlib

import gymnasium as gym
import numpy as np
import pytest
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.test import api_test, parallel_api_test

import envfactory
from envfactory import ConfigError, DataError

pytestmark = pytest.mark.trial

EXAMPLES = "env=ray.rllib.examples.envs.classes.multi_agent"
NOUGHTS, HANDS = f"{EXAMPLES}.tic_tac_toe:TicTacToe", f"{EXAMPLES}.rock_paper_scissors:RockPaperScissors"
POLES = f"{EXAMPLES}:MultiAgentCartPole", "env_kwargs.num_agents=3"


def play(env, seed=0):
    """A game of random moves. Returns what each agent was paid, and the returns that `info` reported."""
    paid, reported = {}, {}

    def note(agent, reward, info):
        paid[agent] = paid.get(agent, 0) + reward
        reported.update({agent: info["episode"]["r"]} if "episode" in info else {})

    env.reset(seed=seed)
    for place, agent in enumerate(env.possible_agents):
        env.action_space(agent).seed(seed + place)
    while env.agents:
        if isinstance(env, AECEnv):
            _, reward, terminated, truncated, info = env.last()
            note(agent := env.agent_selection, reward, info)
            env.step(None if terminated or truncated else env.action_space(agent).sample())
        else:
            _, rewards, _, _, infos = env.step({agent: env.action_space(agent).sample() for agent in env.agents})
            for agent, reward in rewards.items():
                note(agent, reward, infos[agent])
    return paid, reported


@pytest.mark.parametrize(
    ("config", "kind"),
    [
        ([NOUGHTS], AECEnv),
        ([f"{EXAMPLES}:GuessTheNumberGame"], AECEnv),
        ([HANDS], ParallelEnv),
        ([f"{EXAMPLES}:TwoStepGame"], ParallelEnv),
        (POLES, ParallelEnv),
    ],
)
def test_rllibs_examples_lose_no_reward(config, kind):
    env, given = envfactory.make(*config), {}
    assert isinstance(env, kind)

    def step(actions, step=env.unwrapped.step):
        result = step(actions)
        given.update({agent: given.get(agent, 0) + reward for agent, reward in result[1].items()})
        return result

    env.unwrapped.step = step
    for seed in range(10):
        given.clear()
        assert play(env, seed) == (given, given)


@pytest.mark.filterwarnings("ignore")
def test_pettingzoos_own_checks():
    api_test(envfactory.make(NOUGHTS, "connectors.frame_stack.size=2"), num_cycles=50)
    parallel_api_test(envfactory.make(*POLES, "filters=mean_std"), num_cycles=50)


@pytest.mark.parametrize("entry", ["env_kwargs.sheldon_cooper_mode", "env_kwargs.config.sheldon_cooper_mode"])
def test_env_kwargs_are_the_config(entry):
    assert envfactory.make(HANDS, f"{entry}=true").action_space("player1").n == 5


def test_vector_envs():
    config = *POLES, "num_envs=2", "backend=async", "workers=1"
    with contextlib.closing(envfactory.make(*config)) as envs:
        assert envs.reset()[0][2].shape == (2, 4)
        assert envs.step(envs.action_space.sample())[1][2].tolist() == [1, 1]
    envs = envfactory.make(
        NOUGHTS, "wrappers.opponent={agent:player*,batched:true}", "num_envs=8", "autoreset=same_step"
    )
    envs.call("set_opponent", lambda agent, boards, masks: (boards == 0).argmax(axis=1))
    boards, results = envs.reset()[0], set()
    for _ in range(12):
        boards, rewards, ended, *_ = envs.step((boards == 0).argmax(axis=1))
        results.update(rewards[ended])
    assert results == {-1, 1}  # whoever opens wins


@pytest.mark.parametrize(
    "game", ["classic/tictactoe-v3", "mpe/simple_tag-v4", "tapes:ParallelTapes", "tapes:TurnTapes"]
)
@pytest.mark.filterwarnings("ignore")
def test_a_round_trip(game):
    from envfactory.interop.trainers.rllib.agents import Agents

    back = envfactory.wrap(Agents(envfactory.make(f"env={game}", "episode_key=null"), None))
    assert play(back) == play(envfactory.make(f"env={game}"))


def scripted(*steps, start="ab", **metadata):
    """Each step is the agents that see it, the rewards, and `terminateds`. An observation is the step's number."""
    from ray.rllib.env.multi_agent_env import MultiAgentEnv

    class Scripted(MultiAgentEnv):
        possible_agents, agents = list("abc"), list(start)
        observation_space = action_space = gym.spaces.Box(0, 9, (1,))

        def reset(self, *, seed=None, options=None):
            self.received = []
            return dict.fromkeys(start, np.float32([0])), {}

        def step(self, actions):
            seeing, rewards, ended = steps[len(self.received)]
            self.received.append("".join(actions))
            return dict.fromkeys(seeing, np.float32([len(self.received)])), rewards, ended, {}, {}

    Scripted.metadata = metadata
    return envfactory.wrap(Scripted())


END = {"__all__": True}


def test_agents_that_sometimes_wait_need_turns():
    steps = ("c", {"a": 1, "c": 2}, {}), ("", {"b": 4}, {}), ("bc", {"a": 8}, {"a": True}), ("", {"c": 16}, END)
    with pytest.raises(DataError, match=r"'a' waits.*is_parallelizable"):
        play(scripted(*steps))
    env = scripted(*steps, is_parallelizable=False)
    assert play(env) == ({"a": 9, "b": 4, "c": 18},) * 2
    assert env.unwrapped.received == ["ab", "c", "", "bc"]


def test_what_a_latecomer_is_paid_as_it_appears_comes_with_its_first_move():
    assert play(scripted(("abc", {"c": 2}, {}), ("", {"c": 1}, END))) == ({"a": 0, "b": 0, "c": 3},) * 2


def test_an_ending_without_observations_repeats_the_last():
    env = scripted(("ab", {}, {}), ("a", {}, END))
    env.reset()
    observations, _, terminated, truncated, _ = [env.step(dict.fromkeys("ab", np.ones(1))) for _ in range(2)][-1]
    assert (observations, terminated, any(truncated.values())) == ({"a": 2, "b": 1}, {"a": True, "b": True}, False)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([("b", {}, {"a": True}), ("b", {"a": 1}, END)], "pays 'a' after its episode"),
        ([("ab", {"c": 1}, END)], "'c' waits"),
        ([("abz", {}, {})], "'z', which is not in possible_agents"),
    ],
)
def test_refusals(steps, message):
    with pytest.raises(DataError, match=message):
        play(scripted(*steps))


def test_an_env_without_agents_is_refused():
    from ray.rllib.env.multi_agent_env import MultiAgentEnv

    with pytest.raises(ConfigError, match="no possible_agents"):
        envfactory.wrap(MultiAgentEnv())


@pytest.mark.parametrize(("told", "costs"), [("mover", {"a": 2, "b": 1}), ("next", {"a": 1, "b": 1})])
def test_in_turns_each_info_counts_once(told, costs):
    """But for the one that starts an agent's episode."""
    from ray.rllib.env.multi_agent_env import MultiAgentEnv

    class Alternating(MultiAgentEnv):
        possible_agents = agents = ["a", "b"]
        observation_space = action_space = gym.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            self.moves = 0
            return {"a": 0}, {}

        def step(self, actions):
            self.moves += 1
            seen = {"ab"[self.moves % 2]: 0}
            infos = {agent: {"cost": 1} for agent in (actions if told == "mover" else seen)}
            return seen, {}, {"__all__": self.moves == 3}, {}, infos

    env, found = envfactory.wrap(Alternating(), "metrics.cost=sum"), {}
    env.reset()
    for agent in env.agent_iter():
        found[agent] = env.infos[agent].get("episode", {}).get("cost")
        env.step(None if env.terminations[agent] else 0)
    assert found == costs
