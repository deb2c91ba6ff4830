"""Our envs as a Stable-Baselines3 `VecEnv`, which resets a row in the step that ends its episode."""

from typing import Any

import gymnasium
import numpy as np

from envfactory.arrays import to_numpy
from envfactory.compiler import trees
from envfactory.envs.adapters import config_of, plan_of, runner_of
from envfactory.envs.simulators.lookup import kind_of
from envfactory.errors import ConfigError
from envfactory.interop.trainers.sb3 import goals, masks
from envfactory.interop.trainers.sb3.access import EnvAccess
from envfactory.interop.trainers.sb3.infos import EPISODE, settle_episodes, unbatch
from envfactory.interop.trainers.sb3.stored import OBSERVATIONS, REWARDS, Cut
from envfactory.interop.trainers.teams import refuse_paying_the_absent
from envfactory.spaces.encoding import digest
from envfactory.spaces.nest import nest_of
from envfactory.spaces.structure import ACTION_MASK, describe


class Sb3Env(EnvAccess):
    """Rows are laid out by agent, then by env.

    The row of an absent agent shows zeros and pays nothing. It is done when its agent leaves, and again in the step
    before the agent is back, so that no value is carried from one episode to another.
    """

    def __init__(self, env: Any) -> None:
        _check(env)
        super().__init__(env)
        self.pipeline = env.pipeline
        self._same_step = self._vector and self._config.autoreset == "same_step"
        self._observations, self._actions = nest_of(self.observation_space), nest_of(self.action_space, "action")
        self.playing = np.ones(self.num_envs, bool)
        self._all_envs = np.arange(self._envs)
        self._shown: Any = None
        self._had_mask = any(group.info_mask is not None for group in plan_of(env).groups)
        self._shown_infos: list[dict] = []  # those that came with the observations that are shown
        self.observation_cut, self.reward_cut = Cut(runner_of(env), OBSERVATIONS), Cut(runner_of(env), REWARDS)
        self._relabelling = None
        if (
            not self._agents
            and goals.are_in(self.observation_space)
            and goals.are_in(self.pipeline.raw_observation_space)
        ):
            self._relabelling = goals.Relabelling(self._config, self.observation_cut, self.reward_cut)

    def env_method(self, method_name: str, *method_args: Any, indices: Any = None, **method_kwargs: Any) -> list[Any]:
        results = super().env_method(method_name, *method_args, indices=indices, **method_kwargs)
        if method_name != goals.METHOD or not self._relabelling:
            return results
        self._relabelling.check()
        return [self._relabelling.as_stored(rewards) for rewards in results]

    def reset(self) -> Any:
        observations, info = self._on_host(self.env.reset(seed=self._seeds[0], options=self._reset_options_for_envs()))
        self._reset_seeds()
        self._reset_options()
        self.reset_infos = self._by_row(info)
        self._shown_infos = list(self.reset_infos)
        return self._show(observations)

    def _on_host(self, results: Any) -> Any:
        return trees.mapped(_as_numpy, results) if self._batched else results

    def _reset_options_for_envs(self) -> dict | None:
        options = [one or None for one in self._options[: self._envs]]
        if all(one is options[0] for one in options):  # `set_options` repeats a lone dict
            return options[0]
        if not self._reachable:
            self._require_all([0], "take reset options")
        return {"per_env": options}

    def step_async(self, actions: Any) -> None:
        self._pending = self._actions.read(actions, self.num_envs)

    def step_wait(self) -> Any:
        observations, rewards, terminated, truncated, info = self._on_host(self.env.step(self._env_actions()))
        rewards = self._joined(rewards, np.float32)
        terminated, truncated = self._joined(terminated, bool), self._joined(truncated, bool)
        over = done = terminated | truncated
        if self._agents:
            playing, was_playing = self._now_playing(), self.playing
            over = np.tile(self._games_over(info, playing), len(self._agents))
            done = over | (playing != was_playing) | (done & was_playing)
            rewards[~was_playing] = 0
            truncated &= was_playing
        elif self._same_step and "final_info" in info:
            info.pop(self._config.episode_key, None)  # it is in `final_info` too, and belongs to that episode
            info.pop(f"_{self._config.episode_key}", None)
        infos = self._by_row(info)
        self._shown_infos = list(infos)
        if any_done := done.any():
            observations = self._end_episodes(observations, info, infos, done, over)
        for row_info, cut in zip(infos, (truncated & ~terminated).tolist(), strict=True):
            row_info["TimeLimit.truncated"] = cut
        if any_done or self._agents or EPISODE in info:
            settle_episodes(infos, done.tolist(), self._config.episode_key)
        return self._show(observations), rewards, done, infos

    def _end_episodes(self, observations: Any, info: dict, infos: list[dict], done: Any, over: Any) -> Any:
        """Put the last observations in `infos`, and return those that follow. `over` are the rows whose env resets."""
        rows, restarting = done.nonzero()[0].tolist(), over.nonzero()[0].tolist()
        final = None
        if self._same_step and restarting and (final := info.get("final_obs")) is None:
            raise ConfigError("Stable-Baselines3 needs each episode's last observation. Give it in info['final_obs'].")
        if isinstance(final, np.ndarray) and not self._agents:
            last = list(final[rows])
        else:
            batch = self._batch(observations if final is None else final)
            last = self._observations.rows(self._observations.take(batch, np.array(rows)), len(rows))
        if final is not None:
            for row, ending in zip(restarting, self._of_rows(info["final_info"], restarting), strict=True):
                infos[row] = ending
                self._shown_infos[row].pop(self._config.episode_key, None)
        elif restarting:
            options = {"reset_mask": over[: self._envs].copy()} if self._vector else None
            observations, info = self._on_host(self.env.reset(options=options))
            for row, starting in zip(restarting, self._of_rows(info, restarting), strict=True):
                self._shown_infos[row] = starting
        for row in restarting:
            self.reset_infos[row] = self._shown_infos[row]
        for row, observation in zip(rows, last, strict=True):
            infos[row]["terminal_observation"] = observation
        return observations

    def _show(self, observations: Any) -> Any:
        if self._agents:
            self.playing = self._now_playing()
        self._shown = self._batch(observations)
        if self._relabelling:
            self._relabelling.compare(self._shown)
        return self._shown

    def _now_playing(self) -> np.ndarray:
        playing = self._on_host(self.env.playing()) if self._vector else dict.fromkeys(self.env.agents, True)
        return self._joined(playing, bool)

    def _games_over(self, info: dict, playing: np.ndarray) -> np.ndarray:
        return info.get("_final_obs", ~playing.reshape(-1, self._envs).any(axis=0))

    def _env_actions(self) -> Any:
        nest, count, actions = self._actions, self._envs, self._pending
        if not self._agents:
            return actions if self._vector else nest.row(actions, 0)
        if not self._vector:
            return {agent: nest.row(actions, row) for row, agent in enumerate(self._agents) if self.playing[row]}
        starts = range(0, self.num_envs, count)
        return {
            agent: nest.take(actions, slice(at, at + count)) for agent, at in zip(self._agents, starts, strict=True)
        }

    def _joined(self, values: Any, dtype: Any) -> np.ndarray:
        if self._agents:
            values = [values.get(agent, 0) for agent in self._agents]
        return np.array(values, dtype).ravel()

    def _batch(self, observations: Any) -> Any:
        """With zeros for the agents that are not playing."""
        nest = self._observations
        if not self._agents:
            return observations if self._vector else nest.read_one(observations)
        if self._vector:
            batch = nest.concatenate([observations[agent] for agent in self._agents])
        else:
            blank = nest.row(nest.zeros(1), 0)
            batch = nest.read_rows([observations.get(agent, blank) for agent in self._agents])
        if len(absent := (~self.playing).nonzero()[0]):
            nest.put(batch, absent, nest.zeros(len(absent)))
        return batch

    def _of_rows(self, info: dict, rows: list[int]) -> list[dict]:
        if self._vector and not self._agents:
            return unbatch(info, np.array(rows))
        everyone = self._by_row(info)
        return [everyone[row] for row in rows]

    def _by_row(self, info: dict) -> list[dict]:
        if self._vector and not self._agents:
            return unbatch(info, self._all_envs)
        each = [info.get(agent, {}) for agent in self._agents] or [info]
        if self._vector:
            return [row for one in each for row in unbatch(one, self._all_envs)]
        return [dict(one) for one in each]

    def _gives_masks(self) -> bool:
        if not isinstance(self.action_space, masks.MASKABLE):
            return False
        if self._had_mask or masks.is_in(self.observation_space):
            return True
        if self._shown is None:
            return masks.is_in_first_info(self._config)
        self._had_mask = any(ACTION_MASK in info for info in self._shown_infos)
        return self._had_mask

    def _masks(self) -> list[np.ndarray]:
        """A row that is absent, or whose `info` has no mask just now, may do anything."""
        if self._shown is None:
            raise gymnasium.error.ResetNeeded("Call reset() first.")
        if masks.is_in(self.observation_space):
            given = list(self._shown[ACTION_MASK])
        else:
            given = [info.get(ACTION_MASK) for info in self._shown_infos]
        anything = np.ones(masks.size(self.action_space), bool)
        return [
            masks.flat(mask) != 0 if playing and mask is not None else anything
            for mask, playing in zip(given, self.playing, strict=True)
        ]


