"""Has a release store one file of each kind in the working directory. Run it as `record.py` is run, and before that."""

import subprocess
import sys
from pathlib import Path

import envfactory
from golden import players
from golden.scenarios import PLAIN, STATE, TEAM, make
from golden.stored import DEPLOYED

CARTPOLE = "env=CartPole-v1", "filters=mean_std", "evaluation={episodes:2,times:2}"
ARS = *CARTPOLE, "learner=ars", "learner.directions=2", "steps=300"
PPO = *CARTPOLE, "learner=ppo", "learner.kwargs={n_steps:64,policy_kwargs:{net_arch:[4]}}", "steps=128"


def command(*words):
    subprocess.run([sys.executable, "-m", "envfactory", *words], check=True)


def trained(env, player):
    env.reset(seed=1)
    for step in range(24):
        player(env, step)
    return env


def store_pipelines():
    pipeline = trained(make("Game", DEPLOYED), players.single).pipeline
    pipeline.save("pipeline.safetensors")
    pipeline.export("onnx")
    trained(make("Crowd", TEAM | STATE), players.parallel).pipeline.save("agents.safetensors")


def store_specs():
    pendulum = PLAIN | {"env": "Pendulum-v1", "connectors": {"delay": {"steps": 1}}}
    pendulum |= {"wrappers": {"time_limit": {"steps": 4}}}
    env = trained(envfactory.make(pendulum), players.single)
    envs = {
        "lost_statistics": env,
        "evaluation": envfactory.make_eval(env),
        "silenced": envfactory.make(pendulum, "silence=[stale_buffer,lost_statistics]"),
        "vector": envfactory.make(pendulum, "num_envs=2", "autoreset=same_step"),
    }
    Path("specs").mkdir()
    for name, one in envs.items():
        Path("specs", f"{name}.json").write_text(one.spec.to_json() + "\n")


def store_records():
    """As a trainer of a user's leaves them: one job with an evaluation env, and one without."""
    for job, filters in enumerate(["none", "mean_std"]):
        env = trained(make("Game", {}, f"filters={filters}", f"record=records/{job}"), players.single)
        if job:
            trained(envfactory.make_eval(env), players.single).close()
        env.close()


if __name__ == "__main__":
    store_pipelines(), store_specs(), store_records()
    command("run", *ARS, "connectors.delay.steps=1", "silence=[stale_buffer]", "record=true", "hydra.run.dir=run")
    command("run", *PPO, "hydra.run.dir=ppo_run")
    command("sweep", *ARS, "connectors=none,stacked", "seed=0,1", "hydra.sweep.dir=sweep")
    Path("sweep/report.html").unlink()  # it is large, and `report` writes it again
    for file in Path().rglob("*.json"):  # a resumed sweep is to import nothing from the folders that it names
        text = file.read_text()
        for folder in (Path.cwd(), Path(envfactory.__file__).parents[1]):
            text = text.replace(str(folder), f"/gone/{folder.name}")
        file.write_text(text)
