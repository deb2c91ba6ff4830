"""Whatever state Numba and its cache are in, the numbers are right."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from tools import python

CLIP = """if True:
    import sys, gymnasium, envfactory
    line = gymnasium.spaces.Box(-9, 9, (3,), sys.argv[1])
    pipeline = envfactory.Pipeline.from_config({"filters": {"clip": {"high": 0.75}}}, line, line)
    print(pipeline.reset([0.25, 0.5, 1]).tolist())
"""
RIGHT = "[0.25, 0.5, 0.75]\n"


def with_cache(folder="cache"):
    return os.environ | {"NUMBA_CACHE_DIR": str(Path(folder).absolute())}


def test_without_numba():
    assert python("import sys; sys.modules['numba'] = None\n" + CLIP, "float32") == RIGHT


@pytest.mark.trial
@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: data[:999] + data[999:][::-1]])
def test_with_a_damaged_cache(damage):
    assert python(CLIP, "float32", env=with_cache()) == RIGHT
    files = list(Path("cache").rglob("*.nb?"))
    assert files
    for path in files:
        path.write_bytes(damage(path.read_bytes()))
    assert python(CLIP, "float32", env=with_cache()) == RIGHT


@pytest.mark.trial
def test_with_a_cache_that_cannot_be_written():
    python(CLIP, "float32", env=with_cache())
    for path in list(Path("cache").rglob("*.*")):
        if path.is_file():
            path.unlink()
            path.mkdir()  # root could write to a read-only file
    assert python(CLIP, "float32", env=with_cache()) == RIGHT


@pytest.mark.trial
def test_one_dtypes_code_is_never_run_for_another():
    racing = [
        subprocess.Popen([sys.executable, "-c", CLIP, dtype], env=with_cache(), stdout=subprocess.PIPE, text=True)
        for dtype in ("float32", "float64")
    ]
    assert [process.communicate()[0] for process in racing] == [RIGHT, RIGHT]
    one, other = Path("cache").rglob("*.nbc")
    other.write_bytes(one.read_bytes())  # what a lost race could leave
    assert [python(CLIP, dtype, env=with_cache()) for dtype in ("float32", "float64")] == [RIGHT, RIGHT]
