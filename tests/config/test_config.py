from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from omegaconf import OmegaConf
from tools import python

import envfactory
from envfactory import ConfigError, Pipeline, load_config
from envfactory.envs.adapters import config_of

BASE = {"env": "CartPole-v1", "connectors": {"flatten": {}, "frame_stack": {"size": 2}}}


def names(*arguments, stack="connectors"):
    return list(load_config(*arguments)[stack])


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["connectors.delay.steps=1"], ["flatten", "frame_stack", "delay"]),
        (["+connectors.previous={}"], ["flatten", "frame_stack", "previous"]),
        (["connectors.frame_stack.enabled=false"], ["flatten"]),
        (["~connectors.frame_stack"], ["flatten"]),
        (["connectors.frame_stack=false"], ["flatten"]),
        (["connectors.delay={steps:1,before:frame_stack}"], ["flatten", "delay", "frame_stack"]),
        (["connectors.flatten.after=frame_stack"], ["frame_stack", "flatten"]),
        (["connectors.order=[frame_stack,flatten]"], ["frame_stack", "flatten"]),
        (["connectors.order=[]"], []),
        (["connectors.second.type=flatten"], ["flatten", "frame_stack", "second"]),
        (["connectors=none"], []),
        (["connectors.previous={}", "connectors=flat"], ["flatten", "previous"]),
    ],
)
def test_edits(overrides, expected):
    assert names(BASE, *overrides) == expected


def test_a_list_means_the_same_as_a_mapping():
    listed = load_config({"env": "CartPole-v1", "connectors": ["flatten", {"frame_stack": {"size": 2}}]})
    assert OmegaConf.to_yaml(listed) == OmegaConf.to_yaml(load_config(BASE))


def test_a_loaded_config_makes_the_same_env_and_pipeline():
    config = load_config("mujoco", "env=Pendulum-v1", "connectors.frame_stack.size=${seed}", "seed=3")
    assert OmegaConf.to_yaml(load_config(config)) == OmegaConf.to_yaml(config)
    made = envfactory.make(config).pipeline
    bare = Pipeline.from_config(config, made.raw_observation_space, made.raw_action_space)
    assert bare.observation_space.shape == made.observation_space.shape == (3, 3)


def test_text_that_looks_like_an_interpolation_survives_a_round_trip():
    config = load_config(BASE, r"env_kwargs.name='a\${b}'")
    assert load_config(config).env_kwargs.name == config.env_kwargs.name == "a${b}"


def test_a_files_written_order_wins_over_its_presets():
    Path("my.yaml").write_text("defaults: [connectors: stacked]\nconnectors:\n  frame_stack: {}\n  flatten: {}\n")
    assert names("my.yaml") == ["frame_stack", "flatten"]


def test_a_file_builds_on_an_experiment_and_on_options_beside_it():
    Path("rewards").mkdir()
    Path("rewards/halved.yaml").write_text("scale: {factor: 0.5}\n")
    Path("mujoco.yml").write_text("defaults: [mujoco, rewards: halved]\nenv: Hopper-v5\n")
    config = load_config("mujoco.yml")
    assert (config.env, list(config.filters), list(config.rewards)) == ("Hopper-v5", ["mean_std"], ["scale"])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("filters.meanstd={}", r"filters\.meanstd.*Did you mean mean_std"),
        ("connectors.frame_stack.sise=3", r"connectors\.frame_stack\.sise.*Did you mean size"),
        ("connectors.frame_stack.size=0", "size is 0, but must be at least 1"),
        ("connectors.frame_stack.size=2.5", "whole number"),
        ("connectors.frame_stack=null", r"enabled=false"),
        ("connectors.frame_stack=true", r"connectors\.frame_stack=\{\}"),
        ("connectors.sign={}", "belongs in rewards"),
        ("connectors.delay={}", r"delay\.steps is missing"),
        ("connectors.flatten.before=stak", "before is stak"),
        ("connectors=flatt", "Did you mean flat"),
        ("connectors.grayscale={}", r"connectors\.grayscale: needs"),
        ("filters.mean_std.keys=[a]", "keys names Dict entries"),
        ("num_env=4", "Did you mean num_envs"),
        ("backend=async", "num_envs is null"),
        ("env=CartPol-v1", "Did you mean CartPole-v1"),
        ("env=CartPole", "Write CartPole-v1"),
        ("env_kwargs.gravty=1", r"env_kwargs\.gravty"),
        ("seed=1,2", "envfactory sweep"),
        ("wrappers.mine._target_=nowhere.Thing", r"nowhere\.Thing can't be imported"),
        ("~rewards.clip", "no clip to remove"),
        ("num_envs=1000000", "at most 65,536"),
    ],
)
def test_a_fault_names_its_place_and_its_fix(override, message):
    with pytest.raises(ConfigError, match=message):
        envfactory.make(BASE, override)


def test_a_missing_package_names_its_extra():
    code = "import sys, envfactory\nsys.modules['ale_py'] = None\ntry: envfactory.make('atari')\n"
    assert "envfactory[atari]" in python(code + "except envfactory.ConfigError as error: print(error)")


def test_make_works_from_threads():
    with ThreadPoolExecutor(4) as pool:
        envs = pool.map(lambda size: envfactory.make(BASE, f"connectors.frame_stack.size={size}"), range(1, 13))
    assert [env.observation_space.shape[0] for env in envs] == list(range(1, 13))


HOST = """
import hydra, envfactory

@hydra.main(config_path=".", config_name="config", version_base="1.2")
def main(cfg):
    print(envfactory.make(cfg.task).observation_space.shape, hydra.version.getbase(), hydra.compose("config").depth)

main()
"""


def test_make_works_inside_a_hosts_hydra_app():
    Path("config.yaml").write_text(
        "depth: 2\ntask:\n  env: CartPole-v1\n  connectors:\n    frame_stack:\n      size: ${depth}\n"
    )
    Path("host.py").write_text(HOST)
    assert python("import runpy; runpy.run_path('host.py', run_name='__main__')").strip() == "(2, 4) 1.2 2"


def test_a_function_as_a_wrappers_argument():
    times = {"_target_": "numpy.multiply", "_partial_": True, "_args_": [-3]}
    env = envfactory.make(
        BASE | {"wrappers": {"scale": {"_target_": "gymnasium.wrappers.TransformReward", "func": times}}}
    )
    env.reset()
    assert env.step(0)[1] == -3
    with pytest.raises(ConfigError, match=r"wrappers\.scale: func can't be made.*numpy\.nothing"):
        envfactory.make(config_of(env).as_mapping(), "wrappers.scale.func._target_=numpy.nothing")
