"""`metrics`, in each kind of env."""

import gymnasium as gym
import numpy as np
import pytest
from counters import Alone, Counter, make
from pettingzoo.utils import parallel_to_aec
from scored import Duel

import envfactory
from envfactory import ConfigError, DataError

VALUES = [-2.0, 5.0, None, 0.0, -3.0, 1.0, None]  # a step lacks the key where this has None
EXPECTED = {"sum": 1, "mean": 0.2, "max": 5, "min": -3, "any": 1, "last": 1}
METRICS = {how: how for how in EXPECTED}


class Judged(Counter):
    def __init__(self):
        super().__init__(length=len(VALUES))

    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {} if (value := VALUES[self.time - 1]) is None else dict.fromkeys(EXPECTED, value)


def with_agents():
    return Alone(Judged)


def in_turns():
    return parallel_to_aec(Alone(Judged))


class Twice(gym.Wrapper):
    def step(self, action):
        first = self.env.step(action)
        return first if first[2] else self.env.step(action)


class Doubling(gym.Wrapper):
    def step(self, action):
        *outcome, info = self.env.step(action)
        return *outcome, {key: 2 * value for key, value in info.items()}


class Overheard(Alone):
    """The entries belong to no agent."""

    def __init__(self, key=None):
        super().__init__(Judged)
        self.key = key

    def step(self, actions):
        *outcome, infos = super().step(actions)
        return *outcome, {"it": {}} | ({self.key: infos["it"]} if self.key else infos["it"])


class Saying(Counter):
    def __init__(self, values):
        super().__init__(length=len(values))
        self.values = values

    def reset(self, **arguments):
        return super().reset(**arguments)[0], {"cost": 100}

    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {} if isinstance(value := self.values[self.time - 1], set) else {"cost": value}


def reports(env, count=2):
    """Of the first env's first episodes."""
    found, agents = [], getattr(env, "possible_agents", None)
    env.reset()
    while len(found) < count:
        if hasattr(env, "agent_iter"):
            env.step(0)
            info = env.infos["it"]
        elif hasattr(env, "num_envs"):
            info = env.step(env.action_space.sample())[4]
        else:
            info = env.step({"it": 0} if agents else 0)[4]
        if report := info.get("it", info).get("episode"):
            found.append({key: np.ravel(report[key])[0] for key in EXPECTED})
            if not hasattr(env, "num_envs"):
                env.reset()
    env.close()
    return found


SKIP = {"frame_skip": {"skip": 3}}
KINDS = [
    (Judged, {}),
    (Judged, {"wrappers": SKIP}),
    (Judged, {"wrappers": {"twice": {"_target_": f"{__name__}.Twice"}} | SKIP}),
    (Judged, {"num_envs": 2}),
    (Judged, {"num_envs": 2, "autoreset": "same_step", "backend": "async", "wrappers": SKIP}),
    (with_agents, {"wrappers": SKIP}),
    (with_agents, {"num_envs": 2, "autoreset": "same_step"}),
    (with_agents, {"num_envs": 2, "agent_layout": "stacked", "wrappers": SKIP}),
    (in_turns, {}),
    (Overheard, {"wrappers": SKIP}),
    (Overheard, {"wrappers": {"opponent": {"agent": "it"}} | SKIP}),
    (Overheard, {"env_kwargs": {"key": "__common__"}}),
    (Overheard, {"num_envs": 2, "wrappers": SKIP, "env_kwargs": {"key": "__common__"}}),
]


@pytest.mark.parametrize(("creator", "settings"), KINDS)
def test_each_reduction_covers_every_step_of_its_own_episode(creator, settings):
    assert reports(make(creator, metrics=METRICS, **settings)) == [pytest.approx(EXPECTED)] * 2


@pytest.mark.parametrize("wrappers", [{}, SKIP])
def test_a_default_stands_in_for_a_step_that_lacks_the_key(wrappers):
    metrics = {how: {"how": how, "default": 7} for how in EXPECTED}
    expected = {"sum": 15, "mean": 15 / 7, "max": 7, "min": -3, "any": 1, "last": 7}
    assert reports(make(Judged, metrics=metrics, wrappers=wrappers), 1) == [pytest.approx(expected)]


def test_a_wrapper_that_changes_an_entry_is_believed_unless_it_misses_frames():
    doubling = {"doubling": {"_target_": f"{__name__}.Doubling"}}
    assert reports(make(Judged, metrics=METRICS, wrappers=doubling | SKIP), 1)[0]["max"] == 10
    with pytest.raises(ConfigError, match="Put it before the skip"):
        reports(make(Judged, metrics=METRICS, wrappers=SKIP | doubling))


