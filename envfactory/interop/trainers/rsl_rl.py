"""Our vector envs as rsl_rl's `VecEnv`, with the statistics in its runners' checkpoints."""

import inspect
import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from rsl_rl.env import VecEnv
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict

from envfactory.arrays import Array, Tree
from envfactory.compiler import trees
from envfactory.envs.adapters import config_of, plan_of
from envfactory.envs.adapters.episode_report import report_in
from envfactory.errors import ConfigError, located
from envfactory.pipeline import file
from envfactory.spaces.nest import nest_of
from envfactory.spaces.structure import describe, is_float_box

PIPELINE = "envfactory_pipeline"  # in a checkpoint's `infos`, the bytes of a pipeline file


class RslRlEnv(VecEnv):
    def __init__(self, env: Any) -> None:
        _check(env)
        self.env, self.pipeline, self._config, self._plan = env, env.pipeline, config_of(env), plan_of(env)
        self.unwrapped = getattr(env, "simulator", env.unwrapped)
        self.num_envs, self.num_actions = env.num_envs, env.single_action_space.shape[0]
        self.cfg = getattr(self.unwrapped, "cfg", self._config.as_mapping())
        self.max_episode_length = getattr(self.unwrapped, "max_episode_length", self._plan.blueprint.max_steps)
        self._shown: Any = None
        self._inferring = False
        self.get_observations()

    @property
    def episode_length_buf(self) -> torch.Tensor:
        if not hasattr(self.unwrapped, "episode_length_buf"):
            raise ConfigError("this simulator has no episode_length_buf to set. Leave init_at_random_ep_len false.")
        self.get_observations()  # a reset that is due would undo what the runner sets next
        return self.unwrapped.episode_length_buf

    @episode_length_buf.setter
    def episode_length_buf(self, lengths: torch.Tensor) -> None:
        self.unwrapped.episode_length_buf = lengths

    def get_observations(self) -> TensorDict:
        # A runner asks its env for nothing as it saves, and this call is all that it makes as it is built.
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            if frame.f_code.co_name == "__init__" and isinstance(runner := frame.f_locals.get("self"), OnPolicyRunner):
                self._join(runner)
                break
        if self._shown is None:
            with torch.inference_mode(self._inferring):  # what a simulator made in that mode can be reset only in it
                self.reset()
        return self._shown

    def reset(self) -> tuple[TensorDict, dict[str, Any]]:
        observations, info = self.env.reset()
        leaf = trees.leaves(observations)[0][1]
        self.device, self._takes_tensors = _tensor(leaf).device, torch.is_tensor(leaf)
        self._shown = self._groups(observations)
        return self._shown, info

    def step(self, actions: torch.Tensor) -> tuple[TensorDict, torch.Tensor, torch.Tensor, dict[str, Any]]:
        if self._shown is None:
            self.get_observations()
        self._inferring = torch.is_inference_mode_enabled()
        observations, rewards, *flags, info = self.env.step(
            actions if self._takes_tensors else actions.numpy(force=True)
        )
        terminated, truncated = map(_tensor, flags)
        done, log = terminated | truncated, dict(info.get("log", {}))
        extras = {key: value for key, value in info.items() if key != "episode"}  # rsl_rl would log it in place of log
        if self._config.autoreset == "disabled" and done.any():
            extras["final_obs"], log = self._groups(observations), log | self._ended(info, done)
            observations, starting = self.env.reset(options={"reset_mask": done})
            log |= starting.get("log", {})
        elif "final_info" in info:
            log |= self._ended(info, done)
            if "final_obs" in info:
                extras["final_obs"] = self._groups(self._as_batch(info["final_obs"], observations))
        if not getattr(self.cfg, "is_finite_horizon", False):
            extras["time_outs"] = truncated & ~terminated
        self._shown = self._groups(observations)
        return self._shown, _tensor(rewards).float(), done.long(), extras | {"log": log}

    def close(self) -> None:
        self.env.close()

    def _groups(self, observations: Tree) -> TensorDict:
        groups = observations if isinstance(observations, dict) else {"policy": observations}
        return TensorDict(trees.mapped(lambda leaf: _tensor(leaf).float(), groups), [self.num_envs])

    def _as_batch(self, final: Tree, observations: Tree) -> Tree:
        """Gymnasium's vector envs list last observations, with None for the envs that go on."""
        if not (isinstance(final, np.ndarray) and final.dtype == object):
            return final
        nest = nest_of(self.env.single_observation_space)
        return nest.read_rows([nest.row(observations, row) if one is None else one for row, one in enumerate(final)])

    def _ended(self, info: dict[str, Any], done: torch.Tensor) -> dict[str, Any]:
        """What is reported of the episodes that ended, by us and by the simulator."""
        log = {}
        for report in (info.get("final_info", {}).get("episode"), report_in(info, self._config.episode_key)):
            for name, values in report.items() if isinstance(report, Mapping) else ():
                if name != "l" and not name.startswith("_"):
                    by_env = getattr(values, "shape", None) == done.shape
                    log["raw_return" if name == "r" else name] = _tensor(values)[done].float() if by_env else values
        return log

    def _join(self, runner: Any) -> None:
        """From now on, this runner saves and loads the statistics with its networks."""
        moving = (one for one in self._plan.stages if one.statistics and not one.stage.learns_in_fit)
        learning = [one.spec.path for one in moving if one not in self._plan.frozen]
        if learning and any(base.__name__ == "OffPolicyRunner" for base in type(runner).__mro__):
            raise ConfigError(
                f"its replay buffer would go stale as the statistics of {learning[0]} change. Save env.pipeline after "
                "some random steps, and set restore=FILE frozen=true. Or use rsl_rl's own obs_normalization."
            )
        save, load = runner.save, runner.load

        def save_with_pipeline(path: str, infos: dict | None = None) -> None:
            self.pipeline.save(buffer := io.BytesIO())
            save(path, {**(infos or {}), PIPELINE: buffer.getvalue()})

        def load_with_pipeline(path: str, *arguments: Any, **options: Any) -> Any:
            infos = load(path, *arguments, **options)
            if PIPELINE in (infos or {}):
                with located(str(path)):
                    file.read(io.BytesIO(infos[PIPELINE])).restore(self._plan)
                self._shown = None  # it was made with other statistics
            elif learning and not self._config.restore:
                raise ConfigError(
                    f"{path} was not saved through to_rsl_rl, so it lacks the statistics of {learning[0]}. "
                    "Remove that stage, or give them with restore=FILE."
                )
            return infos

        runner.save, runner.load = save_with_pipeline, load_with_pipeline


def _tensor(array: Array) -> torch.Tensor:
    return array if torch.is_tensor(array) else torch.from_dlpack(array)


def _check(env: Any) -> None:
    config = config_of(env)
    if not hasattr(env, "pipeline"):
        raise ConfigError(f"to_rsl_rl takes an env as make or wrap returned it, not one in a {type(env).__name__}.")
    if config.num_envs is None or plan_of(env).blueprint.agents:
        raise ConfigError("rsl_rl needs a vector env of one agent. Set num_envs, on an env that has no agents.")
    if not is_float_box(actions := env.single_action_space) or len(actions.shape) != 1:
        raise ConfigError(f"rsl_rl acts with a vector of floats, but the action space is {describe(actions)}.")
    if config.autoreset == "next_step" or (config.autoreset == "disabled" and not env.resets_partly):
        raise ConfigError("rsl_rl needs each env to start again in the step that ends it. Set autoreset=same_step.")
