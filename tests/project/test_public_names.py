"""Every public name has types that a checker sees, and a docstring whose example runs."""

import doctest
import inspect
import runpy
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from tools import ROOT

import envfactory

PUBLIC = dict(runpy.run_path(ROOT / "docs/generate.py")["public_objects"]())
PROTOCOLS = ("Stage.", "Rows.", "Learner.")  # their class has the example


def names_for_examples():
    env = envfactory.make("mujoco", "env=Pendulum-v1", "silence=[same_seed]")
    steps = [env.reset(), *(env.step([0.5]) for _ in range(10))]
    episode = {"observations": np.array([step[0] for step in steps]), "actions": np.zeros((10, 1))}
    episode |= {"rewards": np.ones(10), "terminations": np.zeros(10, bool), "truncations": np.arange(10) == 9}
    return {"envfactory": envfactory, "gymnasium": gymnasium, "np": np, "env": env, "episode": episode}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.trial] * ("rllib" in name)) for name in PUBLIC])
def test_the_docstring_has_each_argument_and_an_example_that_runs(name):
    one, text = PUBLIC[name], inspect.getdoc(PUBLIC[name])
    arguments = (
        [key for key in inspect.signature(one).parameters if key not in ("self", "cls")]
        if inspect.isfunction(one)
        else []
    )
    if not name.startswith(PROTOCOLS):
        assert all(f"{argument}: " in text for argument in arguments)
    if name.startswith(PROTOCOLS) or name.endswith("_space"):
        return
    example = doctest.DocTestParser().get_doctest(text, names_for_examples(), name, None, None)
    failed, tried = doctest.DocTestRunner().run(example)
    assert tried and not failed


@pytest.mark.trial
def test_a_type_checker_finds_misspelt_names():
    lines = [
        "import envfactory",
        "envfactory.mkae()",
        "envfactory.make().pipeline.svae('x')",
        "envfactory.make().step(0)",
    ]
    Path("user.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", "--ignore-missing-imports", "--follow-imports=silent", "user.py"]
    found = subprocess.run(command, capture_output=True, text=True).stdout
    assert '"mkae"' in found and '"svae"' in found and "Found 2 errors" in found
