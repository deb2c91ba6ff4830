"""Where each number of an observation came from, followed through the stages."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from envfactory.pipeline.plan import BoundStage, Group
from envfactory.spaces.flat import Columns, content_kind
from envfactory.spaces.nest import nest_of
from envfactory.spaces.structure import Path, Space, dotted, is_array
from envfactory.stages.history import FrameStack
from envfactory.stages.structure import Select, Take, Zero

Labels = dict[Path, np.ndarray]  # for each array leaf, the place in `Layout.origins` of each of its elements


class Origin(NamedTuple):
    name: str
    kind: str  # as `Columns.kind`


class Layout:
    def __init__(self, group: Group) -> None:
        self.origins: list[Origin] = []
        # Before the first stage, then after each.
        self.labels = [self._carry({}, group.raw_observation_space, None)]
        for step in group.observations:
            self.labels.append(self._follow(self.labels[-1], step))

    def where(self, labels: np.ndarray, kinds: tuple[str, ...]) -> np.ndarray:
        """Which of a leaf's elements are of these kinds."""
        return np.array([origin.kind in kinds for origin in self.origins])[labels]

    def columns(self, labels: np.ndarray) -> list[Columns]:
        """A vector's runs of elements with one origin."""
        edges = [0, *(np.flatnonzero(np.diff(labels)) + 1).tolist(), len(labels)]
        runs = [(self.origins[labels[start]], start, stop) for start, stop in itertools.pairwise(edges) if stop > start]
        return [Columns(origin.name, start, stop, origin.kind) for origin, start, stop in runs]

    def _new(self, name: str, kind: str, shape: Any) -> np.ndarray:
        self.origins.append(Origin(name, kind))
        return np.broadcast_to(np.int32(len(self.origins) - 1), shape)

    def _follow(self, before: Labels, step: BoundStage) -> Labels:
        stage, moved = step.stage, dict(before)
        top = () if step.entry is None else (step.entry,)
        inside = {path[len(top) :]: labels for path, labels in before.items() if path[: len(top)] == top}
        if stage.layout:
            moved[top] = self._flattened(inside, stage.layout)
        elif isinstance(stage, Take):
            moved[top] = inside[()][stage.columns]
        elif isinstance(stage, Zero):
            moved[top] = inside[()].copy()
            moved[top][stage.columns] = self._new("hidden", "padding", ())
        elif isinstance(stage, Select) and isinstance(stage.keep, str):
            moved |= {top + path[1:]: labels for path, labels in inside.items() if str(path[0]) == stage.keep}
        return self._carry(moved, step.after, stage)

    def _flattened(self, before: Labels, layout: Sequence[Columns]) -> np.ndarray:
        by_name = {dotted(path) or "observation": labels for path, labels in before.items()}
        runs = []
        for part in layout:
            known, width = by_name.pop(part.name, None), part.stop - part.start
            kept = known is not None and part.kind != "one-hot" and known.size == width
            runs.append(np.ravel(known) if kept else self._new(part.name, part.kind, width))  # type: ignore[arg-type]
        return np.concatenate(runs)

    def _carry(self, before: Labels, space: Space, stage: Any) -> Labels:
        """A leaf keeps its labels if it keeps its shape."""
        nest, after = nest_of(space), {}
        for path, leaf in zip(nest.paths, nest.leaves, strict=True):
            if not is_array(leaf):
                continue
            known, name = before.get(path, before.get(()) if path == ("obs",) else None), dotted(path) or "observation"
            if known is not None and known.shape != leaf.shape and isinstance(stage, FrameStack):
                known = stage.repeated(known)
            if known is not None and known.shape != leaf.shape:
                known = np.broadcast_to(known.flat[0], leaf.shape) if known.size and np.ptp(known) == 0 else None
            after[path] = self._new(name, content_kind(name, leaf), leaf.shape) if known is None else known
        return after
