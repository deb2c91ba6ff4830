"""What a run measures beside its return."""

import contextlib
import shutil
from pathlib import Path

import pytest
from fakes import undrawn  # noqa: F401

import envfactory
from envfactory import ConfigError
from envfactory.config.compose import Request
from envfactory.lab.learners.rollout import rollout_of
from envfactory.lab.sweeps.preflight import check_sweep

QUICK = "steps=6", "evaluation={episodes:3,times:2}"
LAYOUTS = [[], *(["num_envs=2", f"autoreset={mode}"] for mode in ("next_step", "same_step", "disabled"))]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_run_measures_the_last_info_and_the_simulators_own_return(cli, layout):
    bonus = "wrappers.bonus={_target_:scored.Bonus,bonus:10}"
    result = cli("run", "env=scored:Walk", bonus, *layout, *QUICK, "--json").json
    expected = {"return": 33, "length": 3, "position": 3, "is_success": 1, "simulator_return": 3}
    assert result["metrics"] == {name: [value] * len(result["curve"]) for name, value in expected.items()}
    assert (result["mean_return"], result["metrics_by_group"]) == (33, {})


def test_the_simulators_return_is_known_when_something_else_ends_the_episode(cli):
    wrappers = "wrappers={bonus:{_target_:scored.Bonus,bonus:10},frame_skip:{skip:2}}"
    result = cli("run", "env=scored:Walk", "env_kwargs.length=50", wrappers, *QUICK, "evaluation.max_steps=4", "--json")
    assert (result.json["mean_return"], result.json["metrics"]["simulator_return"][-1]) == (88, 8)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_group_and_agent_has_its_metrics(cli, layout):
    bonus = "wrappers.bonus._target_=scored.BonusForAll"
    result = cli("run", "env=scored:Duel", bonus, *layout, *QUICK, "--json").json
    last = {who: {name: line[-1] for name, line in own.items()} for who, own in result["metrics_by_group"].items()}
    assert last["cat"] == last["cat_0"] == {"return": 33, "length": 3, "caught": 3, "simulator_return": 3}
    assert last["mouse"] == {"return": 27, "length": 3, "simulator_return": -3}


def reported(cli, *options):
    [variant] = cli("report", "out", *options, "--json").json["variants"]
    return variant["scores"][0]


BATTLES = [["env=scored:battle_in_turns"], *(["env=scored:Battle", *layout] for layout in LAYOUTS)]


@pytest.mark.parametrize("battle", [*BATTLES, ["env=scored:Battle", "num_envs=2", "agent_layout=stacked"]], ids=str)
def test_an_agent_that_fell_does_not_dilute_its_teams_win(cli, battle):
    result = cli("run", *battle, *QUICK, "hydra.run.dir=out", "--json").json
    assert (result["metrics"]["won"][-1], result["mean_return"]) == (1, 7)
    assert [reported(cli, "--metric", "won", "--group", team) for team in ("ally", "ally_0")] == [1, 0]


@pytest.mark.parametrize("battle", BATTLES, ids=str)
def test_a_record_leaves_out_games_that_were_cut_short(cli, battle):
    with contextlib.closing(envfactory.make(*battle, "record=out")) as env:
        rollout = rollout_of(env)
        for games in (0, 2, 0):
            rollout.reset()
            while games:
                games -= rollout.step(lambda turn: turn.starting * 0).over.any()
            for _ in range(4 if "turns" in battle[0] else 2):
                rollout.step(lambda turn: turn.starting * 0)
    assert [reported(cli, "--metric", metric, "--over", "training") for metric in ("won", "return")] == [1, 7]


@pytest.mark.parametrize(
    ("how", "team"), {"sum": 16, "mean": 16 / 7, "max": 3, "min": 1, "any": 1, "last": 2.5}.items()
)
def test_a_teams_declared_metric_is_the_same_in_the_result_the_report_and_evaluate(cli, how, team):
    result = cli("run", "env=scored:Battle", f"metrics.cost={how}", *QUICK, "hydra.run.dir=out", "--json").json
    scores = [result["metrics"]["cost"][-1], cli("evaluate", "out", "--json").json["metrics"]["cost"]]
    assert [*scores, reported(cli, "--metric", "cost")] == pytest.approx([team] * 3)


