import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from gymnasium import spaces
from tapes import LENGTHS, VECTOR, Episode

from envfactory import Pipeline
from envfactory.config.load import read_config
from envfactory.envs.seeds import derived_seed
from envfactory.lab.runs.run import Run

SHORT = "steps=200", "evaluation={episodes:2,times:1,max_steps:300}"


@pytest.mark.parametrize(
    ("arguments", "groups"),
    [
        (["mujoco", "env=Hopper-v5", "num_envs=8"], ["agent"]),
        (["atari", "env=ALE/Breakout-v5"], ["agent"]),
        (["atari_sticky", "num_envs=2", "backend=native"], ["agent"]),
        (["minigrid"], ["agent"]),
        (["env=Taxi-v4", "num_envs=2", "autoreset=disabled"], ["agent"]),
        (
            ["mpe", "env=mpe/simple_tag-v4", "num_envs=4", "filters.mean_std.agents=[adversary_*]"],
            ["adversary", "agent"],
        ),
        (["mpe", "env=mpe/simple_speaker_listener-v4", "learner=ars"], ["speaker", "listener"]),
        (["tag_entities"], ["agent"]),
        (["cartpole_no_velocity", "learner=ppo", "learner.kwargs={n_steps:8,n_epochs:1}"], ["agent"]),
        (["env=tapes:Latecomer", "num_envs=2", "autoreset=same_step", "learner=ars"], ["early+late"]),
        (["mpe", "learner=ppo", "learner.kwargs={n_steps:32,batch_size:32,n_epochs:1}"], ["agent"]),
    ],
)
def test_it_runs_and_reports_by_group(cli, arguments, groups):
    result = cli("run", *arguments, *SHORT, "--json").json
    assert (result["steps"] >= 200, result["episodes"], list(result["returns_by_group"])) == (True, 2, groups)


@pytest.mark.parametrize("learner", ["random", "ars"])
def test_only_legal_moves_are_made(cli, caplog, learner):
    result = cli("run", "board_game", f"learner={learner}", "steps=1500", "--json").json
    assert "Illegal move" not in caplog.text
    assert result["returns_by_agent"]["player_0"] == -result["returns_by_agent"]["player_1"]
    assert result["returns"] == [0] * 10  # an illegal move would cost 1 and pay the other nothing


@pytest.mark.parametrize("num_envs", ["null", "1", "3", "16"])
def test_the_score_is_raw_and_of_the_same_episodes_for_any_number_of_envs(cli, num_envs):
    result = cli("run", "env=tapes:Tape", f"num_envs={num_envs}", "rewards=sign", "steps=500", "--json").json
    seeds = derived_seed(0, "evaluation") + np.arange(10)
    assert result["returns"] == pytest.approx([sum(Episode(VECTOR, LENGTHS, 10 * int(s), 0).rewards) for s in seeds])
    assert len(result["curve"]) == 5 and result["curve"][-1] == {key: result[key] for key in ("steps", "mean_return")}


def test_an_episode_that_will_not_end_is_cut_off_and_said_to_be(cli):
    assert "10 of them were cut off" in cli("run", "env=Pendulum-v1", "steps=5", "evaluation.max_steps=3").out


def test_the_directory_repeats_the_run(cli):
    first = cli("run", "cartpole_no_velocity", "steps=20000", "evaluation.times=2", "--json").json
    directory = Path(first.pop("directory"))
    assert json.loads((directory / "result.json").read_text()) == {"format": "envfactory.run", "version": 1} | first
    assert Pipeline.load(directory / "pipeline.safetensors").statistics()["filters.mean_std"]["count"] > 20000
    assert safetensors.numpy.load_file(directory / "policy.safetensors")["agent"].shape == (2, 8)
    assert "filters.mean_std" in cli("explain", directory / "pipeline.safetensors").out
    again = cli("run", directory / "config.yaml", "--json").json
    assert (again["curve"], again["directory"] != str(directory)) == (first["curve"], True)


def test_a_chosen_directory_loses_nothing(cli):
    for seed in (1, 2):
        cli("run", "env=CartPole-v1", "steps=9", f"seed={seed}", "hydra.run.dir=runs/${env}")
    results = [Path("runs/CartPole-v1", name, "result.json") for name in ("earlier", ".")]
    assert [json.loads(path.read_text())["seed"] for path in results] == [1, 2]
    Path("config.yaml").write_text("env: CartPole-v1\n")
    assert cli("run", "config.yaml", "hydra.run.dir=.").status == 2
    assert Path("config.yaml").read_text() == "env: CartPole-v1\n"


def test_a_failed_run_keeps_its_error_and_its_statistics(cli):
    done = cli("run", "env=tapes:Faulty", "env_kwargs.fault=exit", "num_envs=2", "backend=async", "hydra.run.dir=out")
    assert (done.status, "exit code 7" in done.err) == (1, True)
    assert json.loads(Path("out/result.json").read_text())["status"] == "failed"
    assert Path("out/pipeline.safetensors").exists()


def test_a_users_learner_is_scored_like_ours(cli):
    result = cli(
        "run", "env=CartPole-v1", "learner._target_=custom.Always", "learner.action=1", "steps=40", "--json"
    ).json
    assert 8 <= result["mean_return"] <= 11


@pytest.mark.parametrize(("size", "least", "most"), [(1, 0, 80), (4, 250, 500)])
def test_ars_needs_a_frame_stack_to_balance_the_pole(cli, size, least, most):
    overrides = f"connectors.frame_stack.size={size}", "evaluation.times=1"
    assert least < cli("run", "cartpole_no_velocity", *overrides, "--json").json["mean_return"] <= most


def test_ars_reads_no_critics_view_but_loads_weights_that_did():
    run = Run(read_config("env=CartPole-v1", "connectors.views={}", "learner=ars", *SHORT))
    assert run.learner.weights()["agent"].shape == (2, 4)
    balancing = np.array([[0, 0, 0, 0], [0, 0, 1, 1]])
    run.learner.load_weights({"agent": balancing})
    returns = run.score()["returns"]
    run.learner.load_weights({"agent": np.hstack([0 * balancing, balancing])})
    assert run.score()["returns"] == returns == [300, 300]


def test_ars_acts_in_any_nest():
    leaves = [
        spaces.Box(-1, 1, (2, 2)),
        spaces.Box(0, 3, (), int),
        spaces.MultiDiscrete([[2, 3]]),
        spaces.MultiBinary(2),
    ]
    actions = spaces.Dict({"a": spaces.Tuple(leaves), "b": spaces.Discrete(2, start=5)})
    run = Run(read_config({"env": "tapes:Tape", "env_kwargs": {"actions": actions}}, "learner=ars", "steps=200"))
    run.train()
    received = [action for episode in run._env.unwrapped.players[None].received.values() for action in episode]
    assert len(received) == 200 and all(map(actions.contains, received))
