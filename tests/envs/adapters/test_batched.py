"""`wrap`, and simulators that step many envs at once in their own kind of array."""

import copy
from functools import partial

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
import torch
import tree
from batched_envs import BatchedTapes
from golden import scenarios
from golden.answers import plain
from stage_examples import NEST
from tapes import FORCE, ParallelTapes, Tape, TurnTapes, draw
from tools import assert_same
from torch.utils._python_dispatch import TorchDispatchMode

import envfactory
from envfactory import ConfigError
from envfactory.envs.adapters import in_batch
from envfactory.spaces import batch

STACKS = {
    "connectors": {"grayscale": {}, "previous": {}, "mean_std": {}, "noise": {"std": 0.1}, "frame_stack": {"size": 2}},
    "rewards": {"normalize": {}},
    "actions": {"unsquash": {}, "delay": {"steps": 1}},
    "raw_info": True,
    "silence": ["normalized_categories", "normalized_image"],
}
MODES = ["next_step", "same_step", "disabled"]


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Tensors on the CPU take the path that those on a GPU do."""
    monkeypatch.setattr(in_batch, "lies_on_host", lambda array: False)


def play(env, convert=np.asarray, steps=9):
    """All that the env gave, as NumPy arrays."""
    kind, results = type(convert(np.zeros(1))), [env.reset(seed=0)[0]]
    for step in range(steps):
        *result, info = env.step(tree.map_structure(convert, batch(draw(env.single_action_space, 3, step))))
        done = np.asarray(result[2] | result[3])
        ours = {key: info[key] for key in ("filler", "episode", "_episode", "raw_obs", "raw_reward") if key in info}
        results.append((result, ours))
        if "final_obs" in info:
            results.append([info["final_obs"][row] for row in np.flatnonzero(done)])
        if env.autoreset_mode is gym.vector.AutoresetMode.DISABLED and done.any():
            results.append(env.reset(options={"reset_mask": result[2] | result[3]})[0])
    assert all(type(leaf) is kind for leaf in tree.flatten(results))
    return tree.map_structure(np.asarray, results)


def assert_as_our_own_vector_env(library, mode, finals="final_obs", *overrides):
    ours = envfactory.make(
        STACKS | {"env": "tapes:Tape", "env_kwargs": {"space": NEST}}, "num_envs=3", f"autoreset={mode}"
    )
    simulator = BatchedTapes(library, mode, finals, space=NEST)
    theirs = envfactory.wrap(simulator, STACKS, *overrides)
    found = play(theirs, simulator.convert), theirs.pipeline.statistics()
    expected = play(ours), ours.pipeline.statistics()
    tree.map_structure(lambda one, other: np.testing.assert_allclose(one, other, 1e-5, 2e-4), found, expected)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("library", ["numpy", "torch", "jax"])
def test_on_the_cpu_it_equals_our_own_vector_env(library, mode):
    assert_as_our_own_vector_env(library, mode)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("library", ["torch", pytest.param("jax", marks=pytest.mark.trial)])
def test_on_a_device_it_equals_our_own_vector_env(library, mode, as_on_a_gpu):
    assert_as_our_own_vector_env(library, mode)


@pytest.mark.parametrize(
    ("library", "finals"), [("numpy", "listed"), ("torch", "listed"), ("torch", "final_observation")]
)
@pytest.mark.parametrize("on_host", [True, False])
def test_each_way_of_giving_last_observations(library, finals, on_host, monkeypatch):
    monkeypatch.setattr(in_batch, "lies_on_host", lambda array: on_host or library == "numpy")
    assert_as_our_own_vector_env(library, "same_step", finals)


def test_a_simulator_that_gives_no_last_observations():
    env = envfactory.wrap(
        BatchedTapes(mode="same_step", finals=None), "connectors.frame_stack.size=2", "filters=mean_std"
    )
    plain = envfactory.wrap(BatchedTapes(mode="same_step", finals=None), "connectors.frame_stack.size=2")
    env.reset(seed=0), plain.reset(seed=0)
    env.step(torch.zeros(3, 2))
    for _ in range(4):
        seen, _, terminated, truncated, info = plain.step(torch.zeros(3, 2))
        assert (seen[:, 0] == seen[:, 1]).all(dim=1)[terminated | truncated].all() and "final_obs" not in info
    assert env.pipeline.statistics()["filters.mean_std"]["count"] == 6


@pytest.mark.parametrize("mode", MODES)
def test_a_step_on_a_device_reads_one_value(mode, as_on_a_gpu):
    class Reads(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            self.count += function in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)
            return function(*arguments, **options or {})

    env = envfactory.wrap(BatchedTapes(mode=mode), STACKS, "~connectors.grayscale")
    env.reset(seed=0)
    for _ in range(8):
        with Reads() as reads:
            _, _, terminated, truncated, _ = env.step(torch.zeros(3, 2))
        assert reads.count == 1
        if mode == "disabled" and (terminated | truncated).any():
            env.reset(options={"reset_mask": terminated | truncated})


@pytest.mark.parametrize("mode", ["next_step", "same_step"])
def test_on_the_meta_device(mode):
    """Its tensors have no values, and can't be mixed with the CPU's."""

    class Meta(BatchedTapes):
        def give(self, nest):
            return tree.map_structure(lambda leaf: torch.as_tensor(leaf, device="meta"), nest)

        def step(self, actions):
            assert actions.is_meta
            return super().step(torch.zeros(3, 2))

    env = envfactory.wrap(Meta(mode=mode, space=NEST), STACKS)
    env.reset(seed=0)
    for _ in range(4):
        assert all(leaf.is_meta for leaf in env.step(np.zeros((3, 2), np.float32))[:4])


def test_statistics_on_a_device_are_saved_followed_synced_and_checkpointed(as_on_a_gpu):
    config = {
        "env": "batched_envs:BatchedTapes",
        "filters": "mean_std",
        "rewards": {"add_info": {"weights": {"cost": 1}}},
    }
    env, other = envfactory.make(config, "num_envs=3"), envfactory.make(config, "num_envs=5", "seed=1")
    evaluation = envfactory.make_eval(env, "num_envs=1")
    env.reset(seed=0), other.reset()
    _, rewards, *_, info = env.step(torch.zeros(3, 2))
    assert (rewards - info["cost"]).tolist() == pytest.approx(
        [one.players[None].episode.rewards[0] for one in env.env.inner.envs]
    )
    envfactory.sync([env.pipeline, other.pipeline])
    assert other.pipeline.statistics()["filters.mean_std"]["count"] == 11
    env.pipeline.save("saved")
    raw = Tape().reset(seed=4)[0]
    np.testing.assert_allclose(evaluation.reset(seed=4)[0][0], envfactory.Pipeline.load("saved").reset(raw), atol=1e-6)
    checkpoint = env.pipeline.state_dict()
    env.step(torch.zeros(3, 2))
    env.pipeline.load_state_dict(checkpoint)
    assert_same(env.pipeline.state_dict(), checkpoint)


def scribble(nest):
    for leaf in tree.flatten(nest):
        if isinstance(leaf, np.ndarray | torch.Tensor):
            leaf[...] = 1


class Scribbling(BatchedTapes):
    """Overwrites what it gave before, as one that reuses its arrays does, and the actions that it was given."""

    given = ()

    def give(self, nest):
        new = super().give(tree.map_structure(np.array, nest))
        self.given += (new,)
        return new

    def step(self, actions):
        scribble(self.given)
        answer = super().step(actions)
        scribble(actions)
        return answer


HISTORIES = {"connectors": {"previous": {}, "delay": {"steps": 1}}, "actions": {"smooth": {"rate": 0.5}}}


@pytest.mark.parametrize("stacks", [{}, HISTORIES], ids=["bare", "histories"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("where", ["numpy", "cpu", "device"])
def test_no_array_is_shared_with_the_caller_or_the_simulator(where, mode, stacks, monkeypatch):
    def the_callers_arrays(kind):
        """The flags and the cost are the simulator's."""
        simulator = kind("numpy" if where == "numpy" else "torch", mode)
        simulator.resets_partly, convert = True, simulator.convert
        env = envfactory.wrap(simulator, stacks, "raw_info=true")
        yield env.reset(seed=0)
        for step in range(7):
            seen, paid, terminated, truncated, info = env.step(action := convert(batch(draw(FORCE, 3, step))))
            done = terminated | truncated
            yield action, seen, paid, {key: info[key] for key in info if key not in ("cost", "final_info")}
            if step == 4 or (mode == "disabled" and done.any()):
                yield env.reset(options={"reset_mask": done | convert(np.arange(3) == 0)})

    monkeypatch.setattr(in_batch, "lies_on_host", lambda array: where != "device")
    expected = [plain(arrays) for arrays in the_callers_arrays(BatchedTapes)]
    assert [plain(arrays) for arrays in [*the_callers_arrays(Scribbling)]] == expected
    for arrays, values in zip(the_callers_arrays(BatchedTapes), expected, strict=True):
        assert plain(arrays) == values
        scribble(arrays)


