import gymnasium as gym
import imageio
import numpy as np
import pytest
from gymnasium import spaces
from tapes import Tape

import envfactory
from envfactory import ConfigError


class Painter(Tape):
    """Its frames show how many it has rendered."""

    rendered = 0

    def __init__(self, render_mode=None, frame=None):
        super().__init__(lengths=[12], render_mode=render_mode)
        self.canvas, self.frame = np.zeros((16, 16, 3), np.uint8), frame

    def render(self):
        if self.frame == "crash":
            raise RuntimeError("no OpenGL context")
        self.rendered += 1
        self.canvas[:] = self.rendered
        return None if self.frame == "nothing" else self.canvas


def painter(*overrides):
    return envfactory.make("env=test_rendering:Painter", *overrides)


def test_pixels_after_a_skip_render_once_a_step():
    env = painter("wrappers.frame_skip.skip=3", "wrappers.pixels.shape=[4,8]")
    seen = [env.reset()[0], env.step(np.zeros(2))[0], env.step(np.zeros(2))[0]]
    assert env.observation_space == spaces.Box(0, 255, (4, 8, 3), np.uint8)
    assert [np.unique(image).tolist() for image in seen] == [[1], [2], [3]]


def test_pixels_join_a_dict_observation():
    env = envfactory.make("minigrid", "connectors=none", "wrappers.pixels={shape:[8,8],keep_state:true}")
    assert list(env.reset()[0]) == ["pixels", "direction", "image", "mission"]


@pytest.mark.parametrize("wrapper", ["pixels.shape=[8,8]", "record_video={}"])
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["env=custom:Joint"], 'can\'t render images.*take render_mode="rgb_array"'),
        (["env=Blackjack-v1", "env_kwargs.render_mode=human"], "Set env_kwargs.render_mode=rgb_array"),
        (["env=test_rendering:Painter", "env_kwargs.frame=crash"], "no OpenGL context.*MUJOCO_GL=egl"),
        (["env=test_rendering:Painter", "env_kwargs.frame=nothing"], r"render\(\) gave None"),
    ],
)
def test_an_env_that_cannot_render_is_told_how(wrapper, overrides, message):
    with pytest.raises(ConfigError, match=message):
        envfactory.make(*overrides, f"wrappers.{wrapper}").reset()


def test_pixels_need_a_height_and_a_width():
    with pytest.raises(ConfigError, match=r"wrappers\.pixels: shape is \[84\]; give a height and a width"):
        envfactory.load_config("env=CartPole-v1", "wrappers.pixels.shape=[84]")


def videos(folder):
    """How many frames each file has."""
    return {path.name: len(imageio.mimread(path, memtest=False)) for path in sorted(folder.iterdir())}


def test_a_later_video_leaves_the_earlier_one_alone(tmp_path):
    for steps in (2, 4):
        env = painter("wrappers.record_video={}")
        env.reset()
        for _ in range(steps):
            env.step(np.zeros(2))
        env.close()
    assert videos(tmp_path / "videos") == {"training-episode-0.mp4": 3, "training-episode-0-2.mp4": 5}


def test_nothing_is_written_before_a_reset(cli, tmp_path):
    assert cli("explain", "env=tapes:Tape", "wrappers.record_video={}").status == 0
    assert not list(tmp_path.iterdir())


def test_recording_leaves_a_collection_of_frames_to_the_caller():
    gym.register("Painter-v0", Painter)
    env = envfactory.make("env=Painter-v0", "env_kwargs.render_mode=rgb_array_list", "wrappers.record_video={}")
    env.reset()
    env.step(np.zeros(2))
    assert len(env.render()) == 2


@pytest.mark.trial
@pytest.mark.parametrize("layout", [[], ["num_envs=2", "autoreset=disabled"]], ids=["one", "vector"])
def test_a_video_of_parallel_agents(layout, tmp_path):
    env = envfactory.make("mpe", "wrappers.record_video={}", *layout)
    env.reset()
    for _ in range(3):
        env.step(env.action_space.sample() if layout else dict.fromkeys(env.agents, 0))
    env.close()
    assert videos(tmp_path / "videos") == {"training-episode-0.mp4": 4}


@pytest.mark.trial
def test_a_video_of_a_board_game_has_a_frame_for_each_move(tmp_path):
    env = envfactory.make("board_game", "env_kwargs.screen_scaling=2", "wrappers.record_video={}")
    env.reset()
    for move in [0, 1, 0, 1, 0, 1, 0, None, None]:
        env.step(move)
    env.close()
    assert videos(tmp_path / "videos") == {"training-episode-0.mp4": 8}
