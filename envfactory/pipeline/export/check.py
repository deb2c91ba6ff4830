"""Runs each graph beside the live pipeline, on sampled episodes."""

import copy
from collections.abc import Callable, Mapping

import numpy as np
import onnx
import onnxruntime
from gymnasium import spaces

from envfactory.arrays import HOST, Array, Arrays, Tree
from envfactory.errors import ConfigError
from envfactory.pipeline import step
from envfactory.pipeline.export.graphs import named_leaves
from envfactory.pipeline.export.policy import Policy, Port
from envfactory.pipeline.lineup import RANDOM, Lineup, State, repeated
from envfactory.pipeline.runner import Runner
from envfactory.spaces.nest import Nest
from envfactory.spaces.structure import is_array
from envfactory.stages.user import UserStage

_STEPS, _MOST_STEPS = 12, 256
_HUGE = np.float64(1e6)  # a Python float would overflow beside float16 bounds
_TOLERANCE, _LOOSE_TOLERANCE = 1e-5, 1e-3  # for float32, and for a network, whose sums are reordered as it is optimised


def session_of(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def check(name: str, model: onnx.ModelProto, live: Lineup, float32: bool, policy: Policy | None = None) -> None:
    """Raises `ConfigError` if the graph does not run, or gives other numbers than `live` does."""
    try:
        problem = _compare(model, live, float32, policy)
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
            + " A policy that samples must be exported to give its most likely action." * bool(policy)
            + " It may also need more digits than float32 has." * float32
        )


def _compare(model: onnx.ModelProto, live: Lineup, float32: bool, policy: Policy | None) -> str | None:
    session, runner, part, count = session_of(model), Runner(live), live.parts[0], live.count
    runner.seed(range(count))  # so that an export passes or fails every time
    ports, given = [Port(one) for one in model.graph.input], [one.name for one in model.graph.output]
    state = {port.name: np.zeros((count, *(size or 0 for size in port.shape[1:])), port.dtype) for port in ports}
    random, observe = np.random.default_rng(0), _sampler(part.raw_observations, count)
    choose, play = _sampler(part.actions, count), policy and _playing(policy, part.actions, count)
    last, valid = choose(), np.zeros(count, bool)
    longest = max((bound.stage.memory() for bound in live.stages if bound.stage.memory() < np.inf), default=0)
    steps = int(min(_STEPS + 2 * longest, _MOST_STEPS))
    for time in range(steps):
        # The first row has one long episode and a short one. The others end at random.
        first = np.append(time == steps - 3, random.random(count - 1) < 0.25) | ~valid
        if not valid.all():  # the live pipeline has gone on where the graph stood still, so both start afresh
            for key, arrays in runner.own_state().items():
                state |= {f"state.{key}.{name}": one.copy() for name, one in arrays.items() if key.endswith(RANDOM)}
        raw, reward = observe(), random.normal(size=count).astype(np.float32)
        (shown,), _ = runner.run(_observe, raw, reward.astype(np.float64), first)
        action, inside = play(shown, first) if play else (choose(), [])
        feed = state | {"first": first, "last_reward": reward} | named_leaves("observation", part.raw_observations, raw)
        feed |= named_leaves("last_action", part.actions, last) | named_leaves("policy_action", part.actions, action)
        expected = named_leaves("policy_observation", part.observations, shown)
        inside += [one.copy() for arrays in runner.own_state().values() for one in arrays.values()]
        if "policy_observation" not in given[0]:
            expected = named_leaves("action", part.raw_actions, runner.run(step.act, (action,))[0])
        elif part.keeps_last:
            runner.run(step.act, (action,))
        results = session.run(None, {port.name: feed[port.name].astype(port.dtype) for port in ports})
        valid, found = results[-1], dict(zip(given, results, strict=True))
        tolerance = _LOOSE_TOLERANCE if policy or float32 else _TOLERANCE
        differing = _first_difference(found, expected, tolerance, float32)
        if differing or (_finite([*inside, *expected.values()]) & ~valid).any():
            return f"gave another {differing or 'valid'} than the live pipeline in step {time} of a sampled episode"
        state, last = {name.removeprefix("next_"): found[name] for name in given}, action
    return None


def _finite(batches: list[np.ndarray]) -> np.ndarray:
    return np.all([np.isfinite(batch).reshape(len(batch), -1).all(axis=1) for batch in batches], axis=0)


def _observe(lineup: Lineup, state: State, raw: Tree, reward: Array, first: Array) -> tuple[State, Tree]:
    return step.observe(lineup, state, step.Step((raw,), reward, {}, first))


def _sampler(nest: Nest, count: int) -> Callable[[], Tree]:
    leaves = [copy.deepcopy(leaf) if is_array(leaf) else None for leaf in nest.leaves]
    for place, leaf in enumerate(leaves):
        if isinstance(leaf, spaces.Box) and leaf.dtype.kind == "f":
            # Envs often write the largest float where they mean no bound, and samples that large would all be clipped.
            low, high = np.where(leaf.low < -_HUGE, -np.inf, leaf.low), np.where(leaf.high > _HUGE, np.inf, leaf.high)
            leaves[place] = leaf = spaces.Box(low, high, leaf.shape, leaf.dtype)
        if leaf is not None:
            leaf.seed(place)

    def sample() -> Tree:
        rows = [nest.join([None if leaf is None else leaf.sample() for leaf in leaves]) for _ in range(count)]
        return nest.read_rows(rows)

    return sample


def _playing(policy: Policy, nest: Nest, count: int) -> Callable[[Tree, Array], tuple[Tree, list[np.ndarray]]]:
    session, names = session_of(policy.model), [one.name for one in policy.model.graph.output]
    memories = repeated({one.name: one.zeros for one in policy.memories}, count)

    def play(observations: Tree, first: Array) -> tuple[Tree, list[np.ndarray]]:
        """The actions, and all else that may make a row not valid."""
        feed = policy.feed(HOST, observations, memories, first)
        actions, new = policy.read(HOST, dict(zip(names, session.run(None, feed), strict=True)))
        memories.update(new)
        inside = [*(feed[port.name] for port in policy.inputs), *actions, *new.values()]
        return nest.read(nest.join([np.nan_to_num(action, posinf=0, neginf=0) for action in actions]), count), inside

    return play


def _first_difference(found: Arrays, expected: Mapping[str, np.ndarray], tolerance: float, float32: bool) -> str | None:
    valid = found["valid"]
    for name, right in expected.items():
        dtype, relative, absolute = right.dtype, 0.0, float(right.dtype == np.uint8 and right.ndim > 2)  # a gray level
        if dtype.kind == "f":
            relative = absolute = max(tolerance, 2 * float(np.finfo(dtype).eps))
            dtype = np.dtype(np.float32) if float32 else dtype
        alike = found[name].shape == right.shape and found[name].dtype == dtype
        if not (alike and np.allclose(found[name][valid], right[valid], relative, absolute)):
            return name
    return None
