"""Slips that no trajectory shows, since they need an odd env, a caller that writes to its answers, or a thread."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import envfactory
from envfactory import Pipeline
from golden.scenarios import MODES, make
from golden.scripted import FORCE, PAIR, BatchedGames, Crowd, Game, Trend

PUSH = np.zeros((3, 2), np.float32)


class TwoLives(Game):
    """Pays 1 a step, loses a life in step 2, and is over in step 4."""

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 1.0, *rest

    def length(self):
        return 4

    def lost_a_life(self):
        return self.place[1] == 2


@pytest.mark.parametrize(("seed", "left"), [(None, 2), (5, 4)], ids=["goes on", "starts anew"])
@pytest.mark.parametrize("num_envs", [None, 3])
def test_a_seeded_reset_after_a_lost_life_leaves_that_games_totals_behind(num_envs, seed, left):
    env = envfactory.make({"env": f"{__name__}:TwoLives", "num_envs": num_envs, "autoreset": "disabled"})
    push = PUSH if num_envs else PUSH[0]
    env.reset(seed=0), env.step(push)
    assert np.all(env.step(push)[4]["life_lost"])
    env.reset(seed=seed)
    for _ in range(left):
        info = env.step(push)[4]
        if "life_lost" in info:
            env.reset()
    assert np.all(info["episode"]["r"] == 4) and np.all(info["episode"]["l"] == 4)


class Dwindling(Crowd):
    def stay(self, agent):
        return 0, {"red_0": 1, "blue_0": 2, "red_1": 4}[agent]


def test_an_agent_stays_gone_when_another_leaves_after_it():
    env = envfactory.make(f"env={__name__}:Dwindling")
    env.reset(seed=0)
    steps = [env.step({agent: env.action_space(agent).low for agent in env.agents}) for _ in range(4)]
    assert [len(rewards) for _, rewards, *_ in steps] == [3, 2, 1, 1]
    reports = [(agent, info["episode"]["l"]) for step in steps for agent, info in step[4].items() if "episode" in info]
    assert reports == [("red_0", 1), ("blue_0", 2), ("red_1", 4)]


class SlowFlags(BatchedGames):
    """Its flags stay up in the step that resets an env."""

    def __init__(self, library):
        super().__init__(library, "next_step")
        self.ended = self.convert(np.zeros(3, bool))

    def step(self, actions):
        observations, rewards, terminated, truncated, info = super().step(actions)
        late, self.ended = self.ended, terminated | truncated
        return observations, rewards, terminated | late, truncated, info


def test_a_filler_step_ends_no_episode():
    def ended(info):
        return info["episode"]["l"][info["_episode"]] if "episode" in info else []

    def play(simulator):
        env = envfactory.wrap(simulator, "connectors.frame_stack.size=2")
        env.reset(seed=0)
        steps = [env.step(PUSH) for _ in range(20)]
        return [(seen, rewards, info["filler"], ended(info)) for seen, rewards, _, _, info in steps]

    expected = play(BatchedGames("numpy", "next_step"))
    assert any(filler.any() for _, _, filler, _ in expected)
    np.testing.assert_equal(play(SlowFlags("numpy")), expected)


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("kind", [*MODES, "batched"])
def test_a_partial_reset_shows_the_other_envs_as_they_were_though_the_caller_wrote_to_them(kind, steps):
    if kind == "batched":
        env = envfactory.wrap(BatchedGames("numpy", "disabled", longest=999), "filters=mean_std")
    else:
        env = make("Game", {}, "filters=mean_std", "num_envs=3", f"autoreset={kind}", "env_kwargs.longest=999")
    seen = env.reset(seed=0)[0]
    for _ in range(steps):
        seen = env.step(PUSH)[0]
    kept, seen[:] = seen.copy(), 99
    again = env.reset(options={"reset_mask": np.array([True, False, False])})[0]
    np.testing.assert_array_equal(again[1:], kept[1:])


class ReusedFlags(BatchedGames):
    def step(self, actions):
        observations, rewards, self.flags[0], self.flags[1], info = super().step(actions)
        return observations, rewards, *self.flags, info


@pytest.mark.parametrize("backend", ["sync", "async", "native"])
def test_the_flags_of_a_step_outlast_later_steps(backend):
    def simulator(num_envs, **unused):
        games = ReusedFlags("numpy", "next_step")
        games.flags = np.zeros((2, 3), bool)
        return games

    name = f"Scripted_{backend}-v0"
    gym.register(name, Game, vector_entry_point=simulator)
    env = envfactory.make(f"env={name}", "num_envs=3", f"backend={backend}")
    del gym.registry[name]
    env.reset(seed=0)
    given, kept = [], []
    for _ in range(12):
        given.append(env.step(PUSH)[2:4])
        kept.append(np.array(given[-1]))
    env.close()
    assert np.any(kept, axis=(0, 2)).all()
    np.testing.assert_array_equal(given, kept)


class Uneven(Crowd):
    def action_space(self, agent):
        return spaces.Discrete(2, start=5) if agent == "blue_0" else spaces.Discrete(4)


@pytest.mark.parametrize(("move", "sent"), [(0, 5), (1, 6), (2, 5), (3, 5)])
def test_pad_sends_each_extra_move_as_the_first_and_masks_it(move, sent):
    env = envfactory.make(f"env={__name__}:Uneven", "actions.pad={}")
    env.reset(seed=0)
    infos = env.step(dict.fromkeys(env.agents, move))[4]
    assert (infos["blue_0"]["received"], infos["red_0"]["received"]) == (sent, move)
    assert infos["blue_0"]["action_mask"].tolist() == [1, 1, 0, 0]


class Interrupted(Trend):
    """Lets another thread run in the middle of one of its methods, as any thread may be made to."""

    waiting = {}  # by method

    def update(self, *arguments):
        self.give_way("update")
        return super().update(*arguments)

    def merge(self, one, other):
        self.give_way("merge")
        return super().merge(one, other)

    def give_way(self, method):
        if thread := self.waiting.pop(method, None):
            thread.start()
            thread.join(0.2)  # it may well have to wait for us


def with_samples(stage, count):
    pipeline = Pipeline.from_config({"filters": {"learnt": stage}}, PAIR, FORCE)
    for _ in range(count):
        pipeline.reset([1, 2])
    return pipeline


def counted(pipeline):
    return pipeline.statistics()["filters.learnt"]["count"]


@pytest.mark.parametrize("method", ["update", "merge"])
def test_a_step_and_a_merge_that_overlap_lose_no_sample(method):
    ours, theirs = (with_samples({"_target_": f"{__name__}.Interrupted"}, count) for count in (1, 10))
    delta = theirs.delta()
    calls = {"update": lambda: ours.step([1, 2]), "merge": lambda: ours.merge(delta)}
    interrupted = calls.pop(method)
    Interrupted.waiting[method] = thread = threading.Thread(target=calls.popitem()[1])
    interrupted()
    thread.join()
    assert counted(ours) == 12


def test_mean_std_loses_no_sample_while_another_thread_merges():
    def keep_merging():
        while not finished.is_set():
            ours.merge(delta)

    ours, delta = with_samples({"type": "mean_std"}, 1), with_samples({"type": "mean_std"}, 10).delta()
    ours.merge(delta)
    finished, usual = threading.Event(), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    with ThreadPoolExecutor(1) as pool:
        merging = pool.submit(keep_merging)
        try:
            for steps in range(1, 3000):
                ours.step([1, 2])
                assert counted(ours) == 11 + steps
        finally:
            finished.set()
            sys.setswitchinterval(usual)
    merging.result()
