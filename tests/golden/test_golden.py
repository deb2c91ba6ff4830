import numpy as np
import pytest
from gymnasium.vector import VectorEnv

from envfactory import Pipeline
from golden.answers import HERE, assert_as_recorded
from golden.scenarios import CHECKPOINTS, SCENARIOS, played


@pytest.mark.parametrize("name", [pytest.param(one, marks=[pytest.mark.trial] * ("jax" in one)) for one in SCENARIOS])
def test_every_answer_is_the_releases(name):
    assert_as_recorded(SCENARIOS[name](), name)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_state_dict_of_the_release_goes_on_as_the_release_did(name):
    steps = CHECKPOINTS[name]
    env, there = played(name, 0), played(name, steps)
    if isinstance(env, VectorEnv):  # a simulator's state is its user's to restore
        env.set_attr("place", there.get_attr("place"))
    elif not isinstance(env, Pipeline):
        env.unwrapped.place = there.unwrapped.place
    pipeline = getattr(env, "pipeline", env)
    pipeline.load_state_dict(dict(np.load(HERE / "checkpoints" / f"{name}.npz")))
    assert_as_recorded(SCENARIOS[name].play(env, pipeline, steps), name, start=steps + 1)
