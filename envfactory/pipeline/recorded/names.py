"""The names that other libraries, such as LeRobot and robomimic, give their columns."""

import re
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from envfactory.arrays import Array, Tree
from envfactory.errors import DataError
from envfactory.spaces.nest import Nest
from envfactory.spaces.structure import Path, Space, describe, dotted

OBSERVATIONS, NEXT, ACTIONS, REWARDS, INFOS = "observations", "next_observations", "actions", "rewards", "infos"
EPISODE, FRAME = "episode_index", "frame_index"
EPISODE_FLAGS, DONE_FLAGS = ("terminations", "truncations"), ("dones", "done", "next.done")
END_FLAGS = *EPISODE_FLAGS, "terminals", "timeouts", "terminated", "truncated", "next.truncated", *DONE_FLAGS
SPELLINGS = {
    OBSERVATIONS: (OBSERVATIONS, "obs", "observation"),
    NEXT: (NEXT, "next_obs", "next_observation"),
    ACTIONS: (ACTIONS, "action"),
    REWARDS: (REWARDS, "next.reward", "reward"),
}

Fields = dict[str, Any]

_PREFIX, _STATE = "observation.", "observation.state"
_IN_ITS_ENVS = {"agent_pos": ["state"], "pixels": ["image", "images"]}  # the keys of LeRobot's own envs
# These match a name as lower-case words with a space between them.
_NEVER_READ = re.compile(r"^(infos?|metadata|observation)\b|\b(pad|log ?p(rob)?s?|probs?|logits|dist)\b")
_ACTION = re.compile(r"\b(acs|act|action|cmd|command|ctrl|control)s?\b(?!.*\bmask)")
_ENDING = re.compile(
    r"\b(done|term|termina(l|ted?|tion)|trunc(ated?|ation)?|time ?(out|limit)|end(ed)?|finished|reset)s?"
    r"( (flag|mask|float|bool)s?)?$"
    r"|^(is )?(first|last)$|^step type$|\bterminate episode$"
    r"|^(new )?(episode|eps?|traj(ectory)?|demo)s?( (id|idx|index|indice|num|number|start|over)s?)?$"
    r"|^(episode|ep|traj(ectory)?|path) (lengths|lens)$"
)
_ZERO_AT_ENDS = re.compile(r"^(discount|mask|continue)s?$")
_ZERO_AT_STARTS = re.compile(r"^(t|(time ?)?step( (id|idx|index))?|timestamp)s?$")
_GROUPS = "meta", "next"  # as Diffusion Policy and TorchRL nest their endings
_OTHER_ACTIONS = "actions_abs", "action_dict"  # robomimic's, which are not what its env took


def spelling(fields: Fields, name: str) -> str | None:
    return next((one for one in SPELLINGS[name] if fields.get(one) is not None), None)


class Names:
    """One agent's data under our names, in `fields`, and the way back to those that it came with."""

    def __init__(self, given: Fields, raw: Nest) -> None:
        self.given, self._theirs = given, {name: one for name in SPELLINGS if (one := spelling(given, name))}
        self.fields = given | {name: given[one] for name, one in self._theirs.items()}
        self._columns: dict[Path, str] = {}  # where each leaf of the observation has one of its own
        if OBSERVATIONS not in self._theirs and (offered := [key for key in given if str(key).startswith(_PREFIX)]):
            self._columns = {path: _column_of(path, offered, raw) for path in raw.paths}
            leaves = [given[column] for column in self._columns.values()]
            self.fields[OBSERVATIONS] = raw.join([*map(_as_the_env_gives, leaves, raw.leaves)])
        self.are_ours = self._theirs.get(OBSERVATIONS) == OBSERVATIONS
        self._check_the_rest({*self._theirs.values(), *END_FLAGS, EPISODE})

    def _check_the_rest(self, known: set[str]) -> None:
        rest = {key: values for key, values in self.given.items() if key not in known and values is not None}
        has_ends = any(self.given.get(key) is not None for key in (*END_FLAGS, EPISODE, FRAME))
        for group in () if has_ends else _GROUPS:
            rest |= {f"{group}/{key}": None for key in getattr(rest.get(group), "keys", tuple)()}
        for key, values in rest.items():
            words = " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+", str(key))).lower()
            if _NEVER_READ.search(words) or (key in _OTHER_ACTIONS and ACTIONS in self._theirs):
                continue
            if _ENDING.search(words) or (not has_ends and _shows_an_end(words, values)):
                raise DataError(
                    f"the data has {key}, which seems to say where episodes end, under a name that isn't read. Give "
                    f"the number of each step's episode as {EPISODE}, or flag each last step in terminations or "
                    f"truncations. Then leave {key} out."
                )
            if _ACTION.search(words):
                problem = f"the data has {key}, which seems to hold actions, under a name that isn't read."
                if ACTIONS not in self._theirs:
                    raise DataError(f"{problem} Rename it to {ACTIONS}, or leave it out.")
                only = self._theirs[ACTIONS]
                warnings.warn(f"{problem} Only {only} is mapped to the policy's space. Leave {key} out.", stacklevel=2)

    def restored(self, done: Fields, shown: Nest) -> Fields:
        """The data that was given, with what has been `done` in place of its columns."""
        renamed = {self._theirs.get(name, name): values for name, values in done.items()}
        if not self._columns:
            return self.given | renamed
        for path, leaf in zip(shown.paths, shown.split(renamed.pop(OBSERVATIONS)), strict=True):
            renamed[self._columns.get(path, _PREFIX + dotted(path).removeprefix(_PREFIX) if path else _STATE)] = leaf
        return {key: values for key, values in self.given.items() if key not in self._columns.values()} | renamed


def _shows_an_end(words: str, values: Any) -> bool:
    """Names such as `discount` and `step` are harmless in a single episode, so their numbers decide."""
    at_ends = _ZERO_AT_ENDS.match(words)
    if not (at_ends or _ZERO_AT_STARTS.match(words)) or (column := np.asarray(values).squeeze()).ndim != 1:
        return False
    is_zero = column == 0
    return bool((is_zero[:-1] & ~is_zero[1:])[1:].any() if at_ends else (is_zero[1:] & ~is_zero[:-1]).any())


def _column_of(path: Path, offered: Iterable[str], raw: Nest) -> str:
    if path:
        name, heads = dotted(path), [path[0], *_IN_ITS_ENVS.get(path[0], ())]
        options = [name, *(_PREFIX + dotted((head, *path[1:])) for head in heads), f"{_PREFIX}images.{name}"]
    else:
        cameras = [column for column in offered if column.startswith(f"{_PREFIX}image")]
        options = cameras if len(raw.space.shape or ()) == 3 else [key for key in offered if key not in cameras]
        options = [_STATE] if _STATE in options else options if len(options) == 1 else []
    if found := [option for option in options if option in offered]:
        return found[0]
    wanted = " or ".join(options[1:-1]) if path else _STATE
    raise DataError(
        f"the env's observation is {describe(raw.space)}, but the data has no {wanted}, only {', '.join(offered)}. "
        "Rename a column, or add it. LeRobot's tables lack the cameras that it keeps as videos."
    )


def _as_the_env_gives(column: Tree, leaf: Space) -> Array:
    """LeRobot turns pixels into floats from 0 to 1, with the channels first."""
    if leaf.dtype != np.uint8 or len(leaf.shape) != 3 or (images := np.asarray(column)).dtype.kind != "f":
        return column
    images = images if images.shape[1:] == leaf.shape else np.moveaxis(images, 1, -1)
    return np.rint(images * 255)