def test_a_default_gives_way_to_an_entry_that_is_added_after_the_skip():
    wrappers = SKIP | {"scalarize": {"weights": [1]}}
    env = make(Counter, wrappers=wrappers, metrics={"reward_0": {"how": "sum", "default": 0}})
    env.reset()
    while not (report := env.step(0)[4].get("episode")):
        pass
    assert report["reward_0"] == report["r"] > 0


def last_info(values, **settings):
    env = make(Saying, env_kwargs={"values": values}, metrics={"cost": "sum"}, **settings)
    env.reset()
    while "episode" not in (info := env.step(env.action_space.sample())[4]):
        pass
    return info


READERS = [{}, {"wrappers": SKIP}, {"num_envs": 2, "autoreset": "same_step"}]


@pytest.mark.parametrize("settings", READERS)
def test_any_one_number_counts_and_that_of_a_reset_does_not(settings):
    values = [True, np.float32(2), np.array([4]), None, set()]
    assert np.all(last_info(values, **settings)["episode"]["cost"] == 7)


@pytest.mark.parametrize("settings", READERS)
@pytest.mark.parametrize("value", ["high", [1, 2], {"a": 1}])
def test_an_entry_that_is_no_number_is_named(settings, value):
    with pytest.raises(DataError, match="one number under cost"):
        last_info([value], **settings)


@pytest.mark.parametrize("settings", [{}, {"num_envs": 2, "autoreset": "same_step"}])
@pytest.mark.parametrize("creator", [Judged, with_agents])
def test_a_skips_tally_stays_out_of_info(creator, settings):
    env = make(creator, metrics=METRICS, wrappers=SKIP, **settings)
    env.reset()
    action = {"it": 0} if creator is with_agents and not settings else env.action_space.sample()
    assert "/total" not in repr([env.step(action)[4] for _ in range(3)])


class Abridged(gym.vector.VectorWrapper):
    """As a simulator whose `info` is that of the step, for the envs that it restarted too."""

    def __init__(self, final_info):
        envs = [lambda: Saying([1, 2])] * 2
        super().__init__(gym.vector.SyncVectorEnv(envs, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP))
        self.final_info = final_info

    def step(self, actions):
        *outcome, info = self.env.step(actions)
        return *outcome, {"cost": info.get("final_info", info)["cost"], "final_info": self.final_info}


@pytest.mark.parametrize(("final_info", "total"), [({"other": np.ones(2)}, 3), ([{"cost": 5}] * 2, 6)])
def test_a_simulators_final_info_may_be_partial_or_listed(final_info, total):
    envs = envfactory.wrap(Abridged(final_info), "metrics.cost=sum")
    envs.reset()
    assert [envs.step(envs.action_space.sample()) for _ in range(2)][1][4]["episode"]["cost"].tolist() == [total] * 2


def test_an_evaluation_env_measures_skipped_frames_too():
    env = envfactory.make_eval(make(Judged, metrics=METRICS, wrappers=SKIP))
    assert reports(env, 1) == [pytest.approx(EXPECTED)]


@pytest.mark.parametrize(("creator", "settings"), [KINDS[place] for place in (0, 3, 6, 8)])
def test_a_key_that_the_env_never_gives_is_an_error(creator, settings, monkeypatch):
    monkeypatch.setattr(f"{__name__}.VALUES", [1.0, 1.0])
    with pytest.raises(DataError, match=r"metrics.summ: .* has any, last, max, mean, min, sum\. .*default:0"):
        reports(make(creator, metrics=METRICS | {"summ": "sum"}, **settings))


def test_an_agent_that_never_gives_the_key_has_no_value():
    env = make(Duel, "metrics={caught:max}")
    env.reset()
    infos = [env.step(dict.fromkeys(env.agents, 0))[4] for _ in range(3)][-1]
    assert infos["cat_0"]["episode"]["caught"] == 3 and np.isnan(infos["mouse_0"]["episode"]["caught"])


def test_a_checkpoint_keeps_the_episode_so_far():
    first, second = (make(Judged, metrics=METRICS) for _ in range(2))
    first.reset(), first.step(0), first.step(0), second.reset()
    second.unwrapped.time = 2
    second.pipeline.load_state_dict(first.pipeline.state_dict())
    assert [second.step(0)[4] for _ in range(5)][-1]["episode"] == pytest.approx(EXPECTED | {"r": 7, "l": 7})


def test_a_minus_says_that_lower_is_better_and_the_later_word_holds():
    metrics = envfactory.load_config({"metrics": {"cost": "sum", "won": "any"}}, "metrics={-cost:max,won:null}").metrics
    assert metrics == {"cost": {"how": "max", "default": None, "lower_is_better": True}}


@pytest.mark.parametrize(("written", "cause"), [("{cost:total}", "sum, mean"), ("{r:sum}", "keeps that name")])
def test_bad_metrics_are_refused(written, cause):
    with pytest.raises(ConfigError, match=cause):
        envfactory.load_config(f"metrics={written}")
