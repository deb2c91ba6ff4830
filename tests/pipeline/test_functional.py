"""`pipeline.functional()` under each library's compiler, and what it does where it can't raise."""

import copy
import pickle
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import tree
from custom import Summing
from gymnasium import spaces
from tools import assert_same

import envfactory
from envfactory import ConfigError, DataError, Pipeline
from envfactory.pipeline.recorded import transitions

SPACE = spaces.Dict(mode=spaces.Discrete(3, start=1), position=spaces.Box(-9, 9, (2,), np.float32))
LINE = spaces.Box(-np.inf, np.inf, (1,))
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
    given = tree.map_structure(jnp.asarray, tape())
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


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor, jnp.asarray])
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
@pytest.mark.parametrize(("rows", "steps"), [(4096, 250_000), (8, 20_000_000)])
def test_the_error_of_float32_statistics_in_a_long_run(rows, steps):
    """The manual gives these figures."""
    live = pipeline({"filters": {"mean_std": {}}}, LINE)
    f, noise, nothing = live.functional(learn=True), jax.random.normal(jax.random.key(0), (rows, 1)), jnp.zeros(rows)

    def step(time, state):  # the mean drifts from 5 to 6, as it may in training
        return f.observe(state, 5 + time / steps + noise, nothing, nothing > 0)[0]

    f.store(jax.lax.fori_loop(0, steps, step, f.init(rows, like=noise)))
    found = live.statistics()["filters.mean_std"]
    assert found["count"] == rows * steps
    assert found["mean"][0] == pytest.approx(5.5 + float(noise.mean()), abs=1e-5)
    assert found["var"][0] == pytest.approx(1 / 12 + float(noise.var()), rel=1e-5)


def test_float32_statistics_take_in_steps_that_are_far_below_their_last_bit():
    live = pipeline({"filters": {"mean_std": {}}}, LINE)
    live.set_statistics({"filters.mean_std": {"count": 1e9, "mean": [5.0], "var": [1.0]}})
    f, given = live.functional(learn=True), (jnp.full((2, 1), 8.0), jnp.zeros(2), jnp.zeros(2, bool))
    f.store(jax.lax.fori_loop(0, 50_000, lambda _, state: f.observe(state, *given)[0], f.init(2, like=given[0])))
    found, share = live.statistics()["filters.mean_std"], 1e5 / (1e9 + 1e5)
    assert found["count"] == 1e9 + 1e5
    expected = 3 * share, 9 * share * (1 - share) - share
    assert (found["mean"][0] - 5, found["var"][0] - 1) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor, jnp.asarray])
@pytest.mark.parametrize(
    ("mode", "returns"), [(None, [1, 8.5, 2, 4]), ("same_step", [1, 8.5, 2, 1, 4])], ids=["next_step", "same_step"]
)
def test_a_reward_beside_first_is_the_last_of_the_episode_under_way(mode, returns, convert):
    """`returns` are the discounted ones that `normalize` must have learnt from. The very first reward ends nothing."""
    rewards = {"scale": {"factor": 0.5}, "normalize": {"gamma": 0.5, "prior_count": 0}}
    learning, scaling = (
        pipeline({"rewards": stack, "connectors": {"previous": {"action": False}}, "autoreset": mode}, LINE)
        for stack in (rewards, {"scale": rewards["scale"]})
    )
    for live in (learning, scaling):
        f, found = live.functional(learn=True), []
        state = f.init(1, like=convert(np.zeros(1)))
        for reward, first in [(6, True), (2, False), (16, True), (4, False), (0, True), (8, False)]:
            given = np.float32([[9]]), np.float32([reward]), np.array([first])
            state, seen, paid = f.observe(state, *map(convert, given))
            found.append((paid.item(), seen[0, 1].item()))
        f.store(state)
    assert found == [(0, 0), (1, 2), (8, 0), (2, 4), (0, 0), (4, 8)]
    learnt = learning.statistics()["rewards.normalize"]
    assert [*learnt.values()] == pytest.approx([len(returns), np.mean(returns), np.var(returns)], rel=1e-6)


class Total(Summing):
    """Its statistics show a sample that is counted twice."""

    def initial_statistics(self):
        return {"sum": np.zeros(1)}

    def forward(self, values, state, statistics, rows):
        return values, state


COUNTING = {"filters": {"total": {"_target_": f"{__name__}.Total"}, "mean_std": {}}}


