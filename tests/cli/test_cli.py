import json
import os
import pty
import subprocess
from pathlib import Path

import jsonschema
import pytest
import yaml
from tools import ENVFACTORY, python

from envfactory import load_config
from envfactory.config.presets import options
from envfactory.stages import registry

LIGHT = """
import contextlib, io, sys
from envfactory.cli import main
with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()):
    main(sys.argv[1:])
print(*{"llvmlite", "mujoco", "ale_py", "minigrid", "pettingzoo", "torch", "pygame", "envpool"} & set(sys.modules))
"""


@pytest.mark.parametrize("words", [["--help"], ["list"], ["explain", "env=Pendulum-v1", "filters=mean_std"]])
def test_no_llvm_and_no_simulator_is_imported(words):
    assert python(LIGHT, *words).strip() == ""


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        (["run", "env=CartPole-v1", "filters.meanstd={}"], "mean_std"),
        (["run"], "env is not set"),
        (["run", "mujoko"], "Did you mean mujoco"),
        (["run", "missing.yaml"], "missing.yaml"),
        (["run", "-m", "seed=1,2"], "envfactory sweep"),
        (["run", "env=CartPole-v1", "--steps", "5"], "key=value"),
        (["run", "env=CartPole-v1", "learner.noise=1"], "learner=ars"),
        (["run", "env=CartPole-v1", "learner=ars", "learner.nois=1"], "Did you mean noise"),
        (["run", "env=CartPole-v1", "hydra.run.dri=x"], "dri"),
        (["run", "env=CartPole-v1", "hydra.job.chdir=true"], "hydra.job.chdir"),
        (["run", "env=CartPole-v1", "hydra.run.dir=/dev/null/x"], "/dev/null"),
        (["explain", "missing.safetensors"], "missing.safetensors"),
        (["report", "."], "sweep.json"),
        (["run", "--config-dir", "nowhere", "mujoco"], "nowhere is not a folder"),
        (["sweep", "mujoco", "--job-timeout", "0"], "positive number"),
        (["import", "zoo"], "FILE"),
        (["swep"], "Did you mean sweep"),
    ],
)
def test_a_mistake_is_one_message_and_status_2(cli, words, hint):
    done = cli(*words)
    assert (done.status, done.out, done.err.count("\n"), hint in done.err) == (2, "", 1, True), done.err
    assert not Path("outputs").exists()


def test_json_is_alone_on_stdout_whatever_the_env_prints():
    Path("chatty.py").write_text(
        "import os, gymnasium\ndef make():\n    print('hello')\n    os.write(1, b'from C')\n"
        "    return gymnasium.make('CartPole-v1')\n"
    )
    done = subprocess.run([*ENVFACTORY, "run", "--json", "env=chatty:make", "steps=50"], capture_output=True)
    assert json.loads(done.stdout)["steps"] == 50


def test_cfg_prints_the_config_and_runs_nothing(cli):
    Path("shown.yaml").write_text(cli("explain", "--cfg", "mujoco", "seed=3").out)
    assert load_config("shown.yaml") == load_config("mujoco", "seed=3")
    assert cli("run", "mujoco", "--cfg", "job").out == cli("run", "mujoco", "-c").out
    assert [job["seed"] for job in yaml.safe_load_all(cli("sweep", "mujoco", "seed=1,2", "--cfg").out)] == [1, 2]
    shown = yaml.safe_load(cli("run", "mujoco", "hydra.run.dir=out", "--cfg", "hydra").out)
    assert (list(shown), shown["hydra"]["run"]["dir"]) == (["hydra"], "out")
    assert not Path("outputs").exists() and not Path("out").exists()


def test_config_dir_adds_experiments_and_options_and_hides_ours(cli):
    files = {
        "experiment/Mine.yaml": "# @package _global_\ndefaults: [mujoco, override /rewards: halved]\nenv: Pendulum-v1",
        "top.yaml": "defaults: [base, override filters: mean_std, _self_]\nenv: CartPole-v1",
        "rewards/halved.yaml": "scale: {factor: 0.5}",
        "filters/mean_std.yaml": "mean_std: {clip: 2}",
    }
    folder = Path("my conf, it's [v2] é")
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    config = cli("run", "Mine", "--config-dir", folder, "--cfg", "--json").json
    assert (list(config["rewards"]), config["filters"]["mean_std"]["clip"]) == (["scale"], 2)
    assert cli("run", "-cd", folder, "top", "steps=5", "evaluation.times=1", "--json").json["env"] == "CartPole-v1"
    assert "rewards.scale" in cli("explain", "-cd", folder, "experiment=Mine").out
    jobs = cli("sweep", "-cd", folder, "top", "rewards=glob(h*)", "--cfg", "--json").json
    assert [list(job["rewards"]) for job in jobs] == [["scale"]]


