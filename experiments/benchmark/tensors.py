"""A batched simulator of torch tensors, the path that a GPU takes, and an exported graph."""

import itertools
import tempfile
from unittest import mock

import gymnasium as gym
import numpy as np
import onnxruntime
import torch
from rsl_rl.modules.normalization import EmpiricalDiscountedVariationNormalization, EmpiricalNormalization
from tensordict import TensorDict
from torch.utils._python_dispatch import TorchDispatchMode
from torchrl.envs import RewardSum, VecNormV2

import envfactory
from envfactory.envs.adapters import in_batch
from experiments.benchmark.cases import Case
from experiments.benchmark.idle_envs import ACTION, EPISODE, endings
from experiments.benchmark.timing import calls_in, seconds_each

torch.compiler.config.force_disable_caches = True  # making their keys fails once SuperSuit is imported

ROWS, WIDTH = 4096, 48
STACKS = ("filters=mean_std", "rewards=normalize")


class IdleTensors(gym.vector.VectorEnv):
    """With this many envs, some end in every step. By default they start again in that step, as in Isaac Lab."""

    num_envs, single_action_space = ROWS, ACTION
    single_observation_space = gym.spaces.Box(-np.inf, np.inf, (WIDTH,))

    def __init__(self, mode="SameStep"):
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode(mode)}
        self._observations = itertools.cycle(torch.randn(4, ROWS, WIDTH).unbind())
        self._endings = itertools.cycle(
            [*map(torch.as_tensor, itertools.islice(endings(ROWS, EPISODE, True), EPISODE))]
        )
        self._rewards, self._never = torch.ones(ROWS), torch.zeros(ROWS, dtype=torch.bool)

    def reset(self, *, seed=None, options=None):
        return next(self._observations), {}

    def step(self, actions):
        return next(self._observations), self._rewards, self._never, next(self._endings), {}


def ours(mode="SameStep", *settings):
    env, actions = envfactory.wrap(IdleTensors(mode), *STACKS, *settings), torch.zeros(ROWS, *ACTION.shape)
    env.reset()
    return lambda: env.step(actions)


def ours_as_on_a_gpu(*mode):
    with mock.patch.object(in_batch, "lies_on_host", lambda array: False):
        return ours(*mode)


def ours_functional():
    env = IdleTensors()
    f = envfactory.wrap(env, *STACKS).pipeline.functional(learn=True)
    state = f.init(ROWS, like=env.reset()[0])

    def step():
        nonlocal state
        observations, rewards, _, first, _ = env.step(None)
        state, _, _ = f.observe(state, observations, rewards, first)

    return step


def rsl_rl():
    env, observing, rewarding = (
        IdleTensors(),
        EmpiricalNormalization(WIDTH),
        EmpiricalDiscountedVariationNormalization(1),
    )

    def step():
        observations, rewards, *_ = env.step(None)
        observing.update(observations)
        return observing(observations), rewarding(rewards[:, None])

    return step


def torchrl():
    env, total = IdleTensors(), RewardSum(["reward"], ["episode_reward"])
    norm = VecNormV2(["observation", "reward"], reduce_batch_dims=True)
    last = TensorDict({"episode_reward": torch.zeros(ROWS, 1)}, [ROWS])

    def step():
        nonlocal last
        observations, rewards, *_ = env.step(None)
        given = TensorDict({"observation": observations, "reward": rewards[:, None]}, [ROWS])
        last = norm._step(last, total._step(last, given))  # with no TransformedEnv round them, to time them alone

    return step


class Counter(TorchDispatchMode):
    operators = reads = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.operators += 1
        self.reads += function is torch.ops.aten._local_scalar_dense.default
        return function(*arguments, **options or {})


def counted(make_step):
    step = make_step()
    step(), step()
    with Counter() as counter:
        step()
    return [str(counter.operators), str(counter.reads)]


def operator_rows():
    paths = {
        "`wrap`, with episode returns, `same_step`": ours_as_on_a_gpu,
        "`wrap`, with episode returns, `next_step`": lambda: ours_as_on_a_gpu("NextStep"),
        "`functional`": ours_functional,
        "rsl_rl's normalisers": rsl_rl,
        "TorchRL's VecNormV2 and RewardSum": torchrl,
    }
    return [[name, *counted(make_step)] for name, make_step in paths.items()]


def onnx_rows():
    """One row's `observation.onnx`, beside the live pipeline stepped by hand."""
    found = []
    for name, *config in [("mujoco", "env=Idle-v0", "connectors.frame_stack.size=4"), ("atari",)]:
        env = envfactory.make(name, *config, "num_envs=null")
        env.reset()
        env.pipeline.freeze()
        options, raw = onnxruntime.SessionOptions(), env.pipeline.raw_observation_space.sample()
        options.intra_op_num_threads = 1
        with tempfile.TemporaryDirectory() as folder:
            session = onnxruntime.InferenceSession(str(env.pipeline.export(folder)[0]), options)
        kinds = {one.name: one.type[len("tensor(") : -1].replace("float", "float32") for one in session.get_inputs()}
        feed = {one.name: np.zeros((1, *one.shape[1:]), kinds[one.name]) for one in session.get_inputs()}
        feed |= {"observation": raw[None], "state.episode.started": np.ones(1, bool)}
        env.pipeline.reset(raw)
        steps = (lambda: session.run(None, feed)), (lambda: env.pipeline.step(raw))  # noqa: B023 (called at once)
        found.append([f"`{name}`", *(f"{1e6 * seconds_each(step, calls_in(step, 1)):,.0f}" for step in steps)])
    return found


WORK = f"mean_std and normalize, {ROWS:,} rows of {WIDTH} as torch tensors"
CASES = [
    Case(WORK, "rsl_rl's normalisers", ours, rsl_rl, ROWS),
    Case(WORK, "TorchRL's VecNormV2 and RewardSum", ours, torchrl, ROWS),
    Case(
        f"{WORK}, on a device's path with `compile=true`",
        "TorchRL's VecNormV2 and RewardSum",
        lambda: ours_as_on_a_gpu("SameStep", "compile=true"),
        torchrl,
        ROWS,
    ),
]
