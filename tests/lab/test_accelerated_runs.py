"""`run`, `sweep` and `evaluate` on simulators of JAX and torch."""

import pytest
from fakes import undrawn  # noqa: F401

from envfactory.envs.adapters import in_batch

pytestmark = pytest.mark.trial

PPO = "learner=ppo", "learner.kwargs={n_steps:16,batch_size:16,n_epochs:1}"
CARTPOLE, BALANCE = ["env=gymnax/CartPole-v1"], ["env=vmas/balance", "wrappers.time_limit.steps=6"]
SPREAD = ["env=jaxmarl/MPE_simple_spread_v3", "agent_layout=stacked", "evaluation.max_steps=5"]


@pytest.mark.parametrize(
    "arguments",
    [
        [*CARTPOLE, "learner=ars", "num_envs=null"],
        [*CARTPOLE, *PPO],
        [*BALANCE, "learner=ars", "agent_layout=stacked", "metrics={pos_rew:sum}"],
        [*BALANCE, *PPO],
        [*SPREAD, "learner=ars"],
    ],
    ids=" ".join,
)
def test_a_run_its_evaluation_and_its_report_agree(cli, arguments):
    short = "num_envs=2", "filters=mean_std", "steps=128", "evaluation.episodes=2", "evaluation.times=1"
    result = cli("run", *short, *arguments, "hydra.run.dir=out", "--json").json
    again = cli("evaluate", "out", "--json").json
    assert again["returns"] == result["returns"] and len(set(result["returns"])) > ("gymnax" not in arguments[0])
    assert again["metrics"] == {name: line[-1] for name, line in result["metrics"].items()}
    assert cli("report", "out", "--json").json["variants"][0]["scores"] == [result["mean_return"]]


def test_a_run_scores_the_same_on_the_path_that_a_gpu_takes(cli, monkeypatch):
    arguments = "run", *BALANCE, "num_envs=2", "steps=60", "evaluation={episodes:2,times:1,max_steps:5}", "--json"
    on_host = cli(*arguments).json
    monkeypatch.setattr(in_batch, "lies_on_host", lambda array: False)
    assert cli(*arguments).json["returns"] == pytest.approx(on_host["returns"], rel=1e-4)


def test_a_sweep_on_vmas(cli):
    jobs = *BALANCE, "num_envs=2", "learner=ars", "learner.directions=1", "learner.noise=0.1,1", "steps=100"
    report = cli("sweep", *jobs, "evaluation={episodes:2,times:1}", "--over", "training", "--json").json
    assert len({one["scores"][0] for one in report["variants"]}) == 2
