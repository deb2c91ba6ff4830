"""The public face of a plan."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from envfactory.errors import ConfigError, DataError, located, suggest
from envfactory.pipeline import file, ledgers, offline
from envfactory.pipeline.outline import Outline, difference, fingerprint, outline
from envfactory.pipeline.plan import SOLE_AGENT, Blueprint, Group, Plan, statistical
from envfactory.pipeline.runner import Row, Runner
from envfactory.spaces.structure import Space
from envfactory.stages.moments import latest
from envfactory.stages.normalize import Statistical
from envfactory.stages.params import Parameter
from envfactory.stages.stack import read_stacks, step_limit

Arrays = dict[str, np.ndarray]


class Pipeline:
    """An env's preprocessing and its statistics.

    Get one from `env.pipeline`, `Pipeline.load` or `Pipeline.from_config`. For a multi-agent env,
    `pipeline[agent]` is the part that serves one agent.
    """

    def __init__(self, plan: Plan, runners: Sequence[Runner] = (), only_agent: Sequence[Any] = ()) -> None:
        self._plan, self._runners, self._only_agent = plan, runners, only_agent
        self._groups = [plan.group_of(only_agent[0])] if only_agent else plan.all_groups
        self._by_agent: dict[Any, Pipeline] = {}
        self._started = self._acted = False

    @classmethod
    def from_config(cls, cfg: Mapping[str, Any], observation_space: Space, action_space: Space) -> Self:
        """Build from what `load_config` returns, with no env.

        The spaces are the env's, after its wrappers. For many agents, give two plain dicts of spaces by agent.
        """
        from omegaconf import OmegaConf  # slow to import, and a deployed pipeline has no use for it

        if not isinstance(cfg, Mapping) or "defaults" in cfg:
            raise ConfigError(f"from_config takes a composed config, not {cfg!r:.60}. Pass it through load_config.")
        config: Any = OmegaConf.to_container(cfg, resolve=True) if OmegaConf.is_config(cfg) else cfg
        stacks = read_stacks(config)
        if isinstance(observation_space, spaces.Space):
            by_agent = {SOLE_AGENT: (observation_space, action_space)}
        else:
            by_agent = {agent: (space, action_space[agent]) for agent, space in observation_space.items()}
            stacks["state_filters"] = ()  # there is no state without an env
        plan = Plan(Blueprint(stacks, by_agent, max_steps=step_limit(stacks["wrappers"], None)))
        frozen = Parameter("frozen", bool).read(config.get("frozen", False), "frozen")
        start_statistics(plan, config.get("restore"), frozen)
        return cls(plan)

    @classmethod
    def load(cls, path: file.FilePath, trust: bool = False) -> Self:
        """Load a saved pipeline, frozen. A `_target_` in the file is imported only with `trust=True`."""
        stored = file.read(path)
        pipeline = cls(stored.plan(trust), only_agent=stored.only_agent)
        pipeline.freeze()
        return pipeline

    def save(self, path: file.FilePath) -> None:
        """Write the stages, spaces and statistics to one safetensors file, atomically."""
        file.save(self._plan, self._only_agent, path)

    def __getitem__(self, agent: Any) -> "Pipeline":
        """The pipeline that serves this agent. It shares statistics with the agent's group, and has its own history."""
        agents = self._plan.blueprint.agents
        if agent not in agents:
            fix = suggest(agent, agents) if agents else "This pipeline has a single agent; use it as it is."
            raise KeyError(f"there is no agent {agent!r}. {fix}")
        if agent not in self._by_agent:
            self._by_agent[agent] = Pipeline(self._plan, self._runners, [agent])
        return self._by_agent[agent]

    def __repr__(self) -> str:
        paths = dict.fromkeys(spec.path for group in self._groups for spec in group.specs)
        return f"Pipeline({', '.join(paths)})"

    @property
    def observation_space(self) -> Space:
        """One row's observation, as the policy sees it."""
        return self._group().observation_space

    @property
    def action_space(self) -> Space:
        """One row's action, as the policy gives it."""
        return self._group().action_space

    @property
    def raw_observation_space(self) -> Space:
        """One row's observation, as the env gives it."""
        return self._group().raw_observation_space

    @property
    def raw_action_space(self) -> Space:
        """One row's action, as the env takes it."""
        return self._group().raw_action_space

    def statistics(self) -> dict[str, dict[str, Any]]:
        """A copy of each stage's `count`, `mean` and `var`, by the stage's path.

        Where there are several groups of agents, the path follows the group's name and a slash.
        """
        several = len(self._agent_groups) > 1
        return {
            f"{group.name}/{path}" if several and group is not self._plan.state else path: stage.statistics()
            for group in self._groups
            for path, stage in group.statistical.items()
        }

    def freeze(self) -> None:
        """Stop updating the statistics. They are still applied."""
        for stage in self._statistical.values():
            stage.learning = False

    def unfreeze(self) -> None:
        """Resume updating the statistics."""
        self._refuse_if_evaluating()
        for stage in self._statistical.values():
            stage.learning = True

    def reset(self, obs: Any) -> Any:
        """Start an episode by hand, and return its first observation as the policy sees it."""
        self._started, self._acted = True, False
        return self._hand.start(obs)

    def step(self, obs: Any, reward: float = 0.0) -> tuple[Any, float]:
        """Process the next raw observation and reward of the episode that `reset` started."""
        if not self._started:
            raise DataError("step was called before reset(obs), which starts the episode")
        if self._needs_actions and not self._acted:
            raise DataError("a previous stage shows the last action, so call action(a) before each step")
        self._acted = False
        reward = self._hand.reward(Row.read_reward(reward))
        return self._hand.observe(obs), reward

    def action(self, a: Any) -> Any:
        """Turn the policy's action into the env's."""
        self._acted = True
        return self._hand.act(a)

    def buffer(self, initial: Any) -> np.ndarray:
        """An array with one `initial` for each row. A row is put back to `initial` when it starts an episode.

        Write the policy's recurrent state into it in place. A group's rows are laid out by agent, then by env.
        """
        group, start = self._group(), np.array(initial)
        live = [runner for runner in self._runners if runner.group is group]
        envs = live[0].num_envs if live else 1
        agents = self._only_agent or group.agents
        buffer = np.repeat(start[None], len(agents) * envs, axis=0)
        for runner in live:
            runner.keep_buffer(buffer, start, group.agents.index(agents[0]) * envs)
        if len(buffer) == 1:
            self._hand_runner.keep_buffer(buffer, start, 0)
        return buffer

    def transform(self, episode: Any, *, wrapped: bool = False) -> Any:
        """A recorded episode as the policy would have seen it, as a dict. No state changes.

        Given an iterable of episodes, such as a Minari dataset, it returns an iterator that holds one at a time.
        `wrapped=True` says that the data was recorded with this pipeline's wrappers on.
        """
        runner = self._offline_runner(learn=False, wrapped=wrapped)
        _require_samples(
            runner.group.statistical.values(), "transform", "Call fit(episodes), or load a saved pipeline."
        )
        if offline.is_episode(episode):
            return offline.run_episode(runner, episode, with_actions=True)
        return (offline.run_episode(runner, one, with_actions=True) for one in episode)

    def fit(self, episodes: Iterable[Any], *, wrapped: bool = False) -> None:
        """Add recorded episodes to the statistics, even while frozen. `wrapped` is as for `transform`."""
        self._refuse_if_evaluating()
        runner = self._offline_runner(learn=True, wrapped=wrapped)
        for episode in [episodes] if offline.is_episode(episodes) else episodes:
            offline.run_episode(runner, episode, with_actions=False)

    def normalize(self, obs: Any, reward: Any) -> tuple[Any, Any]:
        """A batch of raw transitions from a replay buffer, with today's statistics. No state changes."""
        return offline.run_transitions(self._offline_runner(learn=False, wrapped=True), obs, reward)

    def delta(self) -> Arrays:
        """What this pipeline itself has seen, as plain arrays of a fixed size, for another's `merge`.

        Each delta includes the earlier ones, so deltas may be repeated, lost or reordered on the way.
        """
        return self._packed({key: stage.moments.own() for key, stage in self._statistical.items()})

    def merge(self, *deltas: Mapping[str, Any]) -> Arrays:
        """Take in deltas, or what another `merge` returned, counting each sample once.

        Returns the merged statistics, for the workers to `merge` in their turn.
        """
        stages = self._statistical
        try:
            if not all(np.array_equal(delta["pipeline"], fingerprint(self._outline)) for delta in deltas):
                raise ConfigError("a delta comes from a pipeline with other stacks or spaces. Use one config for all.")
            heard = {
                key: latest(*(ledgers.unpack(key, delta, stage.moments.width) for delta in deltas))
                for key, stage in stages.items()
            }
        except ConfigError:
            raise
        except (LookupError, ValueError, TypeError) as error:
            raise DataError(f"merge takes what delta() or merge() returned, and this is not whole: {error!r}") from None
        for key, stage in stages.items():
            stage.moments.merge(heard[key])
        return self._packed({key: stage.moments.snapshot()[1] for key, stage in stages.items()})

    def _packed(self, by_stage: Mapping[str, Any]) -> Arrays:
        arrays = {"pipeline": fingerprint(self._outline)}
        for key, stage in self._statistical.items():
            arrays |= ledgers.pack(key, by_stage[key], stage.moments.width)
        return arrays

    @functools.cached_property
    def _outline(self) -> Outline:
        return outline(self._plan.blueprint, self._only_agent)

    @property
    def _statistical(self) -> dict[str, Statistical]:
        return statistical(self._groups)

    @property
    def _agent_groups(self) -> list[Group]:
        return [group for group in self._groups if group is not self._plan.state]

    def _group(self) -> Group:
        if len(groups := self._agent_groups) > 1:
            raise self._choose_agent(f"there are {len(groups)} groups of agents")
        return groups[0]

    def _one_row(self, learn: bool | None) -> Runner:
        group = self._group()
        agents = self._only_agent or group.agents
        if len(agents) > 1 and any(spec.type == "agent_id" or spec.target for spec in group.specs):
            raise self._choose_agent("the stages may depend on which agent it is")
        return Runner(self._plan, group, agents=agents[:1], learn=learn)

    def _choose_agent(self, reason: str) -> ConfigError:
        return ConfigError(f"{reason}. Choose one, as in pipeline[{self._plan.blueprint.agents[0]!r}].")

    @functools.cached_property
    def _hand_runner(self) -> Runner:
        return self._one_row(learn=None)

    @functools.cached_property
    def _hand(self) -> Row:
        return Row(self._hand_runner)

    @functools.cached_property
    def _needs_actions(self) -> bool:
        return any(spec.type == "previous" and spec.params["action"] for spec in self._group().specs)

    def _offline_runner(self, learn: bool, wrapped: bool) -> Runner:
        if not wrapped:
            offline.refuse_unmatched_wrappers(self._plan)
        return self._one_row(learn)

    def _refuse_if_evaluating(self) -> None:
        if self._plan.evaluating:
            raise ConfigError("an evaluation env only follows its training env's statistics. Use that env's pipeline.")


