"""What repeats, with a seed and without one."""

import numpy as np
import pytest
from tools import assert_same

import envfactory
from envfactory import Pipeline

NOISY = "env=Pendulum-v1", "connectors.noise={std:0.1,when:always}"
UPRIGHT = np.zeros(3, np.float32)


def test_a_given_seed_draws_what_it_always_has():
    env = envfactory.make("env=CartPole-v1", "num_envs=2", "seed=0")
    env.reset()
    assert env.unwrapped.np_random_seed == (2968811710, 3677149159)


def test_random_stages_repeat_only_with_a_seed():
    def noise(*more):
        env = envfactory.make(*NOISY, *more)
        built = Pipeline.from_config(envfactory.load_config(*NOISY, *more), env.observation_space, env.action_space)
        return np.array([pipeline.reset(UPRIGHT) for pipeline in (env.pipeline, built)])

    assert_same(noise("seed=1"), noise("seed=1"))
    assert (noise() != noise()).all()


def test_a_loaded_pipeline_and_an_export_repeat_without_one():
    pipelines = [envfactory.make(*NOISY).pipeline for _ in range(2)]
    pipelines[0].save("saved.safetensors")
    first, second = (Pipeline.load("saved.safetensors").reset(UPRIGHT) for _ in range(2))
    assert_same(first, second)
    assert first.all()
    pytest.importorskip("ndonnx")
    first, second = (pipeline.export(f"out{place}")[0].read_bytes() for place, pipeline in enumerate(pipelines))
    assert first == second


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *(("env=CartPole-v1", backend) for backend in ("sync", "async", "native", "envpool")),
        *(("atari_sticky", backend) for backend in ("native", "envpool")),
    ],
)
def test_unseeded_envs_differ_on_every_backend(name, backend):
    def rollouts():
        envs = envfactory.make(name, "num_envs=3", f"backend={backend}")
        moves = np.random.default_rng(0).integers(envs.single_action_space.n, size=100)
        seen = [envs.reset()[0], *(envs.step([move] * 3)[0] for move in moves)]
        envs.close()
        return [np.array(seen)[:, env].tobytes() for env in range(3)]

    assert len({*rollouts(), *rollouts()}) == 6
