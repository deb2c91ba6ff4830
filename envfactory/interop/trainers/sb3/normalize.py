"""The `VecNormalize` that Stable-Baselines3 looks for. The stages have run already, so it keeps no statistics."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize

from envfactory.arrays import Tree
from envfactory.envs.adapters import plan_of, runner_of
from envfactory.errors import ConfigError
from envfactory.interop.trainers.sb3.stored import ACTIONS, Cut, Originals
from envfactory.interop.trainers.sb3.vec_env import Sb3Env


def as_vec_env(env: Any) -> VecEnv:
    rows: Any = Sb3Env(env)
    if not rows.pipeline.statistics():
        return rows
    normalized: Any = Sb3Normalize(rows)
    if plan_of(env).follows and any(normalized._is_transposed):
        # `EvalCallback` matches wrappers by depth, and SB3 puts one more round a training env that shows images.
        return Sb3Normalize(normalized)
    return normalized


class Sb3Normalize(VecNormalize):
    """Off-policy algorithms store its `get_original_*`, and pass what they sample through its `normalize_*`."""

    venv: Sb3Env

    def __init__(self, venv: Sb3Env) -> None:
        VecEnvWrapper.__init__(self, venv)
        self.metadata, self._plan, self.norm_reward = venv.metadata, plan_of(venv), True
        self._observations, self._rewards = venv.observation_cut, venv.reward_cut
        self._nest = self._observations.shown
        self._actions = Cut(runner_of(venv), ACTIONS)
        self._seen = Originals(self._observations, self.num_envs) if self._observations.after else None
        self._paid = self._rewards.watch() if self._rewards.with_statistics else None
        self._ended: list[tuple[int, Tree]] = []  # rows whose episode the last step ended, and what they showed last
        # SB3 puts a VecTransposeImage outside us for these, so its buffers hold them with the channels first.
        self._is_transposed = [
            is_image_space(leaf) and not is_image_space_channels_first(leaf) for leaf in self._nest.leaves
        ]
        self._stored_under: dict[Cut, list[bytes]] = {}  # for stacks that can't be cut: the first step's statistics

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"class_attributes": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, class_attributes=dict.fromkeys(dir(type(self))))

    def reset(self) -> Tree:
        self._shown, self._ended = self.venv.reset(), []
        self.reset_infos = self.venv.reset_infos
        if self._seen:
            self._seen.restart(np.ones(self.num_envs, bool))
        return self._shown

    def step_wait(self) -> Any:
        if self._seen:
            self._seen.before_step()
        self._was_playing = self.venv.playing
        self._shown, self._given, done, infos = self.venv.step_wait()
        if self._seen:
            self._seen.after_step(done)
            self._ended = [(row, infos[row]["terminal_observation"]) for row in done.nonzero()[0].tolist()]
        return self._shown, self._given if self.norm_reward else self._unnormalized_reward(), done, infos

    def get_original_obs(self) -> Tree:
        if isinstance(self.observation_space, spaces.Discrete) and not self._seen:
            return self._shown[:, None].copy()  # SB3 indexes a second axis, which its buffer has too
        if not self._seen:
            return self._channels_first(self._nest.copy(self._shown))
        return self._as_buffered(self._seen.latest(), self.venv.playing)

    def get_original_reward(self) -> np.ndarray:
        """SB3 calls this as it stores a step."""
        for cut in (self._observations, self._rewards, self._actions):
            if cut.obstacle and cut not in self._stored_under:
                self._stored_under[cut] = cut.statistics()
        # Frozen statistics go into a buffer that can't have them applied later.
        is_final = self._rewards.obstacle and self.norm_reward and not self._rewards.is_learning()
        return self._given.copy() if is_final else self._unnormalized_reward()

    def _unnormalized_reward(self) -> np.ndarray:
        if not self._paid:
            return self._given.copy()
        return np.where(self._was_playing, self._paid.latest, 0).astype(np.float32)

    def normalize_obs(self, obs: Tree) -> Tree:
        self._refuse_if_stale(self._observations)
        if not self._seen:
            return self._nest.map(np.array, obs)
        return self._channels_first(self._observations.sampled(self._moved(obs, -3, -1)))

    def normalize_reward(self, reward: np.ndarray) -> np.ndarray:
        self._refuse_if_stale(self._actions)
        if not self.norm_reward:
            return np.array(reward, np.float32)
        self._refuse_if_stale(self._rewards)
        return self._rewards.sampled(reward).astype(np.float32)

    def unnormalize_obs(self, obs: Tree) -> Tree:
        """SB3 asks this of each `terminal_observation` in turn. Those are looked up, since clipping has no inverse."""
        for place, (row, shown) in enumerate(self._ended if self._seen else ()):
            if all(map(np.array_equal, self._nest.split(obs), self._nest.split(self._channels_first(shown)))):
                del self._ended[place]
                return self._nest.row(self._as_buffered(self._seen.last(), self._was_playing), row)  # type: ignore[union-attr]
        return self._observations.undo(obs)

    def unnormalize_reward(self, reward: np.ndarray) -> np.ndarray:
        return self._rewards.undo(reward) if self.norm_reward else reward

    def save(self, save_path: str) -> None:
        """Write our pipeline file, whatever the name ends in. `restore=` and `Pipeline.load` read it."""
        self.venv.pipeline.save(save_path)

    @property
    def norm_obs(self) -> bool:  # type: ignore[override]
        return bool(self._seen)

    @property
    def training(self) -> bool:
        return not self._plan.frozen.issuperset(self._plan.stages)

    @training.setter
    def training(self, learn: bool) -> None:
        if learn:
            self.venv.pipeline.unfreeze()
        else:
            self.venv.pipeline.freeze()

    @property
    def ret_rms(self) -> Any:
        """`EvalCallback` copies this to its own env, so it stands for all the statistics."""
        return self.venv.pipeline.statistics()

    @ret_rms.setter
    def ret_rms(self, statistics: Any) -> None:
        if not isinstance(statistics, Mapping):
            raise ConfigError("these statistics are SB3's own. Move them in with env.pipeline.set_statistics.")
        if not self._plan.follows:
            self.venv.pipeline.set_statistics(statistics)

    def _refuse_if_stale(self, cut: Cut) -> None:
        """Only a sample shows that there is a buffer. On-policy algorithms take none, and so train on any stack."""
        if cut.obstacle and (cut.is_learning() or self._stored_under.get(cut) not in (None, cut.statistics())):
            raise ConfigError(
                f"a replay buffer would go stale as the statistics change, because {cut.obstacle}, or keep the "
                "statistics fixed from the first step, with restore=FILE frozen=true."
            )

    def _as_buffered(self, batch: Tree, playing: np.ndarray) -> Tree:
        if len(absent := (~playing).nonzero()[0]):
            self._nest.put(batch, absent, self._nest.zeros(len(absent)))
        return self._channels_first(batch)

    def _channels_first(self, values: Tree) -> Tree:
        return self._moved(values, -1, -3)

    def _moved(self, values: Tree, source: int, target: int) -> Tree:
        pairs = zip(self._nest.split(values), self._is_transposed, strict=True)
        return self._nest.join([np.moveaxis(leaf, source, target) if moves else leaf for leaf, moves in pairs])