def test_a_terminal_gets_a_progress_bar():
    ours, theirs = pty.openpty()
    command, environment = [*ENVFACTORY, "run", "env=CartPole-v1", "steps=300"], os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stderr=theirs, stdout=subprocess.DEVNULL, env=environment) as process:
        shown = b""
        while b"/300" not in shown:
            shown += os.read(ours, 4096)
    assert process.returncode == 0


def test_list_shows_every_stage_and_experiment(cli):
    shown, data = cli("list").out, cli("list", "--json").json
    assert all(name in shown for family in registry().values() for name in family)
    assert list(data["experiments"]) == list(options("experiment"))
    assert data["stages"]["observation"]["frame_stack"]["parameters"]["size"] == {"default": 4}


def test_explain_gives_spaces_layout_and_groups(cli):
    [group] = cli("explain", "atari", "--json").json["groups"]
    assert [step["space"].partition(" in")[0] for step in group["observations"]] == [
        "uint8[210, 160]",
        "uint8[84, 84]",
        "uint8[4, 84, 84]",
    ]
    [group] = cli("explain", "minigrid", "connectors.take.indices=[0,1,9]", "connectors.time_aware={}", "--json").json[
        "groups"
    ]
    assert [(part["name"], part["stop"]) for part in group["layout"][""]] == [
        ("direction", 2),
        ("image", 3),
        ("time", 4),
    ]
    shown = cli("explain", "mpe", "env=mpe/simple_tag-v4", "state_filters=mean_std").out
    assert "Group adversary: adversary_0, adversary_1, adversary_2" in shown and "state_filters.mean_std" in shown


def test_explain_prints_names_as_text_and_not_as_markup(cli):
    assert "[/bold]" in cli("explain", "env=CartPole-v1", "connectors.time_aware.key='[/bold]'").out


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("envfactory sw", ["sweep"]),
        ("envfactory run muj", ["mujoco"]),
        ("envfactory run mujoco filters=m", ["filters=mean_std"]),
        ("envfactory run connectors.frame_stack.pa", ["connectors.frame_stack.padding="]),
        ("envfactory explain rewards.two.type=clip rewards.two.li", ["rewards.two.limit="]),
        ("envfactory sweep learner=ars learner.no", ["learner.noise="]),
    ],
)
def test_tab_completion(cli, monkeypatch, line, expected):
    monkeypatch.setenv("COMP_LINE", line)
    assert cli("-sc", "query=bash").out.split() == expected


def test_tab_completion_in_bash():
    script = (
        'eval "$(envfactory -sc install=bash)"; COMP_LINE="envfactory run atari_s"; COMP_CWORD=2; '
        'hydra_bash_completion; echo "${COMPREPLY[@]}"'
    )
    path = os.pathsep.join([os.path.dirname(ENVFACTORY[0]), os.environ["PATH"]])
    done = subprocess.run(["bash", "-c", script], env=os.environ | {"PATH": path}, capture_output=True, text=True)
    assert done.stdout.split() == ["atari_sticky"]


@pytest.fixture
def validator(cli):
    schema = cli("list", "--schema").json
    jsonschema.Draft7Validator.check_schema(schema)
    return jsonschema.Draft7Validator(schema)


def test_every_experiment_fits_the_schema(validator):
    for path in options("experiment").values():
        assert list(validator.iter_errors(yaml.safe_load(path.read_text()))) == []


@pytest.mark.parametrize(
    ("text", "valid"),
    [
        ("connectors: [flatten, frame_stack: {size: 2}]", True),
        ("rewards: {second: {type: clip, limit: 1}, clip: false, order: [second]}", True),
        ("wrappers: {mine: {_target_: a.B, anything: 1}}", True),
        ("learner: {_target_: a.B, anything: 1}", True),
        ("connectors: {frame_stack: {sise: 2}}", False),
        ("connectors: [frame_stack: {sise: 2}]", False),
        ("connectors: {frame_stack: {size: 0}}", False),
        ("connectors: {flatten: null}", False),
        ("filters: {meanstd: {}}", False),
        ("rewards: {second: {type: clip, limt: 1}}", False),
        ("learner: {nois: 1}", False),
        ("num_env: 4", False),
    ],
)
def test_the_schema_knows_right_from_wrong(validator, text, valid):
    assert validator.is_valid(yaml.safe_load(text)) is valid


def test_explain_prints_where_the_encoding_has_no_arrows(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    done = subprocess.run([*ENVFACTORY, "explain", "cartpole_no_velocity"], capture_output=True)
    assert (done.returncode, b"connectors.frame_stack" in done.stdout) == (0, True), done.stderr
