"""The public face of a plan."""

import functools
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Literal, Self, overload

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from envfactory.arrays import Tree
from envfactory.errors import ConfigError, DataError, suggest
from envfactory.imports import require
from envfactory.pipeline import checkpoint, file, sharing
from envfactory.pipeline.buffers import Buffers
from envfactory.pipeline.file import start_statistics
from envfactory.pipeline.functional import Functional
from envfactory.pipeline.groups import with_statistics
from envfactory.pipeline.hand import ByHand
from envfactory.pipeline.lineup import Lineup
from envfactory.pipeline.outline import Outline, fingerprint, outline
from envfactory.pipeline.plan import SOLE_AGENT, STATE, Blueprint, BoundStage, Group, Plan
from envfactory.pipeline.recorded.dataset import Dataset, chunk_to_apply
from envfactory.pipeline.recorded.layouts import is_episode
from envfactory.pipeline.recorded.replay import Replay
from envfactory.pipeline.recorded.transitions import Draws, run_transitions, sampling
from envfactory.pipeline.runner import Runner
from envfactory.pipeline.statistics import Statistics, unchanged_on_error
from envfactory.stages.params import Parameter
from envfactory.stages.stack import read_stacks, step_limit

ROWS = "rows"  # among an env's runners, that of its agents. The other is under STATE.


