"""What the parallel and the turn-based adapters share."""

import copy
from typing import Any

from envfactory.envs.adapters.attachment import Attachment
from envfactory.pipeline.runner import Row
from envfactory.spaces.structure import Space


class AgentsAdapter:
    """Mixed into a PettingZoo wrapper."""

    env: Any

    def _attach(self, attachment: Attachment) -> None:
        self._attachment, self.pipeline = attachment, attachment.pipeline
        self._raw_info = attachment.config.raw_info
        groups = {agent: attachment.plan.group_of(agent) for agent in attachment.plan.blueprint.agents}
        # Each agent has space objects of its own, since seeding one must not seed another's.
        self.observation_spaces = {agent: copy.deepcopy(group.observation_space) for agent, group in groups.items()}
        self.action_spaces = {agent: copy.deepcopy(group.action_space) for agent, group in groups.items()}
        self._state_row = Row(attachment.state) if attachment.state else None
        if attachment.plan.state:
            self.state_space = attachment.plan.state.observation_space
        elif attachment.plan.blueprint.state_space is not None:
            self.state_space = attachment.plan.blueprint.state_space

    def observation_space(self, agent: Any) -> Space:
        return self.observation_spaces[agent]

    def action_space(self, agent: Any) -> Space:
        return self.action_spaces[agent]

    def state(self) -> Any:
        """The global state after `state_filters`. It is counted once for each step, however often it is read."""
        self._attachment.require_reset()
        return copy.deepcopy(self._state if self._state_row else self.env.state())

    def _advance_state(self, starting: bool) -> None:
        if row := self._state_row:
            self._state = (row.start if starting else row.observe)(self.env.state())
