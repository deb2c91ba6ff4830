"""What the adapters share that sit on a simulator which steps many envs by itself, in any library's arrays."""

from collections.abc import Collection
from typing import Any

import numpy as np

from envfactory.arrays import Array, Library, Tree, lies_on_host
from envfactory.compiler import trees
from envfactory.envs.adapters.base import Adapter, Seeds
from envfactory.envs.adapters.vector_base import VectorAdapter
from envfactory.errors import DataError, suggest
from envfactory.stages.rewards import AddInfo


class InBatch(VectorAdapter):
    """The first observations show the library and the device. On the CPU, arrays are viewed as NumPy's."""

    _theirs: Library | None = None

    wrappers_memory, recall_wrappers = Adapter.wrappers_memory, Adapter.recall_wrappers

    @property
    def simulator(self) -> Any:
        """The library's own env, beneath all wrappers and stages."""
        return self.env.simulator

    def _require_info_keys(self, known: Collection[str]) -> None:
        """A stage on a device can't refuse a value, but the host sees that a key is missing."""
        for bound in self._plan.stages:
            if isinstance(stage := bound.stage, AddInfo) and stage.default is None:
                missing = [key for key in stage.info_keys if key not in known]
                if missing and not self._envs_over().all():  # a step that only resets need have none
                    raise DataError(
                        f"{bound.spec.path}: the simulator has no {missing[0]} in its info. "
                        f"{suggest(missing[0], known)} If it gives it only at times, set the stage's default."
                    )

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
            elif self._theirs.is_jax and leaf.device != self._theirs.xp.zeros(0).device and len(leaf.devices()) == 1:
                self._theirs = Library(self._theirs.xp, leaf.device)  # naming the default device would slow each step

    def _leaves(self, observations: Tree) -> list[Array]:
        return self._runner.lineup.parts[0].raw_observations.split(observations)

    def _simulate(self, actions: Tree) -> Any:
        return self.env.step(self._give(actions))

    def _give(self, value: Tree) -> Tree:
        """What we made, as the simulator's own kind of array."""
        if (theirs := self._theirs) is None or theirs.host or not self._library.host:
            return value
        return trees.mapped(lambda x: theirs.adopt(x) if isinstance(x, np.ndarray) and x.dtype != object else x, value)
