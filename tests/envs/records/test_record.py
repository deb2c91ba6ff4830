"""`record`: every kind of env writes the episodes that it reports."""

import contextlib
import copy
import json
import multiprocessing
import resource
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from batched_envs import BatchedTapes
from fakes import undrawn  # noqa: F401
from tools import assert_same, python, wait_until

import envfactory
from envfactory import ConfigError, Pipeline
from envfactory.envs.adapters import in_batch
from envfactory.envs.records import record
from envfactory.envs.records.episodes import read_episodes


class Counts(gym.Env):
    """Its nth episode has n steps, each paying 2, and succeeds if n is even."""

    observation_space, action_space = gym.spaces.Box(0, 99, (1,)), gym.spaces.Discrete(2)
    episodes = 0

    def reset(self, *, seed=None, options=None):
        self.episodes, self.steps = self.episodes + 1, 0
        return np.zeros(1, np.float32), {"is_success": False}

    def step(self, action):
        self.steps += 1
        info = {"is_success": self.steps % 2 == 0, "words": "no number"}
        return np.full(1, self.steps, np.float32), 2.0, self.steps == self.episodes, False, info


COUNTS = "env=test_record:Counts", "filters=mean_std", "rewards=sign", "record=out"


def play(env, episodes):
    for _ in range(episodes):
        env.reset()
        while not env.step(0)[2]:
            pass
    return env


def first_observation(*arguments):
    with contextlib.closing(envfactory.make("env=Pendulum-v1", "seed=3", *arguments)) as env:
        first = env.reset()[0].tolist()
        for _ in range(200):
            env.step([0.0])
    return first


def recorded(role="training"):
    return read_episodes(Path("out"), role).values.tolist()


def saved_count():
    return Pipeline.load("out/pipeline.safetensors").statistics()["filters.mean_std"]["count"]


def test_a_single_env_and_its_evaluation_env(cli):
    env = play(envfactory.make(*COUNTS), 3)
    play(envfactory.make_eval(env, "connectors.noise={std:1,when:evaluation}"), 2).close()
    play(envfactory.make_eval(env, "record=false"), 1).close()
    env.close()
    assert recorded() == [[2, 1, 0], [4, 2, 1], [6, 3, 0]] and recorded("evaluation") == recorded()[:2]
    assert saved_count() == 9
    assert envfactory.load_config("out/config.yaml") == envfactory.load_config(*COUNTS, "record=false")
    assert cli("report", "out", "--metric", "is_success", "--json").json["variants"][0]["scores"] == [0.5]


@pytest.mark.parametrize("layout", ["autoreset=next_step", "autoreset=same_step", "backend=async"])
def test_a_vector_env_records_the_last_info_and_not_the_next_episodes(layout):
    envs = envfactory.make(*COUNTS, "num_envs=2", layout)
    envs.reset()
    for _ in range(4):
        envs.step([0, 0])
    envs.close()
    assert recorded() == [[2, 1, 0]] * 2 + [[4, 2, 1]] * 2


@pytest.mark.parametrize("layout", [[], ["num_envs=2"], ["num_envs=2", "autoreset=same_step"]], ids=str)
def test_each_of_many_agents_has_its_own_episodes(layout, cli):
    env = envfactory.make("env=mpe/simple_adversary-v3", "env_kwargs.max_cycles=2", "record=out", *layout)
    env.reset()
    for _ in range(2):
        infos = env.step(dict.fromkeys(env.possible_agents, [1, 2] if layout else 1))[4]
    env.close()
    episodes = read_episodes(Path("out"), "training")
    for place, agent in enumerate(env.possible_agents):
        assert episodes.values[episodes.agents == place, 0].tolist() == np.ravel(infos[agent]["episode"]["r"]).tolist()
    [score] = cli("report", "out", "--group", "adversary", "--json").json["variants"][0]["scores"]
    assert score == pytest.approx(np.mean(infos["adversary_0"]["episode"]["r"]))


@pytest.mark.trial
@pytest.mark.parametrize("on_host", [True, False])
@pytest.mark.parametrize("mode", ["next_step", "same_step"])
def test_a_simulator_of_tensors_records_also_on_the_path_that_a_gpu_takes(mode, on_host, monkeypatch):
    monkeypatch.setattr(in_batch, "lies_on_host", lambda array: on_host)
    envs, reported = envfactory.wrap(simulator := BatchedTapes("torch", mode), "record=out"), []
    envs.reset(seed=0)
    for _ in range(9):
        info = envs.step(simulator.convert(envs.action_space.sample()))[4]
        if "episode" in info:
            columns = np.column_stack([info["episode"]["r"], info["episode"]["l"], info["cost"]])
            reported += columns[info["_episode"].numpy()].tolist()
    envs.close()
    assert reported and recorded() == reported