class Pipeline:
    """An env's preprocessing and its statistics.

    Get one from `env.pipeline`, `Pipeline.load` or `Pipeline.from_config`. For a multi-agent env,
    `pipeline[agent]` is the part that serves one agent, and `pipeline["state"]` runs the `state_filters`.

    Examples:
        >>> envfactory.make("mujoco", "env=Pendulum-v1").pipeline
        Pipeline(connectors.flatten, filters.mean_std, rewards.normalize, actions.clip)
    """

    def __init__(self, plan: Plan, runners: Mapping[str, Runner] | None = None, only_agent: Sequence[Any] = ()) -> None:
        self._plan, self._runners, self._only_agent = plan, runners or {}, only_agent
        self._groups = [plan.group_of(only_agent[0])] if only_agent else plan.all_groups
        self._by_agent: dict[Hashable, Pipeline] = {}
        self._replays: dict[tuple[bool, bool | None], Replay] = {}
        self._draws = Draws(plan.seed)
        self._env: Callable[[], checkpoint.Env | None] = _no_env  # weak, so that a pipeline keeps no env alive

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_env": _no_env, "_replays": {}}

    @classmethod
    def from_config(
        cls,
        cfg: Mapping[Any, Any],
        observation_space: spaces.Space | Mapping[Any, spaces.Space],
        action_space: spaces.Space | Mapping[Any, spaces.Space],
    ) -> Self:
        """Build one with no env.

        Args:
            cfg: What `load_config` returns.
            observation_space: The env's, after its wrappers. For many agents, a plain dict of spaces by agent.
            action_space: Likewise.

        Examples:
            >>> line = gymnasium.spaces.Box(-1, 1, (3,))
            >>> config = envfactory.load_config("connectors.frame_stack.size=2")
            >>> envfactory.Pipeline.from_config(config, line, line).observation_space.shape
            (2, 3)
        """
        from omegaconf import OmegaConf  # slow to import, and a deployed pipeline has no use for it

        if not isinstance(cfg, Mapping) or "defaults" in cfg:
            raise ConfigError(f"from_config takes a composed config, not {cfg!r:.60}. Pass it through load_config.")
        config: Any = OmegaConf.to_container(cfg, resolve=True) if OmegaConf.is_config(cfg) else cfg
        stacks = read_stacks(config)
        by_agent: dict[Any, Any] = {SOLE_AGENT: (observation_space, action_space)}
        if not isinstance(observation_space, spaces.Space):
            by_agent = {agent: (space, action_space[agent]) for agent, space in observation_space.items()}  # type: ignore[index]
            stacks["state_filters"] = ()  # there is no state without an env
        limit = step_limit([spec for spec in stacks["wrappers"] if spec.runs(evaluation=False)], None)
        seed = Parameter("seed", int | None, None, least=0).read(config.get("seed"), "seed")
        compiles = Parameter("compile", Literal["auto"] | bool).read(config.get("compile", "auto"), "compile")
        same_step = config.get("autoreset") == "same_step"
        plan = Plan(Blueprint(stacks, by_agent, max_steps=limit), seed=seed, compile=compiles, same_step=same_step)
        frozen = Parameter("frozen", bool).read(config.get("frozen", False), "frozen")
        start_statistics(plan, config.get("restore"), frozen)
        return cls(plan)

    @classmethod
    def load(cls, path: str | os.PathLike[str] | IO[bytes], trust: bool = False) -> Self:
        """Load a saved pipeline. It is frozen, and leaves out the stages that run only in training.

        Args:
            path: A path, or a binary file object.
            trust: Allow it to import the `_target_` stages that the file names, which can run any code.

        Examples:
            >>> env.pipeline.save("pipeline.safetensors")
            >>> envfactory.Pipeline.load("pipeline.safetensors").reset([1, 0, 0]).shape
            (3,)
        """
        stored = file.read(path)
        pipeline = cls(stored.plan(trust), only_agent=stored.only_agent)
        pipeline.freeze()
        return pipeline

    def save(self, path: str | os.PathLike[str] | IO[bytes]) -> None:
        """Write the stages, spaces and statistics as one safetensors file.

        Args:
            path: A path, which is written atomically, or a binary file object.

        Examples:
            >>> env.pipeline.save("pipeline.safetensors")
        """
        file.save(self._plan, self._only_agent, path)

    def __getitem__(self, agent: Hashable) -> "Pipeline":
        """The pipeline that serves this agent. It shares statistics with the agent's group, and has its own history."""
        agents = (*self._plan.blueprint.agents, *([STATE] if self._plan.state else []))
        if agent not in agents:
            fix = suggest(agent, agents) if agents else "This pipeline has a single agent; use it as it is."
            raise KeyError(f"there is no agent {agent!r}. {fix}")
        if agent not in self._by_agent:
            self._by_agent[agent] = Pipeline(self._plan, self._runners, [agent])
            self._by_agent[agent]._draws = self._draws
        return self._by_agent[agent]

    def __repr__(self) -> str:
        paths = dict.fromkeys(spec.path for group in self._groups for spec in group.specs)
        return f"Pipeline({', '.join(paths)})"

    @property
    def observation_space(self) -> spaces.Space:
        """One row's observation, as the policy sees it."""
        return self._group().observation_space

    @property
    def action_space(self) -> spaces.Space:
        """One row's action, as the policy gives it."""
        return self._group().action_space

    @property
    def raw_observation_space(self) -> spaces.Space:
        """One row's observation, as the env gives it."""
        return self._group().raw_observation_space

    @property
    def raw_action_space(self) -> spaces.Space:
        """One row's action, as the env takes it."""
        return self._group().raw_action_space

    def statistics(self) -> dict[str, dict[str, Tree]]:
        """A copy of each stage's statistics, such as `count`, `mean` and `var`, by the stage's path.

        Where there are several groups of agents, the path follows the group's name and a slash.

        Examples:
            >>> list(env.pipeline.statistics()["filters.mean_std"])
            ['count', 'mean', 'var']
        """
        return {name: statistics.shown() for name, statistics in self._named_statistics().items()}

    def set_statistics(self, statistics: Mapping[str, Mapping[str, Tree]]) -> None:
        """Replace the statistics of some or all stages, as with numbers from another library.

        Args:
            statistics: Laid out as `statistics()` gives them.

        Examples:
            >>> given = {"count": 100, "mean": [0, 0, 1], "var": [1, 1, 4]}
            >>> env.pipeline.set_statistics({"filters.mean_std": given})
        """
        self._plan.refuse_if_following()
        known, totals = self._named_statistics(), {}
        for name, shown in statistics.items():
            if name not in known:
                raise ConfigError(f"{name} is not a stage with statistics. {suggest(name, known)}")
            try:
                totals[name] = known[name].read_shown(shown)
            except (LookupError, ValueError, TypeError, AttributeError) as error:
                raise ConfigError(f"{name}: {error}. Lay them out as statistics() does.") from None
        for name, total in totals.items():
            known[name].set(total)

    def freeze(self) -> None:
        """Stop updating the statistics. They are still applied.

        Examples:
            >>> env.pipeline.freeze()
        """
        self._plan.frozen |= frozenset(self._stages)

    def unfreeze(self) -> None:
        """Resume updating the statistics.

        Examples:
            >>> env.pipeline.unfreeze()
        """
        self._plan.refuse_if_following()
        self._plan.frozen -= frozenset(self._stages)

    def state_dict(self) -> dict[str, np.ndarray]:
        """A copy of the statistics, every row's history, the random streams and the running episodes' totals.

        An env's also has its pending resets, and what its wrappers remember. The simulator's own state is not in it.

        Examples:
            >>> np.savez("checkpoint.npz", **env.pipeline.state_dict())
        """
        with self._plan.lock:
            ours = checkpoint.take(fingerprint(self._outline), self._statistics, self._all_runners())
        ours |= self._draws.saved() | checkpoint.take_wrappers(self._env())
        return ours | checkpoint.take_updates(self._plan, self._only_agent)

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        """Go on from a checkpoint, bit for bit. One of other stacks or another number of rows is refused.

        Args:
            state: What `state_dict` gave.

        Examples:
            >>> env.pipeline.load_state_dict(env.pipeline.state_dict())
        """
        plan, runners = self._plan, self._all_runners({key.rpartition("/")[0] for key in state})
        ours = checkpoint.fingerprint_for(state, plan.origin, self._only_agent)
        rest = {key: array for key, array in state.items() if key != Draws.KEY}
        checkpoint.put_back(rest, ours, self._statistics, runners, not plan.follows, self._env(), plan)
        self._draws.count = int(state.get(Draws.KEY, 0))

    def reset(self, obs: Tree, seed: int | None = None) -> Tree:
        """Start an episode by hand, and return its first observation as the policy sees it.

        Args:
            obs: One raw observation.
            seed: Starts the streams of random stages anew.

        Examples:
            >>> env.pipeline.reset([1.0, 0.0, 0.0]).dtype
            dtype('float32')
        """
        return self._hand.reset(obs, seed)

    def step(self, obs: Tree, reward: float = 0.0, info: Mapping[str, object] | None = None) -> tuple[Tree, float]:
        """Process the next observation and reward of the episode that `reset` started.

        Args:
            obs: One raw observation.
            reward: The raw reward that came with it.
            info: For reward stages that read it. If they lack it, or need other agents, the reward comes out as NaN.

        Examples:
            >>> first = env.pipeline.reset([1.0, 0.0, 0.0])
            >>> observation, reward = env.pipeline.step([0.9, 0.1, 0.4], reward=-0.2)
        """
        return self._hand.step(obs, reward, info)

    def action(self, a: Tree) -> Tree:
        """Turn the policy's action into the env's.

        Args:
            a: One action.

        Examples:
            >>> env.pipeline.action([3.5])
            array([2.], dtype=float32)
        """
        return self._hand.action(a)

    def functional(self, learn: bool = False, axis_name: Hashable | None = None) -> Functional:
        """The same stages as pure functions, for batches of NumPy, torch or JAX arrays on any device.

        Args:
            learn: Also update the statistics, in the state. The pipeline's own change only with `store`.
            axis_name: Pool the statistics over this mapped axis of JAX, in every step.

        Examples:
            >>> f = env.pipeline.functional(learn=True)
        """
        return Functional(self._one_row(learn, axis_name))

    def export(
        self, folder: str | os.PathLike[str], policy: str | os.PathLike[str] | None = None, *, float32: bool = False
    ) -> list[Path]:
        """Write the frozen pipeline as ONNX graphs, each checked against the live one. Needs the extra `onnx`.

        Args:
            folder: For `observation.onnx` and `action.onnx`.
            policy: An ONNX file. With it, `controller.onnx` goes all the way from raw observations to env actions.
            float32: Hold no other float than float32 in the graphs, for a runtime that has no float64.

        Returns:
            The files that it wrote.

        Examples:
            >>> [path.name for path in env.pipeline.export("robot")]
            ['observation.onnx', 'action.onnx']
        """
        require("ndonnx"), require("onnxruntime")
        from envfactory.pipeline.export.folder import export

        policy_path = Path(policy).expanduser() if policy else None
        return export(self._plan, *self._one_agent(), Path(folder).expanduser(), policy_path, float32)

    def buffer(self, initial: ArrayLike) -> np.ndarray:
        """An array for a policy's recurrent state, in which a row is put back when it starts an episode.

        Write into it in place. A group's rows are laid out by agent, then by env.

        Args:
            initial: One row's value at the start of an episode.

        Examples:
            >>> env.pipeline.buffer(np.zeros(32)).shape
            (1, 32)
        """
        group, start, runner = self._group(), np.array(initial), self._runners.get(ROWS)
        agents, envs = self._only_agent or group.agents, runner.lineup.num_envs if runner else 1
        buffer = np.repeat(start[None], len(agents) * envs, axis=0)
        if runner:
            Buffers.keep(runner, buffer, start, runner.lineup.agents.index(agents[0]) * envs)
        if len(buffer) == 1:
            Buffers.keep(self._hand.runner, buffer, start, 0)
        return buffer

    @overload
    def transform(
        self, episode: Mapping[str, Tree], *, wrapped: bool = False, before: object = None
    ) -> dict[str, Tree]: ...

    @overload
    def transform(self, episode: Iterable[Any], *, wrapped: bool = False) -> Iterator[dict[str, Tree]]: ...

    @overload
    def transform(self, episode: object, *, wrapped: bool = False, before: object = None) -> Any: ...

    def transform(
        self, episode: Any, *, wrapped: bool = False, before: object = None
    ) -> dict[str, Tree] | Iterator[dict[str, Tree]]:
        """Recorded steps as the policy would have seen them, in the layout that they came in. No state changes.

        Args:
            episode: One episode, a table of many, or dicts of either by agent. Given an iterable of those, it
                returns an iterator that holds one at a time.
            wrapped: The data was recorded with this pipeline's wrappers on.
            before: For a piece of an episode, the steps that led up to it, in the same layout.

        Examples:
            >>> env.pipeline.transform(episode)["observations"].shape
            (11, 3)
        """
        dataset = self._dataset(learn=False, wrapped=wrapped)
        if is_episode(episode):
            return dataset.run(episode, before)
        if before is not None:
            raise DataError("before belongs to one piece, and this is an iterable. Call transform for each piece.")
        return (dataset.run(one) for one in episode)

    def fit(self, episodes: object, *, wrapped: bool = False) -> None:
        """Add recorded steps to the statistics, even while frozen. Only this teaches `actions.standardize`.

        Args:
            episodes: Anything that `transform` takes.
            wrapped: As for `transform`.

        Examples:
            >>> env.pipeline.fit([episode])
        """
        self._plan.refuse_if_following()
        dataset = self._dataset(learn=True, wrapped=wrapped)
        for episode in [episodes] if is_episode(episodes) else episodes:  # type: ignore[attr-defined]
            with unchanged_on_error(self._statistics.values(), self._plan.lock):
                dataset.run(episode)
        fitted = [bound for bound in self._stages if bound.stage.learns_in_fit]
        if fitted and not any(bound.statistics and bound.statistics.has_samples for bound in fitted):
            raise DataError(f"{fitted[0].path} is fitted to recorded actions, but fit was given no steps.")

    @overload
    def normalize(self, obs: Tree, reward: None = None, *, training: bool = False) -> Tree: ...

    @overload
    def normalize(self, obs: Tree, reward: ArrayLike, *, training: bool = False) -> tuple[Tree, np.ndarray]: ...

    def normalize(self, obs: Tree, reward: ArrayLike | None = None, *, training: bool = False) -> Tree:
        """Raw transitions from a replay buffer, with today's statistics. No statistics or histories change.

        Args:
            obs: Raw observations, with any leading axes or none. Tensors come back as tensors, on their device.
            reward: Their raw rewards.
            training: Also run the stages of training, such as `noise` and `shift`, with new random numbers each time.

        Returns:
            The observations and the rewards, or only the observations if no rewards were given.

        Examples:
            >>> observations, rewards = env.pipeline.normalize(np.zeros((5, 3)), np.zeros(5))
            >>> env.pipeline.normalize(np.zeros((5, 20, 3))).shape
            (5, 20, 3)
        """
        return run_transitions(self._replay(learn=False, training=training), obs, reward)

    def delta(self) -> dict[str, np.ndarray]:
        """What this pipeline itself has seen, as a few plain arrays, for another's `merge`.

        Each delta includes the earlier ones, so deltas may be repeated, lost or reordered on the way.

        Examples:
            >>> message = env.pipeline.delta()
        """
        return sharing.packed(self._outline, self._groups, Statistics.own)

    def merge(self, *deltas: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Take in other pipelines' samples, counting each once.

        Args:
            deltas: What their `delta` returned, or what another `merge` did.

        Returns:
            The merged statistics, for the workers to `merge` in their turn.

        Examples:
            >>> hub = envfactory.make("mujoco", "env=Pendulum-v1").pipeline
            >>> merged = hub.merge(env.pipeline.delta())
        """
        sharing.take_in(self._outline, self._groups, deltas)
        return sharing.packed(self._outline, self._groups, lambda statistics: statistics.snapshot()[1])

    @functools.cached_property
    def _outline(self) -> Outline:
        return outline(self._plan.origin, self._only_agent)  # statistics hold across updates

    @property
    def _stages(self) -> list[BoundStage]:
        return [bound for group in self._groups for bound in group.stages]

    @property
    def _statistics(self) -> dict[str, Statistics]:
        return {key: statistics for key, (_, statistics) in with_statistics(self._groups).items()}

    def _named_statistics(self) -> dict[str, Statistics]:
        several = len(self._agent_groups) > 1
        return {
            f"{group.name}/{path}" if several and group is not self._plan.state else path: statistics
            for group in self._groups
            for path, statistics in group.statistics.items()
        }

    @property
    def _agent_groups(self) -> list[Group]:
        return self._groups if self._only_agent else self._plan.groups

    def _group(self) -> Group:
        if len(groups := self._agent_groups) > 1:
            raise self._choose_agent(f"there are {len(groups)} groups of agents")
        return groups[0]

    def _one_agent(self) -> tuple[Group, Hashable]:
        group = self._group()
        agents = self._only_agent or group.agents
        if len(agents) > 1 and any(bound.stage.depends_on_agent for bound in group.stages):
            raise self._choose_agent("the stages may depend on which agent it is")
        return group, agents[0]

    def _one_row(self, learn: bool | None = None, axis_name: Hashable | None = None) -> Lineup:
        group, agent = self._one_agent()
        return Lineup(self._plan, {group: [agent]}, learn=learn, axis_name=axis_name)

    def _choose_agent(self, reason: str) -> ConfigError:
        agent = self._plan.blueprint.agents[0]
        return ConfigError(f"{reason}. Choose one, as in pipeline[{agent!r}], or --agent {agent} in a command.")

    @functools.cached_property
    def _hand(self) -> ByHand:
        return ByHand(self._one_row())

    def _all_runners(self, wanted: set[str] | None = None) -> dict[str, Runner]:
        """By their names in a state dict. Rows that are stepped by hand count if they have been, or are `wanted`."""
        runners = {} if self._only_agent else dict(self._runners)
        by_hand = {"by_hand" if runners else ROWS: self}
        if self._plan.blueprint.agents and not self._only_agent:
            agents = [agent for group in self._groups for agent in group.agents]
            by_hand |= {f"by_hand.{agent}": self[agent] for agent in agents}
        for name, pipeline in by_hand.items():
            if name in wanted if wanted is not None else "_hand" in vars(pipeline):
                runners[name] = pipeline._hand.runner
        return runners

    def _dataset(self, learn: bool, wrapped: bool) -> Dataset:
        chunk = None if wrapped else chunk_to_apply(self._plan)
        agents = [agent for group in self._groups for agent in group.agents if agent is not SOLE_AGENT]
        return Dataset(
            lambda agent: (self if agent is SOLE_AGENT else self[agent])._replay(learn),
            self._only_agent or agents,
            chunk,
        )

    def _replay(self, learn: bool, training: bool | None = None) -> Replay:
        """`training` is what `normalize` was told. Episodes go through the stages that the plan runs."""
        if (learn, training) not in self._replays:
            row = self._one_row(learn)
            self._replays[learn, training] = Replay(row) if training is None else sampling(row, training, self._draws)
        return self._replays[learn, training]


def _no_env() -> None:
    return None


def sync(pipelines: Iterable[Pipeline]) -> None:
    """Pool the statistics of pipelines in one process, so that each has every sample that any of them has seen.

    Each sample counts once, however often this is called. Other threads may be stepping.

    Args:
        pipelines: Of envs with the same stacks and spaces.

    Examples:
        >>> other = envfactory.make("mujoco", "env=Pendulum-v1", "seed=1")
        >>> envfactory.sync([env.pipeline, other.pipeline])
    """
    everyone = list(pipelines)
    for place, pipeline in enumerate(everyone):
        if not isinstance(pipeline, Pipeline):
            raise ConfigError(f"sync takes pipelines, but item {place} is {pipeline!r:.60}. Pass env.pipeline.")
    sharing.pool([one._outline for one in everyone], [one._statistics for one in everyone])
