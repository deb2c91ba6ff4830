"""Action stages. They run from the policy toward the env."""

from typing import Any

from gymnasium import spaces

from envfactory.spaces.actions import Squashing, clipper
from envfactory.spaces.structure import Space, leaves
from envfactory.stages.base import Context
from envfactory.stages.selection import LeafMap, Leafwise


class _OnBoxes(Leafwise):
    def setup(self, space: Space, context: Context) -> Space:
        # With nothing continuous there is nothing to do, so one recipe can serve discrete envs too.
        self.idle = context.keys is None and not any(isinstance(leaf, spaces.Box) for leaf in leaves(space))
        return space if self.idle else super().setup(space, context)

    def way_back(self, leaf: Any) -> LeafMap:
        raise NotImplementedError

    def invert(self, values: Any) -> Any:
        pairs = zip(self.selection.leaves, self.selection.pick(values), strict=True)
        return self.selection.replace(values, [self.way_back(leaf)(batch) for leaf, batch in pairs])


class Unsquash(_OnBoxes, family="action", name="unsquash"):
    """Let the policy act in `[-1, 1]`.

    A bounded float dimension gets `low + (a + 1) * (high - low) / 2`, clipped. Other float dimensions are only
    clipped. An integer Box is indexed from 0: `low + a`. Other leaves pass through.
    """

    def plan(self, leaf: Any) -> tuple[Space, LeafMap]:
        squashing = Squashing(leaf)
        return squashing.space, squashing.to_env

    def way_back(self, leaf: Any) -> LeafMap:
        return Squashing(leaf).to_policy


class ClipAction(_OnBoxes, family="action", name="clip"):
    """Clip each Box to its bounds. The declared space stays as it is."""

    def plan(self, leaf: Any) -> tuple[Space, LeafMap]:
        return leaf, clipper(leaf)

    def way_back(self, leaf: Any) -> LeafMap:
        return clipper(leaf)
