"""`pipeline.functional()` under each library's compiler, and what it does where it can't raise."""

import copy
import pickle

import jax
import numpy as np
import pytest
import torch
import tree
from gymnasium import spaces
from tools import assert_same

import envfactory
from envfactory import ConfigError, DataError, Pipeline

SPACE = spaces.Dict(mode=spaces.Discrete(3, start=1), position=spaces.Box(-9, 9, (2,), np.float32))
ACTION = spaces.Box(0, 4, (2,), np.float32)
STACKS = {
    "connectors": {
        "noise": {"std": 0.1},
        "flatten": {},
        "delay": {"steps": 0, "max_steps": 1},
        "mean_std": {},
        "previous": {},
        "frame_stack": {"size": 2},
    },
    "rewards": {"normalize": {}},
    "actions": {"unsquash": {}, "smooth": {"rate": 0.5}},
}
STEPS, ROWS = 4, 5


def pipeline(stacks=STACKS, space=SPACE):
    return Pipeline.from_config({"seed": 0} | stacks, space, ACTION)


def tape(rows=ROWS):
    random = np.random.default_rng(0)
    raw = {"mode": random.integers(1, 4, (STEPS, rows)), "position": random.normal(size=(STEPS, rows, 2))}
    first = random.random((STEPS, rows)) < 0.3
    first[0] = True
    given = raw, random.normal(size=(STEPS, rows)), first, random.uniform(-1, 1, (STEPS, rows, 2))
    return tree.map_structure(lambda x: x.astype(np.float32) if x.dtype.kind == "f" else x, given)


def stepper(f):
    def step(state, given):
        raw, reward, first, action = given
        state, seen, paid = f.observe(state, raw, reward, first)
        state, sent = f.act(state, action)
        return state, (seen, paid, sent)

    return step


def play(step, state, given):
    results = []
    for time in range(STEPS):
        state, result = step(state, tree.map_structure(lambda x, time=time: x[time], given))
        results.append(tree.map_structure(np.asarray, result))
    return tree.map_structure(lambda *steps: np.stack(steps), *results)


def assert_as_numpy(results, rows=ROWS):
    f = pipeline().functional(learn=True)
    for ours, expected in zip(results, play(stepper(f), f.init(rows), tape(rows)), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-4)


def test_a_call_changes_neither_its_arguments_nor_the_pipeline():
    live = pipeline()
    f, given = live.functional(learn=True), tree.map_structure(lambda x: x[0], tape())
    state = stepper(f)(f.init(ROWS), given)[0]
    before = copy.deepcopy((state, given))
    assert_same(stepper(f)(state, given), stepper(pickle.loads(pickle.dumps(f)))(state, given))
    assert_same((state, given), before)
    assert live.statistics()["connectors.mean_std"]["count"] == 0
    f.store(state)
    assert live.statistics()["connectors.mean_std"]["count"] == ROWS


def test_under_lax_scan():
    f = pipeline().functional(learn=True)
    given = tree.map_structure(jax.numpy.asarray, tape())
    assert_as_numpy(jax.lax.scan(stepper(f), f.init(ROWS, like=given[1]), given)[1])


@pytest.mark.trial
@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_under_torch_compile_in_one_graph(backend):
    f, given = pipeline().functional(learn=True), tree.map_structure(torch.as_tensor, tape())
    state = f.init(ROWS, like=given[1])
    assert_as_numpy(play(torch.compile(stepper(f), backend=backend, fullgraph=True), state, given))


@pytest.mark.trial
def test_under_torch_export():
    f, given = pipeline().functional(learn=True), tree.map_structure(torch.as_tensor, tape())

    class Step(torch.nn.Module):
        forward = staticmethod(stepper(f))

    state = f.init(ROWS, like=given[1])
    program = torch.export.export(Step(), (state, tree.map_structure(lambda x: torch.zeros_like(x[0]), given)))
    assert_as_numpy(play(program.module(), state, given))