@pytest.mark.parametrize("layout", [[], ["num_envs=1", "autoreset=same_step"]], ids=str)
def test_a_declared_metric_takes_the_place_of_the_last_info(layout):
    walk = "env=scored:Walk", "env_kwargs.length=4", "wrappers.frame_skip.skip=2", "metrics.position=sum"
    with contextlib.closing(envfactory.make(*walk, "record=out", *layout)) as env:
        env.reset()
        for _ in range(2):
            env.step([0] if layout else 0)
    episodes = read_episodes(Path("out"), "training")
    found = dict(zip(episodes.metrics, *episodes.values, strict=True))
    assert found == {"return": 4, "length": 2, "position": 10, "is_success": 0}


def test_a_turn_based_game_records_each_player_once():
    env = envfactory.make("board_game", "env=classic/tictactoe-v3", "record=out")
    env.reset()
    for _ in env.agent_iter():
        seen, _, over, _, _ = env.last()
        env.step(None if over else int(seen["action_mask"].argmax()))
    env.close()
    assert sorted(recorded()) == [[-1, 3], [1, 4]]


def test_it_goes_on_after_a_resume_but_not_with_other_stacks():
    play(envfactory.make(*COUNTS), 2).close()
    envfactory.make(*COUNTS).close()  # as a trainer does to read the spaces
    play(envfactory.make(*COUNTS, "restore=out/pipeline.safetensors"), 1).close()
    assert [length for _, length, _ in recorded()] == [1, 2, 1] and saved_count() == 7
    with pytest.raises(ConfigError, match="a config with other connectors"):
        envfactory.make(*COUNTS, "connectors=flat")


@pytest.mark.filterwarnings("ignore")
def test_copies_and_forks_write_only_their_own_episodes():
    env = play(envfactory.make(*COUNTS), 1)
    play(copy.deepcopy(env), 1).close()
    child = multiprocessing.get_context("fork").Process(target=lambda: play(env, 2).close())
    child.start()
    child.join()
    env.close()
    assert [length for _, length, _ in recorded()] == [1, 2, 2, 3] and saved_count() == 2 + 3 + 3 + 4


def count(env):
    return env.pipeline.statistics()["filters.mean_std"]["count"]


def test_a_job_that_starts_again_goes_on_from_the_records_statistics_bit_for_bit():
    (first := play(envfactory.make(*COUNTS), 3)).close()
    second = envfactory.make(*COUNTS)
    assert_same(second.pipeline.statistics(), first.pipeline.statistics())
    play(second, 1).close()
    assert count(second) == 9 + 2
    assert_same(Pipeline.load("out/pipeline.safetensors").statistics(), second.pipeline.statistics())


def test_restore_chooses_where_a_job_starts_and_the_record_loses_nothing():
    play(envfactory.make(*COUNTS), 3).close()
    play(envfactory.make(*COUNTS, "record=other"), 1).close()
    (env := play(envfactory.make(*COUNTS, "restore=other/pipeline.safetensors"), 1)).close()
    assert (count(env), saved_count()) == (2 + 2, 9 + 2 + 2)


def test_the_file_pools_envs_that_share_nothing():
    one, other, unused = (envfactory.make(*COUNTS) for _ in range(3))
    for env in (play(one, 3), play(other, 1), unused, one):
        env.close()
    saved = Pipeline.load("out/pipeline.safetensors").statistics()["filters.mean_std"]
    seen = [0, 1, 0, 1, 2, 0, 1, 2, 3, 0, 1]
    assert (saved["count"], *saved["mean"], *saved["var"]) == pytest.approx((11, np.mean(seen), np.var(seen)), 1e-3)
    assert (count(one), count(other)) == (9, 2)


def test_statistics_that_are_set_again_are_not_counted_again():
    play(envfactory.make(*COUNTS), 3).close()
    env = envfactory.make(*COUNTS)
    env.pipeline.set_statistics(env.pipeline.statistics())
    play(env, 1).close()
    assert saved_count() == 9 + 2


def test_close_right_after_a_load_saves_the_pipeline():
    state = play(envfactory.make(*COUNTS, "record=false"), 3).pipeline.state_dict()
    env = envfactory.make(*COUNTS)
    env.reset()
    env.pipeline.load_state_dict(state)
    env.close()
    assert saved_count() == 9


def test_a_job_that_starts_again_replays_no_start_and_still_repeats():
    attempts = [first_observation("record=out") for _ in range(3)]
    assert attempts[0] == first_observation() and len({*map(tuple, attempts)}) == 3
    assert [first_observation("record=again") for _ in range(3)] == attempts


def test_a_copy_that_is_reset_in_the_envs_place_replays_no_start():
    earlier = first_observation("record=out")
    with contextlib.closing(copy.deepcopy(envfactory.make("env=Pendulum-v1", "seed=3", "record=out"))) as env:
        assert env.reset()[0].tolist() != earlier


