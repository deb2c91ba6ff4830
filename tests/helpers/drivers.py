"""Plays tapes through each adapter, and writes down what the policy saw, by stream and episode."""

import copy
from collections import defaultdict

import numpy as np
import tree
from tapes import AGENTS, Episode, draw, stream_of

import envfactory
from envfactory.config.settings import check
from envfactory.factory import build
from envfactory.spaces import unbatch

STEPS = 14
ENVS = 2
SINGLE = {"single": {}} | {
    mode: {"num_envs": ENVS, "autoreset": mode} for mode in ("next_step", "same_step", "disabled")
}
MANY = {"parallel": {}, "turn_based": {}} | {f"parallel_{mode}": SINGLE[mode] for mode in list(SINGLE)[1:]}


def policy_actions(space, stream, number, count):
    """Floats go beyond their bounds."""
    actions = draw(space, count, stream, number, 1)
    return tree.map_structure(lambda x: x * x.dtype.type(1.5) if x.dtype.kind == "f" else x, actions)


def take(value):
    """Keep a copy, and scribble on the original, which must be ours alone."""
    kept = copy.deepcopy(value)
    for leaf in tree.flatten(value):
        if isinstance(leaf, np.ndarray):
            leaf[...] = 1
    return kept


class Notes:
    def __init__(self, env, agents):
        self.env, self.agents = env, agents
        self.episodes = defaultdict(list)  # by (env index, agent)

    def pipeline(self, agent):
        return self.env.pipeline[agent] if agent else self.env.pipeline

    def start(self, key, observation):
        self.episodes[key].append({"observations": [], "rewards": []})
        self.see(key, observation)

    def see(self, key, observation):
        assert self.pipeline(key[1]).observation_space.contains(observation)
        self.episodes[key][-1]["observations"].append(observation)

    def action(self, key):
        number, time = len(self.episodes[key]) - 1, len(self.episodes[key][-1]["rewards"])
        return policy_actions(self.pipeline(key[1]).action_space, stream_of(*key), number, time + 1)[time]

    def step(self, key, observation, reward, terminated, truncated, report):
        self.see(key, observation)
        episode = self.episodes[key][-1]
        episode["rewards"].append(float(reward))
        assert (report is not None) == bool(terminated or truncated)
        if report is not None:
            episode |= {"terminates": bool(terminated), "report": {"r": float(report["r"]), "l": int(report["l"])}}

    def finished(self):
        vector = hasattr(self.env, "num_envs")
        players = self.env.get_attr("players") if vector else [self.env.unwrapped.players]
        return {
            (index, agent, number): episode | {"env_actions": players[index][agent].received[number]}
            for (index, agent), episodes in self.episodes.items()
            for number, episode in enumerate(episodes)
            if "report" in episode
        }

    def count(self, part):
        return sum(len(episode[part]) for episodes in self.episodes.values() for episode in episodes)


def step_unharmed(env, actions):
    before = copy.deepcopy(actions)
    result = env.step(actions)
    tree.map_structure(np.testing.assert_array_equal, actions, before)
    return take(result)


def drive_single(env, notes):
    key = (0, None)
    notes.start(key, take(env.reset(seed=0)[0]))
    for _ in range(STEPS):
        *result, info = step_unharmed(env, notes.action(key))
        notes.step(key, *result, info.get("episode"))
        if any(result[2:]):
            notes.start(key, take(env.reset()[0]))


def drive_parallel(env, notes):
    seed = 0
    for _ in range(STEPS):
        if seed == 0 or not env.agents:
            for agent, observation in take(env.reset(seed=seed)[0]).items():
                notes.start((0, agent), observation)
            seed = None
        *result, infos = step_unharmed(env, {agent: notes.action((0, agent)) for agent in env.agents})
        for agent in result[0]:
            notes.step((0, agent), *(part[agent] for part in result), infos[agent].get("episode"))


