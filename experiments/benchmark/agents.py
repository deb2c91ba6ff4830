"""What the stacked layout and metrics cost, and how a step grows with the number of agents.

python -m experiments.benchmark.agents
"""

from gymnasium.envs.classic_control import CartPoleEnv

import envfactory
from experiments.benchmark import cases
from experiments.benchmark.timing import compare


class Judged(CartPoleEnv):
    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {"cost": float(action), "success": not outcome[2]}


def _agents(count, *overrides):
    env = "env=experiments.benchmark.idle_envs:IdleAgents", f"env_kwargs.agents={count}", "num_envs=8"
    return cases.vector(envfactory.make(*env, "filters=mean_std", "autoreset=same_step", *overrides))


def _cartpoles(*overrides):
    return cases.vector(envfactory.make("env=experiments.benchmark.agents:Judged", "num_envs=64", *overrides))


def tables():
    stacked, rows = "agent_layout=stacked", []
    for work, against, ours, theirs, scale in (
        ("8 agents in 8 envs, stacked", "In dicts", _agents(8, stacked), _agents(8), 1),
        ("100 agents in 8 envs, stacked", "In dicts", _agents(100, stacked), _agents(100), 1),
        ("Each of 1,000 agents, stacked", "Each of 100", _agents(1000, stacked), _agents(100, stacked), 10),
        ("Each of 1,000 agents, in dicts", "Each of 100", _agents(1000), _agents(100), 10),
        ("64 CartPoles with two metrics", "With none", _cartpoles("metrics={cost:sum,success:any}"), _cartpoles(), 1),
    ):
        rows.append([work, against, f"{1 / compare(ours, theirs, 0.05, least_calls=2).ratio / scale:.2f}"])
    return {"agents": (["Work", "Against", "Its time over the other's"], rows)}


if __name__ == "__main__":
    print(*tables()["agents"][1], sep="\n")
