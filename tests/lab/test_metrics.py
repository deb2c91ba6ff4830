"""What a run measures beside its return."""

import pytest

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
