"""Runs each graph beside the live pipeline, on sampled episodes."""

import copy
from collections.abc import Callable, Mapping

import numpy as np
import onnx
import onnxruntime
from gymnasium import spaces

from envfactory.arrays import Array, Arrays, Tree
from envfactory.errors import ConfigError
from envfactory.pipeline import step
from envfactory.pipeline.export.graphs import named_leaves
from envfactory.pipeline.export.policy import Policy
from envfactory.pipeline.lineup import RANDOM, Lineup, State
from envfactory.pipeline.runner import Runner
from envfactory.spaces.nest import Nest
from envfactory.spaces.structure import is_array
from envfactory.stages.user import UserStage

_STEPS, _MOST_STEPS = 12, 256
_HUGE = np.float64(1e6)  # a Python float would overflow beside float16 bounds
_TOLERANCE, _POLICY_TOLERANCE = 1e-5, 1e-3  # a network's sums are rounded in another order once it is optimised


def session_of(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def check(name: str, model: onnx.ModelProto, live: Lineup, policy: Policy | None = None) -> None:
    """Raises `ConfigError` if the graph does not run, or gives other numbers than `live` does."""
    try:
        problem = _compare(model, live, policy)
    except Exception as error:
        if "onnxruntime" not in type(error).__module__:  # its errors have no common base
            raise
        problem = f"does not run in onnxruntime ({error})"
    if problem:
        suspects = [bound for bound in live.stages if isinstance(bound.stage, UserStage)] or live.stages
        blamed = "the policy" if policy else " or ".join(dict.fromkeys(bound.spec.path for bound in suspects))
        raise ConfigError(
            f"{name} {problem}, so nothing was written. The cause is in {blamed}. "
            "It must depend on nothing but its arguments, and use only operators that onnxruntime has."
            + " A policy that samples must be exported to give its most likely action."
            * bool(policy)
        )


def _compare(model: onnx.ModelProto, live: Lineup, policy: Policy | None) -> str | None:
    session, runner, part, count = session_of(model), Runner(live), live.parts[0], live.count
    runner.seed(range(count))  # so that an export passes or fails every time
    wanted, given = [one.name for one in session.get_inputs()], [one.name for one in session.get_outputs()]
    state = {
        f"state.{key}.{name}": array.copy() if key.endswith(RANDOM) else np.zeros_like(array)
        for key, arrays in runner.own_state().items()
        for name, array in arrays.items()
    }
    random, observe = np.random.default_rng(0), _sampler(part.raw_observations, count)
    choose = _sampler(part.actions, count)
    last = choose(None)
    if policy:
        choose = _playing(policy, part.actions, count)
    longest = max((bound.stage.memory() for bound in live.stages if bound.stage.memory() < np.inf), default=0)
    steps = int(min(_STEPS + 2 * longest, _MOST_STEPS))
    for time in range(steps):
        # The first row has one long episode and a short one. The others end at random.
        first = np.append(time in (0, steps - 3), random.random(count - 1) < (0.25 if time else 1))
        raw, reward = observe(None), random.normal(size=count).astype(np.float32)
        (shown,), _ = runner.run(_observe, raw, reward.astype(np.float64), first)
        action = choose(shown)
        feed = state | {"first": first, "last_reward": reward} | named_leaves("observation", part.raw_observations, raw)
        feed |= named_leaves("last_action", part.actions, last) | named_leaves("policy_action", part.actions, action)
        expected = named_leaves("policy_observation", part.observations, shown)
        if "policy_observation" not in given[0]:
            expected = named_leaves("action", part.raw_actions, runner.run(step.act, (action,))[0])
        elif part.keeps_last:
            runner.run(step.act, (action,))
        found = dict(zip(given, session.run(None, {name: feed[name] for name in wanted}), strict=True))
        if differing := _first_difference(found, expected, _POLICY_TOLERANCE if policy else _TOLERANCE):
            return f"gave another {differing} than the live pipeline in step {time} of a sampled episode"
        state, last = {name.removeprefix("next_"): found[name] for name in given}, action
    return None


def _observe(lineup: Lineup, state: State, raw: Tree, reward: Array, first: Array) -> tuple[State, Tree]:
    return step.observe(lineup, state, step.Step((raw,), reward, {}, first))


def _sampler(nest: Nest, count: int) -> Callable[[object], Tree]:
    leaves = [copy.deepcopy(leaf) if is_array(leaf) else None for leaf in nest.leaves]
    for place, leaf in enumerate(leaves):
        if isinstance(leaf, spaces.Box) and leaf.dtype.kind == "f":
            # Envs often write the largest float where they mean no bound, and samples that large would all be clipped.
            low, high = np.where(leaf.low < -_HUGE, -np.inf, leaf.low), np.where(leaf.high > _HUGE, np.inf, leaf.high)
            leaves[place] = leaf = spaces.Box(low, high, leaf.shape, leaf.dtype)
        if leaf is not None:
            leaf.seed(place)

    def sample(_: object) -> Tree:
        rows = [nest.join([None if leaf is None else leaf.sample() for leaf in leaves]) for _ in range(count)]
        return nest.read_rows(rows)

    return sample


def _playing(policy: Policy, nest: Nest, count: int) -> Callable[[Tree], Tree]:
    session = session_of(policy.model)

    def play(observations: Tree) -> Tree:
        results = session.run([port.name for port in policy.outputs], policy.feed(observations))
        pairs = zip(results, nest.leaves, strict=True)
        return nest.read(nest.join([result.reshape(count, *leaf.shape) for result, leaf in pairs]), count)

    return play


def _first_difference(found: Arrays, expected: Mapping[str, np.ndarray], tolerance: float) -> str | None:
    for name, right in expected.items():
        relative, absolute = 0.0, float(right.dtype == np.uint8 and right.ndim > 2)  # one gray level
        if right.dtype.kind == "f":
            relative = absolute = max(tolerance, 2 * float(np.finfo(right.dtype).eps))
        alike = found[name].shape == right.shape and found[name].dtype == right.dtype
        if not (alike and np.allclose(found[name], right, relative, absolute, equal_nan=True)):
            return name
    return None