@pytest.mark.parametrize(
    "change", ["env_kwargs.g=3", "reset_options.x_init=0.1", "per_env=[{env_kwargs:{g:3}}]", "metrics.cost=sum"]
)
def test_another_task_is_refused(change):
    arguments = "env=Pendulum-v1", "num_envs=2", "record=out"
    envfactory.make(*arguments).close()
    with pytest.raises(ConfigError, match=f"other {change.partition('=')[0].partition('.')[0]}"):
        envfactory.make(*arguments, change)
    envfactory.make(*arguments, "num_envs=3", "seed=5", "env_kwargs.render_mode=rgb_array").close()


def test_a_record_from_before_a_stage_had_a_parameter_goes_on():
    envfactory.make(*COUNTS, "connectors.delay.steps=1").close()
    manifest = json.loads(Path("out/record.json").read_text())
    del manifest["config"]["connectors"]["delay"]["padding"]
    Path("out/record.json").write_text(json.dumps(manifest))
    play(envfactory.make(*COUNTS, "connectors.delay.steps=1"), 1).close()
    assert len(recorded()) == 1


def test_only_a_run_claims_a_learner(cli):
    envfactory.make(*COUNTS).close()
    cli("run", *COUNTS, "record=run", "steps=6", "evaluation={episodes:1,times:1}")
    own, run = (json.loads(Path(folder, "record.json").read_text())["config"] for folder in ("out", "run"))
    assert run.keys() - own.keys() == {"learner", "steps", "evaluation"}
    assert "learner" not in Path("out/config.yaml").read_text()


@pytest.mark.parametrize("room", [0, 5, 40])
def test_a_full_disk_loses_and_repeats_no_episode_and_nothing_follows_half_a_line(room):
    env = play(envfactory.make(*COUNTS), 1)
    env.close()
    [table] = Path("out/episodes").iterdir()
    play(env, 3)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (full := table.stat().st_size + room, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            env.close()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    play(env, 1).close()
    assert [length for _, length, _ in recorded()] == [1, 2, 3, 4, 5] and table.stat().st_size == full


def test_episodes_reach_the_disk_while_the_env_stands_still(monkeypatch):
    monkeypatch.setattr(record, "FLUSH_SECONDS", 0.01)
    play(envfactory.make(*COUNTS), 1)
    wait_until(Path("out/pipeline.safetensors").exists)
    assert len(recorded()) == 1 and saved_count() == 2


PLAYS = f"import envfactory, test_record; test_record.play(envfactory.make(*{COUNTS}), 3)"


@pytest.mark.trial
def test_a_killed_trainer_and_one_that_never_closes_keep_their_episodes():
    with subprocess.Popen([sys.executable, "-c", f"{PLAYS}; input()"], stdin=subprocess.PIPE) as trainer:
        wait_until(Path("out/pipeline.safetensors").exists)
        trainer.send_signal(signal.SIGKILL)
    python(PLAYS)
    assert len(recorded()) == 6 and saved_count() == 18


@pytest.mark.parametrize(("given", "where"), [("true", "out"), ("elsewhere", "elsewhere")])
def test_the_report_of_a_recorded_run_gives_its_own_score(cli, given, where):
    arguments = "env=CartPole-v1", "steps=400", "num_envs=8", f"record={given}", "hydra.run.dir=out", "--json"
    result = cli("run", *arguments).json
    assert result["seed"] == 0 == envfactory.load_config("out/config.yaml").seed
    assert cli("report", where, "--json").json["variants"][0]["returns"] == [result["mean_return"]]
    if given == "true":
        Path("out/attempt.json").unlink()  # as in 0.1.0
        assert cli("report", where, "--json").json["variants"][0]["returns"] == [result["mean_return"]]


def test_a_run_records_in_its_directory_and_explain_does_not(cli):
    arguments = *COUNTS, "record=true", "steps=6", "evaluation={episodes:1,times:1}"
    assert cli("explain", *COUNTS).status == cli("explain", *arguments).status == 0 and not Path("out").exists()
    for _ in range(2):
        cli("run", *arguments, "hydra.run.dir=out")
    assert cli("evaluate", "out").status == 0
    assert (len(recorded()), len(recorded("evaluation"))) == (3, 1)
    assert json.loads(Path("out/earlier/record.json").read_text())["version"] == 2


@pytest.mark.parametrize(
    ("value", "message"), [("true", "no Hydra job"), ("taken", "would be overwritten"), ("file/in", "can't be written")]
)
def test_refusals(value, message):
    Path("file").touch()
    envfactory.make(*COUNTS, "record=false").pipeline.save("taken/pipeline.safetensors")
    with pytest.raises(ConfigError, match=message):
        envfactory.make(*COUNTS, f"record={value}")