@pytest.mark.parametrize("layout", LAYOUTS[:3])
def test_a_declared_metric_replaces_the_last_info_even_in_an_episode_that_is_cut_off(cli, layout):
    walk = "env=scored:Walk", "env_kwargs.length=50", "metrics={-position:sum}", "evaluation.max_steps=4"
    assert "mean position 10.0 (sum over each episode; lower is better)" in cli("run", *walk, *layout, "steps=5").out


def test_a_run_is_scored_from_its_record_and_a_copy_without_one_from_its_result(cli):
    cli("run", "env=scored:Walk", *QUICK, "hydra.run.dir=out")
    [table] = Path("out/episodes").glob("evaluation-*")
    table.write_text(table.read_text().replace(",3.0,3,", ",5.0,3,"))
    assert reported(cli) == 5
    shutil.rmtree("out/episodes")
    assert reported(cli) == 3


def test_a_record_that_two_runs_share_scores_the_later(cli):
    walk = "env=scored:Walk", "env_kwargs.pays_action=true", "learner._target_=custom.Always", "record=out"
    for action, steps in ((2, 12), (1, 6)):
        cli("run", *walk, f"learner.action={action}", *QUICK, f"steps={steps}")
    assert reported(cli) == reported(cli, "--over", "training") == 6


@pytest.mark.trial
def test_a_sweep_ends_with_the_report_that_is_asked_for(cli):
    report = sweep(cli, "env=scored:Walk", "env_kwargs.length=5,2", "metrics={-position:sum}", "--metric", "position")
    assert [(one["scores"], one["lower_is_better"]) for one in report["variants"]] == [([3], True), ([15], True)]


@pytest.mark.parametrize(
    ("asked", "fix"),
    [
        (["--metric", "success"], "Did you mean is_success"),
        (["--metric", "cots", "metrics.cost={how:sum,default:0}"], "Did you mean cost"),
        (["--group", "cat"], "leave it out"),
        (["--group", "cats", "env=scored:Duel"], "Did you mean cat"),
    ],
)
def test_a_sweep_refuses_a_misspelt_measure_before_any_job(asked, fix):
    option, name, *settings = asked
    with pytest.raises(ConfigError, match=f"no job was run.*{fix}"):
        check_sweep(Request.of("env=scored:Walk", *settings, "seed=0,1"), **{option[2:]: name})


def test_a_sweep_only_doubts_a_key_that_may_come_with_skill():
    request = Request.of("env=scored:Walk", "seed=0,1")
    assert check_sweep(request, "is_success").notes == []
    assert "nor in the last info" in check_sweep(request, "trophies").notes[0]


def sweep(cli, *arguments):
    return cli("sweep", *arguments, *QUICK, "hydra.sweep.dir=out", "--json").json


@pytest.mark.trial
def test_a_bonus_does_not_win_a_sweep(cli):
    report = sweep(cli, "env=scored:Walk", "wrappers.bonus._target_=scored.Bonus", "wrappers.bonus.bonus=0,10")
    assert [(one["metric"], one["scores"]) for one in report["variants"]] == [("simulator_return", [3])] * 2
    assert "the random learner ignores wrappers.bonus.bonus" in report["verdicts"]["scored:Walk"]


@pytest.mark.trial
def test_a_sweep_is_ranked_by_another_metric(cli):
    assert sweep(cli, "env=scored:Walk", "env_kwargs.length=2,5")["variants"][0]["returns"] == [5]
    best = cli("report", "out", "--metric", "is_success", "--json").json["variants"][0]
    assert (best["swept"], best["scores"], best["returns"]) == ({"env_kwargs.length": "2"}, [1], [2])


@pytest.mark.trial
def test_a_zero_sum_game_is_said_to_be_one_and_is_ranked_by_side(cli):
    verdict = sweep(cli, "env=scored:Duel", "env_kwargs.stake=1,2")["verdicts"]["scored:Duel"]
    assert "zero-sum" in verdict and "--group cat" in verdict and "seed" not in verdict
    for side, scores in {"cat": [[6], [3]], "mouse_0": [[-3], [-6]]}.items():
        assert [one["scores"] for one in cli("report", "out", "--group", side, "--json").json["variants"]] == scores
