"""Simulators by id, against the same work written by hand on the bare simulator."""

import gymnax
import jax
import jax.numpy as jnp
import torch
import vmas

import envfactory
from experiments.benchmark.cases import Case
from experiments.benchmark.timing import seconds_each

ROWS, STEPS, GAMES, LONGEST = 4096, 20, 1024, 100


def scanned(start, step, rows):
    """Each call goes on for `STEPS` steps of random actions, and keeps all that a trainer would."""
    actions = jax.random.randint(jax.random.key(1), (STEPS, rows), 0, 2)
    run, state = jax.jit(lambda state: jax.lax.scan(step, state, actions)), start

    def go_on():
        nonlocal state
        state, kept = jax.block_until_ready(run(state))
        return kept

    return go_on


def ours_in_scan(rows=ROWS):
    env = envfactory.make_functional("mujoco", "env=gymnax/CartPole-v1", f"num_envs={rows}")

    def step(state, action):
        state, seen, reward, terminated, truncated, info = env.step(state, action)
        return state, (seen, info["final_obs"], reward, terminated, truncated, info["episode"])

    return scanned(jax.jit(env.reset)(jax.random.key(0))[0], step, rows)


def learnt(moments, values, weights):
    count, mean, variance = moments
    more = weights.sum()
    own = (weights * values).sum(0) / jnp.maximum(more, 1)
    total, gap = count + more, own - mean
    squares = count * variance + (weights * (values - own) ** 2).sum(0) + gap**2 * count * more / total
    return total, mean + gap * more / total, squares / total


def standardised(moments, values):
    return jnp.clip((values - moments[1]) / jnp.sqrt(moments[2] + 1e-8), -10, 10)


def by_hand_in_scan(rows=ROWS):
    """It learns from an episode's last observation and from the next one's first, as the pipeline does."""
    env, params = gymnax.make("CartPole-v1")

    def step(state, action):
        key, world, seeing, paying, discounted, earned, length = state
        key, used = jax.random.split(key)
        moved = jax.vmap(env.step, (0, 0, 0, None))(jax.random.split(used, rows), world, action, params)
        raw, world, reward, terminated, truncated, info = moved
        done = terminated | truncated
        discounted, earned, length = 0.99 * discounted + reward, earned + reward, length + 1
        paying = learnt(paying, discounted, jnp.ones(rows))
        paid = jnp.clip(reward / jnp.sqrt(paying[2] + 1e-8), -10, 10)
        seeing = learnt(seeing, info["final_observation"], jnp.ones((rows, 1)))
        last = standardised(seeing, info["final_observation"])
        seeing = learnt(seeing, raw, done[:, None])
        seen = jnp.where(done[:, None], standardised(seeing, raw), last)
        state = key, world, seeing, paying, discounted * ~done, earned * ~done, length * ~done
        return state, (seen, last, paid, terminated, truncated, {"r": earned * done, "l": length * done})

    world = jax.vmap(env.reset, (0, None))(jax.random.split(jax.random.key(0), rows), params)[1]
    seeing, paying = ((jnp.float32(1e-4), jnp.zeros(shape), jnp.ones(shape)) for shape in (4, ()))
    totals = jnp.zeros(rows), jnp.zeros(rows), jnp.zeros(rows, int)
    return scanned((jax.random.key(0), world, seeing, paying, *totals), step, rows)


def pushes(games, force):
    """With no force, the games end only at their time limit. With some, a few end in every step."""
    return (force * (2 * torch.rand(3, games, 2, generator=torch.Generator().manual_seed(0)) - 1)).unbind()


def ours_on_vmas(games=GAMES, force=0):
    env = envfactory.make("vmas", f"num_envs={games}", f"wrappers.time_limit.steps={LONGEST}")
    actions = dict(zip(env.reset(seed=0)[0], pushes(games, force), strict=True))
    return lambda: env.step(actions)


def bare_vmas(force=0):
    """With no preprocessing. It restarts the games that end in the cheapest way that VMAS has."""
    env, actions = vmas.make_env("balance", GAMES, max_steps=LONGEST, seed=0), pushes(GAMES, force)
    env.reset(seed=0)

    def step():
        ended = env.step(list(actions))[2].nonzero()[:, 0].tolist()
        if len(ended) == GAMES:
            env.reset()
            return
        for index in ended:
            env.reset_at(index, return_observations=index == ended[-1])

    return step


def scaling_rows():
    def nanoseconds(make, rows, steps, calls):
        step = make(rows)
        step()
        return f"{1e9 * seconds_each(step, calls) / (rows * steps):,.0f}"

    return [
        [f"Nanoseconds per env and step of {name}, with {rows:,} and {10 * rows:,} envs"]
        + [nanoseconds(make, count, steps, calls) for count in (rows, 10 * rows)]
        for name, make, rows, steps, calls in [
            ("gymnax's CartPole in `lax.scan`", ours_in_scan, ROWS, STEPS, 50),
            ("`vmas`, ending together", ours_on_vmas, GAMES, 1, LONGEST),
        ]
    ]


END_TO_END = [
    Case(
        f"gymnax's CartPole with the `mujoco` stacks, {ROWS:,} envs in `lax.scan`",
        "the same steps by hand in JAX",
        ours_in_scan,
        by_hand_in_scan,
        ROWS * STEPS,
    ),
    Case(f"`vmas`, {GAMES:,} envs that end together", "VMAS's bare loop", ours_on_vmas, bare_vmas, GAMES),
    Case(
        f"`vmas`, {GAMES:,} envs that end apart",
        "VMAS's bare loop",
        lambda: ours_on_vmas(force=0.3),
        lambda: bare_vmas(force=0.3),
        GAMES,
    ),
]