@pytest.mark.parametrize("mode", ["next_step", "same_step"])
@pytest.mark.parametrize("on_host", [True, False])
def test_steps_may_go_in_and_out_of_inference_mode(on_host, mode, monkeypatch):
    monkeypatch.setattr(in_batch, "lies_on_host", lambda array: on_host)
    env, other = (envfactory.wrap(BatchedTapes(mode=mode), STACKS, "~connectors.grayscale") for _ in range(2))
    with torch.inference_mode():
        env.reset(seed=0)
    other.reset(seed=0)
    for step in range(6):
        with torch.inference_mode(step in (0, 3)):
            seen, paid, *_ = env.step(torch.ones(3, 2))
        assert seen.is_inference() <= (step in (0, 3))
        assert_same((seen, paid), other.step(torch.ones(3, 2))[:2])
        env.pipeline.load_state_dict(env.pipeline.state_dict())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: cloudpickle.loads(cloudpickle.dumps(env))])
@pytest.mark.parametrize("on_host", [True, False])
def test_a_copy_and_a_checkpoint_go_on_alike(on_host, duplicate, monkeypatch):
    monkeypatch.setattr(in_batch, "lies_on_host", lambda array: on_host)
    env, resumed = (scenarios.wrap("torch", "same_step", scenarios.RICH) for _ in range(2))
    env.reset(seed=0), resumed.reset(seed=9), env.step(torch.ones(3, 2))
    copied = duplicate(env)
    resumed.pipeline.load_state_dict(env.pipeline.state_dict())
    resumed.env.set_attr("place", env.env.get_attr("place"))
    expected, *found = ([one.step(torch.ones(3, 2))[:4] for _ in range(8)] for one in (env, copied, resumed))
    assert_same(found, [expected] * 2)


