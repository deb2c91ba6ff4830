import gc
import json
import os
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from envfactory.cli import main
from envfactory.envs.simulators import numbers

os.environ |= {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy", "OMP_NUM_THREADS": "1"}
# Configs name envs and stages by the bare names of the helpers and the tests, also in the processes that tests start.
_HERE = Path(__file__).parent
_FOLDERS = sorted({str(path.parent) for path in _HERE.rglob("*.py") if path.parent.name != "golden"})
sys.path[:0] = _FOLDERS
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*_FOLDERS, os.environ.get("PYTHONPATH")]))
# A shell starts a background job with Ctrl-C ignored, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

collect_ignore = ["mujoco311"]  # `make trials-mujoco311` names it, in a virtualenv of its own

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Tests make many envs with one seed, and `same_seed` collects garbage before it warns. Spare it the modules."""
    gc.freeze()


@pytest.fixture(autouse=True)
def in_own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def numbered_from_zero(tmp_path, monkeypatch):
    """The numbers of `env_index_kwarg` are the machine's, and other tests may be running on it."""
    monkeypatch.setattr(numbers, "_folder", lambda: tmp_path)


@dataclass
class Finished:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    def run(*words):
        capsys.readouterr()
        status = main([str(word) for word in words])
        return Finished(status, *capsys.readouterr())

    return run
