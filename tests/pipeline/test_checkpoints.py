"""State as data: checkpoints, statistics that are set or copied, and stages that run only at times."""

import copy
import io
import multiprocessing
import pickle
from contextlib import closing

import numpy as np
import pytest
from golden import players
from golden.answers import plain
from golden.scenarios import LIVES, MODES, RAW, RICH, by_hand, make
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from tools import assert_same

import envfactory
from envfactory import ConfigError, Pipeline
from envfactory.envs.simulators.layers import layers
from envfactory.spaces import batch

STACKS = {
    "connectors": {"noise": {"std": 1}, "delay": {"steps": 0, "max_steps": 2}, "previous": {}, "time_aware": {}},
    "filters": {"mean_std": {}},
    "rewards": {"normalize": {}},
    "actions": {"smooth": {"rate": 0.5}},
}
LINE = spaces.Box(-np.inf, np.inf, (1,))


def count(pipeline):
    return pipeline.statistics()["filters.mean_std"]["count"]


def play_agents(env, step):
    each = env.single_action_space.items()
    answer = env.step({agent: batch([players.action(space, step, row) for row in range(3)]) for agent, space in each})
    over = ~np.any([*env.playing().values()], axis=0)
    resets = (over.any() and env.autoreset_mode.name == "DISABLED") and env.reset(options={"reset_mask": over})
    return answer, env.state(), resets


LIMITED = "wrappers={sticky_actions:{probability:0.5},time_limit:{steps:5}}"
WORKERS = "backend=async", "workers=2"
AGAINST_ITSELF = f"wrappers.opponent={{agent:red_0,policy:'{__name__}:follow'}}"
# A simulator, how it is played, and overrides.
KINDS = {
    "single": ("Game", players.single, LIMITED),
    "single_lives": ("Game", players.single, LIMITED, LIVES),
    "parallel": ("Crowd", players.parallel, LIMITED, "state_filters=mean_std"),
    "turn_based": ("Table", players.turn_based, "state_filters=mean_std", RAW),
    "opponent": ("Crowd", players.single, AGAINST_ITSELF, "wrappers.time_limit.steps=4"),
    "opponent_in_turns": ("Table", players.single, AGAINST_ITSELF),
}
for mode in MODES:
    vector = LIMITED, "num_envs=3", f"autoreset={mode}"
    KINDS[f"vector_{mode}"] = "Game", players.vector, *vector, LIVES
    KINDS[f"parallel_vector_{mode}"] = "Crowd", play_agents, *vector, "state_filters=mean_std"


def follow(observation):
    return observation.ravel()[-2:]


def of_kind(kind, seed, *more):
    simulator, _, *overrides = KINDS[kind]
    env = make(simulator, RICH, *overrides, *more)
    env.reset(seed=seed)
    return env


def play(kind, env, steps):
    return [plain(KINDS[kind][1](env, step)) for step in steps]


def own_state(env):
    """A simulator's, which is its user's to save."""
    if isinstance(env, VectorEnv):
        return env.get_attr("place")
    return copy.deepcopy({name: value for name, value in vars([*layers(env)][-1]).items() if "random" not in name})


def assert_resumes_at_every_step(kind, old, new):
    moments, answers = [], []
    for step in range(20):
        moments.append((own_state(old), old.pipeline.state_dict()))
        answers += play(kind, old, [step])
    for step in np.random.default_rng(0).permutation(15).tolist():
        own, ours = moments[step]
        new.set_attr("place", own) if isinstance(new, VectorEnv) else vars([*layers(new)][-1]).update(own)
        new.pipeline.load_state_dict(ours)
        assert play(kind, new, range(step, step + 6)) == answers[step : step + 6], f"from step {step}"


@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_of_any_step_goes_on_bit_for_bit(kind):
    assert_resumes_at_every_step(kind, of_kind(kind, 0), of_kind(kind, 50))


@pytest.mark.parametrize("kind", [*(f"vector_{mode}" for mode in MODES), "parallel_vector_next_step"])
def test_a_checkpoint_goes_on_in_another_backend(kind):
    with closing(of_kind(kind, 0, *WORKERS)) as away:
        assert_resumes_at_every_step(kind, away, of_kind(kind, 50))
        assert_resumes_at_every_step(kind, of_kind(kind, 50), away)


def test_a_checkpoint_of_any_step_by_hand():
    old, new = by_hand(RICH), by_hand(RICH)
    old.reset([1, -2])
    for step in range(12):
        new.load_state_dict(old.state_dict())
        np.testing.assert_equal(players.by_hand(new, step), players.by_hand(old, step))
        players.by_hand(new, 99)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
