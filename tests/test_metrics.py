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