def _as_numpy(value: Any) -> Any:
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        return value
    return np.array(to_numpy(value))[()]


def _check(env: Any) -> None:
    config, groups = config_of(env), plan_of(env).groups
    if not hasattr(env, "pipeline"):
        raise ConfigError(
            f"to_sb3 takes an env as make returned it, and this one is inside {type(env).__name__}. Put that wrapper "
            "in the config, as wrappers.mine._target_=package.Wrapper, or put a VecEnvWrapper round to_sb3(env)."
        )
    refuse_paying_the_absent(plan_of(env), "Stable-Baselines3")
    if config.agent_layout == "stacked":
        raise ConfigError("to_sb3 lays the agents out as rows by itself. Remove agent_layout=stacked.")
    if config.num_envs is None and kind_of(env) == "turn_based":
        raise ConfigError(f"{config.env} is turn-based, and Stable-Baselines3 moves all its rows at once.")
    if len({(digest(group.observation_space), digest(group.action_space)) for group in groups}) > 1:
        each = "; ".join(f"{g.name}: {describe(g.observation_space)}, {describe(g.action_space)}" for g in groups)
        raise ConfigError(
            f"Stable-Baselines3 has one policy, but the agents' spaces differ ({each}). "
            "For observations, add connectors.flatten={} and connectors.pad={}. For actions, add actions.pad={}."
        )
    if (config.num_envs or 1) > 1 and not (config.autoreset == "same_step" or env.resets_partly):
        simulator, fix = f"{config.env} on backend={config.backend}", "Set backend=sync."
        if config.backend == "sync":  # it steps all its envs by itself
            simulator = type(env.unwrapped).__name__
            fix = (
                "Make single envs, with make and num_envs, or use a simulator that resets in the same step. If this "
                "one obeys reset_mask, give it resets_partly = True."
            )
        raise ConfigError(f"Stable-Baselines3 resets each env by itself, which {simulator} is not known to do. {fix}")
