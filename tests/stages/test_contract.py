"""Every registered stage, through every adapter. A new stage is covered by being registered."""

import drivers
import numpy as np
import pytest
from stage_examples import FOR_AGENTS_ONLY, NEST, RECORDED, STACK_OF, STAGES, examples, fitted, parameter_choices
from tapes import LENGTHS
from tools import assert_same

import envfactory
from envfactory import ConfigError, Pipeline
from envfactory.spaces import batch
from envfactory.stages import registry

# By hand there are no other agents; test_stages_of_recipes.py has that stage on every adapter.
ALONE = [stage for stage in STAGES if stage != ("reward", "team")]
UNRECORDABLE = {"rewards.add_info", "actions.smooth", "actions.delay"}


def check_adapter(adapter, config, lengths=LENGTHS):
    """Frozen, each episode equals the saved file stepped by hand, and `transform` of its recording."""
    learning = drivers.make(adapter, config)
    fitted(learning.pipeline)
    notes = drivers.drive(adapter, learning)
    for path, statistics in learning.pipeline.statistics().items():
        samples = notes.count("rewards" if path.startswith("rewards") else "observations")
        assert statistics["count"] == pytest.approx(RECORDED if path.startswith("actions") else samples, abs=1e-3)
    learning.pipeline.save("pipeline.safetensors")

    frozen = drivers.make(adapter, config | {"restore": "pipeline.safetensors", "frozen": True})
    episodes = drivers.drive(adapter, frozen).finished()
    assert_same(frozen.pipeline.statistics(), learning.pipeline.statistics())
    assert len(episodes) >= 2
    loaded = Pipeline.load("pipeline.safetensors", trust=True)
    for (index, agent, number), episode in episodes.items():
        pipeline = loaded[agent] if agent else loaded
        expected, tape = drivers.by_hand(pipeline, lengths, index, agent, number)
        assert_same(episode, expected)
        recording = drivers.recorded(tape, episode["env_actions"])
        if refused := [path for path in UNRECORDABLE if path in repr(pipeline)]:
            with pytest.raises(ConfigError, match=refused[0]):
                pipeline.transform(recording)
            continue
        offline = pipeline.transform(recording)
        assert_same(offline["rewards"], np.array(episode["rewards"]))
        # A clipped action can't be told from its recording, and `previous` shows it. A recording has its own noise.
        if not config.get("actions") and not any(bound.stage.draws_random for bound in pipeline._stages):
            assert_same(offline["observations"], batch(episode["observations"]))
    return episodes


def on_each_adapter():
    """Each stage meets one adapter of each kind in `make test`, taking them in turn, and the rest in the trials."""
    for place, stage in enumerate(ALONE):
        for kind in (drivers.SINGLE, drivers.MANY):
            for number, adapter in enumerate(kind):
                yield pytest.param(*stage, adapter, marks=[pytest.mark.trial] * (number != place % len(kind)))


@pytest.mark.parametrize(("family", "name", "adapter"), [*on_each_adapter()])
def test_stage_keeps_the_contract(family, name, adapter):
    if name in FOR_AGENTS_ONLY and adapter in drivers.SINGLE:
        with pytest.raises(ConfigError, match="multi-agent"):
            drivers.make(adapter, {STACK_OF[family]: [name]})
        return

    def build(space, actions, stacks):
        config = {"env_kwargs": {"space": space, "actions": actions}, **stacks}
        drivers.make(adapter, config).close()
        return config

    for config in examples(family, name, build):
        check_adapter(adapter, config)


EVERYTHING = {
    "env_kwargs": {"space": NEST},
    "connectors": [{"grayscale": {"keys": ["image"]}}, "previous", "time_aware", {"frame_stack": {"size": 3}}],
    "filters": ["mean_std"],
    "rewards": ["normalize"],
    "actions": ["unsquash"],
}


@pytest.mark.parametrize("adapter", ["next_step", "same_step", "disabled", "parallel_same_step"])
def test_async_backend_keeps_the_contract(adapter):
    assert check_adapter(adapter, EVERYTHING | {"backend": "async"})


@pytest.mark.parametrize("adapter", [*drivers.SINGLE, *drivers.MANY])
def test_a_users_stage_keeps_the_contract(adapter):
    config = {"connectors": {"smooth": {"_target_": "custom.Smooth", "rate": 0.25}}, "filters": ["mean_std"]}
    assert check_adapter(adapter, config)


@pytest.mark.parametrize("mode", ["next_step", "same_step", "disabled"])
def test_one_env_in_a_vector_equals_the_single_env_while_learning(mode, monkeypatch):
    monkeypatch.setattr(drivers, "ENVS", 1)
    single = drivers.drive("single", drivers.make("single", EVERYTHING)).finished()
    vector = drivers.drive(mode, drivers.make(mode, EVERYTHING | {"num_envs": 1})).finished()
    assert len(vector) >= 3
    assert_same(list(vector.values()), [single[key] for key in vector])


ATARI = {"env": "ALE/Breakout-v5", "env_kwargs": {"frameskip": 1, "repeat_action_probability": 0.0}}
JOINT = {"env": "custom:Joint"}
JOINT_STACKS = {
    "split_observations": {"split_observations": {"own": ["agents"]}},
    "select_keys": {"split_observations": {"own": ["agents"]}, "select_keys": {"own": ["agents"]}},
    "join_actions": {"split_actions": {}, "pick": {"_target_": "custom.unwrap_movement"}, "join_actions": {}},
    "opponent": {"split_observations": {}, "split_actions": {}, "to_agents": {}, "opponent": {"agent": "agent_1"}},
    "chunk": {"chunk": {"size": 2}},
    "scalarize": {"scalarize": {"weights": [2]}},
    "randomize": {"randomize": {"attributes": {"reward": [0, 1]}}},
}


def wrapped_config(name):
    for base in ({"env": "tapes:Tape"}, JOINT, ATARI):
        for params in parameter_choices(registry()["wrapper"][name]):
            config = base | {"wrappers": JOINT_STACKS.get(name, {name: params})}
            try:
                envfactory.make(config).close()
            except ConfigError:
                continue
            return config
    return pytest.fail(f"{name} wraps none of the example envs; add one that it does")


@pytest.mark.parametrize("name", [name for name in registry()["wrapper"] if name != "to_agents"])  # in test_joint.py
def test_wrapper_gives_the_same_alone_and_in_a_vector(name):
    config = wrapped_config(name)
    single, vector = envfactory.make(config), envfactory.make(config, "num_envs=1", "autoreset=same_step")
    single.action_space.seed(0)
    assert_same(batch([single.reset(seed=3)[0]]), vector.reset(seed=3)[0])
    for _ in range(12):
        action = single.action_space.sample()
        observation, reward, terminated, truncated, info = single.step(action)
        assert single.observation_space.contains(observation)
        *others, vector_info = vector.step(batch([action]))
        assert ("episode" in info) == ("episode" in vector_info)
        observation = single.reset()[0] if terminated or truncated else observation
        assert_same(batch([(observation, reward, terminated, truncated)]), tuple(others))
    single.close()
    vector.close()