@pytest.mark.trial
@pytest.mark.parametrize("mode", ["next_step", "same_step"])
@pytest.mark.parametrize(
    ("library", "setting", "compiles"),
    [("jax", "auto", True), ("jax", "false", False), ("torch", "auto", False), ("torch", "true", True)],
)
def test_compile_chooses_the_librarys_compiler_on_a_device(library, setting, compiles, mode, as_on_a_gpu, monkeypatch):
    import jax

    def spy(compiler, function, **options):
        given.append(function)
        return compiler(function, **options)

    given = []
    torch.compiler.reset()
    monkeypatch.setattr(jax, "jit", partial(spy, jax.jit))
    monkeypatch.setattr(torch, "compile", partial(spy, torch.compile, backend="eager", fullgraph=True))
    assert_as_our_own_vector_env(library, mode, "final_obs", f"compile={setting}")
    ours = [one for one in given if getattr(one, "func", one).__module__.startswith("envfactory")]
    assert bool(ours) == compiles


@pytest.mark.trial
def test_torch_compiles_the_steps_of_any_number_of_envs(as_on_a_gpu, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager", fullgraph=True))
    for factor in range(1, 11):
        env = envfactory.wrap(BatchedTapes(), f"filters.scale.factor={factor}", "compile=true")
        np.testing.assert_allclose(env.reset(seed=0)[0], factor * BatchedTapes().reset(seed=0)[0], rtol=1e-6)


@pytest.mark.trial
def test_float32_statistics_on_a_device_go_on_learning(as_on_a_gpu):
    """Each step's share is far below the last bit of a float32."""
    simulator = BatchedTapes("jax", lengths=[99], space=gym.spaces.Box(8, 8, (1,)))
    env = envfactory.wrap(simulator, "filters=mean_std")
    env.pipeline.set_statistics({"filters.mean_std": {"count": 1e9, "mean": [5.0], "var": [1.0]}})
    env.reset(seed=0), [env.step(simulator.convert(np.zeros((3, 2)))) for _ in range(9)]
    found = env.pipeline.statistics()["filters.mean_std"]
    assert (found["count"] - 1e9, found["mean"][0] - 5, found["var"][0] - 1) == pytest.approx((30, 9e-8, 24e-8), 1e-3)


@pytest.mark.trial
def test_gymnasiums_jax_vector_env():
    import jax

    env = envfactory.wrap(gym.make_vec("phys2d/CartPole-v1", 2), "filters=mean_std")
    assert isinstance(env.reset()[0], jax.Array)
    steps, info = 0, {}
    while "episode" not in info:
        steps, (_, rewards, _, _, info) = steps + 1, env.step(jax.numpy.ones(2, int))
    assert isinstance(rewards, jax.Array) and info["episode"]["l"].max() == steps < 20


def test_a_simulator_that_is_a_gymnasium_env_and_does_not_say_how_it_resets():
    class Lab(gym.Env):
        def __init__(self):
            self.inner = inner = BatchedTapes(mode="same_step", finals=None)
            self.num_envs, self.step, self.reset = 3, inner.step, inner.reset
            self.single_observation_space, self.single_action_space = Tape().observation_space, Tape().action_space
            self.action_space = gym.vector.utils.batch_space(self.single_action_space, 3)

    with pytest.raises(ConfigError, match="autoreset=same_step"):
        envfactory.wrap(Lab())
    env = envfactory.wrap(gym.wrappers.OrderEnforcing(Lab()), "autoreset=same_step")
    env.reset(seed=0)
    reports = [env.step(torch.zeros(3, 2))[4] for _ in range(4)]
    assert [int(info["episode"]["l"][0]) for info in reports if "episode" in info and info["_episode"][0]] == [3, 1]


@pytest.mark.parametrize("simulator", [Tape, ParallelTapes, TurnTapes])
def test_wrap_gives_what_make_does(simulator):
    stacks = {"connectors": {"frame_stack": {"size": 2}}, "filters": "mean_std", "env": f"tapes:{simulator.__name__}"}
    made, wrapped = envfactory.make(stacks), envfactory.wrap(simulator(), stacks, "num_envs=4")
    assert type(made) is type(wrapped)
    assert_same(made.reset(seed=0), wrapped.reset(seed=0))
    assert_same(made.pipeline.statistics(), wrapped.pipeline.statistics())
    with pytest.raises(ConfigError, match="around="):
        envfactory.make_eval(wrapped)
    assert_same(envfactory.make_eval(wrapped, around=simulator()).pipeline.statistics(), made.pipeline.statistics())


class Plain:
    """It derives from nothing, and logs numbers that hold for all its envs."""

    def __init__(self, library="numpy", finals="final_obs"):
        self.inner = inner = BatchedTapes(library, "same_step", finals)
        self.num_envs, self.metadata, self.reset = 3, inner.metadata, inner.reset
        self.single_observation_space, self.single_action_space = Tape().observation_space, Tape().action_space

    def step(self, actions):
        *results, info = self.inner.step(actions)
        return *results, info | {"log": {"level": 2.0}}


def test_a_plain_simulator_takes_no_time_limit():
    with pytest.raises(ConfigError, match=r"wrappers\.time_limit works on each env alone"):
        envfactory.wrap(Plain(), "wrappers.time_limit.steps=2")


def test_sb3_gives_each_env_what_a_simulator_logs_for_all():
    env = envfactory.to_sb3(envfactory.wrap(Plain()))
    env.seed(0), env.reset()
    steps = [env.step(np.zeros((3, 2)))[2:] for _ in range(9)]
    assert any(done.any() and not done.all() for done, _ in steps)
    assert all(infos[row]["log"] == {"level": 2.0} for done, infos in steps for row in np.flatnonzero(~done))


@pytest.mark.parametrize("library", ["torch", "jax"])
def test_sb3_gets_numpy_arrays_from_any_library(library):
    def played(library):
        env = envfactory.to_sb3(envfactory.wrap(Plain(library), "connectors.frame_stack.size=2"))
        env.seed(0)
        return [env.reset(), *(env.step(np.zeros((3, 2))) for _ in range(9))]

    found, expected = played(library), played("numpy")
    assert {type(leaf) for leaf in tree.flatten(found)} == {type(leaf) for leaf in tree.flatten(expected)}
    tree.map_structure(lambda one, other: np.testing.assert_allclose(one, other, 1e-5), found, expected)


def test_sb3_refuses_a_simulator_that_gives_no_last_observations():
    env = envfactory.to_sb3(envfactory.wrap(Plain(finals=None)))
    with pytest.raises(ConfigError, match="last observation"):
        env.reset()
        for _ in range(9):
            env.step(np.zeros((3, 2)))


def test_sb3_reaches_the_attributes_of_one_simulator():
    env = envfactory.to_sb3(envfactory.wrap(simulator := Plain()))
    simulator.level, simulator.doubled = [1, 2], lambda x: 2 * x
    assert env.has_attr("level") and not env.has_attr("height") and env.get_attr("level", [0]) == [[1, 2]]
    env.set_attr("level", [3, 4, 5])
    assert simulator.level == [3, 4, 5] and env.env_method("doubled", 4) == [8] * 3
    with pytest.raises(ConfigError, match="Plain is one simulator"):
        env.set_attr("level", 6, [0])


@pytest.mark.parametrize("mode", ["sync", pytest.param("async", marks=pytest.mark.trial)])
def test_sb3_reaches_the_attributes_of_each_of_gymnasiums_envs(mode):
    simulator = gym.make_vec("Pendulum-v1", 2, mode, {"context": "spawn"} if mode == "async" else {})
    simulator.set_attr("g", [1, 2])
    env = envfactory.to_sb3(envfactory.wrap(gym.wrappers.vector.ClipAction(simulator)))
    assert env.has_attr("g") and not env.has_attr("h") and env.get_attr("g", [1]) == [2]
    with pytest.raises(AttributeError):
        env.get_attr("h")
    env.set_attr("g", 3, [0] if mode == "sync" else None)
    assert env.env_method("get_wrapper_attr", "g") == [3, 2 if mode == "sync" else 3]
    env.close()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("on_host", [True, False])
def test_a_misspelt_info_key_is_an_error(on_host, mode, monkeypatch):
    monkeypatch.setattr(in_batch, "lies_on_host", lambda array: on_host)
    misspelt = "rewards.add_info.weights.cots=1"
    env, lenient = (
        envfactory.wrap(BatchedTapes(mode=mode), misspelt, f"rewards.add_info.default={d}") for d in ("null", 0)
    )
    env.reset(seed=0), lenient.reset(seed=0)
    assert lenient.step(torch.zeros(3, 2))[1].isfinite().all()
    with pytest.raises(envfactory.DataError, match=r"rewards.add_info.*cots.*cost"):
        env.step(torch.zeros(3, 2))


def test_a_refusal_names_the_cause_and_leaves_the_env_open():
    simulator = gym.make_vec("CartPole-v1", 2)
    with pytest.raises(ConfigError, match=r"wrappers\.frame_skip works on each env alone"):
        envfactory.wrap(simulator, "wrappers=skip")
    with pytest.raises(ConfigError, match="per_env"):
        envfactory.wrap(Tape(), {"per_env": [{"env": "CartPole-v1"}], "num_envs": 2})
    with pytest.raises(ConfigError, match=r"num_envs is 2, but .* made 3"):
        envfactory.make("env=batched_envs:BatchedTapes", "env_kwargs.num_envs=3", "num_envs=2")
    assert not simulator.closed