def sync(pipelines: Iterable[Pipeline]) -> None:
    """Give every pipeline the statistics of all that any has seen, each sample once. Other threads may be stepping."""
    everyone = list(pipelines)
    for place, pipeline in enumerate(everyone):
        if not isinstance(pipeline, Pipeline):
            raise ConfigError(f"sync takes pipelines, but item {place} is {pipeline!r:.60}. Pass env.pipeline.")
        if differing := difference(everyone[0]._outline, pipeline._outline, "in pipeline 0", f"in pipeline {place}"):
            raise ConfigError(f"these pipelines can't be synced: {differing}. Use one config for all.")
    for stages in zip(*(pipeline._statistical.values() for pipeline in everyone), strict=True):
        merged = latest(*(stage.moments.snapshot()[1] for stage in stages))
        for stage in stages:
            stage.moments.merge(merged)


def start_statistics(plan: Plan, restore: str | None, frozen: bool) -> None:
    """Apply a config's `restore` and `frozen` to a new plan."""
    if restore:
        with located("restore"):
            file.read(restore).fill(plan)
    if frozen:
        stages = statistical(plan.all_groups).values()
        if not restore:
            raise ConfigError("frozen is true, but there are no statistics to apply. Set restore to a saved pipeline.")
        _require_samples(stages, "frozen=true", f"{restore} was saved before any step; save it later.")
        for stage in stages:
            stage.learning = False


def _require_samples(stages: Iterable[Statistical], who: str, fix: str) -> None:
    if empty := [stage.path for stage in stages if not stage.moments.has_samples]:
        raise ConfigError(f"{who} needs statistics, and {empty[0]} has none yet. {fix}")
