"""Recording episodes."""

from typing import Any

import gymnasium as gym

from envfactory.errors import ConfigError
from envfactory.imports import require
from envfactory.stages.params import param
from envfactory.stages.wrappers.base import Site, Wrapper


class RecordVideo(Wrapper, family="wrapper", name="record_video"):
    """Save episodes as MP4 files. A vector env records its first env only. Needs the extra `video`."""

    folder: str = param("where the files go", default="videos")
    every: int = param("record episodes 0, `every`, `2 * every`, ...", default=1, least=1)

    def env_kwargs(self) -> dict[str, Any]:
        return {"render_mode": "rgb_array"}

    def wrap(self, env: gym.Env, site: Site) -> Any:
        require("moviepy")
        if env.render_mode not in ("rgb_array", "rgb_array_list"):
            raise ConfigError(f"render_mode is {env.render_mode}. Set env_kwargs.render_mode=rgb_array.")
        if site.index:
            return env
        prefix = "evaluation" if site.evaluation else "training"
        return gym.wrappers.RecordVideo(env, self.folder, lambda episode: episode % self.every == 0, name_prefix=prefix)
