"""Makes copies of one simulator with its wrappers on."""

from typing import Any

from envfactory.config.settings import Config
from envfactory.envs.simulators import lookup
from envfactory.envs.simulators.meter import metered
from envfactory.envs.simulators.quirks import refuse_undivided_agents
from envfactory.errors import located
from envfactory.pipeline.plan import SOLE_AGENT, Blueprint
from envfactory.stages.stack import step_limit
from envfactory.stages.wrappers.base import Site


class Maker:
    def __init__(self, config: Config, evaluation: bool = False) -> None:
        self.simulator = lookup.find(config.env)
        self._stacks, self.evaluation = config.stacks, evaluation
        self.wrappers = [(spec, spec.create()) for spec in config.stacks["wrappers"] if spec.runs(evaluation)]
        wished = {name: value for _, wrapper in self.wrappers for name, value in wrapper.env_kwargs().items()}
        needed = {name: value for name, value in wished.items() if self.simulator.takes(name)}
        self.arguments = self.simulator.arguments(needed | config.env_kwargs)
        self._types = frozenset(spec.type for spec, _ in self.wrappers if spec.type)
        foreign = [spec for spec, _ in self.wrappers if spec.target]
        self._metered_beneath = foreign[0] if foreign and evaluation else None

    def make(self, index: int) -> Any:
        return self._wrap(self._bare(), index)

    def first(self) -> tuple[Any, Blueprint]:
        """Env 0, and the blueprint of the pipeline that fits it."""
        bare = self._bare()
        limit = step_limit([spec for spec, _ in self.wrappers], lookup.own_step_limit(bare))
        env = self._wrap(bare, 0)
        if lookup.kind_of(env) == "single":
            return env, Blueprint(self._stacks, {SOLE_AGENT: (env.observation_space, env.action_space)}, None, limit)
        spaces = {agent: (env.observation_space(agent), env.action_space(agent)) for agent in env.possible_agents}
        return env, Blueprint(self._stacks, spaces, state_space_of(env), limit)

    def _bare(self) -> Any:
        return self.simulator.make(self.arguments, registered_limit="time_limit" not in self._types)

    def _wrap(self, env: Any, index: int) -> Any:
        site = Site(index, self.evaluation, self._types)
        try:
            for spec, wrapper in self.wrappers:
                kind = lookup.kind_of(env)
                if spec is self._metered_beneath:
                    env = metered(env, kind)
                with located(spec.path):
                    env = wrapper.around(env, kind, site)
            refuse_undivided_agents(env, [spec for spec, _ in self.wrappers])
        except BaseException:
            env.close()
            raise
        return env


def state_space_of(env: Any) -> Any:
    return getattr(env, "state_space", getattr(env.unwrapped, "state_space", None))
