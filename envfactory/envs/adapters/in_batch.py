"""What the adapters share that sit on a simulator which steps many envs by itself, in any library's arrays."""

from typing import Any

import numpy as np

from envfactory.arrays import Array, Library, Tree, lies_on_host
from envfactory.compiler import trees
from envfactory.envs.adapters.base import Adapter, Seeds
from envfactory.envs.adapters.vector_base import VectorAdapter


class InBatch(VectorAdapter):
    """The first observations show the library and the device. On the CPU, arrays are viewed as NumPy's."""

    _theirs: Library | None = None

    wrappers_memory, recall_wrappers = Adapter.wrappers_memory, Adapter.recall_wrappers

    def __del__(self) -> None:
        """Gymnasium 1.2 would close the simulator, which is its owner's, also after a refused `wrap`."""

    def _seeds(self, given: Seeds, envs: np.ndarray | None = None) -> Any:
        """Such a simulator has one random stream, and so takes one seed."""
        seeds = super()._seeds(given, envs)
        return seeds[0] if given is None and seeds else seeds

    def _mask_for_env(self, mask: np.ndarray) -> Array:
        return self._theirs.from_numpy(mask) if self._theirs else mask.copy()

    def _meet(self, observations: Tree) -> None:
        if self._theirs is None:
            leaf = next(one for one in self._leaves(observations) if hasattr(one, "dtype"))
            self._theirs = Library.of(leaf)
            if not lies_on_host(leaf):
                for runner in self._runners.values():
                    runner.change(library=self._theirs)
                self._use(self._theirs)

    def _leaves(self, observations: Tree) -> list[Array]:
        return self._runner.lineup.parts[0].raw_observations.split(observations)

    def _simulate(self, actions: Tree) -> Any:
        return self.env.step(self._give(actions))

    def _give(self, value: Tree) -> Tree:
        """What we made, as the simulator's own kind of array."""
        if (theirs := self._theirs) is None or theirs.host or not self._library.host:
            return value
        return trees.mapped(lambda x: theirs.adopt(x) if isinstance(x, np.ndarray) and x.dtype != object else x, value)
