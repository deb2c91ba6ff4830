import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from tools import ROOT, assert_same, python

import envfactory
from envfactory import ConfigError, DataError, Pipeline

PENDULUM = "env=Pendulum-v1", "filters=mean_std", "rewards=normalize"
FIXTURES = ROOT / "tests" / "fixtures" / "version_1"


def trained(*arguments):
    env = envfactory.make(*arguments)
    env.reset()
    for _ in range(5):
        env.step(env.action_space.sample())
    return env


@pytest.fixture
def saved():
    trained(*PENDULUM).pipeline.save("saved.safetensors")
    return Path("saved.safetensors")


def test_a_version_1_file_gives_the_numbers_it_gave_when_it_was_written():
    pipeline = Pipeline.load(FIXTURES / "pipeline.safetensors")
    expected = json.loads((FIXTURES / "pipeline.json").read_text())
    assert pipeline.reset({"kind": 0, "place": [1, 2]}).tolist() == expected["reset"]
    assert pipeline.action([0.5]).tolist() == expected["action"]
    observation, reward = pipeline.step({"kind": -1, "place": [3, 4]}, 2.0)
    assert [observation.tolist(), reward] == expected["step"]


def test_restore_goes_on_learning_unless_frozen(saved):
    assert trained(*PENDULUM, f"restore={saved}").pipeline.statistics()["filters.mean_std"]["count"] == 12
    assert_same(
        trained(*PENDULUM, f"restore={saved}", "frozen=true").pipeline.statistics(), Pipeline.load(saved).statistics()
    )


@pytest.mark.parametrize(
    ("override", "difference"),
    [
        ("filters.mean_std.clip=5", "filters.mean_std.clip is 10 in the file, but 5 here"),
        ("connectors=flat", r"connectors is \[\] in the file, but \[flatten\] here"),
        ("env=MountainCarContinuous-v0", r"observation space is float32\[3\].*float32\[2\]"),
        ("wrappers=skip", "frame_skip"),
    ],
)
def test_a_file_for_another_pipeline_is_refused_with_the_difference(saved, override, difference):
    with pytest.raises(ConfigError, match=f"saved.safetensors.*{difference}"):
        envfactory.make(*PENDULUM, f"restore={saved}", override)


def test_frozen_needs_statistics():
    with pytest.raises(ConfigError, match="no statistics"):
        envfactory.make(*PENDULUM, "frozen=true")


def rewrite(path, metadata=None, arrays=None):
    with safetensors.safe_open(path, "numpy") as file:
        old = file.metadata()
    safetensors.numpy.save_file(safetensors.numpy.load_file(path) | (arrays or {}), path, old | (metadata or {}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "cut off"),
        (lambda path: path.write_bytes(b""), "cut off"),
        (lambda path: path.unlink(), "not a file"),
        (lambda path: rewrite(path, {"format": "pt"}), "not a pipeline"),
        (lambda path: rewrite(path, {"version": "2"}), "version 2.*Upgrade"),
        (lambda path: rewrite(path, {"pipeline": "{}"}), "damaged"),
        (lambda path: rewrite(path, arrays={"statistics/0/filters.mean_std/total": np.ones(3)}), "shape"),
        (lambda path: rewrite(path, arrays={"statistics/0/filters.mean_std/total": np.full(7, np.nan)}), "impossible"),
    ],
)
def test_a_bad_file_is_refused_by_name(saved, damage, message):
    damage(saved)
    with pytest.raises(ConfigError, match=f"saved.safetensors.*{message}"):
        Pipeline.load(saved)


def test_a_target_is_imported_only_with_trust(cli):
    trained("env=Pendulum-v1", "connectors.mine._target_=custom.Negate").pipeline.save("mine.safetensors")
    with pytest.raises(ConfigError, match=r"custom\.Negate.*trust=True"):
        Pipeline.load("mine.safetensors")
    assert cli("explain", "mine.safetensors", "--json").json["imports"] == ["custom.Negate"]
    assert Pipeline.load("mine.safetensors", trust=True).reset([1, 0, 2]).tolist() == [-1, 0, -2]


DEPLOYED = """
import sys
sys.modules |= dict.fromkeys(["ale_py", "mujoco", "minigrid", "pettingzoo", "hydra"])  # so that importing one fails
import numpy as np, envfactory
pipeline = envfactory.Pipeline.load("atari.safetensors")
print(pipeline.reset(np.zeros((210, 160, 3), np.uint8)).shape)
"""


def test_deployment_needs_no_simulator():
    envfactory.make("atari").pipeline.save("atari.safetensors")
    assert python(DEPLOYED).strip() == "(4, 84, 84)"


def test_stepping_by_hand_out_of_order_is_refused():
    pipeline = envfactory.make("env=Pendulum-v1", "connectors.previous={}").pipeline
    with pytest.raises(DataError, match="before reset"):
        pipeline.step([0, 0, 0])
    pipeline.reset([0, 0, 0])
    with pytest.raises(DataError, match=r"call action\(a\)"):
        pipeline.step([0, 0, 0])


SAVING = """
import os, signal, sys, envfactory
pipeline = envfactory.make(*sys.argv[1:]).pipeline
os.fsync = lambda file: (os.truncate(file, 100), os.kill(os.getpid(), signal.SIGKILL))
pipeline.save("saved.safetensors")
"""


def test_a_kill_in_the_middle_of_save_leaves_the_previous_file(saved):
    before = saved.read_bytes()
    assert subprocess.run([sys.executable, "-c", SAVING, *PENDULUM]).returncode == -9
    assert saved.read_bytes() == before


def test_a_reader_never_meets_half_a_file(saved):
    code = f"import envfactory\np = envfactory.Pipeline.load('{saved}')\nprint(flush=True)\nwhile 1: p.save('{saved}')"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as saver:
        saver.stdout.readline()
        try:
            for _ in range(30):
                time.sleep(0.003)
                assert Pipeline.load(saved).statistics()["filters.mean_std"]["count"] == 6
        finally:
            saver.kill()


def test_a_buffer_is_put_back_when_its_row_starts_an_episode():
    env = envfactory.make("env=tapes:Tape", "env_kwargs.lengths=[1,5]", "num_envs=2", "autoreset=same_step")
    hidden = env.pipeline.buffer([7.0])
    env.reset(seed=0)
    hidden += 1
    env.step(np.zeros((2, 2)))
    assert hidden.tolist() == [[7], [8]]
