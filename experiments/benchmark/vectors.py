"""What the backends make of the cores. It needs a machine that is doing nothing else.

python -m experiments.benchmark.vectors
"""

import contextlib
import statistics
import time
from functools import partial

import gymnasium as gym
import psutil
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

import envfactory
from experiments.benchmark import cases
from experiments.benchmark.idle_envs import samples
from experiments.benchmark.timing import ROUNDS

# Like the bare loop and Stable-Baselines3, ours resets an env in the step that ends its episode.
STACKS = "filters=mean_std", "rewards=normalize", "autoreset=same_step"
WORKERS = "backend=async", "workers=auto"
SIMULATORS = {"Pendulum-v1": 64, "HalfCheetah-v5": 16, "Hopper-v5": 32}
BACKENDS = {"`async`, `workers=auto`": WORKERS, "`native`": ["backend=native"], "`envpool`": ["backend=envpool"]}


def bare_loop(envs):
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    actions = samples(gym.vector.utils.batch_space(envs[0].action_space, len(envs)))

    def step():
        for env, action in zip(envs, next(actions), strict=True):
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()

    return step


def in_turns(steps, calls, clock=time.perf_counter):
    """For each function, its seconds a call in every round."""

    def seconds(step):
        step()  # the others have pushed it out of the caches
        started = clock()
        for _ in range(calls):
            step()
        return (clock() - started) / calls

    rounds = [[seconds(step) for step in steps] for _ in range(ROUNDS + 1)]
    return list(zip(*rounds[1:], strict=True))


def quotient(numerators, denominators, form="{:.2f}"):
    low, middle, high = map(form.format, statistics.quantiles(map(float.__truediv__, numerators, denominators)))
    return f"**{middle}** ({low} to {high})"


def speed_row(env_id, count):
    one = partial(gym.make, env_id, disable_env_checker=True)
    with contextlib.ExitStack() as stack:
        sync, workers, theirs = (
            stack.enter_context(contextlib.closing(env))
            for env in (
                envfactory.make(f"env={env_id}", f"num_envs={count}", *STACKS),
                envfactory.make(f"env={env_id}", f"num_envs={count}", *STACKS, *WORKERS),
                VecNormalize(SubprocVecEnv([one] * count, "fork")),
            )
        )
        steps = [bare_loop([one() for _ in range(count)]), *map(cases.vector, (sync, workers)), cases.batched(theirs)]
        bare, sync, workers, theirs = in_turns(steps, 20)
    ratios = quotient(sync, bare), quotient(sync, workers), quotient(theirs, workers)
    return [f"{env_id}, {count}", f"{statistics.median(bare) / count * 1e6:.0f}", *ratios]


def share_rows(count=8):
    """The main thread's CPU time on Pong, over that of the simulators with their wrappers."""
    with contextlib.ExitStack() as stack:
        sync, *others = (
            stack.enter_context(contextlib.closing(envfactory.make("atari", f"num_envs={count}", *backend)))
            for backend in ([], *BACKENDS.values())
        )
        simulator, *mains = in_turns([bare_loop(sync.unwrapped.envs), *map(cases.vector, others)], 20, time.thread_time)
    own, rows = statistics.median(simulator), []
    for name, main in zip(BACKENDS, mains, strict=True):
        typical = statistics.median(main)
        times = [f"{seconds / count * 1e6:.0f}" for seconds in (own, typical)]
        rows.append([name, *times, quotient(main, simulator, "{:.1%}"), f"{own / typical:.0f}"])
    return rows


def memory():
    """Of this process and its workers, with each shared page counted once."""
    return sum(one.memory_full_info().pss for one in [psutil.Process(), *psutil.Process().children()])


def growth_rows(counts=(400, 4000)):
    steps, gained = [], []
    with contextlib.ExitStack() as stack:
        for count in (2, *counts):  # the first only loads LLVM
            before = memory()
            env = envfactory.make("env=CartPole-v1", f"num_envs={count}", *STACKS, "backend=async", "workers=2")
            steps.append(cases.vector(stack.enter_context(contextlib.closing(env))))
            steps[-1]()
            gained.append(memory() - before)
        times = map(statistics.median, in_turns(steps[1:], 5))
    return [
        [f"{count:,}", f"{seconds / count * 1e6:.1f}", f"{size / count / 1024:.0f}"]
        for count, seconds, size in zip(counts, times, gained[1:], strict=True)
    ]


def tables():
    """The header and the rows of each."""
    against = "`sync`'s time over the bare loop's", "`workers=auto` against `sync`", "against `SubprocVecEnv`"
    return {
        "workers": (["Envs", "Bare loop, µs", *against], [speed_row(*entry) for entry in SIMULATORS.items()]),
        "main-process": (["Backend", "Simulator, µs", "Main process, µs", "Share", "1 / share"], share_rows()),
        "many-envs": (["CartPoles on 2 workers", "µs per env and step", "KiB per env"], growth_rows()),
    }


if __name__ == "__main__":
    for header, rows in tables().values():
        print(*map(" | ".join, [header, *rows]), sep="\n", end="\n\n")