def learn(f, state, values, convert=np.asarray):
    given = np.float32(values)[:, None], np.zeros(len(values), np.float32), np.zeros(len(values), bool)
    return f.observe(state, *map(convert, given))[0]


def assert_has_learnt(live, samples):
    total, moments = live.statistics().values()
    found = total["count"], total["sum"][0], moments["count"], moments["mean"][0], moments["var"][0]
    count = len(samples)
    assert found == pytest.approx((count, sum(samples), count, np.mean(samples), np.var(samples)), rel=1e-5)


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor, jnp.asarray])
def test_stores_in_any_order_count_each_sample_once(convert):
    live, like = pipeline(COUNTING, LINE), convert(np.zeros(1))
    f = live.functional(learn=True)
    live.reset([1])
    early, other = learn(f, f.init(2, like), [2, 3], convert), learn(f, f.init(1, like), [4], convert)
    late = learn(f, early, [5, 6], convert)
    live.step([7])
    for state in (late, early, other, late, f.init(3, like)):
        f.store(state)
    assert_has_learnt(live, range(1, 8))
    live.step([8])
    f.store(learn(f, late, [9, 10], convert))
    assert_has_learnt(live, range(1, 11))


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor, jnp.asarray])
def test_rounds_of_store_sync_and_fetch_count_each_sample_once(convert):
    workers = [pipeline(COUNTING, LINE) for _ in range(2)]
    forms = [worker.functional(learn=True) for worker in workers]
    states = [f.init(2, convert(np.zeros(1))) for f in forms]
    for values in np.arange(16).reshape(4, 2, 2):
        states = [learn(*each, convert) for each in zip(forms, states, values, strict=True)]
        forms[0].store(states[0]), forms[1].store(states[1])
        envfactory.sync(workers)
        states = [f.fetch(state) for f, state in zip(forms, states, strict=True)]
    for worker, state in zip(workers, states, strict=True):
        assert_has_learnt(worker, range(16))
        assert state["filters.total.statistics"]["sum"] == 120
        assert state["filters.mean_std.statistics"]["mean"].item() == pytest.approx(7.5)
    hub = pipeline(COUNTING, LINE)
    hub.merge(workers[0].delta())
    assert_has_learnt(hub, [0, 1, 4, 5, 8, 9, 12, 13])


def test_fetch_stores_first_and_keeps_the_histories():
    live = pipeline(COUNTING | {"connectors": {"delay": {"steps": 1}}}, LINE)
    f = live.functional(learn=True)
    state = f.fetch(learn(f, learn(f, f.init(1), [3]), [5]))
    assert_has_learnt(live, [0, 3])
    f.store(learn(f, state, [0]))
    assert_has_learnt(live, [0, 3, 5])


def test_a_state_of_the_first_release_is_refused_with_the_way_to_go_on():
    f = (live := pipeline({"filters": {"mean_std": {}}}, LINE)).functional(learn=True)
    moments = {"count": np.array(2.0), "mean": np.array([2.0]), "var": np.array([1.0])}
    old = {"filters.mean_std.statistics": moments, "filters.mean_std.skipped": {"rows": np.array(0)}}
    for use in (f.store, lambda state: learn(f, state, [5])):
        with pytest.raises(DataError, match=r"f\.init\(rows\) \| state"):
            use(old)
    f.store(learn(f, f.init(1) | old, [5]))
    assert [*live.statistics()["filters.mean_std"].values()] == pytest.approx([3, 3, 8 / 3])


def test_agents_that_share_statistics_each_add_their_own():
    live = Pipeline.from_config({"filters": {"mean_std": {}}}, *[{"a": LINE, "b": LINE}] * 2)
    for agent, values in {"a": [1, 2], "b": [6]}.items():
        f = live[agent].functional(learn=True)
        f.store(learn(f, f.init(len(values)), values))
    found = live.statistics()["filters.mean_std"]
    assert (found["count"], found["mean"][0]) == (3, 3)


