"""State as data: checkpoints, statistics that are set or copied, and stages that run only at times."""

import io
import multiprocessing
import pickle

import numpy as np
import pytest
from gymnasium import spaces
from tools import assert_same

import envfactory
from envfactory import ConfigError, Pipeline

STACKS = {
    "connectors": {"noise": {"std": 1}, "delay": {"steps": 0, "max_steps": 2}, "previous": {}, "time_aware": {}},
    "filters": {"mean_std": {}},
    "rewards": {"normalize": {}},
    "actions": {"smooth": {"rate": 0.5}},
}
LINE = spaces.Box(-np.inf, np.inf, (1,))


def count(pipeline):
    return pipeline.statistics()["filters.mean_std"]["count"]


@pytest.mark.parametrize(
    "layout",
    [
        ["env=tapes:Tape"],
        ["env=tapes:Tape", "num_envs=3"],
        ["env=tapes:ParallelTapes", "num_envs=2", "state_filters=mean_std"],
    ],
)
def test_a_checkpoint_goes_on_bit_for_bit(layout):
    def play(env, steps):
        env.action_space.seed(steps)
        return [env.step(env.action_space.sample()) for _ in range(steps)]

    ours, other = (envfactory.make(STACKS, "env_kwargs.lengths=[6]", *layout) for _ in range(2))
    untouched = other.pipeline.state_dict()
    for env in (ours, other):
        env.reset(seed=0)
        play(env, 2)
    other.pipeline.load_state_dict(untouched)  # only its simulator is now where ours is
    np.savez("checkpoint.npz", **ours.pipeline.state_dict())
    other.pipeline.load_state_dict(np.load("checkpoint.npz"))
    assert_same(play(other, 4), play(ours, 4))
    assert_same(other.pipeline.statistics(), ours.pipeline.statistics())


def test_a_checkpoint_is_a_copy_and_fits_only_its_own_shape():
    env = envfactory.make(STACKS, "env=tapes:Tape", "num_envs=2")
    env.reset()
    checkpoint = env.pipeline.state_dict()
    kept = {key: array.copy() for key, array in checkpoint.items()}
    env.step(env.action_space.sample())
    assert_same(checkpoint, kept)
    for override, reason in (("num_envs=3", "shape"), ("filters.mean_std.clip=5", "other stacks")):
        other = envfactory.make(STACKS, "env=tapes:Tape", "num_envs=2", override).pipeline
        with pytest.raises(ConfigError, match=reason):
            other.load_state_dict(checkpoint)
        assert count(other) == 0


def test_statistics_can_be_set_and_count_once_among_workers():
    workers = [Pipeline.from_config({"filters": {"mean_std": {"epsilon": 0}}}, LINE, LINE) for _ in range(2)]
    for pipeline in workers:
        pipeline.set_statistics({"filters.mean_std": {"count": 100, "mean": [10], "var": [4]}})
    envfactory.sync(workers)
    workers[0].freeze()
    assert workers[0].reset([16]).tolist() == [3] and count(workers[1]) == 100
    for wrong, message in (({"mean": [1, 2]}, "shapes"), ({"var": [-1]}, "impossible")):
        with pytest.raises(ConfigError, match=message):
            workers[0].set_statistics({"filters.mean_std": {"count": 1, "mean": [0], "var": [1]} | wrong})
    with pytest.raises(ConfigError, match=r"Did you mean filters\.mean_std"):
        workers[0].set_statistics({"filter.mean_std": {}})


def test_a_file_object_does_for_a_path():
    pipeline, file = Pipeline.from_config(STACKS, LINE, LINE), io.BytesIO()
    pipeline.reset([1])
    pipeline.save(file)
    file.seek(0)
    assert_same(Pipeline.load(file).statistics(), pipeline.statistics())


def test_a_pickled_pipeline_hands_over_what_it_saw():
    worker, hub = (Pipeline.from_config(STACKS, LINE, LINE) for _ in range(2))
    worker.reset([1])
    hub.merge(pickle.loads(pickle.dumps(worker)).delta())
    assert count(hub) == 1


def test_a_forked_pipeline_counts_under_a_name_of_its_own():
    def in_child(pipe):
        pipeline.reset([5]), pipeline.reset([6])
        pipe.send(pipeline.delta())

    pipeline, (ours, theirs) = Pipeline.from_config(STACKS, LINE, LINE), multiprocessing.Pipe()
    pipeline.reset([1])
    child = multiprocessing.get_context("fork").Process(target=in_child, args=(theirs,))
    child.start()
    pipeline.reset([2])
    pipeline.merge(ours.recv())
    child.join()
    assert count(pipeline) == 4


def test_when_chooses_between_training_and_evaluation(cli):
    stages = ["connectors.scale={offset:1,when:training}", "filters.scale={offset:2,when:evaluation}"]
    training, plain = envfactory.make("env=Pendulum-v1", *stages), envfactory.make("env=Pendulum-v1")
    raw = plain.reset(seed=0)[0]
    training.pipeline.save("saved")
    seen = [
        training.reset(seed=0)[0],
        envfactory.make_eval(training).reset(seed=0)[0],
        Pipeline.load("saved").reset(raw),
    ]
    np.testing.assert_allclose([one[2] - raw[2] for one in seen], [1, 2, 2], atol=1e-6)
    assert all(one in plain.observation_space for one in seen)
    envfactory.make("env=Pendulum-v1", "restore=saved")
    envfactory.sync([training.pipeline, plain.pipeline])
    assert "only in training" in cli("explain", "env=Pendulum-v1", *stages).out


@pytest.mark.parametrize("stage", ["frame_stack", "mean_std"])
def test_a_stage_that_cannot_run_only_in_evaluation_is_refused(stage):
    with pytest.raises(ConfigError, match=f"filters.{stage}: when is evaluation"):
        envfactory.make("env=Pendulum-v1", f"filters.{stage}.when=evaluation")
