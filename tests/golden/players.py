"""Ways to play each kind of env. A player takes step number `step`, and returns the answers to its calls by name."""

import numpy as np
import tree
from gymnasium import spaces

from golden.scripted import FORCE, PAIR, converter, real, stacked, value, whole


def action(space, *key):
    """Some lie outside the space, so that clipping shows."""
    chosen = value(space, "action", *key)
    return chosen if isinstance(space, spaces.Discrete) else chosen * np.float32(0.375)


def single(env, step):
    answers = {"step": env.step(action(env.action_space, step))}
    if step % 9 == 8:
        answers["seeded reset"] = env.reset(seed=step)
    elif any(answers["step"][2:4]) or step % 13 == 12:
        answers["reset"] = env.reset()
    return answers


def vector(env, step, library="numpy", partly=True):
    actions = stacked([action(env.single_action_space, step, row) for row in range(env.num_envs)])
    answers = {"step": env.step(converter(library)(actions))}
    done = np.asarray(answers["step"][2] | answers["step"][3])
    return answers | _resets(env, step, done, partly)


def _resets(env, step, done, partly=True):
    answers = {}
    if env.metadata["autoreset_mode"].name == "DISABLED" and done.any():
        answers["reset of the ended"] = env.reset(options={"reset_mask": done})
    if partly and step % 7 == 6:
        mask = np.arange(env.num_envs) == step % env.num_envs
        answers["partial reset"] = env.reset(seed=None if step % 2 else step, options={"reset_mask": mask})
    if step == 24:
        answers["seeded reset"] = env.reset(seed=step)
    return answers


def parallel(env, step):
    answers = {"step": env.step({agent: action(env.action_space(agent), step, agent) for agent in env.agents})}
    answers |= {"agents": list(env.agents), "state": env.state()}
    if not env.agents or step == 20:
        answers |= {"reset": env.reset(seed=step if step % 2 else None), "first state": env.state()}
    return answers


def parallel_vector(env, step):
    actions = {
        agent: stacked([action(space, step, agent, row) for row in range(env.num_envs)])
        for agent, space in env.single_action_space.items()
    }
    answers = {"step": env.step(actions), "state": env.state()}
    done = np.array([not agents for agents in env.get_attr("agents")])
    if resets := _resets(env, step, done):
        answers |= resets | {"first state": env.state()}
    return answers


def turn_based(env, step):
    agent = env.agent_selection
    answers = {"agent": agent, "last": env.last(), "all see": {one: env.observe(one) for one in env.agents}}
    env.step(None if any(answers["last"][2:4]) else action(env.action_space(agent), step))
    answers |= {"rewards": dict(env.rewards), "state": env.state()}
    if not env.agents or step == 30:
        env.reset(seed=step if step % 2 else None)
    return answers


def by_hand(pipeline, step):
    answers = {"action": pipeline.action(action(pipeline.action_space, step))}
    seen = value(pipeline.raw_observation_space, step)
    answers["step"] = pipeline.step(seen, real("pay", step), {"cost": real("cost", step)})
    if not whole(5, "ends", step):
        first = value(pipeline.raw_observation_space, "start", step)
        answers["reset"] = pipeline.reset(first, seed=step if step % 2 else None)
    return answers


def functional(pipeline, library, learn):
    """A step is spent on each reset and pays 0, as under `next_step`."""
    f, convert = pipeline.functional(learn=learn), converter(library)
    observe, act = f.observe, f.act
    if library == "jax":
        import jax

        observe, act = jax.jit(observe), jax.jit(act)
    state = f.init(3, like=convert(np.zeros(1, np.float32)), seed=5)
    for step in range(16):
        first = np.array([not step or not whole(4, "first", step, row) for row in range(3)])
        seen, pay, cost = (stacked([value(PAIR, part, step, row) for row in range(3)]) for part in range(3))
        given = seen, pay[:, 0] * ~first, first, {"cost": cost[:, 0]}
        state, *observed = observe(state, *tree.map_structure(convert, given))
        state, sent = act(state, convert(stacked([action(FORCE, step, row) for row in range(3)])))
        yield {"observe": observed, "act": sent}
    if learn:
        f.store(state)
    yield {"statistics": pipeline.statistics()}


def episode(length, *key, space=PAIR, actions=FORCE):
    """In Minari's layout."""
    return {
        "observations": stacked([value(space, time, *key) for time in range(length + 1)]),
        "actions": stacked([action(actions, time, *key).clip(actions.low, actions.high) for time in range(length)]),
        "rewards": np.array([real("pay", time, *key) for time in range(length)]),
        "terminations": np.arange(length) == length - 1,
        "infos": {"cost": np.array([real("cost", time, *key) for time in range(length)])},
    }


def end_to_end(episodes):
    """In D4RL's layout."""
    flat = [
        one | {"observations": one["observations"][:-1], "next_observations": one["observations"][1:]}
        for one in episodes
    ]
    return tree.map_structure(lambda *parts: np.concatenate(parts), *flat)
