"""Wrappers that use what an env renders: as its observation, or for a video."""

import itertools
import os
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from envfactory import limits
from envfactory.arrays import TRACED, Tree
from envfactory.compiler import Compiled
from envfactory.envs.wrappers.hooked import Hooked
from envfactory.envs.wrappers.hooks import Hooks
from envfactory.errors import ConfigError
from envfactory.imports import require
from envfactory.spaces.structure import Space, box, dict_space
from envfactory.stages.images import Resize
from envfactory.stages.params import param
from envfactory.stages.wrapper import Site, Wrapper

PIXELS, STATE = "pixels", "state"
_RGB, _RGB_LIST = "rgb_array", "rgb_array_list"
_USUAL_FPS = 30


class _Rendering(Wrapper):
    def env_kwargs(self) -> dict[str, Any]:
        return {"render_mode": _RGB}


class Pixels(_Rendering, family="wrapper", name="pixels"):
    """Observe what `render()` shows, as a uint8 RGB image.

    It renders once for each step that it is asked for, so put it after a skip. An image of another size is resized by
    area; it is quicker to have the simulator render at this size, through `env_kwargs`.
    """

    shape: tuple[int, ...] = param("the image's height and width", least=1)
    keep_state: bool = param(
        "give a Dict of `pixels` and `state`; if the observation is a Dict, add `pixels` to it", default=False
    )

    alters_steps = True

    def __post_init__(self) -> None:
        Resize(shape=self.shape)  # checks the shape

    def wrap(self, env: gym.Env, site: Site) -> Any:
        _require_images(env)
        limits.check_observation_size(self.shape[0] * self.shape[1] * 3, "Choose a smaller shape.")
        return _Pixels(env, self.shape, self.keep_state)


class RecordVideo(_Rendering, Hooked, family="wrapper", name="record_video"):
    """Save episodes as MP4 files. A vector env records its first env only. Needs the extra `video`.

    A file is named as `training-episode-0.mp4`. If that name is taken, it is `training-episode-0-2.mp4`, and so on.
    """

    folder: str = param("where the files go", default="videos")
    every: int = param("record episodes 0, `every`, `2 * every`, ...", default=1, least=1)

    def hooks(self, env: Any, site: Site) -> Hooks | None:
        require("moviepy")
        _require_images(env)
        if site.index:
            return None
        folder = Path(os.path.abspath(os.path.expanduser(self.folder)))
        return _Recorder(env, folder, "evaluation" if site.evaluation else "training", self.every)


def _require_images(env: Any) -> None:
    mode, offered = getattr(env, "render_mode", None), getattr(env, "metadata", {}).get("render_modes")
    if mode is None or (offered and not {_RGB, _RGB_LIST} & set(offered)):
        raise ConfigError(
            f"this env can't render images: its render_mode is {mode}, and it offers {list(offered or [])}. "
            f'Remove the wrapper, or let the env take render_mode="{_RGB}" and return an image from render().'
        )
    if mode not in (_RGB, _RGB_LIST):
        raise ConfigError(f"render_mode is {mode}. Set env_kwargs.render_mode={_RGB}.")


def _rendered(env: Any, wrapper: str) -> np.ndarray:
    """The env's present frame, as a copy."""
    try:
        # Rendering would empty a collection of frames, which is the caller's to take.
        collects = env.render_mode == _RGB_LIST and isinstance(env, gym.Env) and env.has_wrapper_attr("frame_list")
        frame = env.get_wrapper_attr("frame_list") if collects else env.render()
    except Exception as error:
        raise ConfigError(
            f"wrappers.{wrapper}: the env can't render ({error!r}). On a machine without a screen, MuJoCo and "
            "dm_control need MUJOCO_GL=egl, or MUJOCO_GL=osmesa and the system's OSMesa library."
        ) from error
    if env.render_mode == _RGB_LIST and frame:
        frame = frame[-1]
    if not (isinstance(frame, np.ndarray) and frame.ndim == 3 and frame.shape[2] in (3, 4)):
        given = f"an array of shape {frame.shape}" if isinstance(frame, np.ndarray) else f"{frame!r:.40}"
        raise ConfigError(
            f"wrappers.{wrapper}: render() gave {given}. It must give an image of shape (height, width, 3)."
        )
    return frame[:, :, :3].astype(np.uint8, order="C")


class _Pixels(gym.ObservationWrapper):
    def __init__(self, env: gym.Env, shape: tuple[int, ...], keep_state: bool) -> None:
        super().__init__(env)
        self._shape, self._keep_state = (*shape, 3), keep_state
        self._resizers: dict[tuple[int, ...], Any] = {}  # by the size that is rendered
        self._is_dict = isinstance(env.observation_space, spaces.Dict)
        self.observation_space = self._space(env.observation_space)

    def _space(self, state: Space) -> Space:
        image = box(0, 255, np.uint8, self._shape)
        if not self._keep_state:
            return image
        entries = state.spaces if self._is_dict else {STATE: state}
        if PIXELS in entries:
            raise ConfigError(f"the observation already has an entry {PIXELS}. Set keep_state=false.")
        return dict_space({PIXELS: image, **entries})

    def observation(self, observation: Any) -> Any:
        image = self._resized(_rendered(self.env, "pixels"))
        if not self._keep_state:
            return image
        return {PIXELS: image, **(observation if self._is_dict else {STATE: observation})}

    def _resized(self, frame: np.ndarray) -> np.ndarray:
        if frame.shape == self._shape:
            return frame
        if frame.shape not in self._resizers:
            _, resize = Resize(shape=self._shape[:2]).plan(box(0, 255, np.uint8, frame.shape))
            self._resizers[frame.shape] = Compiled(partial(resize, TRACED))
        return self._resizers[frame.shape](frame[None])[0]


class _Recorder(Hooks):
    """Keeps an episode's frames, and writes them when the next one starts or the env closes."""

    name_in_checkpoints = "record_video"

    def __init__(self, env: Any, folder: Path, prefix: str, every: int) -> None:
        self._env, self._folder, self._prefix, self._every = env, folder, prefix, every
        self._episode = -1
        self._frames: list[np.ndarray] = []

    def before_reset(self, seed: int | None) -> None:
        self._write()

    def after_reset(self) -> None:
        self._episode += 1
        if self._episode % self._every:
            return
        first = _rendered(self._env, "record_video")
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"wrappers.record_video.folder can't be made ({error}). Choose another.") from None
        self._frames = [first]

    def after_step(self) -> None:
        if self._frames:
            self._frames.append(_rendered(self._env, "record_video"))

    def before_close(self) -> None:
        self._write()

    def memory(self) -> dict[str, Tree]:
        return {"episode": self._episode}

    def recall(self, memory: dict[str, Tree]) -> None:
        self._write()  # these frames are of another episode
        self._episode = int(memory["episode"])

    def _write(self) -> None:
        frames, self._frames = self._frames, []
        if frames:
            fps = getattr(self._env, "metadata", {}).get("render_fps") or _USUAL_FPS
            clip = require("moviepy").ImageSequenceClip(frames, fps=fps)
            clip.write_videofile(str(self._claim_file()), logger=None)

    def _claim_file(self) -> Path:
        """A new, empty file. Creating it settles whose it is, if several processes share the folder."""
        stem, copies = f"{self._prefix}-episode-{self._episode}", itertools.count(2)
        path = self._folder / f"{stem}.mp4"
        while True:
            try:
                path.touch(exist_ok=False)
            except FileExistsError:
                path = self._folder / f"{stem}-{next(copies)}.mp4"
            else:
                return path
