"""Hooks act beside resets and steps, and leave what those return alone."""

from typing import Any

from envfactory.arrays import Tree
from envfactory.envs.wrappers.memory import Remembering


class Hooks(Remembering):
    """What to do at each moment in the life of one env."""

    def before_reset(self, seed: int | None) -> None: ...

    def after_reset(self) -> None: ...

    def after_step(self) -> None: ...

    def before_close(self) -> None: ...


class CallsHooks(Remembering):
    """Mixed into the base wrapper of each kind of env."""

    env: Any

    def __init__(self, env: Any, hooks: Hooks) -> None:
        super().__init__(env)  # type: ignore[call-arg]
        self._hooks, self.name_in_checkpoints = hooks, hooks.name_in_checkpoints

    def reset(self, seed: int | None = None, options: dict | None = None) -> Any:
        self._hooks.before_reset(seed)
        result = self.env.reset(seed=seed, options=options)
        self._hooks.after_reset()
        return result

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        if action is not None:  # in a turn-based game, None only takes a finished agent away
            self._hooks.after_step()
        return result

    def close(self) -> None:
        try:
            self._hooks.before_close()
        finally:
            self.env.close()

    def memory(self) -> dict[str, Tree]:
        return self._hooks.memory()

    def recall(self, memory: dict[str, Tree]) -> None:
        self._hooks.recall(memory)
