"""Our envs as a Stable-Baselines3 `VecEnv`, which resets a row in the step that ends its episode."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from envfactory.envs.adapters import config_of, plan_of
from envfactory.envs.simulators.lookup import kind_of
from envfactory.errors import ConfigError, DataError
from envfactory.spaces.encoding import digest
from envfactory.spaces.nest import nest_of
from envfactory.spaces.structure import describe

_OURS_ALONE = ("final_obs", "final_info", "filler")


class Sb3Env(VecEnv):
    """Rows are laid out by agent, then by env."""

    def __init__(self, env: Any) -> None:
        plan = plan_of(env)
        self.env, self.pipeline = env, env.pipeline
        config, groups = config_of(env), plan.groups
        if config.num_envs is None and kind_of(env) == "turn_based":
            raise ConfigError(f"{config.env} is turn-based, and Stable-Baselines3 moves all its rows at once.")
        if len({(digest(group.observation_space), digest(group.action_space)) for group in groups}) > 1:
            each = "; ".join(f"{g.name}: {describe(g.observation_space)}, {describe(g.action_space)}" for g in groups)
            raise ConfigError(
                f"Stable-Baselines3 has one policy, but the agents' spaces differ ({each}). "
                "For observations, add connectors.flatten={} and connectors.pad={}."
            )
        self._agents, self._vector = plan.blueprint.agents, config.num_envs is not None
        self._envs, self._same_step = config.num_envs or 1, config.autoreset == "same_step"
        if self._vector and not (self._same_step or env.resets_partly):
            raise ConfigError(
                f"Stable-Baselines3 resets each env by itself, which {config.env} can't do on "
                f"backend={config.backend}. Set backend=sync."
            )
        self._observations = nest_of(groups[0].observation_space)
        self._actions = nest_of(groups[0].action_space, "action")
        super().__init__(self._envs * (len(self._agents) or 1), groups[0].observation_space, groups[0].action_space)

    def reset(self) -> Any:
        observations, info = self.env.reset(seed=self._seeds[0], options=self._options[0] or None)
        self._reset_seeds()
        self._reset_options()
        self.reset_infos = self._by_row(info)
        return self._batch(observations)

    def step_async(self, actions: Any) -> None:
        self._pending = self._actions.read(actions, self.num_envs)

    def step_wait(self) -> Any:
        observations, *outcome, info = self.env.step(self._env_actions())
        rewards, terminated, truncated = map(self._joined, outcome)
        done, infos = terminated | truncated, self._by_row(info)
        if self._agents and (done.reshape(-1, self._envs) != done[: self._envs]).any():
            raise self._not_together()
        for row_info, cut in zip(infos, (truncated & ~terminated).tolist(), strict=True):
            row_info["TimeLimit.truncated"] = cut
        if done.any():
            observations = self._restart(observations, info, infos, done)
        return self._batch(observations), rewards.astype(np.float32), done, infos

    def _restart(self, observations: Any, info: dict, infos: list[dict], done: np.ndarray) -> Any:
        """Put the last observations in `infos`, and return those that follow the reset."""
        if self._vector and self._same_step:
            last = self._rows(self._batch(info["final_obs"])) if self._agents else info["final_obs"]
            starting, ending = [dict(one) for one in infos], self._by_row(info["final_info"])
            for row in np.flatnonzero(done):
                infos[row] = ending[row] | {"TimeLimit.truncated": infos[row]["TimeLimit.truncated"]}
        else:
            last = self._rows(self._batch(observations))
            options = {"reset_mask": done[: self._envs].copy()} if self._vector else None
            observations, info = self.env.reset(options=options)
            starting = self._by_row(info)
        for row in np.flatnonzero(done):
            infos[row]["terminal_observation"], self.reset_infos[row] = last[row], starting[row]
        return observations

    def _env_actions(self) -> Any:
        nest, count = self._actions, self._envs
        parts = [
            nest.take(self._pending, slice(start, start + count)) if self._vector else nest.row(self._pending, start)
            for start in range(0, self.num_envs, count)
        ]
        return dict(zip(self._agents, parts, strict=True)) if self._agents else parts[0]

    def _by_agent(self, values: Any) -> list[Any]:
        if not all(agent in values for agent in self._agents):
            raise self._not_together()
        return [values[agent] for agent in self._agents] if self._agents else [values]

    def _joined(self, values: Any) -> np.ndarray:
        return np.ravel(self._by_agent(values))

    def _batch(self, observations: Any) -> Any:
        parts = self._by_agent(observations)
        if not self._vector:
            return self._observations.read_rows(parts)
        return self._observations.concatenate(parts) if self._agents else observations

    def _rows(self, batch: Any) -> list[Any]:
        return self._observations.rows(batch, self.num_envs)

    def _by_row(self, info: dict) -> list[dict]:
        if not self._vector:
            return [dict(one) for one in self._by_agent(info)]
        if self._agents and not all(flags.all() for flags in info["active"].values()):
            raise self._not_together()
        return [row for one in self._by_agent(info) for row in _unbatch_info(one, self._envs)]

    def _not_together(self) -> DataError:
        return DataError(
            "an agent is absent while others play, and Stable-Baselines3 has no idle rows. "
            "Use a learner that does, or an env whose agents start and end together."
        )

    def close(self) -> None:
        self.env.close()

    def get_images(self) -> Sequence[Any]:
        frames = self.env.render()
        return [*frames] if self._vector else [frames]

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        if attr_name == "render_mode":
            values = [getattr(self.env, attr_name, None)] * self._envs
        else:
            values = self.env.get_attr(attr_name) if self._vector else [_attribute(self.env, attr_name)]
        return [values[row % self._envs] for row in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        chosen = self._chosen(indices)
        if not self._vector:
            setattr(self.env.unwrapped, attr_name, value)
            return
        old = self.env.get_attr(attr_name) if len(chosen) < self._envs else ()
        self.env.set_attr(attr_name, [value if index in chosen else old[index] for index in range(self._envs)])

    def env_method(self, method_name: str, *method_args: Any, indices: Any = None, **method_kwargs: Any) -> list[Any]:
        chosen = self._chosen(indices)
        if self._vector and len(chosen) == self._envs:
            results: Any = self.env.call(method_name, *method_args, **method_kwargs)
        elif envs := getattr(self.env.unwrapped, "envs", None) if self._vector else [self.env]:
            results = {index: _attribute(envs[index], method_name)(*method_args, **method_kwargs) for index in chosen}
        else:
            raise ConfigError(f"only backend=sync can call {method_name} on some of its envs. Leave out indices.")
        return [results[row % self._envs] for row in self._get_indices(indices)]

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        """Our `episode` stands in for a `Monitor`, so that evaluation reports raw returns of whole games."""
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]

    def _chosen(self, indices: Any) -> list[int]:
        return sorted({row % self._envs for row in self._get_indices(indices)})


def _attribute(env: Any, name: str) -> Any:
    return env.get_wrapper_attr(name) if hasattr(env, "get_wrapper_attr") else getattr(env, name)


def _unbatch_info(info: dict, count: int) -> list[dict]:
    """Gymnasium's dict of arrays, each with its `_key` mask, as a dict for each env."""
    rows: list[dict] = [{} for _ in range(count)]
    for key, values in info.items():
        if key in _OURS_ALONE or (str(key).startswith("_") and key[1:] in info):
            continue
        each = _unbatch_info(values, count) if isinstance(values, dict) else values
        for row in np.flatnonzero(info[f"_{key}"]) if f"_{key}" in info else range(count):
            rows[row][key] = each[row]
    return rows
