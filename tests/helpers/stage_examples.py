"""Spaces and parameters that the contract tests try every registered stage with."""

import itertools

import numpy as np
from gymnasium import spaces
from tapes import FORCE, VECTOR, draw

from envfactory import ConfigError
from envfactory.spaces import batch
from envfactory.stages import registry
from envfactory.stages.params import parameters

IMAGE = spaces.Box(0, 255, (6, 5, 3), np.uint8)
NEST = spaces.Dict({"image": IMAGE, "place": VECTOR, "more": spaces.Tuple([spaces.Discrete(3, start=-1), FORCE])})
# Values for parameters that have no usable default, by the parameter's name.
EXAMPLES = {
    "axes": [2, 0, 1],
    "bins": 3,
    "drop": ["image"],
    "dtype": "float32",
    "factor": 0.5,
    "indices": [-1, 0],
    "limit": 1,
    "low": -1,
    "probability": 0.5,
    "rate": 0.25,
    "shape": [3, 4],
    "steps": 2,
}
STACK_OF = {"observation": "connectors", "reward": "rewards", "action": "actions"}
STAGES = [(family, name) for family in STACK_OF for name in registry()[family]]
RECORDED = 8
FOR_AGENTS_ONLY = ("agent_id", "pad", "team")
# Settings that take another path through a stage than its defaults do.
VARIANTS = {
    ("observation", "agent_id"): [{"flatten": False}],
    ("observation", "cast"): [{"dtype": "int16"}],
    ("observation", "crop"): [{"shape": [3, 2], "channels": "first"}],
    ("observation", "delay"): [{"steps": 1, "max_steps": 3}, {"steps": 2, "padding": "reset"}],
    ("observation", "flatten"): [{"key_order": ["place", "more", "image"]}],
    ("observation", "frame_stack"): [{"size": 2, "dilation": 2, "padding": "zero", "axis": -1}],
    ("observation", "mean_std"): [
        {"center": False, "nonfinite": "skip", "clip": None},
        {"std_offset": 0.01, "until": 1000},
    ],
    ("observation", "noise"): [{"std": 0.5, "uniform": 0.25}],
    ("observation", "previous"): [{"flatten": False}],
    ("observation", "reshape"): [{"shape": [-1, 1]}],
    ("observation", "resize"): [{"shape": [3, 2], "channels": "first"}],
    ("observation", "scale"): [{"factor": [2, -1, 0], "offset": 1}],
    ("observation", "shift"): [{"pad": 1, "channels": "first"}],
    ("observation", "time_aware"): [{"flatten": False, "normalize": True, "remaining": True, "max_steps": 4}],
    ("reward", "add_info"): [{"weights": {"cost": -0.5}, "default": 1}],
    ("reward", "normalize"): [{"max_return": 1}],
    ("action", "clip"): [{"low": [-1, 0.25], "high": 0.75}],
    ("action", "standardize"): [{"by": "min_max"}],
    ("action", "scale"): [{"factor": [2, -0.5], "offset": 0.25}],
}


def fitted(pipeline):
    """With `RECORDED` actions in the statistics of any stage that can't act without some."""
    for group in pipeline._plan.groups:
        if any(bound.stage.learns_in_fit for bound in group.actions):
            sides = {"observations": group.raw_observation_space, "actions": group.raw_action_space}
            own = pipeline[group.agents[0]] if pipeline._plan.blueprint.agents else pipeline
            own.fit({key: batch(draw(space, RECORDED)) for key, space in sides.items()})
    return pipeline


def parameter_choices(cls):
    """The fewest examples first."""
    names = [name for name in parameters(cls) if name in EXAMPLES]
    subsets = (subset for size in range(len(names) + 1) for subset in itertools.combinations(names, size))
    return [{name: EXAMPLES[name] for name in subset} for subset in subsets]


def examples(family, name, build):
    """What `build(space, actions, stacks)` gives for each space that the stage takes: plainly, and in each variant."""
    found, variants = [], VARIANTS.get((family, name), [])
    always = {} if registry()[family][name].default_when == "always" else {"when": "always"}
    for choices in [parameter_choices(registry()[family][name]), *([variant] for variant in variants)]:
        before = len(found)
        for space in (VECTOR, IMAGE, NEST) if family == "observation" else (VECTOR,):
            actions = FORCE if space is VECTOR else spaces.Discrete(3)
            for params in choices:
                try:
                    found.append(build(space, actions, {STACK_OF[family]: {name: params | always}}))
                    break
                except ConfigError as error:
                    assert str(error).startswith(f"{STACK_OF[family]}.{name}")
        assert len(found) > before or choices[0] not in variants, f"{name} takes no example space with {choices[0]}"
    assert found, f"{name} takes none of the example spaces and parameters; add one that it does"
    return found
