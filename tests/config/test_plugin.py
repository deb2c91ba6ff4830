"""Our experiments and options inside a user's own Hydra app."""

import contextlib
import sys
from pathlib import Path

import hydra
import pytest
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf
from tools import ROOT, python

import envfactory
from envfactory import ConfigError, load_config
from envfactory.config.layers import GROUPS
from envfactory.config.presets import options

CONFIG = """\
defaults:
  - envfactory: mujoco
  - _self_
gamma: 0.9
envfactory:
  env: Pendulum-v1
  rewards:
    normalize: {gamma: "${gamma}"}
"""


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


@pytest.fixture
def app(monkeypatch, capsys):
    """Runs an app under `hydra.main`, and gives what its function returned, or else what Hydra printed."""
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    monkeypatch.setattr(HydraConfig.instance(), "cfg", None)  # --cfg leaves it set
    quiet = "hydra/job_logging=none", "hydra/hydra_logging=none"

    def run(*words, config=CONFIG, task=lambda cfg: load_config(cfg.envfactory)):
        write("conf/config.yaml", config)
        monkeypatch.setattr(sys, "argv", ["train.py", *words, *quiet])
        returned = []
        with contextlib.suppress(SystemExit):
            hydra.main(str(Path("conf").absolute()), "config", "1.3")(lambda cfg: returned.append(task(cfg)))()
        GlobalHydra.instance().clear()
        return returned[0] if returned else capsys.readouterr().out

    return run


def compose(*overrides):
    with hydra.initialize(version_base="1.3"):
        return hydra.compose(overrides=list(overrides)).envfactory


def test_a_hydra_config_that_was_set_by_hand_is_no_job(monkeypatch):
    monkeypatch.setattr(HydraConfig.instance(), "cfg", None)
    with hydra.initialize(version_base="1.3"):
        cfg = hydra.compose(overrides=["+envfactory=mujoco"], return_hydra_config=True)
        HydraConfig.instance().set_config(cfg)
        with pytest.raises(ConfigError, match="no Hydra job"):
            envfactory.make(cfg.envfactory, "record=true")


@pytest.mark.parametrize("name", options("experiment"))
def test_stock_hydra_composes_an_experiment_as_we_do(name):
    theirs, ours = compose(f"+envfactory={name}"), load_config(name)
    assert OmegaConf.to_yaml(load_config(theirs)) == OmegaConf.to_yaml(ours)
    assert (theirs.env, theirs.num_envs) == (ours.env, ours.num_envs)
    assert "${" not in options("experiment")[name].read_text(), "it may stand under any key of a user's app"


@pytest.mark.trial
def test_every_option_replaces_a_stack_that_the_experiment_wrote_itself():
    names = {group: list(options(group)) for group in GROUPS}
    for place in range(max(map(len, names.values()))):
        chosen = [f"{group}={each[place % len(each)]}" for group, each in names.items()]
        theirs = compose("+envfactory=cartpole_no_velocity", *(f"envfactory/{line}" for line in chosen))
        ours = load_config("cartpole_no_velocity", *chosen)
        assert OmegaConf.to_yaml(theirs, sort_keys=True) == OmegaConf.to_yaml(ours, sort_keys=True)
        assert [list(theirs[group]) for group in GROUPS] == [list(ours[group]) for group in GROUPS]  # stages, in order


def test_edits_need_no_plus(app):
    edits = "connectors.frame_stack.size=8", "connectors.delay.steps=1", "env_kwargs.g=3", "num_envs=2"
    words = "envfactory/connectors=stacked", "envfactory/filters=none", "~envfactory.actions.clip", "gamma=0.5"
    env = app(*words, *(f"envfactory.{edit}" for edit in edits), task=lambda cfg: envfactory.make(cfg.envfactory))
    assert str(env.pipeline) == (
        "Pipeline(connectors.flatten, connectors.frame_stack, connectors.delay, rewards.normalize)"
    )
    assert env.observation_space.shape == (2, 8, 3)


def test_a_users_own_options_and_experiments(app):
    write("conf/envfactory/filters/mine.yaml", "clip: {low: -3, high: 3}\n")
    write("conf/envfactory/ours.yaml", "defaults: [base, override filters: mine, _self_]\nnum_envs: 3\n")
    assert list(app("envfactory/filters=mine").filters) == ["clip"]
    config = app("envfactory=ours", "envfactory.filters.clip.high=2")
    assert (config.num_envs, config.filters.clip.high, config.rewards.normalize.gamma) == (3, 2, 0.9)


def test_two_configs_under_keys_of_the_users_choice(app):
    config = "defaults: [envfactory@train: mujoco, envfactory@test: minigrid, _self_]\n"
    words = "envfactory/filters@train.filters=unit", "test.filters.mean_std.clip=5"
    both = app(*words, config=config, task=lambda cfg: [load_config(cfg.train), load_config(cfg.test)])
    assert [list(one.filters) for one in both] == [["rescale"], ["mean_std"]]


