"""Writes down what a release answers. Run it on a checkout of that release, never on the code under test:

git worktree add ../release 93adbcb
PYTHONPATH=../release:tests python -P -m golden.record [SCENARIO ...]
"""

import sys

import numpy as np

import envfactory
from golden import answers
from golden.scenarios import CHECKPOINTS, SCENARIOS, played
from golden.stored import USES

if __name__ == "__main__":
    if envfactory.__file__.startswith(f"{answers.HERE.parents[1]}/"):
        sys.exit(__doc__)
    runs = SCENARIOS | USES
    for name in sys.argv[1:] or runs:
        answers.write(name, runs[name]())
        if name in CHECKPOINTS:
            env = played(name, CHECKPOINTS[name])
            state = getattr(env, "pipeline", env).state_dict()
            np.savez_compressed(answers.HERE / "checkpoints" / f"{name}.npz", **state)
