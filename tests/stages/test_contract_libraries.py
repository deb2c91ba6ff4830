"""Every registered stage's one definition, on every array library, compiled and not."""

import contextlib
import functools

import numpy as np
import pytest
import tree
from gymnasium import spaces
from onnx_graph import Graph
from stage_examples import FOR_AGENTS_ONLY, STAGES, examples, fitted
from tapes import VECTOR, draw
from tools import assert_same

from envfactory import Pipeline, Rows
from envfactory.arrays import Library
from envfactory.pipeline import step
from envfactory.pipeline.lineup import RANDOM, Lineup
from envfactory.pipeline.runner import Runner
from envfactory.spaces import batch
from envfactory.stages.rewards import Team

ROWS = 3
FIRST = np.array([[1, 1, 1], [0, 0, 0], [0, 1, 0], [0, 1, 0], [0, 0, 0], [0, 0, 1], [1, 0, 0]], bool)


def pipelines(family, name, **settings):
    def build(space, actions, stacks):
        stacks = {"seed": 0} | settings | stacks
        if name not in FOR_AGENTS_ONLY:
            return fitted(Pipeline.from_config(stacks, space, actions))
        wide = spaces.Box(-1, 1, (5,))
        seen = {"other": wide if name == "pad" and space is VECTOR else space, "one": space}
        acts = {"other": wide if isinstance(actions, spaces.Box) else spaces.Discrete(5), "one": actions}
        return Pipeline.from_config(stacks, seen, acts)["one"]

    return examples(family, name, build)


def inputs(pipeline):
    for time, first in enumerate(FIRST):
        raw, actions = (batch(draw(x, ROWS, time)) for x in (pipeline.raw_observation_space, pipeline.action_space))
        reward = np.random.default_rng(time).normal(0, 2, ROWS).astype(np.float32).astype(float)
        yield raw, reward * ~first, first, actions


def live_runner(pipeline):
    group, agent = pipeline._one_agent()
    return Runner(Lineup(pipeline._plan, {group: [agent]}, ROWS))


def whole_step(lineup, state, raw, reward, first, actions):
    state, ((seen,), paid) = step.observe(lineup, state, step.Step((raw,), reward, {"cost": 2 * reward}, first))
    state, (sent,) = step.act(lineup, state, (actions,))
    return state, (seen, paid, sent)


def live(pipeline):
    runner = live_runner(pipeline)
    return [runner.run(whole_step, *given) for given in inputs(pipeline)]


def functional(pipeline, convert, learn, compiled=lambda function: function):
    f, results = pipeline.functional(learn), []
    state, observe, act = f.init(ROWS, like=convert(np.zeros(1))), compiled(f.observe), compiled(f.act)
    for given in inputs(pipeline):
        raw, reward, first, actions = tree.map_structure(convert, given)
        state, seen, paid = observe(state, raw, reward, first, {"cost": 2 * reward})
        state, sent = act(state, actions)
        assert all(isinstance(leaf, type(first) | np.generic) for leaf in tree.flatten((state, seen, paid, sent)))
        results.append((seen, paid, sent))
    f.store(state)
    return tree.map_structure(np.from_dlpack, results)


def assert_close(actual, expected, tolerance, same_dtypes=True):
    for one, other in zip(tree.flatten(actual), tree.flatten(expected), strict=True):
        one, other = (np.asarray(0 if leaf is None else leaf) for leaf in (one, other))
        assert one.shape == other.shape and (one.dtype == other.dtype or not same_dtypes)
        absolute = tolerance if other.dtype.kind == "f" else float(other.dtype == np.uint8)
        np.testing.assert_allclose(one.astype(float), other, rtol=tolerance, atol=absolute)


@contextlib.contextmanager
def library(name):
    """Its `asarray`, and how it compiles."""
    if name == "torch":
        import torch

        yield torch.as_tensor, lambda function: function
    elif name == "torch_compiled":
        import torch

        torch.compiler.reset()
        yield torch.as_tensor, functools.partial(torch.compile, backend="eager", fullgraph=True)
    elif name.startswith("jax"):
        import jax

        with jax.enable_x64(name == "jax_x64"):
            yield jax.numpy.asarray, jax.jit
    elif name == "strict":
        import array_api_strict

        yield array_api_strict.asarray, lambda function: function
    else:
        yield np.asarray, lambda function: function


SLOW = [pytest.param(name, marks=pytest.mark.trial) for name in ("jax", "jax_x64", "torch_compiled")]


@pytest.mark.parametrize("name_of_library", ["numpy", "strict", "torch", *SLOW])
@pytest.mark.parametrize(("family", "name"), [stage for stage in STAGES if stage[1] != "team"])
def test_the_functional_form_learns_and_gives_the_same(family, name, name_of_library):
    tolerance, wide = (1e-5, False) if name_of_library == "jax" else (1e-6, True)
    for ours, theirs in zip(pipelines(family, name), pipelines(family, name), strict=True):
        with library(name_of_library) as (convert, compiled):
            assert_close(functional(ours, convert, True, compiled), live(theirs), tolerance, wide)
        assert_close(ours.statistics(), theirs.statistics(), tolerance)


@pytest.mark.parametrize(("family", "name"), STAGES)
def test_compiling_changes_no_bit(family, name, monkeypatch):
    plain = [(live(pipeline), pipeline.statistics()) for pipeline in pipelines(family, name, compile=False)]
    compiling = pipelines(family, name)
    monkeypatch.setattr(np, "errstate", None)  # which a step that fell back to NumPy would call
    compiled = [(live(pipeline), pipeline.statistics()) for pipeline in compiling]
    monkeypatch.undo()
    assert_same(compiled, plain)


@pytest.mark.trial
@pytest.mark.parametrize(("family", "name"), [stage for stage in STAGES if stage[0] != "reward"])
def test_onnx_gives_the_same(family, name):
    for pipeline in pipelines(family, name):
        live(pipeline)
        pipeline.freeze()
        observe, act = (Graph(path, ROWS) for path in pipeline.export("graphs"))
        for key, stream in live_runner(pipeline).state.items():
            if key.endswith(RANDOM) and f"state.{key}.key" in observe.state:
                observe.state[f"state.{key}.key"] = stream["key"]
        last = next(inputs(pipeline))[-1]
        for (raw, reward, first, actions), (seen, _, sent) in zip(inputs(pipeline), live(pipeline), strict=True):
            assert_close(observe(observation=raw, first=first, last_action=last, last_reward=reward), seen, 1e-6)
            assert_close(act(policy_action=actions, first=first), sent, 1e-6)
            last = actions


@pytest.mark.parametrize("name_of_library", ["numpy", "strict", "torch", *SLOW])
def test_a_team_reward_on_each_library(name_of_library):
    """The functional form has one agent's rows, so the stage is called with those of three agents in two envs."""
    with library(name_of_library) as (convert, _):
        rewards, present = convert(np.array([1, 10, 2, np.nan, 6, 30])), convert(np.arange(6) != 3)
        rows = Rows(Library.of(rewards, live=False), np.arange(6) // 2, 2, present)
        assert np.from_dlpack(Team().forward(rewards, {}, {}, rows)[0]).tolist() == [3, 20] * 3