@pytest.mark.trial
def test_cfg_help_and_tab_completion(app, monkeypatch):
    assert OmegaConf.create(app("--cfg", "job")).envfactory.filters.mean_std.clip == 10
    shown = app("--help")
    assert f"envfactory/filters: {', '.join(options('filters'))}\n" in shown and "base, board_game" in shown
    for typed, expected in [
        ("envfactory=muj", "envfactory=mujoco"),
        ("envfactory/filters=me", "envfactory/filters=mean_std"),
        ("envfactory.num", "envfactory.num_envs="),
        (
            "envfactory/connectors=stacked envfactory.connectors.frame_stack.si",
            "envfactory.connectors.frame_stack.size=",
        ),
    ]:
        monkeypatch.setenv("COMP_LINE", f"python train.py {typed}")
        assert expected in app("-sc", "query=bash").split()


PLAIN = "envfactory: {env: CartPole-v1, connectors: flat}\n"
SIZE = "envfactory.connectors.frame_stack.size=8"


@pytest.mark.parametrize(
    ("config", "words", "message"),
    [
        (CONFIG, ["envfactory.connectors=stacked", SIZE], "drops the option stacked.*envfactory/connectors=stacked"),
        (CONFIG, [SIZE, "envfactory.connectors=stacked"], f"drops {SIZE}"),
        (CONFIG + "  connectors: stacked\n", [SIZE], "stacked, which config.yaml chose"),
        (CONFIG + "  connectors: stacked\n", ["envfactory/connectors=none"], "drops envfactory/connectors=none"),
        (PLAIN, [f"+{SIZE}"], "drops the option flat.*That needs"),
        (CONFIG, ["envfactory.connectors.frame_stack=false", SIZE], "enabled=false"),
        (CONFIG, ["envfactory/rewards=none"], "leaves normalize on, because config.yaml"),
        (CONFIG + "  connectors: {frame_stack: {}, flatten: {}}\n", [], r"merges it into \[flatten,frame_stack\]"),
        (CONFIG, ["envfactory.num_env=2"], "Did you mean num_envs"),
    ],
    ids=lambda value: "",
)
def test_what_omegaconf_would_lose_in_silence_is_refused(app, config, words, message):
    with pytest.raises(ConfigError, match=message):
        app(*words, config=config)


@pytest.mark.parametrize(
    ("config", "words", "connectors"),
    [
        (CONFIG, ["envfactory.connectors=stacked"], ["flatten", "frame_stack"]),
        (CONFIG, ["envfactory/connectors=none", SIZE], ["frame_stack"]),
        (CONFIG, ["envfactory/rewards=none", "~envfactory.rewards.normalize"], ["flatten"]),
        (CONFIG + "  connectors: {frame_stack: {before: flatten}, flatten: {}}\n", [], ["frame_stack", "flatten"]),
        (PLAIN, ["envfactory.connectors=none", f"+{SIZE}"], ["frame_stack"]),
    ],
    ids=lambda value: "",
)
def test_what_loses_nothing_is_taken(app, config, words, connectors):
    assert list(app(*words, config=config).connectors) == connectors


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (CONFIG, ["envfactory/connectors=stacked,none"]),
        (CONFIG, ["envfactory/connectors=glob([stacked,none])"]),
        (CONFIG + "hydra: {sweeper: {params: {envfactory/connectors: 'stacked,none'}}}\n", []),
    ],
    ids=["list", "glob", "file"],
)
def test_a_multirun_that_would_add_a_stage_to_its_baseline_runs_no_job(app, config, words):
    made = []
    with pytest.raises(ConfigError, match=r"add frame_stack to envfactory/connectors=none.*enabled=true,false"):
        app("-m", *words, SIZE, config=config, task=lambda cfg: made.append(load_config(cfg.envfactory)))
    assert not made


@pytest.mark.parametrize(
    ("words", "stages"),
    [
        (["envfactory/connectors=none,flat", SIZE], [["frame_stack"], ["flatten", "frame_stack"]]),
        (["envfactory/connectors=none", SIZE], [["frame_stack"]]),
    ],
)
def test_a_multirun_may_add_a_stage_to_every_variant(app, words, stages):
    made = []
    app("-m", *words, task=lambda cfg: made.append(list(load_config(cfg.envfactory).connectors)))
    assert made == stages


@pytest.mark.trial
def test_an_app_that_does_not_use_us_imports_nothing_of_ours():
    code = "import hydra, sys\nhydra.main(version_base='1.3')(lambda cfg: print(*sys.modules))()"
    imported = set(python(code).split())
    assert "hydra_plugins.envfactory_plugin" in imported and not {"envfactory", "gymnasium"} & imported


def test_one_file_imports_hydras_private_modules_and_composing_does_not_use_it():
    sources = [*ROOT.glob("envfactory/**/*.py"), *ROOT.glob("hydra_plugins/*.py")]

    def mentioning(text):
        return {path.name for path in sources if text in path.read_text()}

    assert mentioning("hydra._internal") == {"hydra_internals.py"}
    assert mentioning("hydra_internals") == {"hydra_settings.py", "grid.py", "launch.py"}
