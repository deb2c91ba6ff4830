"""The top-level keys of a config, and the checked whole."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

from envfactory import limits
from envfactory.config.metrics import read_metrics
from envfactory.config.tasks import Task, read_per_env
from envfactory.config.yaml_file import escaped, without_blanks
from envfactory.errors import ConfigError
from envfactory.pipeline.metrics import Metric
from envfactory.stages.params import Declared, is_null, param, parameters, read_parameters
from envfactory.stages.spec import STACKS
from envfactory.stages.stack import Stacks, read_stacks, stacks_as_mapping

Autoreset = Literal["next_step", "same_step", "disabled"]
WarningName = Literal[
    "normalized_categories",
    "normalized_image",
    "hidden_reward_normalizer",
    "clip_before_unsquash",
    "agent_id_before_pad",
    "time_limit_counts_frames",
    "team_spans_groups",
    "constant_features",
    "mostly_clipped",
    "equal_rewards",
    "outside_space",
    "too_many_workers",
    "same_seed",
]
_RETIRED_WARNINGS = ("lost_statistics", "stale_buffer")  # stored configs and specs may list them under `silence`


class Evaluation(Declared):
    episodes: int = param("whole episodes in each evaluation", default=10, least=1, most=limits.NUM_ENVS)
    times: int = param("evaluations in a run, evenly spaced; the last is at the end", default=5, least=1, most=10_000)
    max_steps: int = param("steps after which an episode that will not end is cut off", default=27_000, least=1)


class Settings(Declared):
    env: str | None = param("a Gymnasium or PettingZoo id, `module:Id` or `module:callable`", default=None)
    num_envs: int | None = param(
        "null is one env; a number is a vector env", default=None, least=1, most=limits.NUM_ENVS
    )
    backend: Literal["sync", "async", "native", "envpool"] = param("what steps a vector env", default="sync")
    autoreset: Autoreset | None = param(
        "how a vector env resets; null is `next_step`, or what a batched simulator declares", default=None
    )
    agent_layout: Literal["dict", "stacked"] = param(
        "how a vector env lays out many agents: in dicts, or as arrays of `(envs, agents, ...)`", default="dict"
    )
    device: str | None = param(
        "where a simulator of torch or JAX runs, such as `cpu` or `cuda:0`; null is its library's default", default=None
    )
    seed: int | None = param(
        "seeds the first reset and the learner; null is unseeded, but 0 in `run` and `sweep`", default=None, least=0
    )
    restore: str | None = param("a saved pipeline whose statistics are loaded", default=None)
    frozen: bool = param("apply the restored statistics without updating them", default=False)
    compile: Literal["auto"] | bool = param(
        "`auto` compiles the step, but not on torch's devices; true also those, and false nothing", default="auto"
    )
    raw_info: bool = param("put `raw_obs` and `raw_reward` in `info`, for replay buffers", default=False)
    episode_key: str | None = param(
        "where `info` reports a finished episode; null leaves that to a recorder outside", default="episode"
    )
    record: bool | str | None = param(
        "a directory to write each episode to, for `envfactory report`; true is the Hydra job's", default=False
    )
    workers: Literal["auto"] | int | None = param(
        "processes for `async`; `auto` is one for each usable core, and null one for each env", default="auto", least=1
    )
    env_index_kwarg: str | None = param(
        "the argument that gives each env a number that no other open env has", default=None
    )
    worker_timeout: float | None = param("seconds an `async` worker may take to answer", default=300.0, least=0.001)
    start_method: Literal["fork", "spawn", "forkserver"] | None = param(
        "how `async` workers start; null is the platform's way", default=None
    )
    steps: int = param("agent steps that `run` takes", default=10_000, least=1)
    silence: tuple[WarningName, ...] = param("warnings not to show", default=())


SECTIONS = ("env_kwargs", "reset_options", "per_env", *STACKS, "metrics", "learner", "evaluation")
_TAKEN_IN_INFO = ("action_mask", "active", "filler", "final_info", "final_obs", "life_lost", "raw_obs", "raw_reward")
TOP_LEVEL_KEYS = (*parameters(Settings), *SECTIONS, "hydra", "defaults")


class Config(Settings):
    """A composed config, checked. `learner` is checked by whoever runs it."""

    autoreset: Autoreset
    autoreset_is_given: bool
    env_kwargs: dict[str, Any]
    reset_options: dict[str, Any]
    per_env: list[dict[str, Any]]
    stacks: Stacks
    metrics: dict[str, Metric]
    learner: dict[str, Any]
    evaluation: Evaluation
    is_stored: bool = False  # it comes from an env's spec, which no later release may refuse

    def as_mapping(self) -> dict[str, Any]:
        """Plain data with every default spelt out, which reads back as the same config."""
        settings = {name: getattr(self, name) for name in parameters(Settings)} | {"silence": list(self.silence)}
        settings["autoreset"] = self.autoreset if self.autoreset_is_given else None
        written = {
            "env": self.env,
            "env_kwargs": self.env_kwargs,
            "reset_options": self.reset_options,
            "per_env": self.per_env,
            **settings,
            **stacks_as_mapping(self.stacks),
            "metrics": {key: vars(metric).copy() for key, metric in self.metrics.items()},
            "learner": self.learner,
            "evaluation": vars(self.evaluation).copy(),
        }
        return escaped(written)

    def tasks(self) -> list[Task]:
        """Env `i` takes task `i` modulo their number, which is one without `per_env`."""
        own = Task(self.env, self.env_kwargs, self.reset_options)
        return [own.with_entry(entry) for entry in self.per_env or [{}]]

    @property
    def shows_state(self) -> bool:
        """Whether the global state of many agents is read in every step."""
        return bool(self.stacks["state_filters"]) or self.agent_layout == "stacked"

    def for_one_env(self) -> "Config":
        return self.replace(num_envs=None, backend="sync", agent_layout="dict")

    def replace(self, **changes: Any) -> "Config":
        return dataclasses.replace(self, **changes)


def check(composed: Mapping[str, Any]) -> Config:
    given = {key: value for key, value in composed.items() if key not in (*SECTIONS, "hydra")}
    if not is_null(silence := given.pop("silence", None)):
        names = silence if isinstance(silence, list | tuple) else [silence]
        given["silence"] = [name for name in names if name not in _RETIRED_WARNINGS]
    settings = read_parameters(Settings, given, "", SECTIONS)
    autoreset = settings.pop("autoreset")
    config = Config(
        **settings,
        autoreset=autoreset or "next_step",
        autoreset_is_given=autoreset is not None,
        env_kwargs=without_blanks(_section(composed, "env_kwargs")),
        reset_options=without_blanks(_section(composed, "reset_options")),
        per_env=read_per_env(composed.get("per_env")),
        stacks=read_stacks(_with_null_arguments(composed)),
        metrics=read_metrics(_section(composed, "metrics")),
        learner=_section(composed, "learner"),
        evaluation=Evaluation(**read_parameters(Evaluation, _section(composed, "evaluation"), "evaluation")),
    )
    if config.episode_key in _TAKEN_IN_INFO:
        raise ConfigError(f"episode_key is {config.episode_key}, which info has for something else. Choose another.")
    if config.num_envs is None and config.backend != "sync":
        raise ConfigError(f"backend is {config.backend}, which is for vector envs, but num_envs is null. Set num_envs.")
    if config.backend == "async" and config.workers != "auto":
        processes = min(config.num_envs or 1, config.workers or limits.NUM_ENVS)
        if processes > limits.ASYNC_WORKERS:
            raise ConfigError(
                f"backend=async would start {processes} processes, past the limit of {limits.ASYNC_WORKERS}. "
                "Set workers=auto, so that each process steps many envs."
            )
    if config.env is None and config.per_env and all("env" in entry for entry in config.per_env):
        config.env = config.per_env[0]["env"]  # the name that runs and messages go by
    return config


def _section(composed: Mapping[str, Any], key: str) -> dict[str, Any]:
    section = composed.get(key)
    if is_null(section):
        return {}
    if not isinstance(section, Mapping) or not all(isinstance(name, str) for name in section):
        raise ConfigError(f"{key} is {section!r:.60}, but must be a mapping of names to values, as in {key}.name=1.")
    return dict(section)


def _with_null_arguments(composed: Mapping[str, Any]) -> dict[str, Any]:
    """Someone else's wrapper reads an empty value as YAML does."""
    wrappers = {
        name: without_blanks(entry) if isinstance(entry, dict) and "_target_" in entry else entry
        for name, entry in (composed.get("wrappers") or {}).items()
    }
    return {**composed, "wrappers": wrappers}
