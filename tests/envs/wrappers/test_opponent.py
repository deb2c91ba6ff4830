import numpy as np
import pytest
from tapes import AGENTS, TurnTapes
from tools import assert_same

import envfactory
from envfactory import ConfigError

NOUGHTS = "board_game", "env=classic/tictactoe-v3"


def first_legal(observation):
    return int(observation["action_mask"].argmax())


def play(env, policy, seed=None):
    """One episode's observations and rewards, and its last info."""
    observations, rewards, over = [env.reset(seed=seed)[0]], [], False
    while not over:
        observation, reward, terminated, truncated, info = env.step(policy(observations[-1]))
        observations.append(observation)
        rewards.append(reward)
        over = terminated or truncated
    return observations, rewards, info


@pytest.mark.parametrize(("agent", "rewards"), [("player_1", [0, 0, 0, 1]), ("player_2", [0, 0, -1])])
def test_a_known_game_from_each_seat(agent, rewards):
    """If both take the first free square, the opener has a diagonal with its fourth move."""
    env = envfactory.make(*NOUGHTS, f"wrappers.opponent={{agent:{agent},policy:'test_opponent:first_legal'}}")
    _, earned, info = play(env, first_legal)
    assert earned == rewards and info["episode"] == {"r": rewards[-1], "l": len(rewards)}


def test_a_random_opponent_plays_legal_moves_from_the_seed():
    def games(seed):
        env = envfactory.make(*NOUGHTS, "wrappers.opponent.agent=player_*", f"seed={seed}")
        played = [(play(env, first_legal)[1], env.unwrapped.agent) for _ in range(12)]
        assert all(len(rewards) >= 2 for rewards, _ in played)  # an illegal move would end a game early
        return played

    assert games(0) == games(0) != games(1)
    assert {agent for _, agent in games(0)} == {"player_1", "player_2"}


def test_the_policy_can_be_swapped_in_a_vector_env():
    envs = envfactory.make(*NOUGHTS, "wrappers.opponent.agent=player_2", "num_envs=6")
    assert len(set(envs.reset()[0]["action_mask"].argmin(axis=1))) > 1
    envs.call("set_opponent", first_legal)
    assert not envs.reset()[0]["action_mask"][:, 0].any()


STAGES = "connectors.flatten.keys=[observation]", "connectors.frame_stack={size:2,keys:[observation]}"


@pytest.mark.parametrize("layout", [[], ["num_envs=1"]], ids=["one", "vector"])
def test_the_policy_sees_its_side_as_that_seats_own_env_shows_it(layout):
    """Both take the first free square, so the game is the same from either seat."""

    def seated(agent, *more):
        policy = "wrappers.opponent.policy=test_opponent:first_legal"
        return envfactory.make(*NOUGHTS, *STAGES, "filters=mean_std", policy, f"wrappers.opponent.agent={agent}", *more)

    env, other, seen = seated("player_1", *layout), seated("player_2"), []

    def watching(observation):
        seen.append(observation)
        return first_legal(observation)

    env.call("set_opponent", watching) if layout else env.unwrapped.set_opponent(watching)
    for frozen in False, True:
        seen.clear()
        mask = env.reset()[0]["action_mask"]
        for _ in range(4):
            mask = env.step(mask.argmax(axis=-1))[0]["action_mask"]
        assert env.pipeline.statistics()["filters.mean_std"]["count"] == 5, frozen
        env.pipeline.freeze()
    envfactory.sync([env.pipeline, other.pipeline])
    other.pipeline.freeze()
    assert_same(seen, play(other, first_legal)[0][:3])


def last_legal_of_a_stack(observation):
    assert observation["observation"].shape == (2, 18)
    return np.flatnonzero(observation["action_mask"])[-1]


def test_workers_give_the_policy_the_stages():
    policy = "wrappers.opponent={agent:player_2,policy:'test_opponent:last_legal_of_a_stack'}"
    envs = envfactory.make(*NOUGHTS, *STAGES, policy, "num_envs=2", "backend=async")
    assert not envs.reset()[0]["action_mask"][:, -1].any()
    envs.close()


@pytest.mark.parametrize(("agent", "sent"), [("agent_1", 0.5), ("adversary_0", 0.25)])
def test_actions_go_through_the_stages_if_the_opponents_spaces_fit_them(agent, sent):
    game = "env=mpe/simple_adversary-v3", "env_kwargs.continuous_actions=true", "actions.scale.factor=2"
    env, actions = envfactory.make(*game, "wrappers.opponent.agent=agent_0"), {}
    inner = env.unwrapped.env
    inner.step = lambda given, step=inner.step: actions.update(given) or step(given)
    env.unwrapped.set_opponent(lambda _: np.full(5, 0.25, np.float32))
    env.reset()
    env.step(np.zeros(5))
    assert actions[agent].tolist() == [sent] * 5


def test_evaluation_may_face_another_policy():
    env = envfactory.make(*NOUGHTS, "wrappers.opponent.agent=player_2")
    evaluation = envfactory.make_eval(env, "wrappers.opponent.policy=test_opponent:first_legal")
    assert play(evaluation, first_legal)[1] == [0, 0, -1]


@pytest.mark.parametrize("game", ["TurnTapes", "ParallelTapes"])
@pytest.mark.parametrize("agent", AGENTS)
def test_the_agent_gets_its_own_stream_while_others_come_and_go(game, agent):
    env = envfactory.make(f"env=tapes:{game}", f"wrappers.opponent.agent={agent}")
    for _ in range(3):
        observations, rewards, _ = play(env, lambda _: np.zeros(2))
        episode = env.unwrapped.env.players[agent].episode
        np.testing.assert_array_equal(observations, episode.observations)
        assert rewards == episode.rewards


def test_a_latecomers_episode_starts_when_it_appears():
    env = envfactory.make("env=tapes:Latecomer", "wrappers.opponent.agent=late")
    assert np.ravel(play(env, lambda _: 0)[0]).tolist() == [2, 3, 4]


class Folding(TurnTapes):
    """The opener gives up, which pays everyone 5."""

    def step(self, action):
        self.terminations, self._cumulative_rewards = dict.fromkeys(AGENTS, True), dict.fromkeys(AGENTS, 5.0)
        self.agent_selection = AGENTS[1]


def test_a_game_that_ends_before_the_agents_turn_still_pays():
    env = envfactory.make("env=test_opponent:Folding", f"wrappers.opponent.agent={AGENTS[1]}")
    assert play(env, lambda _: np.zeros(2))[1] == [5]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["env=CartPole-v1", "wrappers.opponent.agent=a"], "needs a multi-agent env"),
        ([*NOUGHTS, "wrappers.opponent.agent=player_0"], r"agent is player_0.*player_1, player_2"),
        (["env=mpe/simple_tag-v4", "wrappers.opponent.agent='*'"], "Set agent to one of them"),
        ([*NOUGHTS, "wrappers.opponent={agent:player_1,policy:'math:pi'}"], "policy: 'math:pi' is no policy"),
        ([*NOUGHTS, "wrappers.frame_skip={}"], "put it after an opponent"),
    ],
)
def test_refusals(overrides, message):
    with pytest.raises(ConfigError, match=message):
        envfactory.make(*overrides)