def test_lanes_of_vmap_are_stored_in_turn_if_each_had_its_own_init():
    def lane(value, seed=None):
        given = jnp.full((2, 1), value), jnp.zeros(2), jnp.zeros(2, bool)
        return f.observe(f.init(2, given[0], seed), *given)[0]

    def store_each(states):
        for place in range(3):
            f.store(tree.map_structure(itemgetter(place), states))

    f = (live := pipeline(COUNTING, LINE)).functional(learn=True)
    train = jax.jit(jax.vmap(lane))
    for _ in range(2):
        store_each(states := train(jnp.arange(3.0), jnp.arange(3)))
    assert_has_learnt(live, [0, 1, 2] * 4)
    with pytest.raises(DataError, match="Store each of them in turn"):
        f.store(states)
    with pytest.raises(DataError, match="another state from the same init"):
        store_each(train(jnp.arange(3.0)))


def test_a_traced_seed_draws_what_a_concrete_one_does():
    def noise(seed):
        return f.observe(f.init(2, jnp.zeros(1), seed), jnp.zeros((2, 1)), jnp.zeros(2), jnp.zeros(2, bool))[1]

    f = pipeline({"connectors": {"noise": {"std": 1}}}, LINE).functional()
    traced = jax.jit(jax.vmap(noise))(jnp.arange(3))
    np.testing.assert_allclose(traced, [noise(seed) for seed in range(3)], atol=1e-6)
    assert len(np.unique(traced)) == 6
    for key in (jax.random.key(0), jax.random.PRNGKey(0)):
        with pytest.raises(DataError, match=r"jax\.random\.bits"):
            jax.jit(noise)(key)
        np.testing.assert_allclose(jax.jit(noise)(jax.random.bits(key)), noise(int(jax.random.bits(key))), atol=1e-6)


def test_gradients_flow_after_a_call_in_inference_mode():
    f = pipeline({"filters": {"rescale": {}, "mean_std": {}}}, SPACE["position"]).functional()
    raw, rest = torch.ones(1, 2, requires_grad=True), (torch.zeros(1), torch.ones(1, dtype=torch.bool))
    with torch.inference_mode():
        f.observe(f.init(1, raw), raw, *rest)
    f.observe(f.init(1, raw), raw, *rest)[1].sum().backward()
    assert raw.grad[0].tolist() == pytest.approx([1 / 18] * 2)


@pytest.mark.parametrize("on_host", [True, False])
@pytest.mark.parametrize("convert", [torch.as_tensor, jnp.asarray])
def test_normalize_keeps_a_batch_in_its_library(convert, on_host, monkeypatch):
    monkeypatch.setattr(transitions, "lies_on_host", lambda array: on_host)
    live = pipeline({"connectors": {"flatten": {}}, "filters": {"mean_std": {}}, "rewards": {"normalize": {}}})
    learnt = {"count": 9, "mean": [0, 0, 0, 1, 1], "var": [1, 1, 1, 4, 4]}, {"count": 9, "mean": 0, "var": 16}
    live.set_statistics(dict(zip(live.statistics(), learnt, strict=True)))
    before, raw = live.statistics(), {"mode": np.full((2, 3), 2), "position": np.full((2, 3, 2), 5, np.float32)}
    seen, paid = live.normalize(tree.map_structure(convert, raw), convert(np.full((2, 3), 2, np.float32)))
    assert type(seen) is type(paid) is type(convert(np.zeros(1)))
    expected = np.tile(np.float32([0, 1, 0, 2, 2]), (2, 3, 1)), np.full((2, 3), 0.5, np.float32)
    assert_same(((np.asarray(seen), np.asarray(paid)), live.statistics()), (expected, before))


def test_normalize_keeps_a_batch_on_its_device():
    live = pipeline({"filters": {"mean_std": {}}, "rewards": {"normalize": {}}}, LINE)
    live.reset([1]), live.step([2], 1.0)
    seen, paid = live.normalize(torch.zeros(4, 5, 1, device="meta"), torch.zeros(4, 5, device="meta"))
    assert seen.is_meta and paid.is_meta and (seen.shape, paid.shape) == ((4, 5, 1), (4, 5))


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
        jax.jit(live.reset)(jnp.zeros(2))


@pytest.mark.parametrize("layout", [[], ["num_envs=2"]])
def test_a_numpy_env_reads_torch_actions(layout):
    ours, theirs = (envfactory.make("env=Pendulum-v1", "seed=0", *layout) for _ in range(2))
    ours.reset(), theirs.reset()
    action = ours.action_space.sample()
    assert_same(ours.step(torch.tensor(action, requires_grad=True) * 1)[:2], theirs.step(action)[:2])
