"""Helpers that many tests share."""

import ctypes.util
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import tree

ROOT = Path(__file__).resolve().parents[2]
ENVFACTORY = [sys.executable, "-m", "envfactory"]


def assert_same(actual, expected):
    """Bit for bit, with equal nesting and dtypes."""
    ours, theirs = tree.flatten_with_path(actual), tree.flatten_with_path(expected)
    assert [path for path, _ in ours] == [path for path, _ in theirs]
    for (path, one), (_, other) in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(one, other, strict=True, err_msg=str(path))


def python(code, *arguments, **options):
    """Run code in a new process, and return what it printed."""
    done = subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)


def lacking(what):
    """CI must have every tool. Elsewhere the test is skipped."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def without_a_screen():
    """The environment of a process in which MuJoCo renders with OSMesa."""
    if not ctypes.util.find_library("OSMesa"):
        lacking("OSMesa")
    return {name: value for name, value in os.environ.items() if name != "DISPLAY"} | {"MUJOCO_GL": "osmesa"}


def program(*names):
    return next(filter(None, map(shutil.which, names)), None) or lacking(names[0])


def run_with_local_ray(command, home):
    """Run a command whose Ray cluster can talk to the loopback and nothing else.

    Ray asks cloud metadata services where it is unless it finds a bootstrap file, and binds the machine's outer
    address unless cluster mode is off.
    """
    isolate = [program("unshare"), "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    raise_loopback = ["sh", "-c", f'{program("ip")} link set lo up && exec "$@"', "sh"]
    if subprocess.run([*isolate, *raise_loopback, "true"], capture_output=True).returncode:
        lacking("a network namespace")
    home.mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    settings = {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    done = subprocess.run(
        [*isolate, *raise_loopback, *map(str, command)], env=os.environ | settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
