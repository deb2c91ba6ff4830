"""Lets each env of a backend pause where its opponent is to move, so that one call of a policy serves them all.

A pause comes from deep within an env's wrappers, which may step or reset the game any number of times. So each env's
step runs as a greenlet. Once all have finished, the backend takes its ordinary step, and is given their answers.
"""

import copy
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
from greenlet import getcurrent, greenlet
from gymnasium.vector import AutoresetMode, VectorWrapper

from envfactory.arrays import Tree
from envfactory.envs.backends.base import BlockVectorEnv, Call
from envfactory.envs.backends.infos import owned
from envfactory.envs.simulators.layers import Transparent
from envfactory.envs.wrappers.players import Policy, Turn, find_policy, moves
from envfactory.errors import ConfigError
from envfactory.spaces.nest import nest_of


class _Run(greenlet):
    """One env's step or reset."""


def _pause(turn: Turn) -> Tree:
    if not isinstance(run := getcurrent(), _Run):
        raise ConfigError(
            "wrappers.opponent.batched: a game moved outside the step and reset of the env that make returned, "
            "where it can't wait for the others. Set wrappers.opponent.batched=false."
        )
    return run.parent.switch(turn)


class Pausing(Transparent):
    """The outermost layer of each env. What starts or resumes it returns the turn that it waits at, or None."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._run: _Run | None = None
        self._answers: deque[Any] = deque()
        self._notes_reset = False
        self._noted: dict[str, Any] | None = None

    def set_opponent(self, policy: object) -> None:
        raise ConfigError(
            'a batched opponent is one policy for all envs. Set it with env.call("set_opponent", policy).'
        )

    def note_next_reset(self) -> None:
        self._answers.clear()
        self._run, self._notes_reset, self._noted = None, True, None

    def start_noted_reset(self) -> Turn | None:
        arguments, self._notes_reset = self._noted, False
        return None if arguments is None else self._start(lambda: self._answers.append(self.env.reset(**arguments)))

    def start_step(self, action: Tree, autoreset: AutoresetMode) -> Turn | None:
        def step() -> None:
            observation, reward, terminated, truncated, info = self.env.step(action)
            if resets := (terminated or truncated) and autoreset is AutoresetMode.SAME_STEP:
                observation, info = copy.deepcopy(observation), owned(info)  # the env may reuse its buffers
            self._answers.append((observation, reward, terminated, truncated, info))
            if resets:
                self._answers.append(self.env.reset())

        return self._start(step)

    def start_reset(self) -> Turn | None:
        return self._start(lambda: self._answers.append(self.env.reset()))

    def _start(self, work: Callable[[], None]) -> Turn | None:
        self._run = _Run(work)
        return self.resume()

    def resume(self, *action: Tree) -> Turn | None:
        run: Any = self._run
        try:
            return run.switch(*action)
        except Exception as error:
            self._answers.append(error)  # for the backend to meet, and to blame on this env
            return None
        finally:
            self._run = None if run.dead else run

    def reset(self, **arguments: Any) -> Any:
        if self._notes_reset:
            nest, self._noted = nest_of(self.observation_space), arguments
            return nest.first(nest.zeros(1)), {}
        return self._answer() if self._answers else self.env.reset(**arguments)

    def step(self, action: Tree) -> Any:
        return self._answer() if self._answers else self.env.step(action)

    def _answer(self) -> Any:
        if isinstance(answer := self._answers.popleft(), Exception):
            raise answer
        return answer


def make_pausing(make: Callable[[int], gym.Env], index: int) -> Pausing:
    return Pausing(make(index))


class WithBatchedOpponent(VectorWrapper):
    """Over a backend of `Pausing` envs. It holds the policy, which so never leaves this process."""

    env: Any

    def __init__(self, env: Any, policy: str) -> None:
        super().__init__(env)
        self._backend: BlockVectorEnv = env.unwrapped
        self._spaces = self._backend.apply(_opponents_spaces, [0])[0]
        self.get_attr, self.set_attr = env.get_attr, env.set_attr
        self._set_opponent(policy)

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return self._set_opponent(*args, **kwargs) if name == "set_opponent" else self.env.call(name, *args, **kwargs)

    def _set_opponent(self, policy: Policy | str) -> tuple[Any, ...]:
        self._policy = find_policy(policy, batched=True)
        return self.env.call("set_player", None if self._policy is None else _pause)

    def reset(self, *, seed: Any = None, options: dict | None = None) -> Any:
        self._backend.apply(Pausing.note_next_reset)
        self._backend.reset(seed=seed, options=options)  # deals out the seeds and options, and seeds the workers
        self._play([(index, Pausing.start_noted_reset) for index in range(self.num_envs)])
        return self.env.reset(options=options)

    def step(self, actions: Tree) -> Any:
        if self._policy is not None:
            backend, nest = self._backend, nest_of(self._backend.single_action_space, "action")
            rows = nest.rows(nest.read(actions, self.num_envs), self.num_envs)
            step = partial(Pausing.start_step, autoreset=backend.autoreset_mode)
            over = backend._outputs.terminated | backend._outputs.truncated
            over &= backend.autoreset_mode is AutoresetMode.NEXT_STEP
            self._play(
                [(at, Pausing.start_reset if over[at] else partial(step, action=row)) for at, row in enumerate(rows)]
            )
        return self.env.step(actions)

    def _play(self, calls: Sequence[Call]) -> None:
        """One agent is served at a time, in their order, so that envs which are behind catch up with the others."""
        waiting: dict[Any, dict[int, Turn]] = {agent: {} for agent in self._spaces}
        while calls:
            for (index, _), turn in zip(calls, self._backend._apply(list(calls), ConfigError), strict=True):
                if turn:
                    waiting[turn.agent][index] = turn
            calls = next((self._serve(turns) for turns in waiting.values() if turns), [])

    def _serve(self, waiting: dict[int, Turn]) -> list[Call]:
        indices = sorted(waiting)
        turns = [waiting.pop(index) for index in indices]
        actions = moves(self._policy, self._spaces[turns[0].agent], turns)  # type: ignore[arg-type]
        return [(index, partial(_resume, action)) for index, action in zip(indices, actions, strict=True)]


def _resume(action: Tree, env: Pausing) -> Turn | None:
    return env.resume(action)


def _opponents_spaces(env: gym.Env) -> Any:
    return env.get_wrapper_attr("opponents_spaces")()