def test_no_value_is_read():
    f = pipeline().functional(learn=True)
    given = tree.map_structure(lambda x: torch.as_tensor(x[0], device="meta"), tape())
    assert all(leaf.is_meta for leaf in tree.flatten(stepper(f)(f.init(ROWS, like=given[1]), given)))


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor, jax.numpy.asarray])
def test_a_row_with_a_nan_stays_out_of_the_statistics_and_is_counted(convert):
    live = pipeline({"filters": {"mean_std": {}}, "rewards": {"normalize": {"prior_count": 0}}}, SPACE["position"])
    f, raw = live.functional(learn=True), convert(np.float32([[1, 2], [np.nan, 50], [3, 6]]))
    state = f.init(3, like=raw)
    for rewards in ([np.inf, 1, 3], [2, 1, 1]):
        state, _, _ = f.observe(state, raw, convert(np.float32(rewards)), convert(np.zeros(3, bool)))
    f.store(state)
    assert (state["filters.mean_std.skipped"]["rows"], state["rewards.normalize.skipped"]["rows"]) == (2, 1)
    expected = {"count": 4.0, "mean": np.array([2.0, 4]), "var": np.array([1.0, 4])}
    assert_same(live.statistics()["filters.mean_std"], expected)
    assert live.statistics()["rewards.normalize"]["mean"] == pytest.approx(np.mean([1, 3, 2, 1.99, 3.97]))


@pytest.mark.trial
def test_the_error_of_float32_statistics_after_a_billion_samples():
    """The manual gives these figures."""
    f = pipeline({"filters": {"mean_std": {}}}, spaces.Box(-np.inf, np.inf, (1,))).functional(learn=True)
    rows, steps = 4096, 250_000
    noise, nothing = jax.random.normal(jax.random.key(0), (rows, 1)), jax.numpy.zeros(rows)

    def step(time, state):  # the mean drifts from 5 to 6, as it may in training
        return f.observe(state, 5 + time / steps + noise, nothing, nothing > 0)[0]

    found = jax.lax.fori_loop(0, steps, step, f.init(rows, like=noise))["filters.mean_std.statistics"]
    assert found["count"] == rows * steps
    assert found["mean"][0] == pytest.approx(5.5 + float(noise.mean()), abs=0.03)
    assert found["var"][0] == pytest.approx(1 / 12 + float(noise.var()), rel=0.01)


def test_batches_that_do_not_fit_are_refused():
    f = pipeline().functional()
    raw, reward, first, action = tree.map_structure(lambda x: x[0], tape())
    with pytest.raises(DataError, match="reward has 1 rows, but first has 5"):
        f.observe(f.init(ROWS), raw, reward[:1], first)
    with pytest.raises(DataError, match=r"action has shape \(5, 1\)"):
        f.act(f.init(ROWS), action[:, :1])
    with pytest.raises(DataError, match="not an array"):
        f.observe(f.init(ROWS), raw, reward, first.tolist())
    with pytest.raises(DataError, match="None is not an array"):
        f.observe(f.init(ROWS), raw, None, first)


def test_a_state_for_other_rows_or_another_library_is_refused():
    f = pipeline().functional()
    raw, reward, first, action = tree.map_structure(lambda x: torch.as_tensor(x[0]), tape())
    with pytest.raises(DataError, match="state from init has 1 rows, but first has 5"):
        f.observe(f.init(1, like=first), raw, reward, first)
    with pytest.raises(DataError, match="state from init has 1 rows, but the action has 5"):
        f.act(f.init(1, like=first), action)
    with pytest.raises(DataError, match="state from init is on numpy, but first is on cpu"):
        f.observe(f.init(ROWS), raw, reward, first)
    with pytest.raises(DataError, match="reward is on cpu, but first is on numpy"):
        f.observe(f.init(ROWS), raw, reward, first.numpy())


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_tracing_a_live_pipeline_is_refused():
    live = pipeline({"filters": {"mean_std": {}}}, SPACE["position"])
    with pytest.raises(ConfigError, match="functional"):
        torch.jit.trace(lambda x: torch.as_tensor(live.reset(x)), torch.zeros(2))
    with pytest.raises(ConfigError, match="functional"):
        jax.jit(live.reset)(jax.numpy.zeros(2))


@pytest.mark.parametrize("layout", [[], ["num_envs=2"]])
def test_a_numpy_env_reads_torch_actions(layout):
    ours, theirs = (envfactory.make("env=Pendulum-v1", "seed=0", *layout) for _ in range(2))
    ours.reset(), theirs.reset()
    action = ours.action_space.sample()
    assert_same(ours.step(torch.tensor(action, requires_grad=True) * 1)[:2], theirs.step(action)[:2])
