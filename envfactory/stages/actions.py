"""Action stages. They run from the policy toward the env."""

from gymnasium import spaces

from envfactory.arrays import Library, Tree
from envfactory.spaces.actions import Squashing, within_bounds
from envfactory.spaces.structure import Space, leaves
from envfactory.stages.base import Context
from envfactory.stages.selection import LeafMap, Leafwise


class OnBoxes(Leafwise):
    def setup(self, space: Space, context: Context) -> Space:
        # With nothing continuous there is nothing to do, so one recipe can serve discrete envs too.
        self.idle = context.keys is None and not any(isinstance(leaf, spaces.Box) for leaf in leaves(space))
        return space if self.idle else super().setup(space, context)

    def way_back(self, leaf: Space) -> LeafMap:
        raise NotImplementedError

    def invert(self, values: Tree) -> Tree:
        pairs = zip(self.selection.leaves, self.selection.pick(values), strict=True)
        return self.selection.replace(values, [self.way_back(leaf)(Library(), batch) for leaf, batch in pairs])


class Unsquash(OnBoxes, family="action", name="unsquash"):
    """Let the policy act in `[-1, 1]`.

    A bounded float dimension gets `low + (a + 1) * (high - low) / 2`, clipped. Other float dimensions are only
    clipped. An integer Box is indexed from 0: `low + a`. Other leaves pass through.
    """

    def plan(self, leaf: Space) -> tuple[Space, LeafMap]:
        squashing = Squashing(leaf)
        return squashing.space, squashing.to_env(squashing.space.dtype).apply

    def way_back(self, leaf: Space) -> LeafMap:
        return Squashing(leaf).to_policy(leaf.dtype).apply


class ClipAction(OnBoxes, family="action", name="clip"):
    """Clip each Box to its bounds. The declared space stays as it is."""

    def plan(self, leaf: Space) -> tuple[Space, LeafMap]:
        return leaf, within_bounds(leaf, leaf.dtype).apply

    def way_back(self, leaf: Space) -> LeafMap:
        return within_bounds(leaf, leaf.dtype).apply
