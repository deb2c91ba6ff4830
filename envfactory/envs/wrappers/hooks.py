"""Hooks act beside resets and steps, and may add to what an agent is shown."""

from typing import Any

from envfactory.arrays import Tree
from envfactory.envs.wrappers.memory import Remembering
from envfactory.spaces.structure import Space


class Hooks(Remembering):
    """What to do at each moment in the life of one env."""

    def shown_space(self, space: Space) -> Space:
        return space

    def shown(self, observation: Tree, space: Space) -> Tree:
        """`space` is that of the observation as it comes."""
        return observation

    def noted(self, info: dict[str, Any]) -> dict[str, Any]:
        return info

    def before_reset(self, seed: int | None) -> None: ...

    def after_reset(self) -> None: ...

    def after_step(self) -> None: ...

    def before_close(self) -> None: ...


class CallsHooks(Remembering):
    """Mixed into the base wrapper of each kind of env."""

    env: Any

    def __init__(self, env: Any, hooks: Hooks) -> None:
        super().__init__(env)  # type: ignore[call-arg]
        self.hooks, self.name_in_checkpoints = hooks, hooks.name_in_checkpoints

    def reset(self, seed: int | None = None, options: dict | None = None) -> Any:
        self.hooks.before_reset(seed)
        result = self.env.reset(seed=seed, options=options)
        self.hooks.after_reset()
        return self._added_to(result)

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        if action is not None:  # in a turn-based game, None only takes a finished agent away
            self.hooks.after_step()
        return self._added_to(result)

    def _added_to(self, result: Any) -> Any:
        return result

    def close(self) -> None:
        try:
            self.hooks.before_close()
        finally:
            self.env.close()

    def memory(self) -> dict[str, Tree]:
        return self.hooks.memory()

    def recall(self, memory: dict[str, Tree]) -> None:
        self.hooks.recall(memory)