@pytest.mark.parametrize("kind", KINDS)
def test_a_copy_in_mid_episode_goes_on_alike_and_by_itself(kind, duplicate):
    env = of_kind(kind, 0)
    play(kind, env, range(4))
    other = duplicate(env)
    assert play(kind, other, range(4, 12)) == play(kind, env, range(4, 12))
    ours, theirs = (one.pipeline.state_dict() for one in (env, other))
    assert_same(*({key: one[key] for key in one if not key.startswith("statistics")} for one in (ours, theirs)))


def test_a_shallow_copy_takes_nothing_out_of_the_checkpoint():
    env = of_kind("single", 0)
    copy.copy(env)
    assert "wrappers/0/time_limit/elapsed" in env.pipeline.state_dict()


@pytest.mark.parametrize("more", [(), WORKERS])
def test_a_closed_env_still_gives_its_state(more):
    env, other = of_kind("vector_next_step", 0, *more), of_kind("vector_next_step", 50)
    play("vector_next_step", env, range(3))
    before = {key: array for key, array in env.pipeline.state_dict().items() if not key.startswith("wrappers/")}
    env.close()
    assert_same(env.pipeline.state_dict(), before)
    other.pipeline.load_state_dict(before)
    assert_same(other.pipeline.statistics(), env.pipeline.statistics())


@pytest.mark.trial
def test_a_checkpoint_goes_through_the_files_of_numpy_and_torch():
    import torch

    old, new = of_kind("single", 0), of_kind("single", 50)
    np.savez("checkpoint.npz", **old.pipeline.state_dict())
    torch.save({key: torch.from_numpy(array) for key, array in np.load("checkpoint.npz").items()}, "checkpoint")
    new.pipeline.load_state_dict(torch.load("checkpoint"))
    assert_same(new.pipeline.state_dict(), old.pipeline.state_dict())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": np.array(4)}, "Upgrade envfactory"),
        ({"rows/episodes.over": None}, "only one of the two has rows/episodes.over"),
        ({"statistics/0/filters.mean_std/total": None}, "not whole"),
        ({"wrappers/2/time_limit/elapsed": np.zeros(2)}, "time_limit/elapsed has the shape"),
    ],
)
def test_a_refused_checkpoint_changes_nothing(changes, message):
    env, other = of_kind("vector_next_step", 0), of_kind("vector_next_step", 50)
    play("vector_next_step", other, range(2))
    before, given = env.pipeline.state_dict(), other.pipeline.state_dict()
    assert before["version"] == 3 and changes.keys() <= given.keys()
    with pytest.raises(ConfigError, match=message):
        env.pipeline.load_state_dict({key: array for key, array in (given | changes).items() if array is not None})
    assert_same(env.pipeline.state_dict(), before)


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


@pytest.mark.parametrize("actions", [{}, {"clip": {}}, {"unsquash": {}, "clip": {"low": -1, "high": 1}}])
def test_a_dict_of_the_first_release_with_an_idle_unsquash_loads_into_the_mended_config(actions):
    line = spaces.Box(-np.inf, np.inf, (1,))
    stored = {"pipeline": np.uint8([17, 21, 130, 137, 44, 70, 143, 5, 223, 9, 233, 14, 234, 50, 126, 125])}
    stored |= {f"rows/episodes.{name}": np.zeros(1) for name in ("returns", "over", "resuming")}
    pipeline = Pipeline.from_config({"actions": actions}, line, line)
    pipeline.load_state_dict(stored | {"rows/episodes.lengths": np.array([7])})
    assert pipeline.state_dict()["rows/episodes.lengths"] == 7
    with pytest.raises(ConfigError, match="other stacks"):
        Pipeline.from_config({"actions": {"scale": {}} | actions}, line, line).load_state_dict(stored)


def test_saying_that_channels_come_last_keeps_the_fingerprint_of_the_first_release():
    images, line = spaces.Box(0, 255, (8, 10, 6), np.uint8), spaces.Box(-np.inf, np.inf, (1,))
    pipeline = Pipeline.from_config({"connectors": {"crop": {"shape": [2, 2], "channels": "last"}}}, images, line)
    stored = [210, 240, 170, 64, 162, 142, 96, 115, 4, 105, 4, 89, 126, 209, 36, 0]
    assert pipeline.state_dict()["pipeline"].tolist() == stored
