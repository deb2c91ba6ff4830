"""Statistics shared with evaluation envs, threads, processes and Ray actors."""

import copy
import multiprocessing
import sys
import threading

import numpy as np
import pytest
from tools import ROOT, assert_same, run_with_local_ray

import envfactory
from envfactory import ConfigError, DataError, Pipeline

CONFIG = "env=Pendulum-v1", "filters=mean_std", "rewards=normalize", "raw_info=true"


class Worker:
    def __init__(self, seed):
        self.env = envfactory.make(*CONFIG, f"seed={seed}")
        self.env.action_space.seed(seed)
        self.pipeline, self.seen = self.env.pipeline, [self.env.reset()[1]["raw_obs"]]

    def work(self, steps=10):
        self.seen += [self.env.step(self.env.action_space.sample())[4]["raw_obs"] for _ in range(steps)]
        return self.pipeline.delta()


def assert_one_pass(pipeline, seen):
    statistics, data = pipeline.statistics()["filters.mean_std"], np.array(seen, float)
    assert statistics["count"] == len(data)
    np.testing.assert_allclose([statistics["mean"], statistics["var"]], [data.mean(0), data.var(0)], atol=1e-9)


def test_an_evaluation_env_follows_without_adding():
    worker = Worker(0)
    evaluation = envfactory.make_eval(worker.env, "num_envs=2")
    worker.work()
    first = evaluation.reset()[1]["raw_obs"]
    _, rewards, _, _, info = evaluation.step(np.zeros((2, 1)))
    assert_same(rewards, info["raw_reward"])
    assert not np.isin(first, worker.seen).any()
    assert_one_pass(evaluation.pipeline, worker.seen)
    with pytest.raises(ConfigError, match="same stacks"):
        envfactory.make_eval(worker.env, "connectors=stacked")


def test_sync_is_safe_while_threads_step():
    workers = [Worker(seed) for seed in range(3)]
    threads = [threading.Thread(target=worker.work, args=[1500]) for worker in workers]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            envfactory.sync(worker.pipeline for worker in workers)
    finally:
        sys.setswitchinterval(interval)
    envfactory.sync(worker.pipeline for worker in workers)
    for worker in workers:
        assert_one_pass(worker.pipeline, [one for each in workers for one in each.seen])


def test_loaded_and_copied_statistics_count_once():
    worker = Worker(0)
    worker.work()
    worker.pipeline.save("shared.safetensors")
    others = [Pipeline.load("shared.safetensors"), Pipeline.load("shared.safetensors"), copy.deepcopy(worker.pipeline)]
    for other in others:
        other.unfreeze()
        other.reset([1, 0, 0])
    envfactory.sync([worker.pipeline, *others])
    assert_one_pass(others[0], worker.seen + [[1, 0, 0]] * 3)


def test_deltas_may_be_repeated_and_reordered():
    hub, worker = envfactory.make(*CONFIG).pipeline, Worker(1)
    early, late = worker.work(), worker.work()
    assert {type(value) for value in late.values()} == {np.ndarray}
    for delta in (late, early, late):
        hub.merge(delta)
    assert_one_pass(hub, worker.seen)


def test_what_does_not_fit_is_not_merged():
    other = envfactory.make(*CONFIG, "filters.mean_std.clip=3").pipeline
    worker = Worker(0)
    with pytest.raises(ConfigError, match="clip is 10 in pipeline 0, but 3"):
        envfactory.sync([worker.pipeline, other])
    with pytest.raises(ConfigError, match="other stacks"):
        other.merge(worker.work())
    with pytest.raises(DataError, match="not whole"):
        worker.pipeline.merge({"pipeline": worker.work()["pipeline"]})


def serve(pipe, seed):
    worker = Worker(seed)
    for _ in range(3):
        pipe.send(worker.work())
        worker.pipeline.merge(pipe.recv())
    pipe.send((worker.seen, worker.pipeline.statistics()))


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_processes_share_through_pipes(start_method):
    context, hub = multiprocessing.get_context(start_method), envfactory.make(*CONFIG).pipeline
    ours, theirs = zip(context.Pipe(), context.Pipe(), strict=True)
    for seed, pipe in enumerate(theirs):
        context.Process(target=serve, args=(pipe, seed), daemon=True).start()
    for _ in range(3):
        merged = hub.merge(*(pipe.recv() for pipe in ours))
        for pipe in ours:
            pipe.send(merged)
    (seen, statistics), (more, _) = (pipe.recv() for pipe in ours)
    assert_one_pass(hub, seen + more)
    assert_same(statistics, hub.statistics())


@pytest.mark.trial
def test_the_ray_example_runs_and_actors_share_even_if_one_dies(tmp_path):
    output = run_with_local_ray([sys.executable, ROOT / "tests/helpers/ray_actors.py"], tmp_path / "home")
    assert f"observations seen: {4 * (1000 + 6)}" in output
    assert output.split()[-2:] == [str(4 * 201), str(4 * 201 + 3 * 10)]