def drive_turn_based(env, notes):
    for seed in (0, None, None):
        env.reset(seed=seed)
        started = set()
        for agent in env.agent_iter():
            take([env.observe(other) for other in env.agents])  # must change nothing
            *result, info = take(env.last())
            if agent in started:
                notes.step((0, agent), *result, info.get("episode"))
            else:
                notes.start((0, agent), result[0])
            started.add(agent)
            env.step(None if any(result[2:]) else notes.action((0, agent)))


def drive_vector(env, notes):
    mode, agents = env.metadata["autoreset_mode"].name.lower(), notes.agents

    def of(values, agent):
        return values[agent] if agent else values

    def start(observations, envs):
        for agent in agents:
            for index in np.flatnonzero(envs):
                notes.start((index, agent), unbatch(of(observations, agent))[index])
                playing[agent][index] = True

    playing = {agent: np.zeros(ENVS, bool) for agent in agents}
    start(take(env.reset(seed=0)[0]), [True] * ENVS)
    over = np.zeros(ENVS, bool)
    for _ in range(STEPS):
        actions = {
            one: envfactory.spaces.batch([notes.action((index, one)) for index in range(ENVS)]) for one in agents
        }
        observations, *outcome, infos = step_unharmed(env, actions.get(None, actions))
        filler = over & (mode == "next_step")
        np.testing.assert_array_equal(infos["filler"], filler)
        for agent in agents:
            rewards, terminated, truncated = (of(part, agent) for part in outcome)
            assert not rewards[~playing[agent]].any()
            for index in np.flatnonzero(playing[agent]):
                seen, info = unbatch(of(observations, agent))[index], of(infos, agent)
                if "_final_obs" in infos and infos["_final_obs"][index]:
                    seen = unbatch(infos["final_obs"][agent])[index] if agent else infos["final_obs"][index]
                ended = "_episode" in info and info["_episode"][index]
                report = {key: info["episode"][key][index] for key in "rl"} if ended else None
                notes.step((index, agent), seen, rewards[index], terminated[index], truncated[index], report)
                playing[agent][index] = not ended
        over = ~np.any([*playing.values()], axis=0) & ~filler
        if mode == "disabled" and over.any():
            observations = take(env.reset(options={"reset_mask": over})[0])
        start(observations, filler if mode == "next_step" else over)


def make(adapter, config):
    tape = "Tape" if adapter in SINGLE else "TurnTapes" if adapter == "turn_based" else "ParallelTapes"
    return build(check({"env": f"tapes:{tape}", **(SINGLE | MANY)[adapter], **config}))  # with nothing to compose


def drive(adapter, env):
    notes = Notes(env, [None] if adapter in SINGLE else AGENTS)
    by_name = {"single": drive_single, "parallel": drive_parallel, "turn_based": drive_turn_based}
    by_name.get(adapter, drive_vector)(env, notes)
    return notes


def by_hand(pipeline, lengths, index, agent, number):
    """What a driver should have written down for one episode, from a pipeline that knows no env."""
    stream = stream_of(index, agent)
    tape = Episode(pipeline.raw_observation_space, lengths, stream, number)
    first = pipeline.reset(tape.observations[0], seed=None if number else index)
    expected = {"observations": [first], "rewards": [], "env_actions": []}
    actions = policy_actions(pipeline.action_space, stream, number, tape.length)
    for action, observation, reward in zip(actions, tape.observations[1:], tape.rewards, strict=True):
        expected["env_actions"].append(pipeline.action(action))
        seen, paid = pipeline.step(observation, reward, info={})
        expected["observations"].append(seen)
        expected["rewards"].append(paid)
    earned = np.cumsum(tape.rewards)[-1].item()  # in order, which `sum` is not from Python 3.12 on
    return expected | {"terminates": tape.terminates, "report": {"r": earned, "l": tape.length}}, tape


def recorded(tape, env_actions):
    """An episode as Minari lays it out."""
    last = np.arange(tape.length) == tape.length - 1
    return {
        "observations": envfactory.spaces.batch(tape.observations),
        "actions": envfactory.spaces.batch(env_actions),
        "rewards": np.array(tape.rewards),
        "terminations": last & tape.terminates,
        "truncations": last & (not tape.terminates),
    }
